//! What a call tells the log and a profiler.

use std::fmt;

use crate::device::Operand;

/// The target of every line, whichever module writes it.
pub const TARGET: &str = "ferrokern";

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
    /// `None` unless a profiler listens: opening a range allocates.
    pub fn open(name: &str) -> Option<Self> {
        use std::sync::LazyLock;

        // This is how Nsight Systems and Nsight Compute hand NVTX their library.
        static PROFILED: LazyLock<bool> =
            LazyLock::new(|| std::env::var_os("NVTX_INJECTION64_PATH").is_some());
        PROFILED.then(|| {
            nvtx::range_push!("{name}");
            Self(())
        })
    }
}

#[cfg(feature = "nvtx")]
impl Drop for Range {
    fn drop(&mut self) {
        nvtx::range_pop!();
    }
}
