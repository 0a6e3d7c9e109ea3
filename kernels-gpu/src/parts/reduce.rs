//! Reductions across threads. Their order is fixed, so the same input gives the same bits.

use core::array;

use ferrokern_simt::math::max_or_nan;
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Shared, thread};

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

/// A token and its score.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Candidate {
    /// Never NaN.
    pub score: f32,
    pub id: u32,
}

impl Candidate {
    pub const NONE: Self = Self { score: f32::NEG_INFINITY, id: u32::MAX };

    /// The better of the two, or on a tie the first token.
    pub fn or(self, other: Self) -> Self {
        if other.score > self.score || other.score == self.score && other.id < self.id { other } else { self }
    }
}

/// Room in shared memory for two words from each warp.
pub type Partials = [[u32; LANES as usize]; 2];

/// Reductions over one warp, or over a whole block of a power of two of them. Every thread gets the same bits.
pub struct Reduce<const WARPS: u32>;

pub type WarpReduce = Reduce<1>;

impl<const WARPS: u32> Reduce<WARPS> {
    /// `combine` must give the same for its arguments in either order.
    fn reduce<const N: usize>(words: [u32; N], combine: impl Fn([u32; N], [u32; N]) -> [u32; N]) -> [u32; N] {
        const { assert!(WARPS.is_power_of_two() && WARPS <= LANES) };
        let across_lanes = |mut words: [u32; N], lanes: u32| {
            for step in 0..lanes.ilog2() {
                let other = words.map(|word| warp::shuffle_xor(f32::from_bits(word), 1 << step).to_bits());
                words = combine(words, other);
            }
            words
        };
        let words = across_lanes(words, LANES);
        if WARPS == 1 {
            return words;
        }
        let partials = Shared::<Partials>::base();
        // The last reduction may still be reading them.
        thread::sync_block();
        for i in 0..N {
            partials.get(i as u32).get(thread::index() / LANES).store(words[i]);
        }
        thread::sync_block();
        across_lanes(array::from_fn(|i| partials.get(i as u32).get(warp::lane() % WARPS).load()), WARPS)
    }

    fn floats(value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
        let on_bits =
            |[a]: [u32; 1], [b]: [u32; 1]| [combine(f32::from_bits(a), f32::from_bits(b)).to_bits()];
        f32::from_bits(Self::reduce([value.to_bits()], on_bits)[0])
    }

    /// Ignores NaN.
    pub fn max(value: f32) -> f32 {
        Self::floats(value, f32::max)
    }

    pub fn max_or_nan(value: f32) -> f32 {
        Self::floats(value, max_or_nan)
    }

    pub fn sum(value: f32) -> f32 {
        Self::floats(value, |a, b| a + b)
    }

    pub fn count(value: u32) -> u32 {
        Self::reduce([value], |[a], [b]| [a + b])[0]
    }

    pub fn highest(value: u64) -> u64 {
        let (split, join) = (
            |it: u64| [it as u32, (it >> 32) as u32],
            |[low, high]: [u32; 2]| u64::from(high) << 32 | u64::from(low),
        );
        join(Self::reduce(split(value), |a, b| split(join(a).max(join(b)))))
    }

    pub fn best(best: Candidate) -> Candidate {
        let words = |best: Candidate| [best.score.to_bits(), best.id];
        let from_words = |[score, id]: [u32; 2]| Candidate { score: f32::from_bits(score), id };
        from_words(Self::reduce(words(best), |a, b| words(from_words(a).or(from_words(b)))))
    }
}

/// The sum of `value` over the block's threads before this one, and over all of them. It takes [`Partials`].
pub fn exclusive_sum(value: u32) -> (u32, u32) {
    let (lane, own_warp, totals) = (warp::lane(), warp::index(), Shared::<Partials>::base().get(0));
    let inclusive = |value: u32| {
        (0..5).fold(value, |sum, step| {
            let earlier = warp::broadcast(sum, lane.wrapping_sub(1 << step) % LANES);
            if lane >= 1 << step { sum + earlier } else { sum }
        })
    };
    let in_warp = inclusive(value);
    // A previous call may still be reading `totals`.
    thread::sync_block();
    if lane == LANES - 1 {
        totals.get(own_warp).store(in_warp);
    }
    thread::sync_block();
    let total = if lane < thread::threads() / LANES { totals.get(lane).load() } else { 0 };
    let warps = inclusive(total);
    (warp::broadcast(warps - total, own_warp) + in_warp - value, warp::broadcast(warps, LANES - 1))
}

/// Has the whole warp visit each lane whose `flag` is set, in order.
pub fn for_flagged_lanes(flag: bool, mut visit: impl FnMut(u32)) {
    let mut lanes = warp::ballot(flag);
    while lanes != 0 {
        visit(lanes.trailing_zeros());
        lanes &= lanes - 1;
    }
}
