//! Joins the results of attention over two sets of keys, weighing each by its log-sum-exp.

use core::f32::consts::LOG2_E;

use ferrokern_simt::math::{exp2, fma};
use ferrokern_simt::{Float, Vector, thread};

use super::softmax::normalizer;
use crate::parts::divisor::Divisor;
use crate::parts::functions::ln;
use crate::parts::rows::{RowIndex, RowSpace, Rows};
use crate::parts::schedule::{remaining, thread_items};
use crate::parts::vectors;

/// Rows of attention's output, each with its log-sum-exp.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Part {
    pub values: Rows,
    /// Null in an output that needs none.
    pub lse: Rows,
}

/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub inputs: [Part; 2],
    pub output: Part,
    pub space: RowSpace,
    pub columns: usize,
    /// Threads for each row.
    pub pieces: Divisor<usize>,
    /// Whether rows are whole, aligned vectors.
    pub vectorized: bool,
}

/// Skips a part whose weight is zero, since its value may be NaN.
fn add_weighted(sum: f32, weight: f32, value: f32) -> f32 {
    if weight == 0.0 { sum } else { fma(weight, value, sum) }
}

impl Params {
    /// The weights of a row's two parts. The thread of its first `piece` stores their joint log-sum-exp.
    fn weigh(&self, row: RowIndex, piece: usize) -> [f32; 2] {
        let lse = [0, 1].map(|part| self.inputs[part].lse.row::<f32>(row).load());
        let largest = lse[0].max(lse[1]).max(f32::MIN);
        let shares = lse.map(|log_sum_exp| exp2((log_sum_exp - largest) * LOG2_E));
        let total = shares[0] + shares[1];
        if piece == 0 && self.output.lse.address.is_some() {
            self.output.lse.row(row).store(largest + ln(total));
        }
        shares.map(|share| share * normalizer(total))
    }
}

fn blend(weights: [f32; 2], values: [f32; 2]) -> f32 {
    add_weighted(add_weighted(0.0, weights[0], values[0]), weights[1], values[1])
}

pub(super) fn by_vectors<T: Float>(params: &Params) {
    thread::await_inputs();
    for item in thread_items(params.space.count * params.pieces.value()) {
        let (row, piece) = params.pieces.div_rem(item);
        let (row, column) = (params.space.index(row), piece * T::PER_VECTOR);
        let count = remaining(column, params.columns, T::PER_VECTOR as u32);
        let [a, b] = [0, 1].map(|part| {
            vectors::load::<T>(params.inputs[part].values.row(row).at(column), count, params.vectorized)
        });
        let weights = params.weigh(row, piece);
        let merged = Vector::<T>::from_fn(|i| blend(weights, [a.get(i), b.get(i)]));
        vectors::store(params.output.values.row(row).at(column), merged, count, params.vectorized);
    }
}

pub(super) fn by_elements<T: Float>(params: &Params) {
    for item in thread_items(params.space.count * params.columns) {
        let (row, column) = params.pieces.div_rem(item);
        let row = params.space.index(row);
        let values = [0, 1].map(|part| params.inputs[part].values.row::<T>(row).at(column).load().to_f32());
        params.output.values.row(row).at(column).store(T::from_f32(blend(params.weigh(row, column), values)));
    }
}
