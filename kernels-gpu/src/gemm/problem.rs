//! The description of a product that every kernel takes.

use ferrokern_simt::{Address, Global};

use super::epilogue::{Epilogue, batch_offset};

/// How a portable kernel brings an operand into shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Access {
    /// In aligned vectors along K.
    KMajor,
    /// In aligned vectors along M or N. Only 16-bit elements can come this way.
    MnMajor,
    /// Element by element.
    Gathered,
}

/// A batch of operands, each of `rows` by K. Strides are in elements.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Operand {
    pub address: Address,
    pub rows: usize,
    pub row_stride: usize,
    pub k_stride: usize,
    pub batch_strides: [usize; 2],
    pub access: Access,
}

impl Operand {
    pub(super) fn at<T>(&self, batch: [usize; 2], row: usize, k: usize) -> Global<T> {
        let matrix = batch_offset(batch, self.batch_strides);
        self.address.of().at(matrix + row * self.row_stride + k * self.k_stride)
    }
}

/// What to compute.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Problem {
    /// M × K.
    pub a: Operand,
    /// N × K; 2N × K if the epilogue is gated.
    pub b: Operand,
    /// K.
    pub k: usize,
    /// The sizes of the batch's axes.
    pub batches: [usize; 2],
    /// What becomes of the accumulator.
    pub epilogue: Epilogue,
}

impl Problem {
    /// Matrices in the batch.
    pub fn matrices(&self) -> usize {
        self.batches[0] * self.batches[1]
    }
}
