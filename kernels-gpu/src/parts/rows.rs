//! Finds the rows, or the matrices, of strided tensors with up to three leading axes.

use ferrokern_simt::{Address, Global};

use super::divisor::Divisor;

/// The leading axes that a call's tensors share.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RowSpace {
    /// Rows in all.
    pub count: usize,
    inner_sizes: [Divisor<usize>; 2],
}

/// A row's place along each leading axis, innermost first.
#[derive(Clone, Copy)]
pub(crate) struct RowIndex([usize; 3]);

impl RowSpace {
    /// `sizes` run from the innermost axis outwards.
    pub fn new(sizes: [usize; 3]) -> Self {
        let inner_sizes = [sizes[0], sizes[1]].map(Divisor::<usize>::new);
        Self { count: sizes.iter().product(), inner_sizes }
    }

    pub(crate) fn index(&self, row: usize) -> RowIndex {
        if self.inner_sizes[0].value() == self.count {
            return RowIndex([row, 0, 0]);
        }
        let (rest, inner) = self.inner_sizes[0].split(row);
        let (outer, middle) = self.inner_sizes[1].split(rest);
        RowIndex([inner, middle, outer])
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

    pub(crate) fn row<T>(&self, RowIndex(index): RowIndex) -> Global<T> {
        let [inner, middle, outer] = self.strides;
        self.address.of().at(index[0] * inner + index[1] * middle + index[2] * outer)
    }
}
