//! The one pass over every logit, which even a single row spreads across the SMs.

use ferrokern_simt::{Float, thread, warp};

use super::Params;
use super::row::Row;
use crate::parts::reduce::{Candidate, WarpReduce};
use crate::parts::segments::TEAM_LANES;
use crate::top_k;

/// What a segment holds, before any filter. Weights and scores are measured against its own `top`.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Summary {
    pub(super) top: f32,
    /// The sum of the weights, if top-p applies to the whole row.
    /// Its sign bit says that the segment has a NaN.
    mass: f32,
    /// The segment's winner. It is not computed under top-k or for a greedy row, which need those of few segments.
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
    params.segments.scan(|index, run| {
        if params.settings.active.is_idle(index) {
            return;
        }
        let totals = params.segments.row::<T>(index).totals(run.clone(), params.ranks());
        if params.ranks() {
            params.ranking.segments.store_summaries(index, run.clone(), top_k::Summary::from(totals));
        }
        let row = Row::<T>::new(params, index, false);
        let mut summary =
            Summary { top: totals.top, mass: if totals.has_nan { -0.0 } else { 0.0 }, ..Summary::ABSENT };
        if row.rule.top_k == 0 && !row.rule.is_greedy() {
            for segment in run.clone() {
                thread::keep_rolled();
                let team = segment - run.start;
                let top = f32::from_bits(warp::broadcast(summary.top.to_bits(), team * TEAM_LANES));
                let (best, mass) = winner_and_mass(&row, segment, top);
                if warp::lane() == team * TEAM_LANES {
                    (summary.best, summary.mass) = (best, mass.copysign(summary.mass));
                }
            }
        }
        params.segments.store_summaries(index, run, summary);
    });
}

fn winner_and_mass<T: Float>(row: &Row<T>, segment: u32, top: f32) -> (Candidate, f32) {
    const ALL: f32 = f32::NEG_INFINITY;
    let best = row.gumbel_argmax(segment, top, ALL);
    let mass =
        || WarpReduce::sum(row.fold(segment, ALL, 0.0, |sum, logit| sum + row.rule.weight(logit, top)));
    (best, if row.rule.top_p < 1.0 { mass() } else { 0.0 })
}
