//! The skeleton of the ops that scale a row by a statistic of it.
//!
//! Part of a warp, a few warps, a block or a cluster takes each row, and holds it in registers.
//!
//! Rows that are no whole number of vectors are each aligned differently. If a row is aligned alike in every operand,
//! its head and tail are *peeled* off as single elements, and the rest moves in aligned vectors. Without peeling, the
//! thread mapping depends on the width alone, so alignment changes no bit of a result.

pub mod flat;
mod kernels;
pub mod persistent;
pub mod plain;
mod reducer;
pub mod shift;
mod span;
mod staging;

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Address, Float, Vector, thread};

pub use kernels::RowKernels;
pub(crate) use kernels::row_kernels;
pub(crate) use reducer::{Reducer, Statistic};
pub(crate) use span::Span;

use super::rows::{RowIndex, RowSpace, Rows};

/// The fewest threads that share a row. One alone would read half a sector at a time. On an H200, a minimum of eight
/// makes rows of 64 over 40% slower.
pub const MIN_ROW_THREADS: u32 = 2;
/// Threads in a block for short rows.
pub const SHORT_THREADS: u32 = 128;
/// The most threads in a block.
pub const LONG_THREADS: u32 = 512;
/// The most blocks that share a row.
pub const MAX_CLUSTER: u32 = 8;

/// Which threads take which rows and columns.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ThreadMapping {
    /// The base-2 logarithm, rounded up, of the threads of one block that share a row.
    pub row_threads_log2: u32,
    /// The warps that those threads lie in.
    pub warps: u32,
    /// Vectors that a thread holds.
    pub vectors: u32,
    /// Blocks that share a row.
    pub cluster: u32,
    /// The chunks that a row is read in: 1, unless it is too long for the registers.
    pub chunks: u32,
    /// The prefetch distance in rows. A persistent block copies that row for its next step, and any other block
    /// prefetches it into L2.
    pub rows_ahead: u32,
}

impl ThreadMapping {
    /// Rows that a block takes at once.
    pub fn block_rows(&self) -> u32 {
        (SHORT_THREADS >> self.row_threads_log2).max(1)
    }

    /// Threads in a block.
    pub fn threads(&self) -> u32 {
        self.block_rows() * (self.warps * LANES).min(1 << self.row_threads_log2)
    }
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
    /// The weight and the bias, with an element for each column. A bias that is null reads as zeros.
    pub affine: [Address; 2],
    /// For peeled rows, `affine` points to [copies](shift), one for each length of the head. They are this many
    /// elements apart.
    pub affine_stride: u32,
    pub space: RowSpace,
    pub columns: usize,
    pub mapping: ThreadMapping,
    /// Whether every row of every operand is whole, aligned vectors, apart from a peeled head and tail.
    pub vectorized: bool,
    /// For the input and the addend: whether the 16 bytes before a row belong to the previous row, and so may be
    /// read.
    pub packed: [bool; 2],
    /// Whether the addend is laid out unlike the rest, so that a peeled or flat kernel reads it element by element.
    pub gathers_addend: bool,
}

impl RowParams {
    /// The shared memory of a block of the plain kernel.
    pub const PLAIN_SHARED_BYTES: u32 = Reducer::bytes(false);
    /// The same in a cluster.
    pub const SPREAD_SHARED_BYTES: u32 = Reducer::bytes(true);

    /// The same in a [persistent] kernel, for an op that reads `affine` of the weight and the bias.
    pub fn persistent_shared_bytes(&self, affine: usize, clustered: bool) -> u32 {
        Reducer::bytes(clustered)
            + 16 * (self.mapping.threads() >> self.lanes_log2()) * self.span_vectors(affine)
    }

    /// Vectors of shared memory for one operand of a span. A misaligned span touches one more.
    fn slot_vectors(&self) -> u32 {
        (self.mapping.vectors << self.lanes_log2()) + u32::from(!self.vectorized)
    }

    fn operand_vectors(&self) -> u32 {
        self.slot_vectors() << u32::from(self.addend.address.is_some())
    }

    fn span_vectors(&self, affine: usize) -> u32 {
        self.operand_vectors() + affine as u32 * (self.mapping.vectors << self.lanes_log2())
    }

    fn lanes_log2(&self) -> u32 {
        self.mapping.row_threads_log2.min(LANES.ilog2())
    }

    /// Prefetches into L2 all that a span will read.
    fn prefetch<T: Float, O: RowOp<T>, const N: usize>(&self, span: Span<T, N>, index: RowIndex) {
        span.prefetch(self.input.row(index));
        span.only_if(self.addend.address.is_some()).prefetch(self.addend.row(index));
        (0..O::AFFINE_COUNT)
            .for_each(|i| span.only_if(self.affine[i].is_some()).prefetch(self.affine[i].of()));
    }

    fn weights<T: Float, O: RowOp<T>, const N: usize>(&self, span: Span<T, N>, vector: usize) -> Weights<T> {
        let copy = (span.head() * self.affine_stride) as usize;
        let exists = |i: usize| i < O::AFFINE_COUNT && (i == 0 || self.affine[i].is_some());
        core::array::from_fn(|i| span.only_if(exists(i)).load(self.affine[i].of().at(copy), vector))
    }
}

/// The weights and the biases of a vector's columns.
pub(crate) type Weights<T> = [Vector<T>; 2];

/// What differs between the ops. A thread holds up to `N` vectors of a row.
pub(crate) trait RowOp<T: Float> {
    /// A vector of the row, in the form that stays in registers.
    type Part: Copy;
    type Statistic: Statistic;
    /// How many of [`RowParams::affine`] it reads.
    const AFFINE_COUNT: usize;
    /// Whether it is built for [`RowParams::gathers_addend`]. That suits an addend which many rows share in L1.
    const CAN_GATHER_ADDEND: bool = false;

    fn hold(&self, input: Vector<T>) -> Self::Part;
    fn add(&self, input: Self::Part, addend: Option<Vector<T>>) -> Self::Part;

    /// A thread's parts, with its `addends` if the call `has_addend`.
    fn add_all<const N: usize>(
        &self,
        inputs: [Vector<T>; N],
        has_addend: bool,
        addends: impl FnOnce() -> [Vector<T>; N],
    ) -> [Self::Part; N] {
        if !has_addend {
            return core::array::from_fn(|i| self.add(self.hold(inputs[i]), None));
        }
        thread::keep_branch();
        let addends = addends();
        core::array::from_fn(|i| self.add(self.hold(inputs[i]), Some(addends[i])))
    }

    /// This thread's share of the statistic. It may change the parts into what [`write`](Self::write) needs.
    fn measure<const N: usize>(&self, span: Span<T, N>, parts: &mut [Self::Part; N]) -> Self::Statistic;
    /// `statistics` are this thread's share, and the whole row's.
    fn write<const N: usize>(
        &self,
        span: Span<T, N>,
        index: RowIndex,
        parts: &[Self::Part; N],
        weights: impl Fn(usize) -> Weights<T>,
        statistics: [Self::Statistic; 2],
    );
}

/// The thread's index, hidden from the optimiser, which would keep everything derived from it in registers from row
/// to row.
fn opaque_index() -> u32 {
    thread::opaque(thread::index())
}
