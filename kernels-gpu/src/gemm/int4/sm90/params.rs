//! The layout of a stage, the parameters of the kernel, and the tiles that they give a block.

use ferrokern_simt::tma::{ROW_BYTES, TensorMap};

use crate::gemm::epilogue::{Epilogue, TileOrigin};
use crate::gemm::int4::weight::STEP_UNITS;
use crate::gemm::schedule::Schedule;
use crate::parts::schedule::block_items;

/// Rows of the weight in a tile: two halves, which are neighbours, or the gates and the values of a gated product.
pub const COLUMNS: u32 = 2 * HALF_COLUMNS;
/// Rows of the weight in a box of 4-bit values.
pub const HALF_COLUMNS: u32 = 64;
/// The rows of input that a tile can have.
pub const TILE_ROWS: [u32; 3] = [16, 32, 64];

/// A stage holds the 4-bit values, then the scales and zero points, then the input.
pub(super) const SCALE_ZERO_OFFSET: u32 = COLUMNS * ROW_BYTES;
/// A box of scales and zero points has a row of 32 words for each group of the step.
pub(super) const SCALE_ZERO_BOX_COLUMNS: u32 = ROW_BYTES / 4;
pub(super) const SCALE_ZERO_BOX_BYTES: u32 = STEP_UNITS * ROW_BYTES;
pub(super) const INPUT_OFFSET: u32 =
    SCALE_ZERO_OFFSET + COLUMNS / SCALE_ZERO_BOX_COLUMNS * SCALE_ZERO_BOX_BYTES;
/// Swizzle atoms of the input in a step. Each covers two units of K.
pub(super) const ATOMS: u32 = STEP_UNITS / 2;

/// The size of a stage, for tiles of `tile_rows`.
pub const fn stage_bytes(tile_rows: u32) -> u32 {
    INPUT_OFFSET + ATOMS * tile_rows * ROW_BYTES
}

/// The kernel's parameters. Shared memory holds the barriers, then the pipeline.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// TMA moves this map and the next as 32-bit words.
    pub quantized: TensorMap,
    pub scale_zero: TensorMap,
    /// For whole tiles, and for the one at the edge: TMA is slow over rows outside a tensor.
    pub input: [TensorMap; 2],
    pub epilogue: Epilogue,
    pub schedule: Schedule<u32>,
    pub weight_rows: u32,
    pub group_shift: u32,
    /// One of [`TILE_ROWS`].
    pub tile_rows: u32,
    pub stages: u32,
    /// Whether the weight is read only once, so that L2 need not keep it.
    pub streamed: bool,
}

/// A block's tile.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub origin: TileOrigin,
    pub first_step: u32,
    /// At least one.
    pub steps: u32,
}

impl Params {
    pub(super) fn own_work(&self) -> impl Iterator<Item = Work> {
        block_items(self.schedule.tiles.count as usize).map(|item| {
            let place = self.schedule.tiles.place(item as u32);
            let (_, first_step, steps) = self.schedule.split(place.batch);
            let (row, column) =
                (place.row * self.tile_rows, place.column * (COLUMNS >> u32::from(self.epilogue.gated)));
            let origin =
                TileOrigin { batch: [place.batch as usize, 0], row: row as usize, column: column as usize };
            Work { origin, first_step, steps }
        })
    }
}
