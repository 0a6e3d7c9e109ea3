//! What a call tells the log and a profiler.

use std::fmt;

use crate::device::Operand;

/// An op with its tensors, as in `Softmax(input [4, 7] by [8, 1], output [4, 7] by [7, 1])`.
pub struct Call<'a> {
    pub op: &'static str,
    pub operands: &'a [Operand<'a>],
}

impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}(", self.op)?;
        for (index, Operand { name, extent, .. }) in self.operands.iter().enumerate() {
            let rank = extent.axes.iter().rposition(|&axis| axis != (1, 0)).map_or(1, |last| last + 1);
            let (shape, strides) = (extent.axes.map(|axis| axis.0), extent.axes.map(|axis| axis.1));
            let comma = if index > 0 { ", " } else { "" };
            write!(f, "{comma}{name} {:?} by {:?}", &shape[..rank], &strides[..rank])?;
            if !extent.address.is_multiple_of(16) {
                write!(f, " from 16n+{}", extent.address % 16)?;
            }
        }
        f.write_str(")")
    }
}

/// An NVTX range on this thread, until it is dropped.
#[cfg(feature = "nvtx")]
pub struct Range(());

#[cfg(feature = "nvtx")]
impl Range {
    pub fn open(name: &str) -> Self {
        // The C function under `nvtx::range_push!`, which allocates where a launch must not.
        unsafe extern "C" {
            fn ffi_range_push(name: *const std::ffi::c_char) -> std::ffi::c_int;
        }
        let mut text = [0u8; 32];
        let len = name.len().min(text.len() - 1);
        text[..len].copy_from_slice(&name.as_bytes()[..len]);
        // SAFETY: the pinned version of nvtx defines it so. The text ends in a zero, and is not kept.
        unsafe { ffi_range_push(text.as_ptr().cast()) };
        Self(())
    }
}

#[cfg(feature = "nvtx")]
impl Drop for Range {
    fn drop(&mut self) {
        nvtx::range_pop!();
    }
}
