//! Where a view lies in memory.

use std::ops::Range;

use crate::tensor::MAX_RANK;

/// The elements of a view, without its type.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub address: u64,
    pub element_bytes: usize,
    /// Each axis's size, and its stride in elements.
    pub axes: [(usize, usize); MAX_RANK],
    pub writable: bool,
}

impl Extent {
    pub(super) fn writable_bytes(address: u64, bytes: usize) -> Self {
        Self { writable: true, ..Self::readable_bytes(address, bytes) }
    }

    pub(super) fn readable_bytes(address: u64, bytes: usize) -> Self {
        let mut axes = [(1, 0); MAX_RANK];
        axes[0] = (bytes, 1);
        Self { address, element_bytes: 1, axes, writable: false }
    }

    /// The addresses from its first element to the end of its last.
    pub(super) fn bytes(&self) -> Range<u64> {
        if self.distinct_bytes() == 0 {
            return 0..0;
        }
        let last: usize = self.axes.iter().map(|&(size, stride)| (size - 1) * stride).sum();
        self.address..self.address + ((last + 1) * self.element_bytes) as u64
    }

    /// The bytes of its elements, with those that are broadcast counted once.
    pub fn distinct_bytes(&self) -> u64 {
        let sizes = self.axes.iter().map(|&(size, stride)| if stride == 0 { size.min(1) } else { size });
        sizes.fold(self.element_bytes as u64, |bytes, size| bytes.saturating_mul(size as u64))
    }
}
