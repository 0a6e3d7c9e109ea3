//! What one forward pass reads and writes.

use ferrokern::{Embedding, Float, Op, Result, Stream, Tensor, View, WorkList};

use super::{Decoder, Dimensions, ExpertSizes, Input, Latent};

/// The activations of one forward pass. Each has a row for each token, unless it says otherwise.
#[expect(missing_docs)]
#[non_exhaustive]
pub struct Pass<T> {
    /// The residual stream.
    pub hidden: Tensor<T, 2>,
    /// What is on its way into the residual stream, if that takes more than one op.
    pub branch: Tensor<T, 2>,
    pub normed: Input<T>,
    pub qkv: Qkv<T>,
    /// The queries, once they are rotated.
    pub query: Tensor<T, 3>,
    /// The output of attention.
    pub mixed: Input<T>,
    pub expanded: Input<T>,
    pub latent: LatentBuffers<T>,
    pub experts: ExpertBuffers<T>,
    /// A row for each sequence: room for [`Places::last_rows`].
    pub gathered: Tensor<T, 2>,
    /// A row for each sequence: what the head reads.
    pub last: Tensor<T, 2>,
}

/// The further activations of latent attention. They are empty in a model without it.
#[non_exhaustive]
pub struct LatentBuffers<T> {
    /// The compressed queries, after their norm.
    pub compressed: Input<T>,
    /// The queries that are expanded from those.
    pub queries: Tensor<T, 2>,
    /// Each head's attention over the latent values.
    pub attended: Input<T>,
}

/// The further activations of a layer of experts. They are empty in a model without one.
#[non_exhaustive]
pub struct ExpertBuffers<T> {
    /// The router's.
    pub logits: Tensor<f32, 2>,
    /// The inside of the shared expert.
    pub expanded: Input<T>,
    /// Its output.
    pub shared: Tensor<T, 2>,
    /// That of `MixtureOfExperts`.
    pub workspace: Tensor<u8, 1>,
}

/// The columns of the activations that differ under latent attention.
struct Widths {
    fused: usize,
    mixed: usize,
    /// Those of [`LatentBuffers`].
    latent: [usize; 3],
}

impl Widths {
    fn new(Dimensions { heads, kv_heads, head_dim, .. }: Dimensions, latent: Option<Latent>) -> Self {
        let Some(latent @ Latent { width, query_rank, value_dim, .. }) = latent else {
            let fused = heads.saturating_add(kv_heads.saturating_mul(2)).saturating_mul(head_dim);
            return Self { fused, mixed: heads.saturating_mul(head_dim), latent: [0; 3] };
        };
        let queries = latent.query_width(heads);
        Self {
            fused: query_rank.unwrap_or(queries).saturating_add(head_dim),
            mixed: heads.saturating_mul(value_dim),
            latent: [query_rank.unwrap_or(0), query_rank.map_or(0, |_| queries), heads.saturating_mul(width)],
        }
    }
}

impl<T: Float> Pass<T> {
    pub(super) fn new(
        stream: &Stream,
        model: &dyn Decoder<T>,
        Shape { tokens, rows }: Shape,
    ) -> Result<Self> {
        let dimensions @ Dimensions { hidden, heads, head_dim, expanded, .. } = model.dimensions();
        let Widths { fused, mixed, latent: [compressed, queries, attended] } =
            Widths::new(dimensions, model.latent());
        let ExpertSizes { experts, shared, workspace_bytes } = model.expert_sizes(tokens)?;
        let input = |width: usize| Input::zeros(stream, [tokens, width], model.quantization());
        Ok(Self {
            hidden: stream.zeros([tokens, hidden])?,
            branch: stream.zeros([tokens, hidden])?,
            normed: input(hidden)?,
            qkv: Qkv { fused: stream.zeros([tokens, fused])?, dimensions },
            query: stream.zeros([tokens, heads, head_dim])?,
            mixed: input(mixed)?,
            expanded: input(expanded)?,
            latent: LatentBuffers {
                compressed: input(compressed)?,
                queries: stream.zeros([tokens, queries])?,
                attended: Input::zeros(stream, [tokens, attended], None)?,
            },
            experts: ExpertBuffers {
                logits: stream.zeros([tokens, experts])?,
                expanded: input(shared)?,
                shared: stream.zeros([tokens, if shared > 0 { hidden } else { 0 }])?,
                workspace: stream.zeros([workspace_bytes])?,
            },
            gathered: stream.zeros([rows, hidden])?,
            last: stream.zeros([rows, hidden])?,
        })
    }

    /// A bound on the bytes that so many `tokens` take, with the 8-bit copies of a quantized model's inputs.
    pub(super) fn bytes(model: &dyn Decoder<T>, tokens: usize) -> Result<usize> {
        let dimensions @ Dimensions { hidden, heads, head_dim, expanded, .. } = model.dimensions();
        let Widths { fused, mixed, latent } = Widths::new(dimensions, model.latent());
        let ExpertSizes { experts, shared, workspace_bytes } = model.expert_sizes(tokens)?;
        let widths = [
            hidden.saturating_mul(6),
            heads.saturating_mul(head_dim),
            fused,
            mixed,
            expanded,
            2 * experts,
            shared,
        ];
        let elements = widths.into_iter().chain(latent).fold(0, usize::saturating_add);
        Ok(elements.saturating_mul(tokens).saturating_mul(size_of::<T>() + 1).saturating_add(workspace_bytes))
    }
}

/// The tokens and the sequences that a pass has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub tokens: usize,
    pub rows: usize,
}

/// The tokens of one forward pass, packed one sequence after another, and where they belong. Padding follows them.
pub struct Places<'a> {
    /// Each token's id.
    pub ids: View<'a, i32, 1>,
    /// Where each token is in its sequence.
    pub positions: View<'a, i32, 1>,
    pub(super) slots: View<'a, i32, 1>,
    pub(super) starts: View<'a, i32, 1>,
    pub(super) lengths: View<'a, i32, 1>,
    pub(super) table: View<'a, i32, 2>,
    /// The index of each sequence's last token, unless each has only one.
    pub(super) lasts: Option<View<'a, i32, 1>>,
    /// One for each window.
    pub(super) work_lists: &'a [(Option<usize>, WorkList)],
}

impl Places<'_> {
    pub(super) fn is_decode(&self) -> bool {
        self.lasts.is_none()
    }

    /// Sequences of one token each need no packing.
    pub(super) fn attention_shape(&self, [tokens, heads, head_dim]: [usize; 3]) -> [usize; 4] {
        if self.is_decode() { [tokens, 1, heads, head_dim] } else { [1, tokens, heads, head_dim] }
    }

    /// The row of `hidden` for each sequence's last token. If they are not all its rows, it queues their copy
    /// into `gathered`.
    pub fn last_rows<'a, T: Float>(
        &self,
        stream: &Stream,
        hidden: &'a Tensor<T, 2>,
        gathered: &'a mut Tensor<T, 2>,
    ) -> Result<View<'a, T, 2>> {
        let Some(lasts) = self.lasts else { return Ok(hidden.view()) };
        Embedding::new(hidden, lasts).launch(stream, &mut *gathered)?;
        Ok(gathered.view())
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
