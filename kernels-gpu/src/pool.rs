//! The mean of each sequence's rows, in `f32`, and optionally scaled to length one.

use core::array;

use ferrokern_simt::math::{fma, max_or_nan, reciprocal, reciprocal_sqrt};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Float, Global, Shared, bf16, f16, field, kernels, thread};

use crate::parts::faults::{Culprit, Faults};
use crate::parts::packets::{self, widen};
use crate::parts::reduce::{across_lanes, compensated_sum};
use crate::parts::schedule::{NAIVE_THREADS, admit_and_await, block_items, every, remaining, thread_items};

const THREADS: u32 = 512;
const WARPS: u32 = THREADS / LANES;
/// Rows that a warp has in flight.
const ROWS: usize = 4;
/// A shorter mean is divided by this, as in PyTorch's `normalize`, so that zeros stay zeros.
pub const SHORTEST_LENGTH: f32 = 1e-12;

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub input: Address,
    pub input_stride: usize,
    pub tokens: usize,
    pub columns: usize,
    /// The first token of each sequence, and the end of the last.
    pub starts: Address,
    pub start_stride: usize,
    pub sequences: usize,
    pub output: Address,
    pub output_stride: usize,
    pub faults: Faults,
    pub normalize: bool,
    /// Whether every row of the input is whole, aligned packets.
    pub wide: bool,
}

#[repr(C)]
struct Storage {
    /// Each warp's sums for a strip of columns.
    sums: [[f32; 8 * LANES as usize]; WARPS as usize],
    squares: [f32; WARPS as usize],
}

impl Params {
    /// A sequence's first row and length. One with a bad offset is reported, and is empty.
    fn sequence<T>(&self, index: usize) -> (Global<T>, usize) {
        let [start, end] =
            [index, index + 1].map(|i| self.starts.of::<i32>().at(i * self.start_stride).load());
        if start < 0 || end < start || end as usize > self.tokens {
            self.faults.report(Culprit::PoolStarts, if start < 0 { start } else { end } as u32);
            return (self.input.of(), 0);
        }
        (self.input.of().at(start as usize * self.input_stride), (end - start) as usize)
    }
}

fn inverse_length(squares: f32) -> f32 {
    reciprocal_sqrt(max_or_nan(squares, SHORTEST_LENGTH * SHORTEST_LENGTH))
}

/// A block takes a sequence, in strips of a packet for each lane. Its warps share out the rows.
fn tuned<T: Float>(params: &Params) {
    admit_and_await();
    let storage = Shared::<Storage>::base();
    let (shared_sums, shared_squares) =
        (field!(storage => Storage, sums), field!(storage => Storage, squares));
    let (me, warp, strip) = (thread::index(), thread::index() / LANES, LANES as usize * T::PER_PACKET);
    for sequence in block_items(params.sequences) {
        let (rows, length) = params.sequence::<T>(sequence);
        let (output, mut squares) = (params.output.of::<f32>().at(sequence * params.output_stride), 0.0);
        let owns = |first: usize| me < remaining(first, params.columns, strip as u32);
        for first in every(0, strip, params.columns) {
            let sums = column_sums(params, rows, length, first + warp::lane() as usize * T::PER_PACKET);
            for i in 0..T::PER_PACKET {
                shared_sums.get(warp).get(warp::lane() * T::PER_PACKET as u32 + i as u32).store(sums[i]);
            }
            thread::sync_block();
            if owns(first) {
                let sum: f32 = (0..WARPS).map(|warp| shared_sums.get(warp).get(me).load()).sum();
                let mean = sum * reciprocal(length.max(1) as f32);
                squares = fma(mean, mean, squares);
                output.at(first + me as usize).store(mean);
            }
            thread::sync_block();
        }
        if params.normalize {
            let squares = across_lanes(squares, LANES, |a, b| a + b);
            if warp::lane() == 0 {
                shared_squares.get(warp).store(squares);
            }
            thread::sync_block();
            let scale = inverse_length((0..WARPS).map(|warp| shared_squares.get(warp).load()).sum());
            for first in every(0, strip, params.columns) {
                if owns(first) {
                    let mean = output.at(first + me as usize);
                    mean.store(mean.load() * scale);
                }
            }
        }
    }
}

/// The sums of the packet at `column`, over this warp's share of the rows.
fn column_sums<T: Float>(params: &Params, rows: Global<T>, length: usize, column: usize) -> packets::Widened {
    let (count, mut sums) = (remaining(column, params.columns, T::PER_PACKET as u32), [0.0; 8]);
    for first in every((thread::index() / LANES) as usize, ROWS * WARPS as usize, length) {
        let loaded: [_; ROWS] = array::from_fn(|i| {
            let row = first + i * WARPS as usize;
            let place = rows.at(row * params.input_stride + column);
            packets::load(place, if row < length { count } else { 0 }, params.wide)
        });
        for row in 0..ROWS {
            let terms = widen(loaded[row]);
            sums = array::from_fn(|i| sums[i] + terms[i]);
        }
    }
    sums
}

fn naive<T: Float>(params: &Params) {
    for sequence in thread_items(params.sequences) {
        let (rows, length) = params.sequence::<T>(sequence);
        let output = params.output.of::<f32>().at(sequence * params.output_stride);
        let mut squares = 0.0;
        for column in 0..params.columns {
            let terms = (0..length).map(|row| rows.at(row * params.input_stride + column).load().to_f32());
            let mean = compensated_sum(terms) * reciprocal(length.max(1) as f32);
            squares = fma(mean, mean, squares);
            output.at(column).store(mean);
        }
        for column in 0..if params.normalize { params.columns } else { 0 } {
            output.at(column).store(output.at(column).load() * inverse_length(squares));
        }
    }
}

kernels! {
    /// A block for each sequence.
    pub static TUNED: Params = mean_pool<T in [f16, bf16, f32]> {
        body: tuned::<T>, targets: Both, threads: THREADS, blocks_per_sm: 1, shared_bytes: size_of::<Storage>(),
    }
    /// A thread for each sequence.
    pub static NAIVE: Params = mean_pool_naive<T in [f16, bf16, f32]> {
        body: naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
