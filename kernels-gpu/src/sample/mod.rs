//! Picks a token from each row of logits, without sorting the row.
//!
//! It uses the Gumbel-max trick: each token's score is its logit over the temperature plus Gumbel noise, and the
//! highest score wins. The noise depends only on the token, so the argmax can be taken in parts and in any order.
//! Each filter is a threshold that a logit must reach.

mod naive;
mod pick;
mod probabilities;
pub mod random;
mod row;
mod scan;
mod settings;

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Address, Global, Variant, bf16, f16, kernels};
pub use scan::Summary;
pub(crate) use settings::CHECKED;
pub use settings::{MAX_TEMPERATURE, Setting, Settings};

use crate::parts::schedule::NAIVE_THREADS;
use crate::parts::segments::{MAX_SEGMENTS, SCAN_WARPS, Segments};
use crate::parts::shortlist;
use crate::top_k;

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// Each has a [`Summary`].
    pub segments: Segments,
    /// `i32`, one for each row.
    pub ids: Address,
    pub settings: Settings,
    /// `f32`, one for each logit, or null.
    pub probabilities: Address,
    pub probability_stride: usize,
    /// For the log-probabilities, which these kernels write too if it has summaries.
    pub ranking: top_k::Params,
}

impl Params {
    fn ranks(&self) -> bool {
        self.ranking.segments.summaries.is_some()
    }

    fn probabilities(&self, row: usize) -> Global<f32> {
        self.probabilities.of().at(row * self.probability_stride)
    }
}

kernels! {
    /// Computes each segment's [`Summary`].
    pub static SCAN: Params = sample_scan<T in [f16, bf16, f32]> {
        body: scan::run::<T>, targets: Both, threads: SCAN_WARPS * LANES,
        blocks_per_sm: Variant::blocks_by_target(7, 5), shared_bytes: 0,
    }
    /// A block for each row, which picks its token from the summaries.
    pub static PICK: Params = sample_pick<T in [f16, bf16, f32]> {
        body: pick::run::<T, { MAX_SEGMENTS / LANES }>, targets: Both, threads: MAX_SEGMENTS, blocks_per_sm: 1,
        shared_bytes: size_of::<shortlist::Storage>(),
    }
    /// [`PICK`] with one warp, for rows of a few segments.
    pub static PICK_SHORT: Params = sample_pick_short<T in [f16, bf16, f32]> {
        body: pick::run::<T, 1>, targets: Both, threads: LANES, blocks_per_sm: 16, shared_bytes: 0,
    }
    /// A block for each row, which writes its probabilities.
    pub static PROBABILITIES: Params = sample_probabilities<T in [f16, bf16, f32]> {
        body: probabilities::run::<T, { MAX_SEGMENTS / LANES }>, targets: Both, threads: MAX_SEGMENTS, blocks_per_sm: 1,
        shared_bytes: size_of::<shortlist::Storage>(),
    }
    /// [`PROBABILITIES`] with one warp, for rows of a few segments.
    pub static PROBABILITIES_SHORT: Params = sample_probabilities_short<T in [f16, bf16, f32]> {
        body: probabilities::run::<T, 1>, targets: Both, threads: LANES, blocks_per_sm: 16, shared_bytes: 0,
    }
    /// A thread for each row.
    pub static NAIVE: Params = sample_naive<T in [f16, bf16, f32]> {
        body: naive::run::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
