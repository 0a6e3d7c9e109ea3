//! Finds the rows, or the matrices, of strided tensors with up to three leading axes.

use ferrokern_simt::thread::keep_branch;
use ferrokern_simt::{Address, Global};

use super::divisor::Divisor;

/// The limit on the rows of a small space. It leaves room for the last block and its prefetch to index past the end.
const SMALL_ROWS: usize = 1 << 30;

/// The leading axes that a call's tensors share.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RowSpace {
    /// The number of rows.
    pub count: usize,
    inner_sizes: [Divisor<usize>; 2],
    /// The innermost size in 32 bits, if the space [is small](Self::is_small).
    innermost: Divisor<u32>,
}

/// A row's place along each leading axis, innermost first.
#[derive(Clone, Copy)]
pub(crate) struct RowIndex {
    inner: usize,
    /// Most calls have one leading axis, and skip the arithmetic of the others.
    outer: Option<[usize; 2]>,
}

impl RowIndex {
    /// In a space with one axis.
    pub fn flat(row: usize) -> Self {
        Self { inner: row, outer: None }
    }
}

impl RowSpace {
    /// `sizes` run from the innermost axis outwards.
    pub fn new(sizes: [usize; 3]) -> Self {
        let inner_sizes = [sizes[0], sizes[1]].map(Divisor::<usize>::new);
        let innermost = Divisor::<u32>::new(sizes[0].min(SMALL_ROWS - 1) as u32);
        Self { count: sizes.iter().product(), inner_sizes, innermost }
    }

    /// Whether it has at most two axes, and rows that can be counted in 32 bits.
    pub fn is_small(&self) -> bool {
        self.count < SMALL_ROWS && self.inner_sizes[0].value() * self.inner_sizes[1].value() == self.count
    }

    /// [`index`](Self::index) in a small space, with no branch and a tenth of the instructions.
    pub(crate) fn small_index(&self, row: u32) -> RowIndex {
        let (middle, inner) = self.innermost.div_rem(row);
        RowIndex { inner: inner as usize, outer: Some([middle as usize, 0]) }
    }

    /// Whether it has one axis.
    pub fn is_flat(&self) -> bool {
        self.inner_sizes[0].value() == self.count
    }

    pub(crate) fn index(&self, row: usize) -> RowIndex {
        if self.is_flat() {
            return RowIndex::flat(row);
        }
        keep_branch();
        let (rest, inner) = self.inner_sizes[0].div_rem(row);
        let (outer, middle) = self.inner_sizes[1].div_rem(rest);
        RowIndex { inner, outer: Some([middle, outer]) }
    }
}

/// One tensor's rows in a [`RowSpace`].
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Rows {
    /// The first element; null for an operand that was left out.
    pub address: Address,
    /// In elements, innermost axis first.
    pub strides: [usize; 3],
}

impl Rows {
    /// Whether every row of `T`s starts at a multiple of 16 bytes.
    pub fn is_aligned<T>(&self) -> bool {
        self.address.0.is_multiple_of(16)
            && self.strides.iter().all(|stride| (stride * size_of::<T>()).is_multiple_of(16))
    }

    pub(crate) fn row<T>(&self, index: RowIndex) -> Global<T> {
        let start = self.address.of().at(index.inner * self.strides[0]);
        let Some([middle, outer]) = index.outer else { return start };
        keep_branch();
        start.at(middle * self.strides[1] + outer * self.strides[2])
    }
}

/// Which row of an input each row of a result is computed from.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Gather {
    /// A `u32` for each row of the result. If it is null, each takes the row of its own index.
    pub sources: Address,
    /// The input's last row. The sources lie in a caller's workspace, so they are clamped to it.
    pub last: u32,
}

impl Gather {
    /// The sources from that of `row` on, if there are any.
    pub(crate) fn rows_on(self, row: usize) -> Self {
        let later = Address(self.sources.of::<u32>().at(row).address());
        if self.sources.is_some() { Self { sources: later, ..self } } else { self }
    }

    pub(crate) fn source(&self, row: usize) -> usize {
        if self.sources.is_some() {
            self.sources.of::<u32>().at(row).load().min(self.last) as usize
        } else {
            row
        }
    }
}

/// An `f32` for each row of an operand.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Scales {
    pub address: Address,
    /// Zero if the rows share one.
    pub stride: usize,
}

impl Scales {
    pub(crate) fn at(&self, row: usize) -> Global<f32> {
        self.address.of().at(row * self.stride)
    }
}

/// The elements along each axis of a block that shares a scale, as DeepSeek's and Qwen's checkpoints have it.
pub const SCALE_BLOCK: usize = 128;

/// An `f32` for each block of an operand.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct BlockScales {
    pub address: Address,
    /// From one row of scales to the next, and along a row.
    pub strides: [usize; 2],
}

impl BlockScales {
    pub(crate) fn at(&self, row: usize, block: usize) -> Global<f32> {
        self.address.of().at(row * self.strides[0] + block * self.strides[1])
    }
}
