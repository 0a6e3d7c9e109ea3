//! The main loop of the widest tile, 128 × 256, which asks a quarter less of L2 than two of 128 × 128. It takes 16-bit
//! operands that are K-major and whole steps.
//!
//! Each half of the block is laid out as a block of [`Rows128`](super::Rows128), and loads one of the panels of A that
//! they share. The block has its SM to itself, so no other hides its barrier. It therefore holds back each step's last
//! fragments, and multiplies them while it starts the next copies.

use core::array;

use ferrokern_simt::{Global, Half, Shared, mma, thread, warp};

use super::driver::{Driver, MainLoop};
use super::engine::{self, Cursor, Engine, PANEL_ROWS, STEP_BYTES, Side, WarpAcc};
use super::loader::Strided;
use super::panels::{self, finish_warp};
use super::tensor_cores::TensorCores;
use crate::gemm::epilogue::{Epilogue, Fusion};
use crate::gemm::problem::{Access, Operand, Problem};
use crate::gemm::schedule::{TileOrigin, Work};
use crate::parts::fragment;
use crate::parts::tile::Tile;
use crate::parts::vectors::opaque_pointer;

/// Columns of a block's accumulator.
pub const COLUMNS: usize = 2 * panels::COLUMNS;

const PANEL_BYTES: u32 = PANEL_ROWS * STEP_BYTES as u32;
/// The parts of a step that one `mma` takes.
const SLICES: u32 = STEP_BYTES as u32 / 32;

/// The kernel.
pub type Rows128<T> = Driver<Wide<T>, T>;

/// A warp's operands for one slice: four warp tiles of A, and four fragments from each of its panels of B.
#[derive(Clone, Copy, Default)]
struct Fragments {
    left: [[u32; 4]; 4],
    right: [[[u32; 2]; 2]; 4],
}

/// A stage has both panels of A, then two of B for each half of the block.
pub struct Wide<T> {
    /// This thread's place in its half's panel of A, and in its first of B.
    sources: [Global<T>; 2],
    /// Four bits for that panel of A and for both of B, as a [`Cursor`] has them.
    passes: u32,
    steps_to_load: u32,
    warp: u32,
    held: Fragments,
    acc: WarpAcc<4, 4>,
}

impl<T: Half> Wide<T> {
    /// Where a half's `panel` starts in a stage, from that of A.
    fn offset(&self, panel: u32) -> u32 {
        PANEL_BYTES * if panel == 0 { self.warp / 4 } else { 1 + self.warp / 4 * 2 + panel }
    }

    fn fragments(&self, stage: Shared<u8>, slice: u32) -> Fragments {
        let rows = |offset: u32, row: u32| -> Shared<Tile<T, 16>> {
            stage.bytes_on(offset + row * STEP_BYTES as u32)
        };
        let ([row, column], offsets) = (in_half(self.warp), [1, 2].map(|panel| self.offset(panel)));
        Fragments {
            left: array::from_fn(|i| fragment::load_left(rows(0, row + 16 * i as u32), 0, slice)),
            right: array::from_fn(|i| {
                fragment::load_right(rows(offsets[i / 2], column + i as u32 % 2 * 16), 0, slice)
            }),
        }
    }

    #[inline(always)]
    fn multiply_held(&mut self) {
        let Fragments { left, right } = self.held;
        for (column, row) in (0..32).map(|index| (index / 4, index % 4)) {
            mma::multiply::<T>(
                &mut self.acc[row][column / 4][column % 4],
                left[row],
                right[column / 2][column % 2],
            );
        }
    }
}

/// A warp's first row in the tile, and first column in each of its panels of B.
fn in_half(warp: u32) -> [u32; 2] {
    [warp / 2 % 2 * PANEL_ROWS, warp % 2 * PANEL_ROWS / 2]
}

/// Where the half of the block that has `warp` starts in the tile.
fn half_column(epilogue: &Epilogue, warp: u32) -> u32 {
    warp / 4 * (panels::COLUMNS as u32 >> u32::from(epilogue.gated))
}

/// Has `visit` take the side of a half's panel of this `index`.
fn with_side<U>(problem: &Problem, index: usize, visit: impl FnOnce(Side) -> U) -> U {
    let operand = if index == 0 { problem.a } else { problem.b };
    let operand = &Operand { access: Access::KMajor, k_stride: 1, ..operand };
    visit(Side { operand, is_a: index == 0, rows: PANEL_ROWS })
}

impl<T: Half> MainLoop for Wide<T> {
    const THREADS: u32 = 2 * engine::THREADS;
    const BLOCKS_PER_SM: u32 = 1;
    /// Two just fit the target's shared memory.
    const STAGES: u32 = 2;
    const STAGE_BYTES: u32 = 6 * PANEL_BYTES;
    const RECOMPUTES_ORIGIN: bool = true;
    const LOADS_EVERY_ROUND: bool = true;

    fn new(problem: &Problem, work: Work) -> Self {
        let (warp, start) = (warp::index(), work.first_step as usize * Strided::<TensorCores<T>>::STEP_K);
        let work = Work { origin: work.origin.moved(0, half_column(&problem.epilogue, warp)), ..work };
        let cursors: [_; 3] = array::from_fn(|index| {
            let panel = if index == 0 { warp / 4 } else { index as u32 - 1 };
            with_side(problem, index, |side| {
                TensorCores::cursor(
                    side,
                    Strided::<TensorCores<T>>::source(problem, side, work, panel, start),
                )
            })
        });
        let passes = thread::opaque((0..3).fold(0, |all, index| all | cursors[index].passes << (4 * index)));
        // The first two loads multiply these zeros.
        Self {
            sources: [cursors[0].first, cursors[1].first],
            passes,
            steps_to_load: work.steps,
            warp,
            held: Fragments::default(),
            acc: Default::default(),
        }
    }

    #[inline(always)]
    fn load(&mut self, problem: &Problem, stage: Shared<u8>) {
        let passes = thread::opaque(if self.steps_to_load > 0 { self.passes } else { 0 });
        let gap = if problem.epilogue.gated { problem.epilogue.columns } else { PANEL_ROWS as usize };
        let [a, b] = self.sources;
        let sources = [a, b, b.at(gap * problem.b.line_stride)];
        for index in 0..3 {
            let (panel, first, passes) =
                (stage.at(self.offset(index as u32)), sources[index], passes >> (4 * index));
            with_side(problem, index, |side| {
                TensorCores::fill_from_cursor(side, panel, Cursor { first, passes })
            });
        }
        self.sources = [a, b].map(|source| opaque_pointer(source.at(Strided::<TensorCores<T>>::STEP_K)));
        self.steps_to_load = self.steps_to_load.saturating_sub(1);
        self.multiply_held();
    }

    #[inline(always)]
    fn multiply(&mut self, _: &Problem, stage: Shared<u8>) {
        self.held = self.fragments(stage, 0);
        for slice in 1..SLICES {
            let next = self.fragments(stage, slice);
            self.multiply_held();
            self.held = next;
        }
    }

    fn finish<F: Fusion>(mut self, epilogue: &Epilogue, origin: TileOrigin) {
        self.multiply_held();
        let [row, column] = in_half(self.warp);
        let own = origin.moved(row, half_column(epilogue, self.warp) + column);
        finish_warp::<TensorCores<T>, F, 4, 4>(self.acc, epilogue, own);
    }
}
