//! The norms, fused with quantization to 8 bits.

use ferrokern_simt::math::max_or_nan;
use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Float, Vector, bf16, e4m3, f16, kernels, thread};

use super::moments::{Moments, NormStatistic, Squares};
use super::naive::Row;
use super::tuned::{Norm, VECTORS};
use crate::parts::reduce::compensated_sum;
use crate::parts::row_op::{LONG_THREADS, Reducer, RowOp, RowParams, Span, ThreadMapping, Weights, plain};
use crate::parts::rows::{RowIndex, Rows};
use crate::parts::schedule::{block_items, every};
use crate::quantize::{AbsMax, Encoding, inverse};

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// Its output holds the quantized values.
    pub norm: super::Params,
    /// Each row's `f32` scale.
    pub scales: Rows,
    /// Whether the scales are written, and not read.
    pub is_dynamic: bool,
    /// The output's type.
    pub encoding: Encoding,
}

impl Params {
    /// The inverse of a row's scale. A dynamic scale is computed here, and stored by the thread that `is_first` in a
    /// row that `exists`.
    fn factor(
        &self,
        index: RowIndex,
        [exists, is_first]: [bool; 2],
        largest: impl FnOnce() -> AbsMax,
    ) -> f32 {
        let place = self.scales.row::<f32>(index);
        if !self.is_dynamic {
            return if exists { inverse(place.load()) } else { 0.0 };
        }
        let scale = self.encoding.fitted_scale(largest());
        if exists && is_first {
            place.store(scale);
        }
        inverse(scale)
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
        let factor = params.factor(index, [span.has(0), span.column_of(0) == 0], || {
            let magnitudes =
                (0..N * T::PER_VECTOR).map(|i| results[i / T::PER_VECTOR].get(i % T::PER_VECTOR).abs());
            Reducer::again(&params.norm.rows.mapping)
                .reduce(AbsMax(magnitudes.fold(0.0, max_or_nan)), span.lanes)
        });
        let quantized = params.norm.rows.output.row::<u8>(index);
        span.for_each(|i| {
            let (result, place) = (results[i].opaque(), quantized.at(span.column_of(i)));
            let word = |first: usize| {
                let steps = |j: usize| result.get(first + j) * factor;
                if params.encoding == Encoding::I8 { i8::to_word(steps) } else { e4m3::to_word(steps) }
            };
            if size_of::<T>() == 2 {
                place.cast().store([word(0), word(4)])
            } else {
                place.cast().store(word(0))
            }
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

pub(super) const LOOPING_THREADS: u32 = 256;

/// This thread's share of a row, in a block of [`LOOPING_THREADS`].
fn own_columns(rows: &RowParams) -> impl Iterator<Item = usize> {
    every(thread::index() as usize, LOOPING_THREADS as usize, rows.columns)
}

/// Has a block of [`LOOPING_THREADS`] measure each of its rows, and then `visit` it.
pub(super) fn for_each_row<T: Float>(
    norm: &super::Params,
    mut visit: impl FnMut(RowIndex, Row, &mut Reducer),
) {
    let (rows, warps) = (&norm.rows, LOOPING_THREADS / LANES);
    let mapping =
        ThreadMapping { row_threads_log2: LOOPING_THREADS.ilog2(), warps, ..ThreadMapping::default() };
    let mut reducer = Reducer::new(&mapping, false);
    for index in block_items(rows.space.count).map(|row| rows.space.index(row)) {
        let sum = |term: &dyn Fn(usize) -> f32| {
            reducer.reduce(Squares(compensated_sum(own_columns(rows).map(term))), LANES).0
        };
        let row = Row::measure::<T>(norm, index, sum);
        visit(index, row, &mut reducer);
    }
}

/// A block takes each row, and reads it again for each statistic.
fn looping<T: Float>(params: &Params) {
    let rows = &params.norm.rows;
    for_each_row::<T>(&params.norm, |index, row, reducer| {
        let factor = params.factor(index, [true, thread::index() == 0], || {
            let magnitudes = own_columns(rows).map(|column| row.result::<T>(column).to_f32().abs());
            reducer.reduce(AbsMax(magnitudes.fold(0.0, max_or_nan)), LANES)
        });
        for column in own_columns(rows) {
            let steps = row.result::<T>(column).to_f32() * factor;
            row.store_sum::<T>(column);
            rows.output.row(index).at(column).store(params.encoding.byte(steps));
        }
    });
}

kernels! {
    /// LayerNorm of vectorized rows that one block holds.
    pub static LAYER: Params = layer_norm_quantized<T in [f16, bf16, f32]> {
        body: held::<T, Moments>, targets: Both, threads: LONG_THREADS, blocks_per_sm: 2,
        shared_bytes: RowParams::PLAIN_SHARED_BYTES,
    }
    /// RMSNorm of the same.
    pub static RMS: Params = rms_norm_quantized<T in [f16, bf16, f32]> {
        body: held::<T, Squares>, targets: Both, threads: LONG_THREADS, blocks_per_sm: 2,
        shared_bytes: RowParams::PLAIN_SHARED_BYTES,
    }
    /// Either norm of any rows.
    pub static NAIVE: Params = norm_quantized_naive<T in [f16, bf16, f32]> {
        body: looping::<T>, targets: Portable, threads: LOOPING_THREADS, blocks_per_sm: 1,
        shared_bytes: RowParams::PLAIN_SHARED_BYTES,
    }
}
