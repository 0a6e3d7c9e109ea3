//! A matrix with a row for each token, which serves as the embeddings, the head or both.

use ferrokern::{
    Embedding, Float, Linear, Op, QuantizedWeight, Result, Stream, Tensor, View, ViewMut, WeightOnlyLinear,
};

/// A matrix of `[vocabulary, hidden]`.
#[non_exhaustive]
pub enum Table<T> {
    /// In the model's own type.
    Float(Tensor<T, 2>),
    /// As its checkpoint stores it.
    Quantized(QuantizedWeight<T>),
}

impl<T: Float> Table<T> {
    /// Queues the copy of the rows `ids` to `output`.
    pub(crate) fn look_up(
        &self,
        stream: &Stream,
        ids: View<i32, 1>,
        output: &mut Tensor<T, 2>,
    ) -> Result<()> {
        match self {
            Self::Float(table) => Embedding::new(table, ids).launch(stream, output),
            Self::Quantized(table) => Embedding::quantized(table, ids).launch(stream, output),
        }
    }

    /// Queues the product of each row of `input` with each of its own.
    pub(crate) fn logits(
        &self,
        stream: &Stream,
        input: &Tensor<T, 2>,
        logits: ViewMut<f32, 2>,
    ) -> Result<()> {
        match self {
            Self::Float(table) => Linear::new(input, table).f32_output().launch(stream, logits),
            Self::Quantized(table) => WeightOnlyLinear::new(input, table).f32_output().launch(stream, logits),
        }
    }
}
