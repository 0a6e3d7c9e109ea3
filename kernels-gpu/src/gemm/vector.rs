//! The product of one row with a weight, where memory and latency are the only limits.
//!
//! A block takes eight columns of the output, and its threads share the depth, so no second kernel adds up splits.
//! It asks L2 for nothing while the previous kernel runs: on an H200 that made a decode step 2 to 6% slower.

use core::{array, mem};

use ferrokern_simt::math::fma;
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Global, Packet, Shared, thread};

use super::Problem;
use super::epilogue::Corner;
use crate::parts::fragment;
use crate::parts::packets::widen;
use crate::parts::schedule::remaining;

/// Columns of the output in a block.
pub const COLUMNS: usize = 8;
/// The most threads in a block.
pub const THREADS: u32 = 256;
pub(super) const SHARED_BYTES: u32 = THREADS / LANES * size_of::<[f32; COLUMNS]>() as u32;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// One matrix with one row. Both operands are whole, aligned packets along the depth.
    pub problem: Problem,
    /// Warps in a block. In a gated product they take the gates and the values in turn.
    pub warps: u32,
}

pub(super) fn run<T: Float>(params: &Params) {
    let Problem { a, b, depth, epilogue, .. } = &params.problem;
    let (column, gated, own_warp) =
        (thread::block() as usize * COLUMNS, u32::from(epilogue.gated), warp::index());
    let (packets, team) = ((depth / T::PER_PACKET) as u32, (params.warps >> gated) * LANES);
    let first_row =
        b.address.of::<T>().at(((own_warp & gated) as usize * epilogue.columns + column) * b.row_stride);
    let rows = remaining(column, epilogue.columns, COLUMNS as u32);
    // Lanes past the end of a row repeat its last packet, and rows past the last repeat that one.
    let places = |packet: u32| {
        let mut next = first_row.cast::<Packet<T>>().at(packet.min(packets - 1) as usize);
        array::from_fn::<_, COLUMNS, _>(|i| {
            let step = if i as u32 + 1 < rows { b.row_stride as u32 / T::PER_PACKET as u32 } else { 0 };
            let following = next.at(thread::opaque(step) as usize);
            mem::replace(&mut next, following)
        })
    };
    let load =
        |places: [Global<Packet<T>>; COLUMNS]| array::from_fn::<_, COLUMNS, _>(|i| places[i].load_streamed());
    let mut packet = (own_warp >> gated) * LANES + warp::lane();
    let first_places = places(packet);
    thread::await_previous_kernel();

    // The loads come at the end of the loop, or the assembler would start only half of them at once.
    let (mut sums, mut loaded) = ([0.0; COLUMNS], load(first_places));
    while packet < packets {
        thread::keep_rolled();
        let input = widen(a.address.of::<Packet<T>>().at(packet as usize).load());
        for i in 0..COLUMNS {
            sums[i] = (0..T::PER_PACKET).fold(sums[i], |sum, j| fma(input[j], loaded[i].get(j), sum));
        }
        packet += team;
        if packet < packets {
            loaded = load(places(packet));
        }
    }
    // Any sooner, and the waiting blocks of later kernels cost a decode step 2% on an H200.
    thread::admit_next_kernel();

    let (shares, share) = (Shared::<[f32; COLUMNS]>::base(), sum_across_lanes(sums));
    if warp::lane() < COLUMNS as u32 {
        shares.at(own_warp).get(warp::lane()).store(share);
    }
    thread::sync_block();
    if own_warp == 0 {
        let total = |half: u32| {
            let mut total = [0.0; 4];
            for warp in 0..THREADS / LANES {
                if warp < params.warps && warp & gated == half {
                    let pair: [f32; 2] = shares.at(warp).get(fragment::column(0)).cast().load();
                    [total[0], total[1]] = [total[0] + pair[0], total[1] + pair[1]];
                }
            }
            [total]
        };
        let biases = [false, epilogue.gated].map(|second| epilogue.biases::<T>(column, second));
        epilogue.finish::<T, 1>(total(0), || total(1), biases, Corner { batch: [0; 2], row: 0, column });
    }
}

/// The warp's total of sum `lane % 8`. At each step a lane hands over half of the sums that it has left.
fn sum_across_lanes(mut sums: [f32; COLUMNS]) -> f32 {
    for step in 0..3 {
        let half = (COLUMNS / 2) >> step;
        let is_upper = warp::lane() & half as u32 != 0;
        for i in 0..half {
            let [low, high] = [sums[i], sums[half + i]].map(thread::opaque);
            let (kept, given) = if is_upper { (high, low) } else { (low, high) };
            sums[i] = kept + warp::shuffle_xor(given, half as u32);
        }
    }
    let total = sums[0] + warp::shuffle_xor(sums[0], 8);
    total + warp::shuffle_xor(total, 16)
}
