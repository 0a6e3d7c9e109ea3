//! The layout of a packed 4-bit weight.

use ferrokern_simt::{Address, Global, Vector};

/// Quantized values in a vector. No group is smaller.
pub const UNIT: usize = 32;
/// The depth of a step of the main loops: 128 bytes of quantized values.
pub const STEP_UNITS: u32 = 8;

/// A packed weight.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Weight {
    /// For each row, a vector for each unit of its depth, in the order of [`nibble_place`].
    pub quantized: Address,
    /// For each group, a word of [`pack_scale_zero`](ferrokern_simt::quantized::pack_scale_zero) for each row.
    pub scale_zero: Address,
    /// Words from one group's terms to the next's: whole vectors.
    pub scale_zero_stride: usize,
    /// N.
    pub rows: usize,
    /// Units in a row.
    pub units: usize,
    /// A group is two to this power of units.
    pub group_shift: u32,
}

/// The word of its vector that holds the code at `k`, and its first bit there.
///
/// Word `w` has what `mma` wants of the lanes `4 * row + w`, so that each shift by four bits gives an operand.
pub const fn nibble_place(k: usize) -> (usize, usize) {
    (k % 8 / 2, k % UNIT / 8 * 4 + k % 2 * 16)
}

impl Weight {
    pub(super) fn quantized(&self, row: usize, unit: usize) -> Global<Vector<u32>> {
        self.quantized.of().at(row * self.units + unit)
    }

    pub(super) fn scale_zero(&self, row: usize, unit: usize) -> Global<u32> {
        self.scale_zero.of().at((unit >> self.group_shift) * self.scale_zero_stride + row)
    }
}
