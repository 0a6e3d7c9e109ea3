//! What the simulator reports.

/// Something a kernel did that would be undefined, or a hang, on a GPU.
#[derive(Clone, Debug, thiserror::Error)]
#[error("kernel {kernel}, block {block}, thread {thread}: {cause}")]
pub struct Fault {
    /// The kernel's name.
    pub kernel: &'static str,
    /// The block's index in the grid.
    pub block: u32,
    /// The thread's index in the block.
    pub thread: u32,
    /// What it did.
    pub cause: Cause,
}

/// The kinds of [`Fault`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Cause {
    #[error("{access} of {bytes} bytes at {address:#x} is outside the views passed to the launch")]
    OutsideViews { access: &'static str, address: u64, bytes: usize },
    #[error("access of {bytes} bytes at offset {address} is outside the {size} bytes of shared memory")]
    OutsideShared { address: u32, bytes: usize, size: usize },
    #[error("address {address:#x} is not aligned to {alignment} bytes")]
    Misaligned { address: u64, alignment: usize },
    #[error("deadlock: waits at {0}, and no thread can run")]
    Deadlock(&'static str),
    #[error("reached {reached} while its warp is at {expected}")]
    Diverged { reached: &'static str, expected: &'static str },
    #[error("the launch asks for {asked} {what}, and the device allows {allowed}")]
    PastLimit { what: &'static str, asked: u32, allowed: u32 },
    #[error("{0}")]
    Misuse(&'static str),
    #[error("panicked: {0}")]
    Panic(String),
}

pub(super) type Checked<T = ()> = Result<T, Cause>;

pub(super) fn require(holds: bool, otherwise: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(Cause::Misuse(otherwise)) }
}

/// `alignment` is a power of two.
pub(super) fn require_aligned(address: u64, alignment: usize) -> Checked {
    if address & (alignment as u64 - 1) == 0 { Ok(()) } else { Err(Cause::Misaligned { address, alignment }) }
}
