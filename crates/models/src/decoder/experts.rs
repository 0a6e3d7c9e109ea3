//! One product of a layer's experts, with weights that may be quantized.

use ferrokern::{ExpertWeights, Float, QuantizedExperts, Result, Tensor, e4m3};

/// A weight for each expert, and perhaps a bias.
pub(crate) struct ExpertProjection<T> {
    pub(super) experts: usize,
    pub(super) weights: Stacked<T>,
    /// Those of all the experts, one after another.
    pub bias: Option<Tensor<T, 1>>,
}

/// The rows of all the experts, one below the other.
pub(super) enum Stacked<T> {
    Float(Tensor<T, 2>),
    /// The first axis counts each expert's projections.
    BlockScaled(Tensor<e4m3, 3>, Tensor<f32, 3>),
    Stored(QuantizedExperts<T>),
}

impl<T: Float> ExpertProjection<T> {
    pub fn view(&self) -> Result<ExpertWeights<'_, T>> {
        let shape = |[parts, rows, columns]: [usize; 3]| [self.experts, parts * rows / self.experts, columns];
        let weights = match &self.weights {
            Stacked::Float(rows) => {
                ExpertWeights::new(rows.view().reshape(shape([1, rows.shape()[0], rows.shape()[1]]))?)
            }
            Stacked::BlockScaled(values, scales) => ExpertWeights::block_scaled(
                values.view().reshape(shape(values.shape()))?,
                scales.view().reshape(shape(scales.shape()))?,
            ),
            Stacked::Stored(weights) => ExpertWeights::quantized(weights),
        };
        let Some(bias) = &self.bias else { return Ok(weights) };
        Ok(weights.bias(bias.view().reshape([self.experts, weights.shape()[1]])?))
    }
}
