//! Transposes each matrix of a batch. The kernels move bits, so they are built for element sizes.

mod naive;
mod tuned;

use ferrokern_simt::kernels;
pub use tuned::SIDE_BYTES;

use crate::parts::divisor::Divisor;
use crate::parts::rows::{RowSpace, Rows};
use crate::parts::schedule::NAIVE_THREADS;

/// The matrices on one side of the transpose.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Matrices {
    /// Where each starts.
    pub starts: Rows,
    /// In elements.
    pub row_stride: usize,
    /// Whether every row is whole, aligned packets.
    pub wide: bool,
}

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub input: Matrices,
    pub output: Matrices,
    pub batches: RowSpace,
    /// Of an input matrix.
    pub rows: usize,
    pub columns: usize,
    /// Items down and across an input matrix: tiles for the tuned kernel, elements for the naive.
    pub items_down: Divisor<usize>,
    pub items_across: Divisor<usize>,
}

impl Params {
    /// Items in all.
    pub fn items(&self) -> usize {
        self.batches.count * self.items_down.value() * self.items_across.value()
    }

    /// An item's matrix, row and column.
    fn place(&self, item: usize) -> (usize, usize, usize) {
        let (rest, column) = self.items_across.split(item);
        let (batch, row) = self.items_down.split(rest);
        (batch, row, column)
    }
}

kernels! {
    /// Square tiles through padded shared memory.
    pub static TUNED: Params = transpose<T in [u16, u32]> {
        body: tuned::run::<T>, targets: Both, threads: tuned::THREADS, blocks_per_sm: 3,
        shared_bytes: tuned::shared_bytes::<T>(),
    }
    /// A thread for each element.
    pub static NAIVE: Params = transpose_naive<T in [u16, u32]> {
        body: naive::run::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
