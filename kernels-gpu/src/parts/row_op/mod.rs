//! The skeleton of the ops that scale a row by a statistic of it.
//!
//! Part of a warp, a few warps, a block or a cluster takes each row, and holds it in registers.
//!
//! Which thread takes which column depends on the width alone, so alignment changes no bit of a result.

mod builds;
mod exchange;
pub(crate) mod plain;
pub(crate) mod ring;
mod span;

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Float, Packet, thread};

pub use builds::Builds;
pub(crate) use builds::row_kernels;
use exchange::Exchange;
pub(crate) use exchange::Statistic;
pub(crate) use span::Span;

use super::rows::{RowIndex, RowSpace, Rows};

/// One thread alone would read half a sector at a time. On an H200, eight make rows of 64 over 40% slower.
pub const MIN_ROW_THREADS: u32 = 2;
/// Threads in a block for short rows.
pub const SHORT_THREADS: u32 = 128;
/// Threads in a block for the longest rows, which alone have clusters and stretches.
pub const LONG_THREADS: u32 = 512;
/// The most blocks that share a row.
pub const MAX_CLUSTER: u32 = 8;
/// The most steps that the ring holds.
pub const MAX_STAGES: u32 = 4;

/// How the rows are dealt out.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Deal {
    /// The base-2 logarithm of the threads of one block that share a row.
    pub row_threads_log2: u32,
    /// Packets that a thread holds.
    pub packets: u32,
    /// The base-2 logarithm of the blocks that share a row.
    pub cluster_log2: u32,
    /// The parts that a row is read in.
    pub stretches: u32,
    /// Steps that are loaded ahead: none in the plain kernel.
    pub stages: u32,
}

/// The rows of a call.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct RowParams {
    pub input: Rows,
    /// A residual or a mask, or null.
    pub addend: Rows,
    /// May be the input.
    pub output: Rows,
    pub space: RowSpace,
    pub columns: usize,
    pub deal: Deal,
    /// Whether every row of every operand is whole, aligned packets.
    pub wide: bool,
}

impl RowParams {
    /// The shared memory of a block of `threads`, with a ring of `stages`.
    pub fn shared_bytes(&self, threads: u32, stages: u32) -> u32 {
        Exchange::bytes(threads) + 16 * stages * self.stage_packets(threads)
    }

    /// A span that is off alignment touches one packet more.
    fn slot_packets(&self) -> u32 {
        (self.deal.packets << self.lanes_log2()) + u32::from(!self.wide)
    }

    fn operand_packets(&self, threads: u32) -> u32 {
        (threads >> self.lanes_log2()) * self.slot_packets()
    }

    fn stage_packets(&self, threads: u32) -> u32 {
        self.operand_packets(threads) << u32::from(self.addend.address.is_some())
    }

    fn lanes_log2(&self) -> u32 {
        self.deal.row_threads_log2.min(LANES.ilog2())
    }
}

/// What differs between the ops. A thread holds up to `N` packets of a row.
pub(crate) trait RowOp<T: Float, const N: usize> {
    /// A packet of the row, in the form that is held.
    type Part: Copy;
    /// What a packet's columns need in every row.
    type Weights: Copy;
    type Statistic: Statistic;
    /// Whether the weights fit the registers of a plain kernel from the start, which hides their latency.
    const LIGHT: bool;

    /// Asks L2 for what [`weights`](Self::weights) will read.
    fn prefetch(&self, span: Span<T, N>);
    fn weights(&self, span: Span<T, N>, packet: usize) -> Self::Weights;
    fn hold(&self, input: Packet<T>) -> Self::Part;
    fn add(&self, input: Self::Part, addend: Option<Packet<T>>) -> Self::Part;
    /// This thread's share of the statistic. It may change the parts into what [`write`](Self::write) needs.
    fn measure(&self, span: Span<T, N>, parts: &mut [Self::Part; N]) -> Self::Statistic;
    /// `statistics` are this thread's share, and the whole row's.
    fn write(
        &self,
        span: Span<T, N>,
        index: RowIndex,
        parts: &[Self::Part; N],
        weights: impl Fn(usize) -> Self::Weights,
        statistics: [Self::Statistic; 2],
    );
}

/// The thread's index, read anew. Whatever follows from it would otherwise stay in registers from row to row.
fn late_index() -> u32 {
    thread::opaque(thread::index())
}
