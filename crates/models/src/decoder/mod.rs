//! What the language models share: their buffers, their KV cache, and a [`Sequence`] to run them on.

mod input;
mod projection;
mod quantization;
mod sampling;
mod sequence;
mod weights;

use ferrokern::{Attention, Float, Op, Result, Stream, Tensor, View};
pub use input::Input;
pub use projection::{Product, Projection};
pub use quantization::Quantization;
pub use sampling::Sampling;
pub use sequence::Sequence;
pub use weights::{Loader, Weights};

/// The smallest page that attention takes, which wastes the least memory.
const PAGE_TOKENS: usize = 16;

/// A causal language model whose weights and activations are `T`.
pub trait Decoder<T>: Send + Sync {
    /// Its sizes.
    fn dimensions(&self) -> Dimensions;

    /// That of all its layers' weights.
    fn quantization(&self) -> Option<Quantization>;

    /// Queues the model on the tokens of `pass`, appends them to `cache`, and writes the last one's `logits`.
    ///
    /// It only launches ops, so that a graph can hold it.
    fn forward(
        &self,
        stream: &Stream,
        pass: &mut Pass<T>,
        cache: &mut PagedCache<T>,
        logits: &mut Tensor<f32, 2>,
    ) -> Result<()>;
}

/// The sizes of a [`Decoder`].
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs)]
pub struct Dimensions {
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The width inside a feed-forward block.
    pub expanded: usize,
    pub vocabulary: usize,
    /// The longest sequence.
    pub context: usize,
}

/// The inputs and the activations of one forward pass. Each activation has a row for each token.
#[expect(missing_docs)]
#[non_exhaustive]
pub struct Pass<T> {
    pub ids: Tensor<i32, 1>,
    pub places: Places,
    /// The residual stream.
    pub hidden: Tensor<T, 2>,
    pub normed: Input<T>,
    pub qkv: Qkv<T>,
    /// The queries, once they are rotated.
    pub query: Tensor<T, 3>,
    /// The output of attention.
    pub mixed: Input<T>,
    pub expanded: Input<T>,
    /// One row: what the head reads of the last token.
    pub last: Tensor<T, 2>,
}

impl<T: Float> Pass<T> {
    fn new(stream: &Stream, model: &dyn Decoder<T>, tokens: usize) -> Result<Self> {
        let dimensions @ Dimensions { hidden, heads, kv_heads, head_dim, expanded, .. } = model.dimensions();
        let input = |width: usize| Input::zeros(stream, [tokens, width], model.quantization());
        let rows = |width: usize| stream.zeros([tokens, width]);
        let width = |heads: usize| heads.saturating_mul(head_dim);
        Ok(Self {
            ids: stream.zeros([tokens])?,
            places: Places(stream.zeros([tokens + 1])?),
            hidden: rows(hidden)?,
            normed: input(hidden)?,
            qkv: Qkv { fused: rows(width(heads.saturating_add(kv_heads.saturating_mul(2))))?, dimensions },
            query: stream.zeros([tokens, heads, head_dim])?,
            mixed: input(width(heads))?,
            expanded: input(expanded)?,
            last: stream.zeros([1, hidden])?,
        })
    }
}

/// Each token's position, then the sequence's length: one tensor, so that one copy moves a step on.
pub struct Places(Tensor<i32, 1>);

impl Places {
    /// Where each token is in its sequence.
    pub fn positions(&self) -> Result<View<'_, i32, 1>> {
        self.0.view().slice(0, ..self.0.shape()[0] - 1)
    }

    /// Where each token goes in the cache. One sequence has all the pages, in order, so that is its position.
    pub fn slots(&self) -> Result<View<'_, i32, 1>> {
        self.positions()
    }

    fn length(&self) -> Result<View<'_, i32, 1>> {
        self.0.view().slice(0, self.0.shape()[0] - 1..)
    }
}

/// Each token's queries, keys and values, side by side.
pub struct Qkv<T> {
    /// What one product writes.
    pub fused: Tensor<T, 2>,
    dimensions: Dimensions,
}

impl<T: Float> Qkv<T> {
    /// The three parts, as `[tokens, heads, head_dim]`.
    pub fn split(&self) -> Result<[View<'_, T, 3>; 3]> {
        let Dimensions { heads, kv_heads, head_dim, .. } = self.dimensions;
        let all = self.fused.view().reshape([self.fused.shape()[0], heads + 2 * kv_heads, head_dim])?;
        Ok([
            all.slice(1, ..heads)?,
            all.slice(1, heads..heads + kv_heads)?,
            all.slice(1, heads + kv_heads..)?,
        ])
    }
}

/// The keys and the values of one sequence.
pub struct PagedCache<T> {
    /// For each layer, the pools of keys and of values.
    pub layers: Vec<[Tensor<T, 4>; 2]>,
    table: Tensor<i32, 2>,
}

impl<T: Float> PagedCache<T> {
    fn new(stream: &Stream, dimensions: Dimensions, tokens: usize) -> Result<Self> {
        let pages = tokens.div_ceil(PAGE_TOKENS);
        let pool = || stream.zeros([pages, PAGE_TOKENS, dimensions.kv_heads, dimensions.head_dim]);
        Ok(Self {
            layers: (0..dimensions.layers).map(|_| Ok([pool()?, pool()?])).collect::<Result<_>>()?,
            table: stream.upload(&(0..).take(pages).collect::<Vec<_>>(), [1, pages])?,
        })
    }

    /// Queues causal attention of `query`, the sequence's last tokens, over the cache of `layer`.
    pub fn attend(
        &self,
        stream: &Stream,
        layer: usize,
        query: View<T, 3>,
        places: &Places,
        output: &mut Input<T>,
    ) -> Result<()> {
        let ([keys, values], [tokens, heads, head_dim]) = (&self.layers[layer], query.shape());
        let shape = [1, tokens, heads, head_dim];
        let attention =
            Attention::new(query.reshape(shape)?, keys, values).paged(&self.table, places.length()?);
        output.fill(stream, |rows| attention.causal().launch(stream, rows.view_mut().reshape(shape)?))
    }
}
