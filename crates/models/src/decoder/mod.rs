//! What the language models share: their buffers and KV cache, a [`Batch`] that runs one step on many sequences,
//! and a [`Scheduler`] that keeps it full.

mod batch;
mod cache;
mod chunk;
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
use ferrokern::{Communicator, Result, Stream, ViewMut};
pub use input::Input;
pub use limits::Limits;
pub use pass::{Pass, Places, Qkv};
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
