//! The norms, with their results rounded on to 8-bit codes.

use ferrokern_simt::math::max_or_nan;
use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Code, Float, Packet, bf16, e4m3, f16, kernels, thread};

use super::moments::{Moments, Spread, Squares};
use super::naive::Row;
use super::tuned::{Norm, PACKETS};
use crate::parts::reduce::{across_lanes, compensated_sum};
use crate::parts::row_op::{Deal, Exchange, LONG_THREADS, RowOp, RowParams, Span, Statistic, Weights, plain};
use crate::parts::rows::{RowIndex, Rows};
use crate::parts::schedule::{block_items, every};
use crate::quantize::{fitted_scale, inverse};

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// Its output holds the codes.
    pub norm: super::Params,
    /// An `f32` at the start of each row.
    pub scales: Rows,
    /// Whether the scales are written, and not read.
    pub is_dynamic: bool,
    /// Whether the codes are `i8`, and not `e4m3`.
    pub is_integer: bool,
}

/// The largest magnitude, or NaN.
#[derive(Clone, Copy)]
struct Largest(f32);

impl Statistic for Largest {
    const EMPTY: Self = Self(0.0);

    fn merge(self, other: Self) -> Self {
        Self(max_or_nan(self.0, other.0))
    }

    fn across_lanes(self, lanes: u32) -> Self {
        Self(across_lanes(self.0, lanes, max_or_nan))
    }

    fn to_array(self) -> [f32; 4] {
        [self.0; 4]
    }

    fn from_array(array: [f32; 4]) -> Self {
        Self(array[0])
    }
}

impl Params {
    /// What a row's results are multiplied by. One thread of a row that `exists` `is_first`.
    fn factor(
        &self,
        index: RowIndex,
        [exists, is_first]: [bool; 2],
        largest: impl FnOnce() -> Largest,
    ) -> f32 {
        let place = self.scales.row::<f32>(index);
        if !self.is_dynamic {
            return if exists { inverse(place.load()) } else { 0.0 };
        }
        let scale = fitted_scale(largest().0, if self.is_integer { i8::LARGEST } else { e4m3::LARGEST });
        if exists && is_first {
            place.store(scale);
        }
        inverse(scale)
    }
}

struct IntoCodes<'a, S>(Norm<'a, S>, &'a Params);

impl<T: Float, S: Spread> RowOp<T> for IntoCodes<'_, S> {
    type Part = Packet<T>;
    type Statistic = S;
    const VECTORS: usize = <Norm<S> as RowOp<T>>::VECTORS;

    fn hold(&self, input: Packet<T>) -> Packet<T> {
        self.0.hold(input)
    }

    fn add(&self, input: Packet<T>, residual: Option<Packet<T>>) -> Packet<T> {
        self.0.add(input, residual)
    }

    fn measure<const N: usize>(&self, span: Span<T, N>, parts: &mut [Packet<T>; N]) -> S {
        self.0.measure(span, parts)
    }

    fn write<const N: usize>(
        &self,
        span: Span<T, N>,
        index: RowIndex,
        parts: &[Packet<T>; N],
        weights: impl Fn(usize) -> Weights<T>,
        [_, row]: [S; 2],
    ) {
        let (params, results) = (self.1, span.collect(self.0.results(span, index, parts, weights, row)));
        let factor = params.factor(index, [span.has(0), span.column_of(0) == 0], || {
            let magnitudes =
                (0..N * T::PER_PACKET).map(|i| results[i / T::PER_PACKET].get(i % T::PER_PACKET).abs());
            Exchange::again(&params.norm.rows.deal)
                .reduce(Largest(magnitudes.fold(0.0, max_or_nan)), span.lanes)
        });
        let codes = params.norm.rows.output.row::<u8>(index);
        span.for_each(|i| {
            let (result, place) = (results[i].opaque(), codes.at(span.column_of(i)));
            let word = |first: usize| {
                let steps = |j: usize| result.get(first + j) * factor;
                if params.is_integer { i8::to_word(steps) } else { e4m3::to_word(steps) }
            };
            if size_of::<T>() == 2 {
                place.cast().store([word(0), word(4)])
            } else {
                place.cast().store(word(0))
            }
        });
    }
}

fn held<T: Float, S: Spread>(params: &Params) {
    plain::run::<T, _, PACKETS>(&params.norm.rows, &IntoCodes::<S>(Norm::from(&params.norm), params), 0)
}

const LOOPING_THREADS: u32 = 256;

/// A block takes each row, and reads it anew for each statistic.
fn looping<T: Float>(params: &Params) {
    let (rows, warps) = (&params.norm.rows, LOOPING_THREADS / LANES);
    let deal = Deal { row_threads_log2: LOOPING_THREADS.ilog2(), warps, ..Deal::default() };
    let mut exchange = Exchange::new(&deal, false);
    let columns = || every(thread::index() as usize, LOOPING_THREADS as usize, rows.columns);
    for index in block_items(rows.space.count).map(|row| rows.space.index(row)) {
        let sum = |term: &dyn Fn(usize) -> f32| {
            exchange.reduce(Squares(compensated_sum(columns().map(term))), LANES).0
        };
        let row = Row::measure::<T>(&params.norm, index, sum);
        let factor = params.factor(index, [true, thread::index() == 0], || {
            let magnitudes = columns().map(|column| row.result::<T>(column).to_f32().abs());
            exchange.reduce(Largest(magnitudes.fold(0.0, max_or_nan)), LANES)
        });
        for column in columns() {
            let steps = row.result::<T>(column).to_f32() * factor;
            row.store_sum::<T>(column);
            let code = if params.is_integer { i8::from_f32(steps) as u8 } else { e4m3::from_f32(steps).0 };
            rows.output.row(index).at(column).store(code);
        }
    }
}

kernels! {
    /// LayerNorm of wide rows that one block holds.
    pub static LAYER: Params = layer_norm_to_codes<T in [f16, bf16, f32]> {
        body: held::<T, Moments>, targets: Both, threads: LONG_THREADS, blocks_per_sm: 2,
        shared_bytes: RowParams::PLAIN_SHARED_BYTES,
    }
    /// RMSNorm of the same.
    pub static RMS: Params = rms_norm_to_codes<T in [f16, bf16, f32]> {
        body: held::<T, Squares>, targets: Both, threads: LONG_THREADS, blocks_per_sm: 2,
        shared_bytes: RowParams::PLAIN_SHARED_BYTES,
    }
    /// Either norm of any rows.
    pub static NAIVE: Params = norm_to_codes_naive<T in [f16, bf16, f32]> {
        body: looping::<T>, targets: Portable, threads: LOOPING_THREADS, blocks_per_sm: 1,
        shared_bytes: RowParams::PLAIN_SHARED_BYTES,
    }
}
