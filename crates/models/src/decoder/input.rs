//! The input of a layer's matrix product, and the norms that fill it.

use ferrokern::{Float, LayerNorm, Op, QuantizedNorm, Result, RmsNorm, Stream, Tensor};

use super::quantization::{Bytes, Quantization, QuantizedTensor};

/// What a [`Projection`](super::Projection) reads: a row for each token, also quantized if the weights are 8-bit.
pub struct Input<T> {
    pub(crate) floats: Tensor<T, 2>,
    pub(super) bytes: Option<Bytes>,
}

impl<T: Float> Input<T> {
    /// For weights of this `quantization`.
    pub fn zeros(stream: &Stream, shape: [usize; 2], quantization: Option<Quantization>) -> Result<Self> {
        let bytes = quantization.map(|quantization| Bytes::zeros(stream, shape, quantization));
        Ok(Self { floats: stream.zeros(shape)?, bytes: bytes.transpose()?.flatten() })
    }

    /// Has `write` queue the rows, and then queues their quantization.
    pub fn fill(
        &mut self,
        stream: &Stream,
        write: impl FnOnce(&mut Tensor<T, 2>) -> Result<()>,
    ) -> Result<()> {
        write(&mut self.floats)?;
        self.bytes.as_mut().map_or(Ok(()), |bytes| bytes.quantize(stream, &self.floats))
    }

    /// Fills it with the output of `norm`, which for 8-bit weights writes only the quantized values.
    pub fn normalize<'a>(&'a mut self, stream: &Stream, norm: impl Norm<'a, T>) -> Result<()> {
        match &mut self.bytes {
            None => norm.launch(stream, &mut self.floats),
            Some(Bytes::Int8(QuantizedTensor { values, scales })) => {
                norm.with_scales(scales).launch(stream, values)
            }
            Some(Bytes::Fp8(QuantizedTensor { values, scales })) => {
                norm.with_scales(scales).launch(stream, values)
            }
        }
    }
}

/// [`LayerNorm`] or [`RmsNorm`].
pub trait Norm<'a, T: Float>: Op<T, 2> {
    /// The same norm, quantized, with its scales written to `scales`.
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
