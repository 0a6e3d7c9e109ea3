//! What an op would launch.

use std::fmt;

/// The kernels of one call, from [`Op::plan`](crate::Op::plan). An empty output needs none.
///
/// It depends only on the op's options, on shapes, strides and alignment, and on the device's
/// [`Properties`](crate::Properties). Kernel names and grids may change between releases.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// In order.
    pub launches: Vec<PlannedLaunch>,
    /// For each slow path that the call takes, what would avoid it. The words may change between releases.
    pub warnings: Vec<String>,
}

/// One kernel of a [`Plan`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PlannedLaunch {
    /// The kernel's name, as a profiler shows it.
    pub kernel: &'static str,
    /// Blocks in the grid.
    pub blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Blocks in a cluster.
    pub cluster: u32,
    /// Shared memory of a block.
    pub shared_bytes: u32,
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let launches: Vec<String> = self.launches.iter().map(PlannedLaunch::to_string).collect();
        f.write_str(&if launches.is_empty() { "no kernel".to_owned() } else { launches.join("; then ") })?;
        self.warnings.iter().try_for_each(|warning| write!(f, " (slow: {warning})"))
    }
}

impl fmt::Display for PlannedLaunch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {} blocks of {} threads", self.kernel, self.blocks, self.threads)?;
        if self.cluster > 1 {
            write!(f, " in clusters of {}", self.cluster)?;
        }
        write!(f, ", {} bytes of shared memory", self.shared_bytes)
    }
}
