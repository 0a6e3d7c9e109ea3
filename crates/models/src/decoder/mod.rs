//! What the language models share: their buffers and KV cache, a [`Batch`] that runs one step on many sequences,
//! and a [`Scheduler`] that keeps it full.

mod batch;
mod cache;
mod chunk;
mod experts;
mod input;
mod limits;
mod pass;
mod projection;
mod quantization;
mod request;
mod sampling;
mod scales;
mod scheduler;
mod sequence;
pub(crate) mod shard;
mod step_inputs;
mod table;
mod weights;

pub use batch::{Batch, Step};
pub use cache::{PAGE_TOKENS, PagedCache};
pub use chunk::Chunk;
pub(crate) use experts::ExpertProjection;
use ferrokern::{Communicator, Result, Stream, ViewMut};
pub use input::Input;
pub use limits::Limits;
pub use pass::{ExpertBuffers, LatentBuffers, Pass, Places, Qkv};
pub use projection::{Product, Projection};
pub use quantization::Quantization;
pub use request::{Finish, Request, Update};
pub use sampling::{Penalties, Sampling};
pub use scales::CacheScales;
pub use scheduler::Scheduler;
pub use sequence::Sequence;
pub(crate) use shard::Shard;
pub use table::Table;
pub use weights::{Loader, Weights};

/// A causal language model whose weights and activations are `T`.
pub trait Decoder<T>: Send + Sync {
    /// Its sizes. Under tensor parallelism, the heads and the feed-forward width are those of this rank.
    fn dimensions(&self) -> Dimensions;

    /// Under tensor parallelism, this rank. Every rank must then run the same steps.
    fn communicator(&self) -> Option<&Communicator> {
        None
    }

    /// That of all its layers' weights.
    fn quantization(&self) -> Option<Quantization>;

    /// The scales for an FP8 cache, if its checkpoint has them.
    fn cache_scales(&self) -> Option<&CacheScales> {
        None
    }

    /// The sliding window of `layer`: how many keys a query sees, its own included.
    fn window(&self, _layer: usize) -> Option<usize> {
        None
    }

    /// The scale of attention's scores, unless it is 1/√`head_dim`.
    fn attention_scale(&self) -> Option<f32> {
        None
    }

    /// The attention sinks of `layer`, one for each head.
    fn sinks(&self, _layer: usize) -> Option<&[f32]> {
        None
    }

    /// Its sizes under latent attention. It then has one KV head, whose `head_dim` is a whole row of the cache.
    fn latent(&self) -> Option<Latent> {
        None
    }

    /// What its layers of experts need for a step of `tokens`.
    fn expert_sizes(&self, _tokens: usize) -> Result<ExpertSizes> {
        Ok(ExpertSizes::default())
    }

    /// Queues the model on the tokens of `places`, appends them to `cache`, and writes the `logits` of each
    /// sequence's last one.
    ///
    /// It only launches ops, so that a graph can hold it.
    fn forward(
        &self,
        stream: &Stream,
        places: &Places,
        pass: &mut Pass<T>,
        cache: &mut PagedCache<T>,
        logits: ViewMut<f32, 2>,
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

/// The sizes of latent attention (MLA).
#[derive(Clone, Copy, Debug, Default)]
pub struct Latent {
    /// The latent values of a token, which its rotated key follows in the cache.
    pub width: usize,
    /// What the queries are compressed to, if they are.
    pub query_rank: Option<usize>,
    /// The elements of a head's query that do not rotate.
    pub plain_dim: usize,
    /// Those that do.
    pub rotary_dim: usize,
    /// The elements of a head's output.
    pub value_dim: usize,
}

impl Latent {
    /// The elements of the queries of so many `heads`.
    pub(crate) fn query_width(&self, heads: usize) -> usize {
        heads.saturating_mul(self.plain_dim.saturating_add(self.rotary_dim))
    }
}

/// The sizes of [`ExpertBuffers`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertSizes {
    /// The experts that a router chooses from.
    pub experts: usize,
    /// The width inside a shared expert, or 0 if there is none.
    pub shared: usize,
    /// The workspace of any of the layers.
    pub workspace_bytes: usize,
}
