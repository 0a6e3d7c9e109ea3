//! The quantized forms that a decoder runs in.

use std::fmt;

use clap::ValueEnum;
use ferrokern::{Float, Op, Quantize, Quantized, QuantizedLinear, Result, Stream, Tensor, e4m3};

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

/// A matrix in one of the 8-bit forms.
pub(super) enum Bytes {
    Int8(QuantizedTensor<i8>),
    Fp8(QuantizedTensor<e4m3>),
}

impl Bytes {
    /// None, unless `quantization` is of 8 bits.
    pub fn zeros(stream: &Stream, shape: [usize; 2], quantization: Quantization) -> Result<Option<Self>> {
        Ok(match quantization {
            Quantization::Int8 => Some(Self::Int8(QuantizedTensor::zeros(stream, shape)?)),
            Quantization::Fp8 => Some(Self::Fp8(QuantizedTensor::zeros(stream, shape)?)),
            Quantization::Int4 => None,
        })
    }

    pub fn quantize<T: Float>(&mut self, stream: &Stream, floats: &Tensor<T, 2>) -> Result<()> {
        match self {
            Self::Int8(QuantizedTensor { values, scales }) => {
                Quantize::dynamic(floats, scales).launch(stream, values)
            }
            Self::Fp8(QuantizedTensor { values, scales }) => {
                Quantize::dynamic(floats, scales).launch(stream, values)
            }
        }
    }
}

/// A matrix with a scale for each row.
pub(super) struct QuantizedTensor<Q> {
    pub values: Tensor<Q, 2>,
    pub scales: Tensor<f32, 1>,
}

impl<Q: Quantized> QuantizedTensor<Q> {
    pub fn zeros(stream: &Stream, shape: [usize; 2]) -> Result<Self> {
        Ok(Self { values: stream.zeros(shape)?, scales: stream.zeros([shape[0]])? })
    }

    pub fn times<'a, T: Float>(&'a self, weight: &'a Self) -> QuantizedLinear<'a, Q, T, 2> {
        QuantizedLinear::new(&self.values, &self.scales, &weight.values, &weight.scales)
    }
}
