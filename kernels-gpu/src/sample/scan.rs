//! The one pass over every logit, which even a single row spreads across the SMs.

use ferrokern_simt::{Float, thread};

use super::Params;
use super::row::Row;
use crate::parts::reduce::{Candidate, WarpReduce};
use crate::parts::segments::store_summary;
use crate::top_k;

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
    params.segments.scan(|index, segment, item| {
        if params.settings.active.is_idle(index) {
            return;
        }
        let row = Row::<T>::new(params, index, false);
        let top = row.logits.largest(segment);
        if params.top_k_summaries.is_some() {
            store_summary(params.top_k_summaries, item, top_k::Summary::new(&row.logits, segment, top, true));
        }
        store_summary(params.segments.summaries, item, summarize(&row, segment, top));
    });
}

fn summarize<T: Float>(row: &Row<T>, segment: u32, mut top: f32) -> Summary {
    const ALL: f32 = f32::NEG_INFINITY;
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
