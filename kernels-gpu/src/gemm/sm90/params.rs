//! The parameters of the Hopper kernels.

use core::mem::offset_of;

use ferrokern_simt::tma::TensorMap;
use ferrokern_simt::{cluster, thread, warp};

use super::boxes::BoxLayout;
use super::lookahead::NextWeight;
use crate::gemm::epilogue::{Epilogue, Fusion};
use crate::gemm::schedule::{Schedule, TileOrigin, Work};
use crate::parts::pipeline::StageBarriers;

/// Rows of a tile for each consumer.
pub const CONSUMER_ROWS: u32 = 64;
/// Shared memory before the stages, for the barriers.
pub const BARRIER_BYTES: u32 = 1024;
/// The most stages that have barriers.
pub const MAX_STAGES: u32 = BARRIER_BYTES / size_of::<StageBarriers>() as u32;

/// The kernels' parameters. Shared memory holds the barriers, the pipeline, then any output buffers.
///
/// On an H200, 300 more bytes of them add 0.25 µs to a short product. So block scales take the room of the epilogue's
/// function, which such a product never has.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// Each operand's map for whole boxes, and its map for the box at the edge. A 4-bit weight has one for its
    /// values and one for its scales and zero points instead.
    pub a_maps: [TensorMap; 2],
    pub b_maps: [TensorMap; 2],
    /// Used only if `stores_boxes`.
    pub output_map: TensorMap,
    pub schedule: Schedule,
    pub a: BoxLayout,
    pub b: BoxLayout,
    pub stages: u32,
    pub stage_bytes: u32,
    /// Swizzle atoms in a step, each of 128 bytes of K.
    pub atoms: u32,
    /// Columns of a block's accumulator. If that is transposed, they are rows of the output.
    pub width: u32,
    /// Output buffers of a warp: 1, 2 or 4. A block with one swapped tile has none.
    pub buffers: u32,
    /// Steps of its first tile that a block prefetches into L2 while the previous kernel runs.
    pub prefetched_steps: u32,
    pub stores_boxes: bool,
    /// Whether no kernel that may still run writes B, so that its loads need not wait for the previous one.
    pub has_settled_b: bool,
    /// In a dense product of floats, the rows of a tile. They are whole warp tiles, but may not fill its consumers.
    pub height: u8,
    /// For a 4-bit weight, the base-2 logarithm of the units in a group.
    pub group_shift: u32,
    pub epilogue: Epilogue,
    pub next_weight: NextWeight,
}

impl Params {
    /// With the rest zero, and so with none of the options.
    pub fn new(schedule: Schedule, epilogue: Epilogue) -> Self {
        Self {
            a_maps: Default::default(),
            b_maps: Default::default(),
            output_map: TensorMap::default(),
            schedule,
            a: BoxLayout::default(),
            b: BoxLayout::default(),
            stages: 0,
            stage_bytes: 0,
            atoms: 0,
            width: 0,
            buffers: 0,
            prefetched_steps: 0,
            stores_boxes: false,
            has_settled_b: false,
            height: 0,
            group_shift: 0,
            epilogue,
            next_weight: NextWeight::default(),
        }
    }

    /// Blocks in a cluster. Those that share A lie side by side, and those that share B one above the other.
    pub(super) fn cluster(&self) -> u32 {
        1 + self.a.multicast + self.b.multicast
    }

    /// This block's tiles of a dense product, in a cluster of up to two.
    pub(super) fn own_tiles(&self) -> impl Iterator<Item = Work> {
        let shift = self.cluster() - 1;
        self.schedule.walk(thread::block() >> shift, thread::blocks() >> shift, cluster::rank())
    }

    /// This warp's place in the tile at `origin`. A warp below the tile's height is put past the output's end.
    pub(super) fn warp_origin<F: Fusion>(&self, origin: TileOrigin) -> TileOrigin {
        // Recompute the warp index: no uniform register is free to hold it across the main loop.
        let row = 16 * warp::index();
        let is_inside = F::IS_SCALED || F::IS_GROUPED || F::IS_CONVOLUTION || row < self.height.into();
        origin.moved(if is_inside { row } else { self.epilogue.rows as u32 }, 0)
    }

    /// Columns of the output in a block's tile.
    pub(super) fn tile_columns(&self) -> u32 {
        self.width >> u32::from(self.epilogue.gated)
    }

    /// Has a warp bring what the epilogue reads into the constant cache. Those misses would delay a tile's first store.
    pub(super) fn prefetch_epilogue() {
        const LINE_BYTES: u32 = 64;
        let [first, last] = [offset_of!(Self, stages) as u32, size_of::<Self>() as u32 - 4];
        thread::prefetch_params((first + warp::lane() * LINE_BYTES).min(last));
    }

    /// Waits until the pipeline's barriers are initialised, in the whole cluster. Every warp calls this once.
    pub(super) fn await_barrier_init(&self) {
        if self.cluster() > 1 { cluster::sync_relaxed() } else { thread::sync_roles() }
    }
}
