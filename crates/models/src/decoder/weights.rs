//! Where a model's weights come from.

use ferrokern::{BiasActivation, Float, Op, Permute, QuantizedWeight, Stream, Tensor};
use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::experts::Stacked;
use super::{ExpertProjection, Projection, Quantization, Table};
use crate::checkpoint::QuantizedMatrix;
use crate::{Checkpoint, Error, Result};

/// A source of weights on a device: a checkpoint, or for a benchmark a random number generator.
pub trait Weights<T: Float> {
    /// Why a weight could not be had.
    type Error;

    /// The vector `name`.
    fn vector(&mut self, name: &str, len: usize) -> Result<Tensor<T, 1>, Self::Error>;

    /// Vectors, each a name and its length, one after the other: the bias of [stacked](Self::stacked) matrices.
    ///
    /// A source that knows its weights by name must implement this. The default suits one that makes them up.
    fn joined(&mut self, parts: &[(&str, usize)]) -> Result<Tensor<T, 1>, Self::Error> {
        let name = parts.first().map_or("", |(name, _)| name);
        self.vector(name, parts.iter().fold(0, |len, part| len.saturating_add(part.1)))
    }

    /// Matrices, each a name and its rows, one below the other: a single product then gives all their outputs.
    fn stacked(&mut self, parts: &[(&str, usize)], columns: usize) -> Result<Tensor<T, 2>, Self::Error>;

    /// The matrix `name`.
    fn matrix(&mut self, name: &str, [rows, columns]: [usize; 2]) -> Result<Tensor<T, 2>, Self::Error> {
        self.stacked(&[(name, rows)], columns)
    }

    /// [Stacked](Self::stacked) matrices as a layer's weight, which the source may quantize.
    fn projection(&mut self, parts: &[(&str, usize)], columns: usize) -> Result<Projection<T>, Self::Error> {
        self.stacked(parts, columns).map(Projection::new)
    }

    /// The [matrix](Self::matrix) `name` as embeddings or a head, which the source may hold quantized.
    fn table(&mut self, name: &str, shape: [usize; 2]) -> Result<Table<T>, Self::Error> {
        self.matrix(name, shape).map(Table::Float)
    }
}

/// Moves a checkpoint's weights to a device. It shows that on stderr: as a bar on a terminal, else as one line.
pub struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    stream: &'a Stream,
    quantization: Option<Quantization>,
    bar: ProgressBar,
}

impl<'a> Loader<'a> {
    /// Loads onto the device of `stream`, and gives each [`Projection`] this `quantization`.
    pub fn new(checkpoint: &'a Checkpoint, stream: &'a Stream, quantization: Option<Quantization>) -> Self {
        let bytes = checkpoint.size();
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {percent}%").expect("the template is valid");
        let bar = ProgressBar::new(bytes).with_style(style).with_finish(ProgressFinish::AndClear);
        let bar = bar.with_message(format!("Loading {} of weights", DecimalBytes(bytes)));
        if bar.is_hidden() {
            eprintln!("{}", bar.message());
        }
        Self { checkpoint, stream, quantization, bar }
    }

    /// The same, but it shows nothing.
    pub(crate) fn silent(
        checkpoint: &'a Checkpoint,
        stream: &'a Stream,
        quantization: Option<Quantization>,
    ) -> Self {
        Self { checkpoint, stream, quantization, bar: ProgressBar::hidden() }
    }

    /// The matrix `name` of `[inputs, outputs]`, as a layer's weight.
    pub fn transposed_projection<T: Float>(
        &mut self,
        name: &str,
        shape: [usize; 2],
    ) -> Result<Projection<T>> {
        self.matrix(name, shape).and_then(|weight| self.quantized(name, Projection::transposed(weight)))
    }

    /// One product of several `experts`, whose `parts` follow each other. It stays in its stored bits if they all have
    /// one format.
    pub(crate) fn experts<T: Float>(
        &mut self,
        experts: usize,
        parts: &[(&str, usize)],
        columns: usize,
    ) -> Result<ExpertProjection<T>> {
        let (found, each) = (self.find_quantized(parts, columns)?, parts.len() / experts);
        let found = Option::<Vec<_>>::from_iter(found).unwrap_or_default();
        let weights = if found.is_empty() || !QuantizedMatrix::suit_experts(&found, each)? {
            return self.stacked(parts, columns).map(|rows| ExpertProjection {
                experts,
                weights: Stacked::Float(rows),
                bias: None,
            });
        } else if found.iter().all(QuantizedMatrix::is_block_scaled) {
            let (values, scales) = QuantizedMatrix::load_block_scaled(self.stream, &found)?;
            Stacked::BlockScaled(values, scales)
        } else {
            Stacked::Stored(QuantizedMatrix::load_experts(self.stream, &found, each)?)
        };
        self.bar.inc(found.iter().map(QuantizedMatrix::size).sum());
        Ok(ExpertProjection { experts, weights, bias: None })
    }

    /// The same from a matrix of floats for each expert, `[inputs, outputs · parts]`, in which the parts' columns
    /// alternate.
    pub(crate) fn transposed_experts<T: Float>(
        &mut self,
        names: &[String],
        [inputs, outputs, parts]: [usize; 3],
    ) -> Result<ExpertProjection<T>> {
        let rows = Vec::from_iter(names.iter().map(|name| (name.as_str(), inputs)));
        let stored: Tensor<T, 2> = self.stacked(&rows, outputs.saturating_mul(parts))?;
        let (experts, mut turned) =
            (names.len(), self.stream.zeros([names.len() * parts * outputs, inputs])?);
        Permute::new(stored.view().reshape([experts, inputs, outputs, parts])?, [0, 3, 2, 1])
            .launch(self.stream, turned.view_mut().reshape([experts, parts, outputs, inputs])?)?;
        Ok(ExpertProjection { experts, weights: Stacked::Float(turned), bias: None })
    }

    /// The vector `name` in `f32`, on the host.
    pub(crate) fn floats(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.checkpoint.read(name, &[len])
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.checkpoint.contains(name)
    }

    fn quantized<T: Float>(&self, name: &str, projection: Projection<T>) -> Result<Projection<T>> {
        let Some(quantization) = self.quantization else { return Ok(projection) };
        let failed =
            |cause| Error::Quantize { tensor: name.to_owned(), quantization, cause: Box::new(cause) };
        projection.quantize(self.stream, quantization).map_err(failed)
    }

    fn upload<T: Float, const R: usize>(
        &self,
        parts: &[(&str, usize)],
        shape: impl Fn(usize) -> [usize; R],
    ) -> Result<Tensor<T, R>> {
        let parts = Vec::from_iter(parts.iter().map(|&(name, rows)| (name, shape(rows))));
        self.checkpoint.upload_stacked(self.stream, &parts, |bytes| self.bar.inc(bytes))
    }

    /// Each of `parts`, if it is stored quantized.
    fn find_quantized(
        &self,
        parts: &[(&str, usize)],
        columns: usize,
    ) -> Result<Vec<Option<QuantizedMatrix>>> {
        if let Some(quantization) = self.quantization.filter(|_| self.checkpoint.is_quantized()) {
            return Err(Error::AlreadyQuantized { path: self.checkpoint.path().to_owned(), quantization });
        }
        parts.iter().map(|&(name, rows)| self.checkpoint.quantized(name, [rows, columns])).collect()
    }

    fn load<T: Float>(&self, parts: &[QuantizedMatrix]) -> Result<QuantizedWeight<T>> {
        let weight = QuantizedMatrix::load(self.stream, parts)?;
        self.bar.inc(parts.iter().map(QuantizedMatrix::size).sum());
        Ok(weight)
    }

    /// `parts` as one weight in their stored formats, if those can share a product.
    fn stored<T: Float>(
        &self,
        parts: &[(&str, usize)],
        columns: usize,
    ) -> Result<Option<QuantizedWeight<T>>> {
        let found: Option<Vec<_>> = self.find_quantized(parts, columns)?.into_iter().collect();
        match found {
            Some(found) if !found.is_empty() && QuantizedMatrix::share_an_order(&found)? => {
                self.load(&found).map(Some)
            }
            _ => Ok(None),
        }
    }
}

impl<T: Float> Weights<T> for Loader<'_> {
    type Error = Error;

    fn vector(&mut self, name: &str, len: usize) -> Result<Tensor<T, 1>> {
        self.joined(&[(name, len)])
    }

    fn joined(&mut self, parts: &[(&str, usize)]) -> Result<Tensor<T, 1>> {
        self.upload(parts, |len| [len])
    }

    fn stacked(&mut self, parts: &[(&str, usize)], columns: usize) -> Result<Tensor<T, 2>> {
        let found = self.find_quantized(parts, columns)?;
        if found.iter().all(Option::is_none) {
            return self.upload(parts, |rows| [rows, columns]);
        }
        // Each part has shown that its file holds it before their sum is allocated.
        let part = |(found, &part): (_, &(&str, usize))| match found {
            Some(matrix) => {
                Ok(self.stream.upload(&self.load(&[matrix])?.dequantize(self.stream)?, [part.1, columns])?)
            }
            None => self.upload(&[part], |rows| [rows, columns]),
        };
        let matrices = found.into_iter().zip(parts).map(part).collect::<Result<Vec<_>>>()?;
        let (mut stacked, mut end) = (self.stream.zeros([parts.iter().map(|it| it.1).sum(), columns])?, 0);
        for (matrix, (_, rows)) in matrices.iter().zip(parts) {
            end += rows;
            BiasActivation::new(matrix).launch(self.stream, stacked.view_mut().slice(0, end - rows..end)?)?;
        }
        Ok(stacked)
    }

    fn projection(&mut self, parts: &[(&str, usize)], columns: usize) -> Result<Projection<T>> {
        if let Some(weight) = self.stored(parts, columns)? {
            return Ok(Projection::weight_only(weight));
        }
        let name = parts.first().map_or("", |(name, _)| name);
        self.stacked(parts, columns).and_then(|weight| self.quantized(name, Projection::new(weight)))
    }

    fn table(&mut self, name: &str, shape @ [rows, columns]: [usize; 2]) -> Result<Table<T>> {
        match self.stored(&[(name, rows)], columns)? {
            Some(weight) => Ok(Table::Quantized(weight)),
            None => self.matrix(name, shape).map(Table::Float),
        }
    }
}
