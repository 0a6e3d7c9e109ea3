//! What a device is, as far as the choice of kernels goes.

use std::fmt;

use ferrokern_simt::{Targets, Variant};

/// A set of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arch {
    /// The portable kernels, for compute capability 8.0 and everything after it.
    Sm80,
    /// The kernels for Hopper (H100, H200): TMA, `wgmma`, clusters and dependent launch.
    Sm90,
}

impl Arch {
    /// Which build of `variant` a device of this architecture runs, if any.
    pub(crate) fn build_of(self, variant: &Variant) -> Option<Arch> {
        match (variant.targets, self) {
            (Targets::Portable, _) => Some(Arch::Sm80),
            (Targets::Hopper, Arch::Sm80) => None,
            (Targets::Hopper | Targets::Both, _) => Some(self),
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Arch::Sm80 => "sm_80",
            Arch::Sm90 => "sm_90a",
        })
    }
}

/// A device's description. A [`Plan`](crate::Plan) depends on nothing else about the device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Properties {
    /// The product's name.
    pub name: String,
    /// The kernels it runs.
    pub arch: Arch,
    /// Streaming multiprocessors.
    pub sm_count: u32,
    /// The most shared memory that a block can have, in bytes.
    pub shared_bytes_per_block: u32,
    /// The most blocks in a cluster. It is 8 on a whole Hopper GPU, may be less on a part of one, and is 1 with the
    /// portable kernels.
    pub blocks_per_cluster: u32,
    /// The SMs that clusters of four or eight blocks can fill, since a cluster keeps to one group of SMs.
    pub(crate) clustered_sm_count: u32,
    /// The peak rate of its memory, from the clock and the bus that the driver reports.
    pub memory_bytes_per_second: u64,
    /// Whether this is the simulator.
    pub simulated: bool,
}

impl Properties {
    /// The device memory that each stream keeps for its ops' partial results: at most 64 MiB.
    pub fn scratch_bytes(&self) -> usize {
        // A product is split only to fill the SMs, so two of the largest tiles of sums for each are plenty.
        (self.sm_count as usize * (256 << 10)).min(64 << 20)
    }
}

impl fmt::Display for Properties {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {} kernels", self.name, self.arch)
    }
}

/// What a kernel takes of an SM, as the driver has compiled it for one GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resources {
    /// Registers of a thread, when its block starts.
    pub registers: u32,
    /// Shared memory of a block.
    pub shared_bytes: u32,
    /// The blocks that fit an SM together.
    pub blocks_per_sm: u32,
    /// The share of an SM's threads that those blocks take, up to 1.
    pub occupancy: f64,
}
