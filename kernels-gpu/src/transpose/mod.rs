//! Transposes each matrix of a batch. The kernels move bits, so they are built for element sizes.

mod aligned;
mod general;
mod naive;

pub use aligned::side;
use ferrokern_simt::{Variant, kernels};
pub use general::Tiling;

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
    /// How a tile lies in them.
    pub lines: Lines,
}

/// How a tile falls into *lines*: contiguous runs in global memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Lines {
    /// One in each row, of whole, aligned vectors.
    Aligned,
    /// One in each row, at any alignment.
    Ragged,
    /// A single one: the tile has whole rows, with no gap between them.
    Merged,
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
    /// Items down and across an input matrix: tiles for the tuned kernels, elements for the naive.
    pub items_down: Divisor<usize>,
    pub items_across: Divisor<usize>,
    /// For the general kernel.
    pub tiling: Tiling,
}

impl Params {
    /// The number of items.
    pub fn items(&self) -> usize {
        self.batches.count * self.items_down.value() * self.items_across.value()
    }

    /// An item's matrix, row and column. Consecutive items go along the output's rows, which on an H200 is 4% faster.
    fn place(&self, item: usize) -> (usize, usize, usize) {
        let (rest, row) = self.items_down.div_rem(item);
        let (batch, column) = self.items_across.div_rem(rest);
        (batch, row, column)
    }
}

kernels! {
    /// Tiles of any shape and alignment.
    pub static GENERAL: Params = transpose_general<T in [u8, u16, u32]> {
        body: general::run::<T>, targets: Both, threads: general::THREADS, blocks_per_sm: 5,
        shared_bytes: Variant::PORTABLE_SHARED_BYTES,
    }
    /// Square tiles of aligned rows: 4% faster on an H200.
    pub static ALIGNED: Params = transpose<T in [u16, u32]> {
        body: aligned::run::<T>, targets: Both, threads: aligned::THREADS, blocks_per_sm: 3,
        shared_bytes: aligned::shared_bytes::<T>(),
    }
    /// A thread for each element.
    pub static NAIVE: Params = transpose_naive<T in [u8, u16, u32]> {
        body: naive::run::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
