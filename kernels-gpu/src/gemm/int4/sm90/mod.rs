//! The Hopper kernel. A warp feeds a ring by TMA, and two warpgroups decode 64 rows of the weight each.
//!
//! `wgmma` takes only its left operand from registers. So that is the weight, the input is the right one, and
//! the sums come out transposed.

mod consume;
mod feed;

use ferrokern_simt::tma::{ROW_BYTES, TensorMap};
use ferrokern_simt::{Half, Shared, thread, warp, wgmma};

use super::STEP_UNITS;
use crate::gemm::epilogue::Corner;
use crate::gemm::sm90::GATE_BYTES;
use crate::gemm::{Epilogue, Schedule};
use crate::parts::pipeline::{Gate, Ring};
use crate::parts::schedule::block_items;

/// Rows of the weight in a tile: two halves, which are neighbours, or the gates and the values of a gated product.
pub const COLUMNS: u32 = 2 * HALF_COLUMNS;
/// Rows of the weight in a box of codes.
pub const HALF_COLUMNS: u32 = 64;
/// The rows of input that a tile can have.
pub const TILE_ROWS: [u32; 3] = [16, 32, 64];
pub(super) const THREADS: u32 = CONSUMERS * wgmma::THREADS + warp::LANES;
const CONSUMERS: u32 = 2;

/// A stage holds the codes, then the terms, then the input.
const TERMS_OFFSET: u32 = COLUMNS * ROW_BYTES;
/// A box of terms has a line of 32 columns for each group of the step.
const TERM_BOX_COLUMNS: u32 = ROW_BYTES / 4;
const TERM_BOX_BYTES: u32 = STEP_UNITS * ROW_BYTES;
const INPUT_OFFSET: u32 = TERMS_OFFSET + COLUMNS / TERM_BOX_COLUMNS * TERM_BOX_BYTES;
/// A slab of the input is two units deep.
const SLABS: u32 = STEP_UNITS / 2;

/// The size of a stage, for tiles of `tile_rows`.
pub const fn stage_bytes(tile_rows: u32) -> u32 {
    INPUT_OFFSET + SLABS * tile_rows * ROW_BYTES
}

/// The kernel's parameters. Shared memory holds the barriers, then the ring.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// As 32-bit words, like the terms.
    pub codes: TensorMap,
    pub terms: TensorMap,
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
struct Work {
    corner: Corner,
    first_step: u32,
    /// At least one.
    steps: u32,
}

impl Params {
    fn own_work(&self) -> impl Iterator<Item = Work> {
        block_items(self.schedule.tiles.count as usize).map(|item| {
            let place = self.schedule.tiles.place(item as u32);
            let (_, first_step, steps) = self.schedule.split(place.batch);
            let (row, column) =
                (place.row * self.tile_rows, place.column * (COLUMNS >> u32::from(self.epilogue.gated)));
            let corner =
                Corner { batch: [place.batch as usize, 0], row: row as usize, column: column as usize };
            Work { corner, first_step, steps }
        })
    }
}

pub(super) fn run<T: Half, const MOST_TILES: usize>(params: &Params) {
    let (gates, warp) = (Shared::<Gate>::base(), warp::index());
    let ring =
        Ring::<u8>::sized(gates.bytes_on(GATE_BYTES), gates, params.stages, stage_bytes(params.tile_rows));
    if warp == 4 * CONSUMERS {
        return feed::produce(params, ring);
    }
    if warp::elect() {
        ring.init([warp, 4 * CONSUMERS], 1, CONSUMERS);
    }
    thread::sync_roles();
    consume::run::<T, MOST_TILES>(params, ring, warp);
}
