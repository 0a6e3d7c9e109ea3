//! Rotary position embeddings and appends to a KV cache. Both copy heads, with or without a norm and a rotation.

mod angle;
pub mod latent;
mod naive;
mod norm;
mod scale;
mod tuned;

use core::hint::select_unpredictable;

use ferrokern_simt::{Address, Global, bf16, f16, kernels};
pub use norm::Norm;
pub use tuned::{THREAD_HEADS, THREADS};

use crate::parts::divisor::Divisor;
use crate::parts::faults::{Faults, culprits};
use crate::parts::rows::Scales;
use crate::parts::schedule::NAIVE_THREADS;

culprits! {
    op: "CacheAppend or Rope::append";
    Slots: i32 = "slots", "slots of the cache, or -1 for padding";
    KeyScales: f32 = "key_scales", "finite numbers above 0";
    ValueScales: f32 = "value_scales", "finite numbers above 0";
    CacheScale: f32 = "cache_scale", "a finite number above 0";
}

/// Columns are counted in 32 bits.
pub const MAX_HEAD_DIM: usize = 1 << 30;
/// The slot of a token that is only padding.
const PADDING: i32 = -1;

/// A tensor of `[pages, tokens, heads, head_dim]`. Only a cache has more than one page.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Heads {
    pub address: Address,
    /// In elements, like the other two.
    pub page_stride: usize,
    pub token_stride: usize,
    pub head_stride: usize,
}

impl Heads {
    fn head<T>(&self, (page, token): (usize, usize), head: usize) -> Global<T> {
        self.address.of().at(page * self.page_stride + token * self.token_stride + head * self.head_stride)
    }
}

/// The queries, the keys or the values of a call.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Move {
    pub source: Heads,
    pub target: Heads,
    /// Of the norm that comes first, or null.
    pub weight: Address,
    pub heads: usize,
    /// The index, among a token's [`Params::head_groups`], of this move's first.
    pub first_group: usize,
    pub rotates: bool,
    /// Whether a token goes to its slot, and not to its own index.
    pub appends: bool,
}

impl Move {
    /// Returns `next` if `head_group` belongs to it or to a later move, and else `self`. It selects field by field,
    /// since a choice between whole structs would copy the parameters to the stack.
    fn unless(&self, head_group: usize, next: &Self) -> Self {
        let reached = head_group >= next.first_group;
        let heads = |ours: &Heads, next: &Heads| Heads {
            address: select_unpredictable(reached, next.address, ours.address),
            page_stride: select_unpredictable(reached, next.page_stride, ours.page_stride),
            token_stride: select_unpredictable(reached, next.token_stride, ours.token_stride),
            head_stride: select_unpredictable(reached, next.head_stride, ours.head_stride),
        };
        Self {
            source: heads(&self.source, &next.source),
            target: heads(&self.target, &next.target),
            weight: select_unpredictable(reached, next.weight, self.weight),
            heads: select_unpredictable(reached, next.heads, self.heads),
            first_group: select_unpredictable(reached, next.first_group, self.first_group),
            rotates: select_unpredictable(reached, next.rotates, self.rotates),
            appends: select_unpredictable(reached, next.appends, self.appends),
        }
    }
}

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// The queries, the keys and the values. Those that a call lacks have no heads.
    pub moves: [Move; 3],
    pub tokens: usize,
    pub head_dim: usize,
    /// `f32`, one for each of `pairs`. Null if nothing rotates, like `positions`.
    pub frequencies: Address,
    pub pairs: usize,
    /// `i32`, one for each token.
    pub positions: Address,
    /// `i32`, one for each token. Null if nothing is appended.
    pub slots: Address,
    /// Slots in a cache.
    pub room: usize,
    pub page_size: Divisor<usize>,
    /// A token's heads are taken in this many groups. A thread takes the same piece of each head in one group.
    pub head_groups: Divisor<usize>,
    pub pieces: Divisor<usize>,
    pub faults: Faults,
    /// Multiplies the elements that rotate.
    pub scale: f32,
    pub norm: Norm,
    pub interleaved: bool,
    /// Whether every piece is whole, aligned vectors.
    pub vectorized: bool,
    /// Of the keys and the values, for each head. Null unless the caches are `e4m3`.
    pub scales: [Scales; 2],
}

/// A thread's work item.
struct Item {
    token: usize,
    piece: usize,
    /// Its index within the move.
    head_group: usize,
    of: Move,
}

impl Params {
    /// The number of work items.
    pub fn items(&self) -> usize {
        self.tokens * self.head_groups.value() * self.pieces.value()
    }

    fn item(&self, index: usize) -> Item {
        let (rest, piece) = self.pieces.div_rem(index);
        let (token, head_group) = self.head_groups.div_rem(rest);
        let of = self.moves[0].unless(head_group, &self.moves[1]).unless(head_group, &self.moves[2]);
        Item { token, piece, head_group: head_group - of.first_group, of }
    }

    fn slot(&self, item: &Item) -> i32 {
        if item.of.appends { self.slots.of().at(item.token).load() } else { PADDING }
    }

    /// The page, and the token in it, that the item goes to. Reports a bad `slot`.
    fn destination(&self, item: &Item, slot: i32) -> Option<(usize, usize)> {
        if !item.of.appends {
            return Some((0, item.token));
        }
        if slot >= 0 && (slot as usize) < self.room {
            return Some(self.page_size.div_rem(slot as usize));
        }
        // Only one of a token's threads reports: the first of its last head group, which always appends.
        if slot != PADDING
            && item.piece == 0
            && item.of.first_group + item.head_group + 1 == self.head_groups.value()
        {
            self.faults.report(Culprit::Slots, item.token, slot as u32);
        }
        None
    }
}

kernels! {
    /// A piece is two vectors of a head, and a head group is [`THREAD_HEADS`] heads.
    pub static TUNED: Params = rope<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, false, false>(params, true), targets: Both, threads: THREADS, blocks_per_sm: 4,
        shared_bytes: 0,
    }
    /// [`TUNED`] for pieces that are not whole, aligned vectors.
    pub static RAGGED: Params = rope_ragged<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, false, false>(params, false), targets: Both, threads: THREADS, blocks_per_sm: 2,
        shared_bytes: 0,
    }
    /// [`TUNED`], with the norms. The number of a head's pieces is a power of two, up to a warp's lanes.
    pub static NORMED: Params = rope_norm<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, true, false>(params, true), targets: Both, threads: THREADS, blocks_per_sm: 4,
        shared_bytes: 0,
    }
    /// [`RAGGED`], with the norms.
    pub static NORMED_RAGGED: Params = rope_norm_ragged<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, true, false>(params, false), targets: Both, threads: THREADS, blocks_per_sm: 2,
        shared_bytes: 0,
    }
    /// [`TUNED`], for `e4m3` caches. The portable target rounds those in software, which takes nearly 200 registers.
    pub static FP8: Params = rope_e4m3<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, false, true>(params, true), targets: Both, threads: THREADS, blocks_per_sm: 2,
        shared_bytes: 0,
    }
    /// [`RAGGED`], for `e4m3` caches.
    pub static FP8_RAGGED: Params = rope_e4m3_ragged<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, false, true>(params, false), targets: Both, threads: THREADS, blocks_per_sm: 2,
        shared_bytes: 0,
    }
    /// [`NORMED`], for `e4m3` caches.
    pub static FP8_NORMED: Params = rope_e4m3_norm<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, true, true>(params, true), targets: Both, threads: THREADS, blocks_per_sm: 2,
        shared_bytes: 0,
    }
    /// [`NORMED_RAGGED`], for `e4m3` caches.
    pub static FP8_NORMED_RAGGED: Params = rope_e4m3_norm_ragged<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, true, true>(params, false), targets: Both, threads: THREADS, blocks_per_sm: 2,
        shared_bytes: 0,
    }
    /// [`TUNED`] for the queries, beside the append to a latent cache.
    pub static LATENT: latent::Params = rope_latent<T in [f16, bf16, f32]> {
        body: latent::run::<T>, targets: Both, threads: THREADS, blocks_per_sm: 4, shared_bytes: 0,
    }
    /// The append to a latent cache, with a thread for each token.
    pub static NAIVE_LATENT: latent::Params = rope_naive_latent<T in [f16, bf16, f32]> {
        body: latent::naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// A piece is a pair or an element that does not rotate, and a head group is one head. With a norm, a piece is the
    /// whole head, since in place another thread would overwrite what the norm reads.
    pub static NAIVE: Params = rope_naive<T in [f16, bf16, f32]> {
        body: naive::run::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
