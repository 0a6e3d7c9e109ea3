//! A layer's matrix product, with weights of 16, 8 or 4 bits.

use std::fmt;

use clap::ValueEnum;
use ferrokern::{
    Activation, Float, Int4Linear, Int4Weight, LayerNorm, Linear, Op, Quantize, Quantized, QuantizedLinear,
    QuantizedNorm, Result, RmsNorm, Stream, Tensor, Transpose, e4m3,
};

/// What the layers' weights are rounded to at load. The tables, the norms and the head keep their type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum Quantization {
    /// 8-bit integers, for the layers' inputs too, with a scale for each row
    Int8,
    /// 8-bit floats (e4m3), for the layers' inputs too, with a scale for each row
    Fp8,
    /// 4 bits, in the largest groups of 128, 64 or 32 that divide a row
    Int4,
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no value is hidden").get_name())
    }
}

/// A weight, and perhaps a bias.
pub struct Projection<T> {
    weight: Weight<T>,
    bias: Option<Tensor<T, 1>>,
}

enum Weight<T> {
    Float(Tensor<T, 2>),
    Transposed(Tensor<T, 2>),
    Bytes(Bytes),
    Int4(Int4Weight<T>),
}

impl<T: Float> Projection<T> {
    /// With a `weight` of `[outputs, inputs]`.
    pub fn new(weight: Tensor<T, 2>) -> Self {
        Self { weight: Weight::Float(weight), bias: None }
    }

    /// With a `weight` of `[inputs, outputs]`.
    pub fn transposed(weight: Tensor<T, 2>) -> Self {
        Self { weight: Weight::Transposed(weight), bias: None }
    }

    /// Adds `bias` to each row of the output.
    #[must_use]
    pub fn bias(self, bias: Tensor<T, 1>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Rounds the weight to the nearest codes. One that already holds codes stays as it is.
    pub fn quantize(self, stream: &Stream, quantization: Quantization) -> Result<Self> {
        let rows = match self.weight {
            Weight::Float(rows) => rows,
            Weight::Transposed(columns) => {
                let mut rows = stream.zeros(columns.view().transpose().shape())?;
                Transpose::new(&columns).launch(stream, &mut rows).map(|()| rows)?
            }
            Weight::Bytes(_) | Weight::Int4(_) => return Ok(self),
        };
        let shape = rows.shape();
        let weight = match Bytes::zeros(stream, shape, quantization)? {
            Some(mut bytes) => bytes.quantize(stream, &rows).map(|()| Weight::Bytes(bytes))?,
            None => {
                let group = [128, 64].into_iter().find(|&group| shape[1].is_multiple_of(group)).unwrap_or(32);
                Weight::Int4(Int4Weight::quantize(stream, &stream.download(&rows)?, shape, group)?)
            }
        };
        Ok(Self { weight, ..self })
    }

    /// The form of its weight, unless that is `T`.
    pub fn quantization(&self) -> Option<Quantization> {
        match self.weight {
            Weight::Float(_) | Weight::Transposed(_) => None,
            Weight::Bytes(Bytes::Int8(_)) => Some(Quantization::Int8),
            Weight::Bytes(Bytes::Fp8(_)) => Some(Quantization::Fp8),
            Weight::Int4(_) => Some(Quantization::Int4),
        }
    }

    /// Its product with `input`.
    pub fn of<'a>(&'a self, input: &'a Input<T>) -> Product<'a, T> {
        Product { projection: self, input, activation: Activation::Identity, is_gated: false, beta: 0.0 }
    }
}

/// A [`Projection`] of an input, with the options of [`Linear`].
#[must_use = "a product does nothing until it is launched"]
pub struct Product<'a, T> {
    projection: &'a Projection<T>,
    input: &'a Input<T>,
    activation: Activation,
    is_gated: bool,
    beta: f32,
}

impl<T: Float> Product<'_, T> {
    /// See [`Linear::activation`].
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// See [`Linear::gated`].
    pub fn gated(self) -> Self {
        Self { is_gated: true, ..self }
    }

    /// Queues it, and adds it to what `output` holds.
    pub fn add_to(self, stream: &Stream, output: &mut Tensor<T, 2>) -> Result<()> {
        Self { beta: 1.0, ..self }.launch(stream, output)
    }

    /// Queues it.
    ///
    /// # Panics
    /// If the weight has 8-bit codes, and the input was made for another [`Quantization`].
    pub fn launch(self, stream: &Stream, output: &mut Tensor<T, 2>) -> Result<()> {
        // The three ops have the same options, but no trait in common for them.
        macro_rules! launch {
            ($op:expr) => {{
                let op = $op.activation(self.activation).beta(self.beta);
                let op = self.projection.bias.as_ref().map_or(op, |bias| op.bias(bias));
                if self.is_gated { op.gated() } else { op }.launch(stream, output)
            }};
        }
        let Input { floats, bytes } = self.input;
        match (&self.projection.weight, bytes) {
            (Weight::Float(weight), _) => launch!(Linear::new(floats, weight)),
            (Weight::Transposed(weight), _) => launch!(Linear::new(floats, weight.view().transpose())),
            (Weight::Int4(weight), _) => launch!(Int4Linear::new(floats, weight)),
            (Weight::Bytes(Bytes::Int8(weight)), Some(Bytes::Int8(input))) => launch!(input.times(weight)),
            (Weight::Bytes(Bytes::Fp8(weight)), Some(Bytes::Fp8(input))) => launch!(input.times(weight)),
            (Weight::Bytes(_), _) => panic!("a decoder's layers must have the quantization that it reports"),
        }
    }
}

/// What a [`Projection`] reads: a row for each token, and for 8-bit weights those rows as codes too.
pub struct Input<T> {
    floats: Tensor<T, 2>,
    bytes: Option<Bytes>,
}

impl<T: Float> Input<T> {
    /// For weights of this `quantization`.
    pub fn zeros(stream: &Stream, shape: [usize; 2], quantization: Option<Quantization>) -> Result<Self> {
        let bytes = quantization.map(|quantization| Bytes::zeros(stream, shape, quantization));
        Ok(Self { floats: stream.zeros(shape)?, bytes: bytes.transpose()?.flatten() })
    }

    /// Has `write` queue the rows, and then queues their codes.
    pub fn fill(
        &mut self,
        stream: &Stream,
        write: impl FnOnce(&mut Tensor<T, 2>) -> Result<()>,
    ) -> Result<()> {
        write(&mut self.floats)?;
        self.bytes.as_mut().map_or(Ok(()), |bytes| bytes.quantize(stream, &self.floats))
    }

    /// Fills it with the output of `norm`, which for 8-bit weights writes only the codes.
    pub fn normalize<'a>(&'a mut self, stream: &Stream, norm: impl Norm<'a, T>) -> Result<()> {
        match &mut self.bytes {
            None => norm.launch(stream, &mut self.floats),
            Some(Bytes::Int8(Codes { codes, scales })) => norm.with_scales(scales).launch(stream, codes),
            Some(Bytes::Fp8(Codes { codes, scales })) => norm.with_scales(scales).launch(stream, codes),
        }
    }
}

/// [`LayerNorm`] or [`RmsNorm`].
pub trait Norm<'a, T: Float>: Op<T, 2> {
    /// The same norm, into codes and their `scales`.
    fn with_scales(self, scales: &'a mut Tensor<f32, 1>) -> QuantizedNorm<'a, T, 2>;
}

impl<'a, T: Float> Norm<'a, T> for LayerNorm<'a, T, 2> {
    fn with_scales(self, scales: &'a mut Tensor<f32, 1>) -> QuantizedNorm<'a, T, 2> {
        self.quantize_dynamic(scales)
    }
}

impl<'a, T: Float> Norm<'a, T> for RmsNorm<'a, T, 2> {
    fn with_scales(self, scales: &'a mut Tensor<f32, 1>) -> QuantizedNorm<'a, T, 2> {
        self.quantize_dynamic(scales)
    }
}

enum Bytes {
    Int8(Codes<i8>),
    Fp8(Codes<e4m3>),
}

impl Bytes {
    /// None, unless `quantization` is of 8 bits.
    fn zeros(stream: &Stream, shape: [usize; 2], quantization: Quantization) -> Result<Option<Self>> {
        Ok(match quantization {
            Quantization::Int8 => Some(Self::Int8(Codes::zeros(stream, shape)?)),
            Quantization::Fp8 => Some(Self::Fp8(Codes::zeros(stream, shape)?)),
            Quantization::Int4 => None,
        })
    }

    fn quantize<T: Float>(&mut self, stream: &Stream, floats: &Tensor<T, 2>) -> Result<()> {
        match self {
            Self::Int8(Codes { codes, scales }) => Quantize::dynamic(floats, scales).launch(stream, codes),
            Self::Fp8(Codes { codes, scales }) => Quantize::dynamic(floats, scales).launch(stream, codes),
        }
    }
}

/// A matrix with a scale for each row.
struct Codes<Q> {
    codes: Tensor<Q, 2>,
    scales: Tensor<f32, 1>,
}

impl<Q: Quantized> Codes<Q> {
    fn zeros(stream: &Stream, shape: [usize; 2]) -> Result<Self> {
        Ok(Self { codes: stream.zeros(shape)?, scales: stream.zeros([shape[0]])? })
    }

    fn times<'a, T: Float>(&'a self, weight: &'a Self) -> QuantizedLinear<'a, Q, T, 2> {
        QuantizedLinear::new(&self.codes, &self.scales, &weight.codes, &weight.scales)
    }
}
