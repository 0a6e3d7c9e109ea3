//! Copies an operand of any layout into packed, aligned rows, which TMA can address. A thread takes a vector.

use ferrokern_simt::{Address, Scalar, Vector};

use super::problem::Operand;
use crate::parts::divisor::Divisor;
use crate::parts::schedule::{admit_and_await, remaining, thread_items};
use crate::parts::vectors;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// What is copied.
    pub source: Operand,
    /// Its K.
    pub k: usize,
    /// The vectors of a row, the rows of a matrix, and the matrices along the batch's inner axis.
    pub sizes: [Divisor<usize>; 3],
    /// The vectors of all the rows.
    pub vectors: usize,
    /// Where they go.
    pub target: Address,
}

pub(super) fn run<T: Scalar>(Params { source, k, sizes, vectors, target }: &Params) {
    admit_and_await();
    for item in thread_items(*vectors) {
        let (rest, vector) = sizes[0].div_rem(item);
        let (matrix, row) = sizes[1].div_rem(rest);
        let ((outer, inner), first) = (sizes[2].div_rem(matrix), vector * T::PER_VECTOR);
        let count = remaining(first, *k, T::PER_VECTOR as u32);
        let loaded = vectors::gather(source.at::<T>([outer, inner], row, first), source.k_stride, count);
        target.of::<Vector<T>>().at(item).store(loaded);
    }
}
