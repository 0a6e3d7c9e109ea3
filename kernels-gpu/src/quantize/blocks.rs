//! Quantization with a scale for each block of a row, in one pass, optionally of a gated activation.

use core::array;

use ferrokern_simt::math::max_or_nan;
use ferrokern_simt::{Float, Global, Scalar, Vector, bf16, f16, kernels, thread};

use super::scale::{AbsMax, Encoding, Fitted, inverse};
use crate::parts::activation::Activation;
use crate::parts::divisor::Divisor;
use crate::parts::elementwise::THREADS;
use crate::parts::row_op::Statistic;
use crate::parts::rows::{BlockScales, RowIndex, RowSpace, Rows, SCALE_BLOCK};
use crate::parts::schedule::{NAIVE_THREADS, admit_and_await, remaining, thread_items};
use crate::parts::vectors;

/// Elements in a piece, which is one vector of the output.
const PIECE: usize = u8::PER_VECTOR;

/// The pieces of one block that a thread takes: 64 bytes of input. With fewer, finding addresses and the scale would
/// take more instructions than the time of memory leaves.
const fn pieces<T>() -> usize {
    4 / size_of::<T>()
}

/// Lanes that share a scale.
const fn lanes<T>() -> u32 {
    (SCALE_BLOCK / PIECE / pieces::<T>()) as u32
}

/// Scales that a thread block finds.
pub const fn scales_per_block<T>() -> usize {
    (THREADS / lanes::<T>()) as usize
}

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// The gates, if there is an `up`.
    pub input: Rows,
    /// What multiplies the activated gates, or null.
    pub up: Rows,
    pub output: Rows,
    pub scales: BlockScales,
    pub space: RowSpace,
    pub columns: usize,
    /// The number of scales, in all and in a row.
    pub count: usize,
    pub per_row: Divisor<usize>,
    /// The first scale of this launch of a tuned kernel.
    pub first: usize,
    pub activation: Activation,
    pub encoding: Encoding,
}

/// A thread's elements, piece after piece.
type Held<T> = [Vector<T>; 4];

/// Columns from a thread's first element to its element `i`. Lanes take a block's pieces in turn.
const fn offset<T>(i: usize) -> usize {
    i / PIECE * lanes::<T>() as usize * PIECE + i % PIECE
}

/// Whether all of a thread's elements lie in the `left` columns from `first`, in aligned vectors.
fn is_vectorized<T, U>(first: Global<U>, left: u32) -> bool {
    left as usize > offset::<T>(pieces::<T>() * PIECE - 1) && vectors::misalignment(first) == 0
}

/// Starts to read the elements that lie in the `left` columns from `first`. The rest are zero.
fn load<T: Float>(first: Global<T>, left: u32) -> Held<T> {
    let offset = |vector: usize| offset::<T>(vector * T::PER_VECTOR);
    if is_vectorized::<T, _>(first, left) {
        return array::from_fn(|i| first.at(offset(i)).cast().load());
    }
    thread::keep_branch();
    array::from_fn(|i| vectors::gather(first.at(offset(i)), 1, left.saturating_sub(offset(i) as u32)))
}

/// The gated activation, rounded to `T` as the separate op would round it. Padding stays zero, since `up` is.
fn gate<T: Float>(activation: Activation, gates: Held<T>, up: Held<T>) -> Held<T> {
    array::from_fn(|vector| {
        let mut values = vectors::widen(gates[vector]);
        activation.apply(&mut values[..T::PER_VECTOR]);
        Vector::from_fn(|i| values[i] * up[vector].get(i))
    })
}

fn run<T: Float, const GATED: bool>(params: &Params) {
    run_from::<T, GATED>(params, |_, index| Some(index));
}

/// `source` takes a row of the output and its index. It gives the index of the input's, or none to skip the row.
pub(crate) fn run_from<T: Float, const GATED: bool>(
    params: &Params,
    source: impl Fn(usize, RowIndex) -> Option<RowIndex>,
) {
    let (own, lane) = (thread::index() / lanes::<T>(), thread::index() % lanes::<T>());
    let item = params.first + thread::block() as usize * scales_per_block::<T>() + own as usize;
    let (row, block) = params.per_row.div_rem(item);
    let (index, column) = (params.space.index(row), block * SCALE_BLOCK + lane as usize * PIECE);
    let left = if item < params.count { remaining(column, params.columns, SCALE_BLOCK as u32) } else { 0 };
    admit_and_await();
    let (source, left) = source(row, index).map_or((index, 0), |source| (source, left));
    let mut held = load(params.input.row::<T>(source).at(column), left);
    if GATED {
        held = gate(params.activation, held, load(params.up.row(index).at(column), left));
    }
    let scale = params.encoding.fitted_scale(AbsMax::of(&held).across_lanes(lanes::<T>()));
    if lane == 0 && left > 0 {
        params.scales.at(row, block).store(scale);
    }
    let (scale, first) = (Fitted::new(scale), params.output.row::<u8>(index).at(column));
    for start in (0..pieces::<T>()).map(|piece| piece * PIECE) {
        let element = |i: usize| held[(start + i) / T::PER_VECTOR].get(i % T::PER_VECTOR);
        let (quantized, offset) =
            (Vector::from_words(params.encoding.words(element, scale)), offset::<T>(start));
        if is_vectorized::<T, _>(first, left) {
            first.at(offset).cast().store(quantized);
        } else {
            thread::keep_branch();
            vectors::store_part(first.at(offset), quantized, 0..left.saturating_sub(offset as u32));
        }
    }
}

fn naive<T: Float>(params: &Params) {
    let value = |index: RowIndex, column: usize| {
        let mut value = [params.input.row::<T>(index).at(column).load().to_f32()];
        if !params.up.address.is_some() {
            return value[0];
        }
        params.activation.apply(&mut value);
        T::from_f32(value[0] * params.up.row::<T>(index).at(column).load().to_f32()).to_f32()
    };
    for (row, block) in thread_items(params.count).map(|item| params.per_row.div_rem(item)) {
        let (index, first) = (params.space.index(row), block * SCALE_BLOCK);
        let columns = first..params.columns.min(first + SCALE_BLOCK);
        let largest = columns.clone().map(|column| value(index, column).abs()).fold(0.0, max_or_nan);
        let scale = params.encoding.fitted_scale(AbsMax(largest));
        params.scales.at(row, block).store(scale);
        for column in columns {
            let quantized = params.encoding.byte(value(index, column) * inverse(scale));
            params.output.row(index).at(column).store(quantized);
        }
    }
}

kernels! {
    /// From `T`.
    pub static PLAIN: Params = quantize_blocks<T in [f16, bf16, f32]> {
        body: run::<T, false>, targets: Both, threads: THREADS, blocks_per_sm: 8, shared_bytes: 0,
    }
    /// From the gated activation of `T`s.
    pub static GATED: Params = gated_quantize_blocks<T in [f16, bf16, f32]> {
        body: run::<T, true>, targets: Both, threads: THREADS, blocks_per_sm: 6, shared_bytes: 0,
    }
    /// Either, with a thread for each scale.
    pub static NAIVE: Params = quantize_blocks_naive<T in [f16, bf16, f32]> {
        body: naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
