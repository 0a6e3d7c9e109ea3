//! Where a model's weights come from.

use ferrokern::{Float, Stream, Tensor};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{Projection, Quantization};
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
        let elements: usize =
            checkpoint.float_tensors().map(|(_, shape)| shape.iter().product::<usize>()).sum();
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {percent}%").expect("the template is valid");
        let bar = ProgressBar::new(elements as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        let bar = bar.with_message(format!("Loading {:.1} million weights", elements as f64 / 1e6));
        if bar.is_hidden() {
            eprintln!("{}", bar.message());
        }
        Self { checkpoint, stream, quantization, bar }
    }

    /// The matrix `name` of `[inputs, outputs]`, as a layer's weight.
    pub fn transposed_projection<T: Float>(
        &mut self,
        name: &str,
        shape: [usize; 2],
    ) -> Result<Projection<T>> {
        self.matrix(name, shape).and_then(|weight| self.quantized(name, Projection::transposed(weight)))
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
        self.checkpoint.upload_stacked(self.stream, &parts, |elements| self.bar.inc(elements as u64))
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
        self.upload(parts, |rows| [rows, columns])
    }

    fn projection(&mut self, parts: &[(&str, usize)], columns: usize) -> Result<Projection<T>> {
        let name = parts.first().map_or("", |(name, _)| name);
        self.stacked(parts, columns).and_then(|weight| self.quantized(name, Projection::new(weight)))
    }
}
