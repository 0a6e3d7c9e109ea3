//! From floats to 8-bit codes and back, and the scales that fit each row into its codes.

use core::array;

use ferrokern_simt::math::max_or_nan;
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Code, Float, Packet, Shared, bf16, e4m3, f16, kernels, thread};

use crate::parts::packets;
use crate::parts::reduce::across_lanes;
use crate::parts::rows::{RowSpace, Rows, Scales};
use crate::parts::schedule::{NAIVE_THREADS, admit_and_await, block_items, every, remaining, thread_items};
use crate::parts::sweep::{Piece, Sweep, THREADS};

/// Pieces that a thread has in flight. One of codes takes several packets of floats.
pub const QUANTIZE_PIECES: usize = 1;
/// The same, from codes.
pub const DEQUANTIZE_PIECES: usize = 2;
/// The most threads that search a row.
pub const SEARCH_THREADS: u32 = 256;
/// Packets that each of them has in flight.
pub const SEARCH_PACKETS: usize = 4;

/// The parameters of the conversions.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub sweep: Sweep,
    pub input: Rows,
    pub scales: Scales,
}

/// The parameters of the search for each row's scale.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct SearchParams {
    pub input: Rows,
    pub space: RowSpace,
    pub columns: usize,
    pub scales: Scales,
    pub largest_code: f32,
    /// Of a block.
    pub threads: u32,
    /// Whether every row is whole, aligned packets.
    pub wide: bool,
}

/// What a value is multiplied by. It is finite, so that zero stays zero under any scale.
pub(crate) fn inverse(scale: f32) -> f32 {
    (1.0 / scale).clamp(f32::MIN, f32::MAX)
}

/// The scale that makes the `largest` magnitude of a row the largest code.
pub(crate) fn fitted_scale(largest: f32, largest_code: f32) -> f32 {
    max_or_nan(largest / largest_code, f32::MIN_POSITIVE)
}

impl Params {
    fn scale(&self, piece: Piece) -> f32 {
        // An empty piece may lie past the last row.
        if piece.count > 0 { self.scales.at(piece.row).load() } else { 1.0 }
    }
}

fn quantize<T: Float, Q: Code>(params: &Params) {
    let start = |piece: Piece| {
        let row = params.input.row::<T>(piece.index);
        let part = |i: usize| (i < size_of::<T>()).then(|| piece.skip((i * T::PER_PACKET) as u32).fetch(row));
        (array::from_fn::<_, 4, _>(part), params.scale(piece))
    };
    params.sweep.run_any::<Q, _, QUANTIZE_PIECES>(start, |_, (parts, scale)| {
        let packets: [_; 4] = array::from_fn(|i| parts[i].map_or(Packet::ZERO, |part| part.packet()));
        let factor = inverse(scale);
        Packet::from_fn(|i| packets[i / T::PER_PACKET].get(i % T::PER_PACKET) * factor)
    });
}

fn dequantize<Q: Code, T: Float>(params: &Params) {
    // A plain sweep reads at least half a packet, which is more codes than a packet of `f32` takes.
    let start = |piece: Piece| (piece.fetch(params.input.row::<Q>(piece.index)), params.scale(piece));
    let plain = size_of::<T>() == 2 && params.sweep.plain;
    let run = |plain| {
        params.sweep.run::<T, _, DEQUANTIZE_PIECES>(plain, start, |_, (fetch, scale)| {
            let codes = fetch.packet();
            Packet::from_fn(|i| codes.get(i) * scale)
        })
    };
    if plain { run(true) } else { run(false) }
}

fn naive<In: Float, Out: Float>(Params { sweep, input, scales }: &Params) {
    sweep.run_naive(|row, index, column| {
        let scale = scales.at(row).load();
        let factor = if size_of::<Out>() == 1 { inverse(scale) } else { scale };
        Out::from_f32(input.row::<In>(index).at(column).load().to_f32() * factor)
    });
}

impl SearchParams {
    fn store(&self, row: usize, largest: f32) {
        self.scales.at(row).store(fitted_scale(largest, self.largest_code));
    }
}

fn search<T: Float>(params: &SearchParams) {
    admit_and_await();
    let (shared, pass) = (Shared::<f32>::base(), params.threads as usize * T::PER_PACKET);
    for row in block_items(params.space.count) {
        let (start, mut largest) = (params.input.row::<T>(params.space.index(row)), 0.0);
        for first in every(thread::index() as usize * T::PER_PACKET, SEARCH_PACKETS * pass, params.columns) {
            let loaded: [_; SEARCH_PACKETS] = array::from_fn(|i| {
                let column = first + i * pass;
                let count = remaining(column, params.columns, T::PER_PACKET as u32);
                packets::load(start.at(column), count, params.wide)
            });
            for i in 0..SEARCH_PACKETS * T::PER_PACKET {
                largest = max_or_nan(largest, loaded[i / T::PER_PACKET].get(i % T::PER_PACKET).abs());
            }
        }
        let largest = across_lanes(largest, LANES, max_or_nan);
        if warp::lane() == 0 {
            shared.at(thread::index() / LANES).store(largest);
        }
        thread::sync_block();
        if thread::index() == 0 {
            let of_warps = (0..params.threads / LANES).map(|warp| shared.at(warp).load());
            params.store(row, of_warps.fold(0.0, max_or_nan));
        }
        thread::sync_block();
    }
}

fn naive_search<T: Float>(params: &SearchParams) {
    for row in thread_items(params.space.count) {
        let start = params.input.row::<T>(params.space.index(row));
        let magnitudes = (0..params.columns).map(|column| start.at(column).load().to_f32().abs());
        params.store(row, magnitudes.fold(0.0, max_or_nan));
    }
}

kernels! {
    /// From `T`.
    pub static TO_I8: Params = quantize_to_i8<T in [f16, bf16, f32]> {
        body: quantize::<T, i8>, targets: Both, threads: THREADS, blocks_per_sm: 6, shared_bytes: 0,
    }
    /// From `T`.
    pub static TO_E4M3: Params = quantize_to_e4m3<T in [f16, bf16, f32]> {
        body: quantize::<T, e4m3>, targets: Both, threads: THREADS, blocks_per_sm: 6, shared_bytes: 0,
    }
    /// To `T`.
    pub static FROM_I8: Params = dequantize_i8<T in [f16, bf16, f32]> {
        body: dequantize::<i8, T>, targets: Both, threads: THREADS, blocks_per_sm: 6, shared_bytes: 0,
    }
    /// To `T`.
    pub static FROM_E4M3: Params = dequantize_e4m3<T in [f16, bf16, f32]> {
        body: dequantize::<e4m3, T>, targets: Both, threads: THREADS, blocks_per_sm: 6, shared_bytes: 0,
    }
    /// A block for each row.
    pub static SEARCH: SearchParams = row_scales<T in [f16, bf16, f32]> {
        body: search::<T>, targets: Both, threads: SEARCH_THREADS, blocks_per_sm: 3,
        shared_bytes: 4 * SEARCH_THREADS / LANES,
    }
    /// A thread for each element.
    pub static NAIVE_TO_I8: Params = quantize_naive_to_i8<T in [f16, bf16, f32]> {
        body: naive::<T, i8>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// A thread for each element.
    pub static NAIVE_TO_E4M3: Params = quantize_naive_to_e4m3<T in [f16, bf16, f32]> {
        body: naive::<T, e4m3>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// A thread for each element.
    pub static NAIVE_FROM_I8: Params = dequantize_naive_i8<T in [f16, bf16, f32]> {
        body: naive::<i8, T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// A thread for each element.
    pub static NAIVE_FROM_E4M3: Params = dequantize_naive_e4m3<T in [f16, bf16, f32]> {
        body: naive::<e4m3, T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// A thread for each row.
    pub static NAIVE_SEARCH: SearchParams = row_scales_naive<T in [f16, bf16, f32]> {
        body: naive_search::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
