//! Quantization to 8 bits and back, and the search for the dynamic scale of a row that no block can hold.

pub mod blocks;
pub mod from_blocks;
pub mod held;
mod scale;

use core::array;

use ferrokern_simt::math::max_or_nan;
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Quantized, Shared, Vector, bf16, e4m3, f16, kernels, thread};
pub use scale::Encoding;
use scale::fitted_scale;
pub(crate) use scale::{AbsMax, Fitted, inverse};

use crate::parts::elementwise::{Elementwise, Piece, THREADS};
use crate::parts::reduce::across_lanes;
use crate::parts::rows::{RowSpace, Rows, Scales};
use crate::parts::schedule::{NAIVE_THREADS, admit_and_await, block_items, every, remaining, thread_items};
use crate::parts::vectors;

/// Pieces that a thread has in flight when it quantizes. Each takes several vectors of floats.
pub const QUANTIZE_PIECES: usize = 1;
/// The same when it dequantizes.
pub const DEQUANTIZE_PIECES: usize = 2;
/// The most threads that search a row.
pub const SEARCH_THREADS: u32 = 256;
/// Vectors that each of them has in flight.
pub const SEARCH_VECTORS: usize = 4;

/// The parameters of the conversions.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub elementwise: Elementwise,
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
    pub largest_quantized: f32,
    /// Threads in a block.
    pub threads: u32,
    /// Whether every row is whole, aligned vectors.
    pub vectorized: bool,
}

impl Params {
    fn scale(&self, piece: Piece) -> f32 {
        // An empty piece may lie past the last row.
        if piece.count > 0 { self.scales.at(piece.row).load() } else { 1.0 }
    }
}

fn quantize<T: Float, Q: Quantized>(params: &Params) {
    let start = |piece: Piece| {
        let row = params.input.row::<T>(piece.index);
        let part = |i: usize| (i < size_of::<T>()).then(|| piece.skip((i * T::PER_VECTOR) as u32).fetch(row));
        (array::from_fn::<_, 4, _>(part), params.scale(piece))
    };
    params.elementwise.run_any::<Q, _, QUANTIZE_PIECES>(start, |_, (parts, scale)| {
        let vectors: [_; 4] = array::from_fn(|i| parts[i].map_or(Vector::ZERO, |part| part.vector()));
        let factor = inverse(scale);
        Vector::from_fn(|i| vectors[i / T::PER_VECTOR].get(i % T::PER_VECTOR) * factor)
    });
}

fn dequantize<Q: Quantized, T: Float>(params: &Params) {
    // The plain path reads at least 8 bytes, but a vector of `f32` needs only 4. So `f32` takes the ragged path.
    let start = |piece: Piece| (piece.fetch(params.input.row::<Q>(piece.index)), params.scale(piece));
    let plain = size_of::<T>() == 2 && params.elementwise.plain;
    let run = |plain| {
        params.elementwise.run::<T, _, DEQUANTIZE_PIECES>(plain, start, |_, (fetch, scale)| {
            let quantized = fetch.vector();
            Vector::from_fn(|i| quantized.get(i) * scale)
        })
    };
    if plain { run(true) } else { run(false) }
}

fn naive<In: Float, Out: Float>(Params { elementwise, input, scales }: &Params) {
    elementwise.run_naive(|row, index, column| {
        let scale = scales.at(row).load();
        let factor = if size_of::<Out>() == 1 { inverse(scale) } else { scale };
        Out::from_f32(input.row::<In>(index).at(column).load().to_f32() * factor)
    });
}

impl SearchParams {
    fn store(&self, row: usize, largest: f32) {
        self.scales.at(row).store(fitted_scale(largest, self.largest_quantized));
    }
}

fn search<T: Float>(params: &SearchParams) {
    admit_and_await();
    let (shared, pass) = (Shared::<f32>::base(), params.threads as usize * T::PER_VECTOR);
    for row in block_items(params.space.count) {
        let (start, mut largest) = (params.input.row::<T>(params.space.index(row)), 0.0);
        for first in every(thread::index() as usize * T::PER_VECTOR, SEARCH_VECTORS * pass, params.columns) {
            let loaded: [_; SEARCH_VECTORS] = array::from_fn(|i| {
                let column = first + i * pass;
                let count = remaining(column, params.columns, T::PER_VECTOR as u32);
                vectors::load(start.at(column), count, params.vectorized)
            });
            for i in 0..SEARCH_VECTORS * T::PER_VECTOR {
                largest = max_or_nan(largest, loaded[i / T::PER_VECTOR].get(i % T::PER_VECTOR).abs());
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
