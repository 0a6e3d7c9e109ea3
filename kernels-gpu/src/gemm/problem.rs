//! The description of a product that every kernel takes.

use ferrokern_simt::{Address, Global, Scalar, Vector, thread};

use super::block_scales::BlockScaling;
use super::epilogue::{Epilogue, batch_offset};
use crate::parts::schedule::remaining;
use crate::parts::vectors;
use crate::parts::weight::Weight;

/// The operands' types, and how their products are accumulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Format {
    /// Both have the kernel's type.
    Float,
    /// Exactly, in `i32`.
    I8,
    /// In `f32`. Hopper accumulates each 128 elements of K in 14 bits, and then promotes that sum.
    E4m3,
    /// Hopper accumulates all of K in 14 bits.
    E4m3FastAccumulation,
    /// As [`E4m3`](Self::E4m3), with each sum of 128 elements multiplied by its [`BlockScaling`].
    E4m3Blocks,
    /// `a` has the kernel's type, and `b` is a [`Weight`].
    WeightOnly,
    /// The same, for one part of 4-bit values in order, with zero points and scales of the kernel's type for groups of
    /// 32, 64 or 128. Those decode in pairs of 16 bits.
    Int4,
}

impl Format {
    /// Whether `b` is a [`Weight`].
    pub fn has_weight(self) -> bool {
        matches!(self, Self::WeightOnly | Self::Int4)
    }
}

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
    /// `k_stride` if the operand is MN-major, else `row_stride`. Choosing on the host saves registers.
    pub line_stride: usize,
    pub batch_strides: [usize; 2],
    pub access: Access,
}

impl Operand {
    pub(super) fn at<T>(&self, batch: [usize; 2], row: usize, k: usize) -> Global<T> {
        let matrix = batch_offset(batch, self.batch_strides);
        self.address.of().at(matrix + row * self.row_stride + k * self.k_stride)
    }

    /// Loads the vector from `k` of a contiguous `row` element by element, with zeros from `end` on.
    pub(super) fn unaligned<T: Scalar>(&self, row: usize, [k, end]: [usize; 2]) -> Vector<T> {
        vectors::gather(self.address.of().at(row * self.row_stride + k), 1, remaining(k, end, 16))
    }

    /// Moves `place` on by so many `rows`, in one instruction. Their stride in bytes fits 32 bits.
    pub(super) fn rows_on<T>(&self, place: Global<T>, rows: u32) -> Global<Vector<T>> {
        let stride = thread::opaque((self.row_stride * size_of::<T>()) as u32);
        place.cast::<u8>().at(rows as usize * stride as usize).cast()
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
    /// What the operands hold.
    pub format: Format,
    /// If the format [has one](Format::has_weight), it stands for `b`, which then has only its number of rows.
    pub weight: Weight,
    /// For [`Format::E4m3Blocks`].
    pub block_scaling: BlockScaling,
}
