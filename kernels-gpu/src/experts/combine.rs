//! Adds up each token's rows under their weights, in the order of its choices. A thread takes a vector of the output.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::{Address, Float, Vector, thread};

use crate::parts::divisor::Divisor;
use crate::parts::schedule::{every, remaining, thread_items};
use crate::parts::vectors;

/// Rows that a thread has in flight. Most models choose no more.
const BURST: usize = 8;

/// The kernel's parameters. Strides are in elements.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// The experts' results. Each row is whole, aligned vectors.
    pub rows: Address,
    /// A `u32` for each pair: its row, or any other number for none.
    pub places: Address,
    pub weights: Address,
    pub weight_stride: usize,
    /// It may be null.
    pub residual: Address,
    pub residual_stride: usize,
    pub output: Address,
    pub output_stride: usize,
    pub tokens: usize,
    pub k: usize,
    pub columns: usize,
    /// Vectors in a row.
    pub vectors: Divisor<usize>,
    /// Whether the rows of the residual and the output are whole, aligned vectors too.
    pub vectorized: bool,
}

pub(super) fn run<T: Float>(params @ &Params { tokens, k, vectors: per_row, vectorized, .. }: &Params) {
    thread::admit_next_kernel();
    for (token, vector) in thread_items(tokens * per_row.value()).map(|item| per_row.div_rem(item)) {
        let column = vector * T::PER_VECTOR;
        let count = remaining(column, params.columns, T::PER_VECTOR as u32);
        let residual = params.residual.of::<T>().at(token * params.residual_stride + column);
        // Only the rows come from the down product, which admits this kernel after its wait for all before it.
        let residual = thread::ahead_of_inputs(|| {
            vectors::load(residual, if params.residual.is_some() { count } else { 0 }, vectorized)
        });
        let mut sums = [0.0; 8];
        for first in every(0, BURST, k) {
            thread::keep_rolled();
            let choice = |i: usize| (first + i).min(k - 1);
            let places: [u32; BURST] = thread::ahead_of_inputs(|| {
                array::from_fn(|i| params.places.of().at(token * k + choice(i)).load())
            });
            thread::await_previous_kernel();
            let terms: [(f32, Vector<T>); BURST] = array::from_fn(|i| {
                let row = params.rows.of::<Vector<T>>().at(places[i] as usize * per_row.value() + vector);
                let weight = params.weights.of().at(token * params.weight_stride + choice(i));
                let exists = first + i < k && (places[i] as usize) < tokens * k;
                if exists { (weight.load(), row.load_streamed()) } else { (0.0, Vector::ZERO) }
            });
            for (i, element) in (0..8 * BURST).map(|index| (index / 8, index % 8)) {
                sums[element] = fma(terms[i].0, terms[i].1.get(element), sums[element]);
            }
        }
        let target = params.output.of::<T>().at(token * params.output_stride + column);
        vectors::store(target, Vector::from_fn(|i| sums[i] + residual.get(i)), count, vectorized);
    }
}
