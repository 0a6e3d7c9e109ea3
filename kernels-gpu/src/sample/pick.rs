//! Picks a row's token. Each thread holds the summary of one segment, and its warp reads that segment again only if
//! its largest logit reaches the threshold. Under top-k, each thread takes a token of the [`shortlist`] instead, if
//! that fits.

use core::cmp::Ordering;

use ferrokern_simt::{Float, thread, warp};

use super::Params;
use super::row::{Row, highest_threshold};
use super::scan::Summary;
use super::settings::Culprit;
use crate::parts::reduce::{Candidate, Reduce, for_flagged_lanes};
use crate::parts::segments::segment_of;
use crate::parts::shortlist::{self, id_of, logit_of};
use crate::top_k;

/// The grid has a block for each row: a loop over rows would not fit the registers of so large a block.
pub fn run<T: Float, const WARPS: u32>(params: &Params) {
    thread::await_inputs();
    let (row, is_first) = (params.segments.block_row(), thread::index() == 0);
    if params.settings.active.is_idle(row) {
        if is_first {
            params.ids.of().at(row).store(0u32);
        }
        return;
    }
    let mut picker = Picker::<T, WARPS>::new(params, row, is_first);
    // Every thread has now read the offset.
    warp::sync();
    if is_first {
        params.settings.advance(row, &picker.row.rule);
    }
    let id = picker.pick();
    if is_first {
        params.ids.of().at(picker.row.logits.row(id)).store(id);
    }
    if params.ranks() {
        top_k::rank_row::<T, WARPS>(&params.ranking, picker.row.logits.row(id), picker.listed);
    }
}

/// A thread's view of its block's row. The whole block calls each method.
pub(super) struct Picker<'a, T, const WARPS: u32> {
    pub row: Row<'a, T>,
    /// The largest logit of the row.
    pub top: f32,
    mine: Summary,
    /// The length of the shortlist. Unless it is zero, `mine` stands for one token of that, or for none.
    listed: u32,
}

impl<'a, T: Float, const WARPS: u32> Picker<'a, T, WARPS> {
    /// One thread `reports` the row's bad settings or logits.
    pub fn new(params: &'a Params, row: usize, reports: bool) -> Self {
        let mine = params.segments.own_summary::<_, WARPS>(Summary::ABSENT);
        let logits = Row::new(params, row, reports);
        // This reduction also propagates any segment's NaN, so that a good row needs no second one.
        let top = Reduce::<WARPS>::max_or_nan(if mine.has_nan() {
            f32::NAN
        } else {
            mine.top.max(f32::NEG_INFINITY)
        });
        let mut picker = Self { row: logits, top, mine, listed: 0 };
        if !top.is_finite() {
            thread::keep_branch();
            picker.top = Reduce::<WARPS>::max(mine.top);
            if (top != f32::INFINITY || !picker.has_a_finite_logit()) && reports {
                params.settings.faults.report(Culprit::Logits, row, top.to_bits());
            }
        } else if WARPS > 1 && picker.row.rule.top_k > 0 {
            picker.take_shortlist(params);
        }
        picker
    }

    fn take_shortlist(&mut self, params: &Params) {
        self.listed = shortlist::gather(&self.row.logits, self.mine.top, self.row.rule.top_k);
        // The summary is loaded again, so that it holds no registers meanwhile.
        self.mine = if self.listed > 0 {
            Summary::ABSENT
        } else {
            params.segments.own_summary::<_, WARPS>(Summary::ABSENT)
        };
        if thread::index() < self.listed {
            let rank = shortlist::at(thread::index());
            self.mine.top = logit_of(rank);
            self.mine.best = Candidate { score: self.row.noise(id_of(rank)), id: id_of(rank) };
        }
    }

    /// The first of the row's largest logits.
    pub fn argmax(&self) -> u32 {
        let own = Candidate { score: self.mine.top, id: segment_of::<WARPS>(warp::lane()) };
        self.row.argmax(Reduce::<WARPS>::best(if own.score >= self.top { own } else { Candidate::NONE }).id)
    }

    /// The least logit that top-k keeps, and the mass that top-p keeps of those, if it applies.
    pub fn top_k_and_nucleus(&self) -> (f32, f32) {
        let rule = self.row.rule;
        let threshold = if rule.top_k > 0 { self.top_k_threshold() } else { f32::NEG_INFINITY };
        let mut nucleus = 0.0;
        if rule.top_p < 1.0 {
            let share = if self.mine.mass() > 0.0 {
                self.mine.mass() * rule.weight(self.mine.top, self.top)
            } else {
                0.0
            };
            nucleus =
                rule.top_p * if rule.top_k > 0 { self.mass(threshold) } else { Reduce::<WARPS>::sum(share) };
        }
        (threshold, nucleus)
    }

    fn pick(&mut self) -> u32 {
        if self.row.rule.is_greedy() {
            return self.argmax();
        }
        let (rule, (mut threshold, nucleus)) = (self.row.rule, self.top_k_and_nucleus());
        threshold = threshold.max(rule.min_p_threshold(self.top));
        // Top-p is rejection sampling. A winner outside the nucleus rules out all tokens that are no likelier, and
        // the argmax is taken again without them. That takes 1 + ln(1 / p) rounds on average.
        loop {
            let winner = self.gumbel_argmax(threshold);
            if rule.top_p == 1.0 {
                return winner;
            }
            let logit = self.row.logit(winner);
            threshold = logit.next_up();
            if logit == self.top || self.mass(threshold) < nucleus {
                return winner;
            }
        }
    }

    /// Folds this thread's share of the row's logits that reach `threshold`.
    fn fold<V: Copy>(&self, threshold: f32, mut total: V, add: impl Fn(V, f32) -> V) -> V {
        for_flagged_lanes(self.mine.top >= threshold, |lane| {
            total = self.row.fold(segment_of::<WARPS>(lane), threshold, total, &add);
        });
        total
    }

    /// The shuffle makes ptxas compute this logit's weight in each round of top-p, where it would keep it in a register.
    fn own_top(&self) -> f32 {
        f32::from_bits(warp::broadcast(self.mine.top.to_bits(), warp::lane()))
    }

    fn has_a_finite_logit(&self) -> bool {
        Reduce::<WARPS>::count(self.fold(f32::MIN, 0, |any, logit| any | u32::from(logit < f32::INFINITY)))
            > 0
    }

    /// The weight of the logits that reach `threshold`.
    pub fn mass(&self, threshold: f32) -> f32 {
        if self.listed > 0 {
            return self.mass_of_tops(threshold);
        }
        Reduce::<WARPS>::sum(
            self.fold(threshold, 0.0, |sum, logit| sum + self.row.rule.weight(logit, self.top)),
        )
    }

    /// A lower bound of [`mass`](Self::mass) that reads no logit: it counts only each segment's largest.
    pub fn mass_of_tops(&self, threshold: f32) -> f32 {
        let top = self.own_top();
        Reduce::<WARPS>::sum(if top >= threshold { self.row.rule.weight(top, self.top) } else { 0.0 })
    }

    fn top_k_threshold(&self) -> f32 {
        let k = self.row.rule.top_k;
        if self.listed > 0 {
            return logit_of(shortlist::at(k.min(self.listed) - 1));
        }
        highest_threshold::<T>(self.top, |threshold| {
            if Reduce::<WARPS>::count(u32::from(self.mine.top >= threshold)) > k {
                return Ordering::Greater;
            }
            Reduce::<WARPS>::count(self.fold(threshold, 0, |count, _| count + 1)).cmp(&k)
        })
    }

    /// The winner among the logits that reach `threshold`, which must not be lower than in the previous call.
    fn gumbel_argmax(&mut self, threshold: f32) -> u32 {
        let Summary { top, best, .. } = self.mine;
        if self.listed == 0 && (self.row.rule.top_k > 0 || threshold > f32::NEG_INFINITY) {
            let is_stale =
                top >= threshold && (best.id == Candidate::NONE.id || self.row.logit(best.id) < threshold);
            for_flagged_lanes(is_stale, |lane| {
                let top = f32::from_bits(warp::broadcast(top.to_bits(), lane));
                let best = self.row.gumbel_argmax(segment_of::<WARPS>(lane), top, threshold);
                if lane == warp::lane() {
                    self.mine.best = best;
                }
            });
        }
        let (Candidate { score, id }, top) = (self.mine.best, self.own_top());
        let candidate = Candidate { score: score + self.row.rule.log_weight(top, self.top), id };
        Reduce::<WARPS>::best(if top >= threshold { candidate } else { Candidate::NONE }).id
    }
}
