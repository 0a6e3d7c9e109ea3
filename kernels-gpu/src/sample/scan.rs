//! The one pass over every logit, which even a single row spreads across the SMs.

use ferrokern_simt::{Float, thread, warp};

use super::Params;
use super::reduce::WarpReduce;
use super::row::{Candidate, Row};
use crate::parts::schedule::block_items;

/// Warps in a block. Small blocks give one row of 128,256 logits to nearly every SM.
pub const SCAN_WARPS: u32 = 4;

/// What a segment holds, before any filter. Weights and scores are measured against its own `top`.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Summary {
    pub(super) top: f32,
    /// The sum of the weights, if top-p applies to the whole row.
    /// Its sign bit says that the segment has a NaN.
    mass: f32,
    /// The segment's winner. It is not computed under top-k, which would rule out nearly every segment's.
    pub(super) best: Candidate,
}

impl Summary {
    /// A segment past the last, which reaches no threshold.
    pub(super) const ABSENT: Self = Self { top: f32::NAN, mass: 0.0, best: Candidate::NONE };

    pub(super) fn mass(&self) -> f32 {
        self.mass.abs()
    }

    pub(super) fn has_nan(&self) -> bool {
        self.mass.is_sign_negative()
    }
}

pub(super) fn run<T: Float>(params: &Params) {
    thread::await_inputs();
    let items = params.rows * params.segments.value();
    for block in block_items(items.div_ceil(SCAN_WARPS as usize)) {
        let item = block * SCAN_WARPS as usize + warp::index() as usize;
        if item < items {
            let (row, segment) = params.segments.div_rem(item);
            if params.settings.is_idle(params.first_row + row) {
                continue;
            }
            let summary = summarize(&Row::<T>::new(params, params.first_row + row, false), segment as u32);
            if warp::lane() == 0 {
                params.summaries.of().at(item).store(summary);
            }
        }
    }
}

fn summarize<T: Float>(row: &Row<T>, segment: u32) -> Summary {
    const ALL: f32 = f32::NEG_INFINITY;
    let mut top = WarpReduce::max_or_nan(row.largest(segment));
    let has_nan = top.is_nan();
    if has_nan {
        thread::keep_branch();
        top = WarpReduce::max(row.fold(segment, ALL, ALL, f32::max));
    }
    let mut summary = Summary { top, ..Summary::ABSENT };
    if row.rule.top_k == 0 {
        summary.best = row.gumbel_argmax(segment, top, ALL);
        if row.rule.top_p < 1.0 {
            summary.mass =
                WarpReduce::sum(row.fold(segment, ALL, 0.0, |sum, x| sum + row.rule.weight(x, top)));
        }
    }
    Summary { mass: summary.mass.copysign(if has_nan { -1.0 } else { 1.0 }), ..summary }
}
