//! Reductions across threads. Their order is fixed, so the same input gives the same bits.

use ferrokern_simt::warp;

/// Combines `value` over each aligned group of `lanes` lanes, a power of two. More than 32 means the warp.
pub fn across_lanes(mut value: f32, lanes: u32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for step in 0..5 {
        if 1 << step < lanes {
            value = combine(value, warp::shuffle_xor(value, 1 << step));
        }
    }
    value
}

/// Kahan summation. Terms with few digits round the same way again and again, so a plain sum drifts in a long row.
pub fn compensated_sum(terms: impl Iterator<Item = f32>) -> f32 {
    let add = |(total, excess): (f32, f32), term: f32| {
        let next = total + (term - excess);
        (next, if next.is_finite() { (next - total) - (term - excess) } else { 0.0 })
    };
    terms.fold((0.0, 0.0), add).0
}
