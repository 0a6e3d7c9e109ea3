//! A matrix with a row for each token, which serves as the embeddings, the head or both.

use ferrokern::{
    Cast, Embedding, Float, Linear, Op, QuantizedWeight, Result, Stream, Tensor, View, ViewMut,
    WeightOnlyLinear,
};

use super::Pass;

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

    /// Queues the product of the `last` rows of `pass` with each of its own.
    pub(crate) fn logits(&self, stream: &Stream, pass: &mut Pass<T>, logits: ViewMut<f32, 2>) -> Result<()> {
        let table = match self {
            Self::Float(table) => return Linear::new(&pass.last, table).f32_output().launch(stream, logits),
            Self::Quantized(table) => table,
        };
        // This product writes only `T`.
        let rounded = pass.rounded_logits.as_mut().expect("a decoder says if its head is quantized");
        let rows = ..pass.last.shape()[0];
        WeightOnlyLinear::new(&pass.last, table).launch(stream, rounded.view_mut().slice(0, rows)?)?;
        Cast::new(rounded.view().slice(0, rows)?).launch(stream, logits)
    }
}
