//! The online softmax of a warp tile of 16 queries. Each lane keeps the state of two rows.

use core::array;
use core::f32::consts::{LN_2, LOG2_E};

use ferrokern_simt::math::{exp2, fma, reciprocal};
use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::{Float, ScalarKind, thread, warp};

use super::products::WarpTiles;
use crate::parts::fragment;
use crate::parts::functions::ln;
use crate::parts::reduce::across_lanes;

/// The lanes that share a row of a warp tile.
pub const ROW_LANES: u32 = 4;

/// The exponent is one FMA, `score · scale - max · scale`, which keeps the rounding error of the second product.
/// Below this bound that error is at most 2^-14, too little for 16-bit weights to show. Above it the max is
/// subtracted first. Always doing so costs the Hopper kernel 4%.
const LARGEST_FOLDED_EXPONENT: f32 = 1024.0;

/// With 16-bit weights, the max is updated only once a weight would pass 2 to this power. So the output is seldom
/// rescaled.
const LARGEST_LAG: u32 = 8;

/// Weights are divided by 2 to this power. `bf16` values have the range of the `f32` accumulator, so their weights
/// must stay at most 1 while the max lags. `f16` values cannot overflow it, and smaller `f16` weights would lose
/// digits.
const fn headroom<T: Float>() -> u32 {
    if matches!(T::KIND, ScalarKind::Bf16) { LARGEST_LAG } else { 0 }
}

pub struct Softmax {
    /// The largest score so far, or an earlier one within [`LARGEST_LAG`]. It starts finite, so that a row with no
    /// key yet gives zeros, not NaN.
    max: [f32; 2],
    /// This lane's part of the weights' sum.
    sum: [f32; 2],
}

impl Softmax {
    pub const NEW: Self = Self { max: [f32::MIN; 2], sum: [0.0; 2] };

    /// Updates the row max and rescales the row sum. Returns the output's rescale factor.
    pub fn update_max<T: Float>(&mut self, scores: &[AccFragment], scale_log2: f32) -> [f32; 2] {
        let own = own_max(scores);
        let lags = |half| self.may_lag::<T>(half, own[half], scale_log2);
        // Sparing most steps the shuffles gains 4% with heads of 64 on an H200.
        if size_of::<T>() == 2 && warp::ballot(!(lags(0) & lags(1))) == 0 {
            return [1.0; 2];
        }
        thread::keep_branch();
        self.raise_max::<T>(own, scale_log2)
    }

    /// The same, given this lane's `own` largest scores.
    fn raise_max<T: Float>(&mut self, own: [f32; 2], scale_log2: f32) -> [f32; 2] {
        let max = [0, 1].map(|half| {
            let largest = across_lanes(own[half], ROW_LANES, f32::max).max(self.max[half]);
            if self.may_lag::<T>(half, largest, scale_log2) { self.max[half] } else { largest }
        });
        let correction = [0, 1].map(|half| exp2((self.max[half] - max[half]) * scale_log2));
        *self = Self { max, sum: [0, 1].map(|half| self.sum[half] * correction[half]) };
        correction
    }

    fn may_lag<T: Float>(&self, half: usize, score: f32, scale_log2: f32) -> bool {
        size_of::<T>() == 2 && (score - self.max[half]) * scale_log2 <= LARGEST_LAG as f32
    }

    /// What each row adds to its scaled scores, unless that is above [`LARGEST_FOLDED_EXPONENT`].
    fn folded_offsets<T: Float>(&self, scale_log2: f32) -> [f32; 2] {
        let at_max = 0.0 - headroom::<T>() as f32;
        self.max.map(|max| if at_max == 0.0 { -max * scale_log2 } else { fma(max, -scale_log2, at_max) })
    }

    /// The same for any max, which it may first subtract from `scores`.
    fn offsets<T: Float>(&self, scores: &mut [AccFragment], scale_log2: f32) -> [f32; 2] {
        let offsets = self.folded_offsets::<T>(scale_log2);
        if size_of::<T>() == 2 && !is_large(offsets[0].abs().max(offsets[1].abs())) {
            return offsets;
        }
        thread::keep_branch();
        // Each row decides for itself, so that its bits do not depend on its neighbour.
        let subtracts = offsets.map(|offset| size_of::<T>() == 4 || is_large(offset));
        let subtracted = [0, 1].map(|half| if subtracts[half] { self.max[half] } else { 0.0 });
        for_each(scores, |score, half| *score -= subtracted[half]);
        [0, 1].map(|half| if subtracts[half] { 0.0 - headroom::<T>() as f32 } else { offsets[half] })
    }

    /// Returns (score − row max) · `scale_log2`, less the [`headroom`], for `exp2`. May overwrite `scores`.
    pub fn exponents<T: Float, const N: usize>(
        &self,
        scores: &mut [AccFragment; N],
        scale_log2: f32,
    ) -> [AccFragment; N] {
        let offsets = self.offsets::<T>(scores, scale_log2);
        array::from_fn(|tile| array::from_fn(|i| fma(scores[tile][i], scale_log2, offsets[i / 2])))
    }

    /// Turns exponents into weights in place, and adds those to the row sum.
    pub fn exp2_and_sum(&mut self, exponents: &mut [AccFragment]) {
        for_each(exponents, |exponent, half| {
            *exponent = exp2(*exponent);
            self.sum[half] += *exponent;
        });
    }

    /// [`exp2_and_sum`](Self::exp2_and_sum) for the upper or the lower row alone.
    pub fn exp2_and_sum_row(&mut self, exponents: &mut [AccFragment], row: usize) {
        for_each(exponents, |exponent, half| {
            if half == row {
                *exponent = exp2(*exponent);
                self.sum[half] += *exponent;
            }
        });
    }

    /// Each row's max, and the sum of its weights, which the [`headroom`] has scaled down.
    pub fn totals(&self) -> [[f32; 2]; 2] {
        [0, 1].map(|half| [self.max[half], across_lanes(self.sum[half], ROW_LANES, |a, b| a + b)])
    }

    /// What the finished output must be multiplied by: zero for a query that saw no key.
    pub fn normalizers(&self) -> [f32; 2] {
        self.sum.map(|sum| normalizer(across_lanes(sum, ROW_LANES, |a, b| a + b)))
    }
}

fn is_large(offset: f32) -> bool {
    offset.abs() > LARGEST_FOLDED_EXPONENT
}

/// The largest of this lane's scores in each row.
fn own_max(scores: &[AccFragment]) -> [f32; 2] {
    // Four independent chains of `max`, since two would stall on their own results.
    let own = (1..scores.len()).fold(scores[0], |max, tile| array::from_fn(|i| max[i].max(scores[tile][i])));
    [own[0].max(own[1]), own[2].max(own[3])]
}

/// Turns the scores of a warp's tiles into weights, and rescales their `output` to match.
///
/// In most steps no row's max moves. One vote finds that out, and spares the shuffles and the branches of each row.
pub fn update<T: Float, const S: usize, const N: usize, const D: usize>(
    softmax: &mut [Softmax; S],
    scores: &mut WarpTiles<S, N>,
    output: &mut WarpTiles<S, D>,
    scale_log2: f32,
) {
    let mut offsets: [_; S] = array::from_fn(|tile| softmax[tile].folded_offsets::<T>(scale_log2));
    let is_steady = (0..S).fold(true, |is_steady, tile| {
        let own = own_max(&scores[tile]);
        let holds =
            |half| softmax[tile].may_lag::<T>(half, own[half], scale_log2) & !is_large(offsets[tile][half]);
        is_steady & holds(0) & holds(1)
    });
    if size_of::<T>() == 4 || warp::ballot(!is_steady) != 0 {
        thread::keep_branch();
        for tile in 0..S {
            rescale(&mut output[tile], softmax[tile].raise_max::<T>(own_max(&scores[tile]), scale_log2));
            offsets[tile] = softmax[tile].offsets::<T>(&mut scores[tile], scale_log2);
        }
    }
    for tile in 0..S {
        for_each(&mut scores[tile], |score, half| *score = fma(*score, scale_log2, offsets[tile][half]));
        softmax[tile].exp2_and_sum(&mut scores[tile]);
    }
}

/// `ln Σ exp(score)` from a row's [`totals`](Softmax::totals): -∞ for a query that saw no key.
pub fn log_sum_exp<T: Float>([max, total]: [f32; 2], scale_log2: f32) -> f32 {
    let total = total * (1 << headroom::<T>()) as f32;
    if total == 0.0 { f32::NEG_INFINITY } else { fma(max, scale_log2 * LN_2, ln(total)) }
}

/// What a sink of `logit` adds to the sum of a row's weights, given the row's `max`.
pub fn sink_weight<T: Float>(logit: f32, max: f32, scale_log2: f32) -> f32 {
    exp2(fma(-max, scale_log2, logit * LOG2_E) - headroom::<T>() as f32)
}

/// What a sum of weighted values must be multiplied by: zero if there was no weight.
pub fn normalizer(total: f32) -> f32 {
    if total == 0.0 { 0.0 } else { reciprocal(total) }
}

/// Visits each of this lane's elements of a warp tile, with 0 for its upper row or 1 for its lower.
pub fn for_each(warp_tile: &mut [AccFragment], mut visit: impl FnMut(&mut f32, usize)) {
    for tile in 0..warp_tile.len() {
        for i in 0..4 {
            visit(&mut warp_tile[tile][i], i / 2);
        }
    }
}

pub fn rescale(output: &mut [AccFragment], factors: [f32; 2]) {
    if factors[0] != 1.0 || factors[1] != 1.0 {
        thread::keep_branch();
        for_each(output, |sum, half| *sum *= factors[half]);
    }
}

/// Like [`rescale`], but a query that saw no key gets zeros even where a masked value was not finite.
pub fn normalize(output: &mut [AccFragment], normalizers: [f32; 2]) {
    for_each(output, |sum, half| {
        *sum = if normalizers[half] == 0.0 { 0.0 } else { *sum * normalizers[half] }
    });
}

/// Hides all but the first `visible` scores of this lane's two rows.
pub fn mask(scores: &mut [AccFragment], visible: [u32; 2]) {
    hide(scores, visible, |column, limit| column >= limit);
}

/// Hides the first `hidden` scores of this lane's two rows.
pub fn mask_first(scores: &mut [AccFragment], hidden: [u32; 2]) {
    hide(scores, hidden, |column, limit| column < limit);
}

fn hide(scores: &mut [AccFragment], limits: [u32; 2], is_hidden: impl Fn(i32, i32) -> bool) {
    thread::keep_branch();
    let limits = limits.map(|limit| limit as i32 - fragment::column(0) as i32);
    for tile in 0..scores.len() {
        for i in 0..4 {
            if is_hidden((8 * tile + i % 2) as i32, limits[i / 2]) {
                scores[tile][i] = f32::NEG_INFINITY;
            }
        }
    }
}
