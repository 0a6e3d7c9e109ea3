//! Reductions across threads. Their order is fixed, so the same input gives the same bits.

use ferrokern_simt::{Shared, thread, warp};

/// Combines `value` over each aligned group of `lanes` lanes, a power of two. More than 32 means the warp.
pub fn across_lanes(mut value: f32, lanes: u32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for step in 0..5 {
        if 1 << step < lanes {
            value = combine(value, warp::shuffle_xor(value, 1 << step));
        }
    }
    value
}

/// Room in shared memory for `N` sums from each warp.
pub type Partials<const N: usize> = [[f32; 32]; N];

/// Sums each of `values` over each aligned group of `threads` threads, a power of two.
///
/// The whole block calls this together, and passes a barrier before it uses the same `partials` again.
pub fn sum_across_threads<const N: usize>(
    values: [f32; N],
    threads: u32,
    partials: Shared<Partials<N>>,
) -> [f32; N] {
    let add = |a, b| a + b;
    let mut sums = values.map(|value| across_lanes(value, threads, add));
    if threads > warp::LANES {
        let (warp, warps) = (thread::index() / warp::LANES, threads / warp::LANES);
        for i in 0..N {
            // Every lane stores the same sum, which spares a branch.
            partials.get(i as u32).get(warp).store(sums[i]);
        }
        thread::sync_block();
        let neighbour = warp & !(warps - 1) | warp::lane() & (warps - 1);
        for i in 0..N {
            sums[i] = across_lanes(partials.get(i as u32).get(neighbour).load(), warps, add);
        }
    }
    sums
}
