//! The norms, fused with quantization under a scale for each block of a row.

use core::array;

use ferrokern_simt::math::max_or_nan;
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Global, Vector, bf16, f16, kernels, thread};

use super::moments::{Moments, NormStatistic, Squares};
use super::quantized::{LOOPING_THREADS, for_each_row};
use super::tuned::{Norm, VECTORS};
use crate::parts::row_op::{LONG_THREADS, RowOp, RowParams, Span, Statistic, Weights, plain};
use crate::parts::rows::{RowIndex, Rows, SCALE_BLOCK};
use crate::parts::schedule::every;
use crate::quantize::{AbsMax, Encoding, Fitted, inverse};

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// Its output holds the quantized values.
    pub norm: super::Params,
    /// Gets the `f32` scales.
    pub scales: Rows,
    /// Elements from one scale of a row to the next.
    pub scale_stride: usize,
    /// The output's type.
    pub encoding: Encoding,
}

impl Params {
    fn scale(&self, index: RowIndex, column: usize) -> Global<f32> {
        self.scales.row(index).at(column / SCALE_BLOCK * self.scale_stride)
    }
}

struct Quantizing<'a, S>(Norm<'a, S>, &'a Params);

impl<T: Float, S: NormStatistic> RowOp<T> for Quantizing<'_, S> {
    type Part = Vector<T>;
    type Statistic = S;
    const AFFINE_COUNT: usize = <Norm<S> as RowOp<T>>::AFFINE_COUNT;

    fn hold(&self, input: Vector<T>) -> Vector<T> {
        self.0.hold(input)
    }

    fn add(&self, input: Vector<T>, residual: Option<Vector<T>>) -> Vector<T> {
        self.0.add(input, residual)
    }

    fn measure<const N: usize>(&self, span: Span<T, N>, parts: &mut [Vector<T>; N]) -> S {
        self.0.measure(span, parts)
    }

    fn write<const N: usize>(
        &self,
        span: Span<T, N>,
        index: RowIndex,
        parts: &[Vector<T>; N],
        weights: impl Fn(usize) -> Weights<T>,
        [_, row]: [S; 2],
    ) {
        let (params, results) = (self.1, span.collect(self.0.results(span, index, parts, weights, row)));
        let block_vectors = (SCALE_BLOCK / T::PER_VECTOR) as u32;
        let mut largest: [_; N] = array::from_fn(|i| AbsMax::of(&[results[i]]));
        if span.lanes >= block_vectors {
            largest = largest.map(|own| own.across_lanes(block_vectors));
        } else {
            // A short row has fewer lanes than a block has vectors, so each lane holds several of one block.
            thread::keep_branch();
            for distance in (0..N.ilog2()).map(|step| 1 << step) {
                if span.lanes * distance < block_vectors {
                    largest = array::from_fn(|i| largest[i].merge(largest[i ^ distance as usize]));
                }
            }
            largest = largest.map(|own| own.across_lanes(span.lanes));
        }
        let output = params.norm.rows.output.row(index);
        span.for_each(|i| {
            let (column, scale) = (span.column_of(i), params.encoding.fitted_scale(largest[i]));
            if column.is_multiple_of(SCALE_BLOCK) {
                params.scale(index, column).store(scale);
            }
            params.encoding.store(output.at(column), results[i].opaque(), Fitted::new(scale));
        });
    }
}

fn held<T: Float, S: NormStatistic>(params: &Params) {
    plain::run::<T, _, VECTORS>(
        &params.norm.rows,
        &Quantizing::<S>(Norm::from(&params.norm), params),
        0,
        false,
    )
}

/// A thread block takes each row and reads it again for each statistic, and then a warp finds each scale.
fn looping<T: Float>(params: &Params) {
    const PER_LANE: usize = SCALE_BLOCK / LANES as usize;
    let (rows, own) = (&params.norm.rows, (thread::index() / LANES) as usize * SCALE_BLOCK);
    for_each_row::<T>(&params.norm, |index, row, _| {
        for first in every(own, LOOPING_THREADS as usize * PER_LANE, rows.columns) {
            let column = |i: usize| first + i * LANES as usize + warp::lane() as usize;
            let results: [f32; PER_LANE] = array::from_fn(|i| {
                if column(i) < rows.columns { row.result::<T>(column(i)).to_f32() } else { 0.0 }
            });
            let largest = AbsMax((0..PER_LANE).map(|i| results[i].abs()).fold(0.0, max_or_nan));
            let scale = params.encoding.fitted_scale(largest.across_lanes(LANES));
            if warp::lane() == 0 {
                params.scale(index, first).store(scale);
            }
            for i in 0..PER_LANE {
                if column(i) < rows.columns {
                    row.store_sum::<T>(column(i));
                    rows.output
                        .row(index)
                        .at(column(i))
                        .store(params.encoding.byte(results[i] * inverse(scale)));
                }
            }
        }
    });
}

kernels! {
    /// LayerNorm of vectorized rows that one thread block holds.
    pub static LAYER: Params = layer_norm_block_scaled<T in [f16, bf16, f32]> {
        body: held::<T, Moments>, targets: Both, threads: LONG_THREADS, blocks_per_sm: 2,
        shared_bytes: RowParams::PLAIN_SHARED_BYTES,
    }
    /// RMSNorm of the same.
    pub static RMS: Params = rms_norm_block_scaled<T in [f16, bf16, f32]> {
        body: held::<T, Squares>, targets: Both, threads: LONG_THREADS, blocks_per_sm: 2,
        shared_bytes: RowParams::PLAIN_SHARED_BYTES,
    }
    /// Either norm of any rows.
    pub static NAIVE: Params = norm_block_scaled_naive<T in [f16, bf16, f32]> {
        body: looping::<T>, targets: Portable, threads: LOOPING_THREADS, blocks_per_sm: 1,
        shared_bytes: RowParams::PLAIN_SHARED_BYTES,
    }
}
