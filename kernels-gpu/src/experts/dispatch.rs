//! Copies each token to the rows of its pairs, so that TMA can load them in order. A thread takes one vector.

use core::array;

use ferrokern_simt::{Address, Scalar, Vector, thread};

use crate::parts::divisor::Divisor;
use crate::parts::schedule::{admit_and_await, every, remaining, thread_items};
use crate::parts::vectors;

/// Places that a thread has in flight. Most models choose no more.
const BURST: usize = 8;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub input: Address,
    /// In elements.
    pub input_stride: usize,
    /// A `u32` for each pair: its row, or any other number for none.
    pub places: Address,
    /// Each is whole, aligned vectors.
    pub rows: Address,
    pub tokens: usize,
    pub k: usize,
    pub columns: usize,
    /// Vectors in a row.
    pub vectors: Divisor<usize>,
    /// Whether the rows of the input are whole, aligned vectors too.
    pub vectorized: bool,
}

pub(super) fn run(params @ &Params { tokens, k, vectors: per_row, .. }: &Params) {
    admit_and_await();
    for (token, vector) in thread_items(tokens * per_row.value()).map(|item| per_row.div_rem(item)) {
        let column = vector * u16::PER_VECTOR;
        let source = params.input.of::<u16>().at(token * params.input_stride + column);
        let count = remaining(column, params.columns, u16::PER_VECTOR as u32);
        let values = vectors::load(source, count, params.vectorized);
        for first in every(0, BURST, k) {
            thread::keep_rolled();
            let places: [u32; BURST] =
                array::from_fn(|i| params.places.of().at(token * k + (first + i).min(k - 1)).load());
            for (i, place) in (0..BURST).map(|i| (i, places[i] as usize)) {
                if first + i < k && place < tokens * k {
                    params.rows.of::<Vector<u16>>().at(place * per_row.value() + vector).store(values);
                }
            }
        }
    }
}
