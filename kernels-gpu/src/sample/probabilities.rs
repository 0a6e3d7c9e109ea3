//! Writes the distribution that a row's token is drawn from. A block finds the least logit that the filters keep, as
//! [`pick`](super::pick) does, except that top-p needs a binary search too.

use core::array;
use core::cmp::Ordering;

use ferrokern_simt::math::reciprocal;
use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Float, Vector, thread};

use super::Params;
use super::pick::Picker;
use super::row::highest_threshold;
use crate::parts::segments::segment_of;
use crate::parts::vectors;

/// The grid has a block for each row.
pub fn run<T: Float, const WARPS: u32>(params: &Params) {
    thread::await_inputs();
    let row = params.segments.block_row();
    if params.settings.active.is_idle(row) {
        return write::<T, WARPS>(params, row, |_, _| 0.0);
    }
    // The kernel that picks the token reports what is bad.
    let picker = Picker::<T, WARPS>::new(params, row, false);
    let (rule, top) = (picker.row.rule, picker.top);
    if rule.is_greedy() {
        let winner = picker.argmax();
        return write::<T, WARPS>(params, row, |_, id| f32::from(id == winner));
    }
    let (mut threshold, nucleus) = picker.top_k_and_nucleus();
    if rule.top_p < 1.0 {
        threshold = threshold.max(top_p_threshold(&picker, threshold, nucleus));
    }
    threshold = threshold.max(rule.min_p_threshold(top));
    let scale = reciprocal(picker.mass(threshold));
    write::<T, WARPS>(
        params,
        row,
        |logit, _| if logit >= threshold { rule.weight(logit, top) * scale } else { 0.0 },
    );
}

/// The highest threshold that keeps a mass of `nucleus`, which `floor` does.
fn top_p_threshold<T: Float, const WARPS: u32>(picker: &Picker<T, WARPS>, floor: f32, nucleus: f32) -> f32 {
    highest_threshold::<T>(picker.top, |threshold| {
        // The segments' largest logits alone settle most low thresholds, which would read the whole row.
        let is_enough = threshold <= floor
            || picker.mass_of_tops(threshold) >= nucleus
            || picker.mass(threshold) >= nucleus;
        if is_enough { Ordering::Greater } else { Ordering::Less }
    })
}

/// Stores the `probability` of each logit and its id.
#[inline(always)]
fn write<T: Float, const WARPS: u32>(params: &Params, row: usize, probability: impl Fn(f32, u32) -> f32) {
    let (logits, target) = (params.segments.row::<T>(row), params.probabilities(row));
    for lane in 0..thread::opaque(LANES) {
        thread::keep_rolled();
        let segment = segment_of::<WARPS>(lane);
        if segment as usize >= params.segments.per_row.value() {
            break;
        }
        logits.for_each(segment, |first, count, vector| {
            for start in (0..T::PER_VECTOR / 4).map(|quad| 4 * quad) {
                let of = |i: usize| probability(vector.get(i).max(f32::NEG_INFINITY), first + i as u32);
                let values = Vector::from_words(array::from_fn(|i| of(start + i).to_bits()));
                let count = count.saturating_sub(start as u32).min(4);
                let vectorized = count == 4 && target.address().is_multiple_of(16);
                vectors::store(target.at(first as usize + start), values, count, vectorized);
            }
        });
    }
}
