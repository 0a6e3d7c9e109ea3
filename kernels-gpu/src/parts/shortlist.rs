//! The few largest logits of a row, sorted in shared memory by a block with a thread for each segment.
//!
//! The k-th largest of the segments' tops is a lower bound of the k-th largest logit, and seldom much lower. So the
//! block reads only the segments that reach it.

use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Shared, field, thread};

use super::reduce::{Partials, across_lanes, for_flagged_lanes};
use super::schedule::every;
use super::segments::{Logits, MAX_SEGMENTS, segment_of};

/// Sorting compares every pair, which for more than this would take longer than reading the segments again.
const CAPACITY: u32 = 256;
/// The threads that find one logit's place in the order.
const TEAM: u32 = MAX_SEGMENTS / CAPACITY;
/// The leading bits of the bound that are searched. The rest would spare only a few entries.
const BOUND_BITS: u32 = 16;

/// The shared memory of a block that reduces and keeps a shortlist.
#[repr(C)]
pub struct Storage {
    partials: Partials,
    found: [u64; CAPACITY as usize],
    sorted: [u64; CAPACITY as usize],
    len: u32,
}

macro_rules! stored {
    ($name:ident) => {
        field!(Shared::base() => Storage, $name)
    };
}

/// A number that is higher for a larger logit, and among equal ones for the first. NaN is the largest. None is 0
/// or `u64::MAX`.
pub fn rank(logit: f32, id: u32) -> u64 {
    // Adding zero makes -0 equal to 0.
    let bits = if logit.is_nan() { 0x7fc0_0000 } else { (logit + 0.0).to_bits() };
    u64::from(if bits >> 31 == 1 { !bits } else { bits | 1 << 31 }) << 32 | u64::from(!id)
}

pub fn logit_of(rank: u64) -> f32 {
    let key = (rank >> 32) as u32;
    f32::from_bits(if key >> 31 == 1 { key << 1 >> 1 } else { !key })
}

pub fn id_of(rank: u64) -> u32 {
    !(rank as u32)
}

/// The [`rank`] of the shortlist's logit at `place`, counted from the largest.
pub fn at(place: u32) -> u64 {
    stored!(sorted).get(place).load()
}

/// Lists at least the `wanted` largest logits with all that tie with them, or all above -∞ if those are fewer. Returns
/// their number, or 0 if they do not fit. `top` is that of this thread's segment, and the row has no NaN.
pub fn gather<T: Float>(logits: &Logits<T>, top: f32, wanted: u32) -> u32 {
    if wanted > CAPACITY {
        return 0;
    }
    if thread::index() == 0 {
        stored!(len).store(0);
    }
    let bound = lower_bound(top, wanted);
    if thread::sync_and_count(top >= bound) > CAPACITY {
        return 0;
    }
    for_flagged_lanes(top >= bound, |lane| {
        logits.fold(segment_of::<LANES>(lane), (), |(), logit, id| {
            if logit >= bound {
                // The atomic decides only where the logit waits to be sorted.
                let place = stored!(len).fetch_add(1);
                if place < CAPACITY {
                    stored!(found).get(place).store(rank(logit, id));
                }
            }
        });
    });
    thread::sync_block();
    let found = warp::broadcast(stored!(len).load(), 0);
    let len = if found <= CAPACITY { found } else { 0 };
    sort(len);
    len
}

/// A number above -∞ that at least `wanted` of the threads' `top`s reach, or else the lowest finite one.
fn lower_bound(top: f32, wanted: u32) -> f32 {
    let own = if top > f32::NEG_INFINITY { (rank(top, 0) >> 32) as u32 } else { 0 };
    let mut key = 0;
    for bit in (thread::opaque(32 - BOUND_BITS)..32).rev() {
        thread::keep_rolled();
        if thread::sync_and_count(own >= key | 1 << bit) >= wanted {
            key |= 1 << bit;
        }
    }
    logit_of(u64::from(key) << 32).max(f32::MIN)
}

/// Moves each entry to its place, which is the number of higher ones.
fn sort(len: u32) {
    let (entry, member) = (thread::index() / TEAM, thread::index() % TEAM);
    let (own, others) = if entry < len { (stored!(found).get(entry).load(), len) } else { (0, 0) };
    let higher = every(member as usize, TEAM as usize, others as usize)
        .fold(0.0, |count, other| count + f32::from(stored!(found).get(other as u32).load() > own));
    let place = across_lanes(higher, TEAM, |a, b| a + b) as u32;
    if entry < len && member == 0 {
        stored!(sorted).get(place).store(own);
    }
    thread::sync_block();
}
