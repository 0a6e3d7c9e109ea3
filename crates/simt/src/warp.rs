//! What the 32 lanes of a warp do together. Every lane must make the same call.

use crate::thread;

/// Threads in a warp.
pub const LANES: u32 = 32;

/// This thread's index in its warp.
pub fn lane() -> u32 {
    thread::index() % LANES
}

/// This warp's index in its block. It goes through a shuffle, so that ptxas knows it to be warp-uniform. Every lane must
/// call it together.
pub fn index() -> u32 {
    broadcast(thread::index() / LANES, 0)
}

/// Waits for every lane, and makes their writes visible to each other.
pub fn sync() {
    backend!(asm!("bar.warp.sync -1;"), sim::warp::sync())
}

/// Hopper's `elect.sync`: true in one lane. ptxas knows that, so it keeps that lane's values in uniform registers.
pub fn elect() -> bool {
    backend!(
        {
            let chosen: u32;
            asm!("{{ .reg .pred p; elect.sync _|p, -1; selp.u32 {}, 1, 0, p; }}", out(reg32) chosen);
            chosen != 0
        },
        {
            sim::warp::sync();
            lane() == 0
        },
    )
}

/// Every lane's `flag`, as the bit of its index.
pub fn ballot(flag: bool) -> u32 {
    backend!(
        {
            let bits;
            asm!(
                "{{ .reg .pred p; setp.ne.u32 p, {1}, 0; vote.sync.ballot.b32 {0}, p, -1; }}",
                out(reg32) bits, in(reg32) u32::from(flag),
            );
            bits
        },
        sim::warp::ballot(flag),
    )
}

/// The largest `value` in the warp.
pub fn max(value: u32) -> u32 {
    backend!(
        {
            let result;
            asm!("redux.sync.max.u32 {}, {}, -1;", out(reg32) result, in(reg32) value);
            result
        },
        (0..LANES.ilog2()).fold(value, |max, step| max.max(sim::warp::shuffle(max, lane() ^ 1 << step))),
    )
}

/// The `value` of lane `source`.
pub fn broadcast(value: u32, source: u32) -> u32 {
    backend!(
        {
            let result;
            asm!("shfl.sync.idx.b32 {}, {}, {}, 31, -1;", out(reg32) result, in(reg32) value, in(reg32) source);
            result
        },
        sim::warp::shuffle(value, source % LANES),
    )
}

/// The `value` of the lane whose index differs from this one's in the bits of `mask`.
pub fn shuffle_xor(value: f32, mask: u32) -> f32 {
    backend!(
        {
            let result;
            asm!("shfl.sync.bfly.b32 {}, {}, {}, 31, -1;", out(reg32) result, in(reg32) value, in(reg32) mask);
            result
        },
        f32::from_bits(sim::warp::shuffle(value.to_bits(), lane() ^ mask)),
    )
}
