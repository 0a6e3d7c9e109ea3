//! The parameters of the Hopper kernels, and the tiles that they give a block.

use ferrokern_simt::tma::TensorMap;
use ferrokern_simt::{cluster, thread};

use super::boxes::BoxLayout;
use crate::gemm::epilogue::{Epilogue, TileOrigin};
use crate::gemm::schedule::Schedule;
use crate::parts::divisor::Divisor;
use crate::parts::pipeline::StageBarriers;

/// Rows of a tile for each consumer.
pub const CONSUMER_ROWS: u32 = 64;
/// Shared memory before the stages, for the barriers.
pub const BARRIER_BYTES: u32 = 1024;
/// The most stages that have barriers.
pub const MAX_STAGES: u32 = BARRIER_BYTES / size_of::<StageBarriers>() as u32;

/// The kernels' parameters. Shared memory holds the barriers, the pipeline, then each warp's output buffers.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// Each operand's map for whole boxes, and its map for the box at the edge.
    pub a_maps: [TensorMap; 2],
    pub b_maps: [TensorMap; 2],
    /// Used only if `stores_boxes`.
    pub output_map: TensorMap,
    pub epilogue: Epilogue,
    /// A tile here is a whole cluster's.
    pub schedule: Schedule<u32>,
    pub a: BoxLayout,
    pub b: BoxLayout,
    pub stages: u32,
    pub stage_bytes: u32,
    /// Swizzle atoms in a step, each of 128 bytes of K.
    pub atoms: u32,
    /// Columns of a block's accumulator.
    pub width: u32,
    /// Output buffers of a warp: 1, 2 or 4.
    pub buffers: u32,
    /// Steps of its first tile that a block prefetches into L2 while the previous kernel runs.
    pub prefetched_steps: u32,
    pub stores_boxes: bool,
    /// The size of the batch's inner axis.
    pub inner_batches: Divisor<u32>,
}

/// A block's tile.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub origin: TileOrigin,
    /// The operands' index along the batch's outer axis. That of `origin` counts the splits too.
    pub outer_batch: u32,
    pub first_step: u32,
    /// At least one, since TMA cannot address an empty matrix.
    pub steps: u32,
}

impl Params {
    /// Blocks in a cluster. Two that share A lie side by side, and two that share B one above the other.
    pub(super) fn cluster(&self) -> u32 {
        1 + self.a.multicast + self.b.multicast
    }

    /// Columns of the output in a block's tile.
    pub(super) fn tile_columns(&self) -> u32 {
        self.width >> u32::from(self.epilogue.gated)
    }

    /// This block's tiles: at least one. Without `has_inner_axis`, the batch's inner axis is taken to have size 1.
    pub(super) fn own_work(&self, tile_rows: u32, has_inner_axis: bool) -> impl Iterator<Item = Work> {
        let shift = self.cluster() - 1;
        let mut next = thread::block() >> shift;
        core::iter::from_fn(move || {
            let item = next;
            next += thread::blocks() >> shift;
            (item < self.schedule.tiles.count).then(|| self.work(item, tile_rows, has_inner_axis))
        })
    }

    fn work(&self, item: u32, tile_rows: u32, has_inner_axis: bool) -> Work {
        let place = self.schedule.tiles.place(item);
        let own = |index: u32, paired: u32| (index << paired) + (cluster::rank() & paired);
        let row = own(place.row, self.b.multicast) * tile_rows;
        let column = own(place.column, self.a.multicast) * self.tile_columns();
        let (outer, inner) =
            if has_inner_axis { self.inner_batches.div_rem(place.batch) } else { (place.batch, 0) };
        let (outer_batch, first_step, steps) = self.schedule.split(outer);
        let batch = [outer as usize, inner as usize];
        let origin = TileOrigin { batch, row: row as usize, column: column as usize };
        Work { origin, outer_batch, first_step, steps }
    }

    /// Waits until the pipeline's barriers are initialised, in the whole cluster. Every warp calls this once.
    pub(super) fn await_barrier_init(&self) {
        if self.cluster() > 1 { cluster::sync_relaxed() } else { thread::sync_roles() }
    }
}
