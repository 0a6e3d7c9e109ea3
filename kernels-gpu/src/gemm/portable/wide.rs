//! The main loop that loads each slice's fragments while it multiplies the slice before, across the barrier too. That
//! keeps the tensor cores busy when no other block is on the SM. It takes 16-bit operands that are K-major and whole
//! steps.
//!
//! A *half* is four warps, laid out as a block of [`Rows128`](super::Rows128). One makes a tile of 128 × 128. Two make
//! one of 128 × 256, which asks a quarter less of L2, and each loads one of the panels of A that they share.

use core::array;

use ferrokern_simt::{Global, Half, Shared, Vector, copy, mma, thread, warp};

use super::driver::{Driver, MainLoop};
use super::engine::{self, Engine, PANEL_ROWS, STEP_BYTES, Side, WarpAcc};
use super::loader::Strided;
use super::panels::{self, finish_warp};
use super::staged;
use super::tensor_cores::{PASS_ROWS, TensorCores, VECTORS};
use crate::gemm::epilogue::{Epilogue, Fusion};
use crate::gemm::problem::{Access, Operand, Problem};
use crate::gemm::schedule::{TileOrigin, Work};
use crate::parts::tile::{SharedTile, Tile};
use crate::parts::vectors::opaque_pointer;

/// Columns of the accumulator of two halves.
pub const COLUMNS: usize = 2 * panels::COLUMNS;

const PANEL_BYTES: u32 = PANEL_ROWS * STEP_BYTES as u32;
/// The parts of a step that one `mma` takes.
const SLICES: usize = STEP_BYTES / 32;

/// The kernel.
pub type Rows128<T, const HALVES: u32> = Driver<Wide<T, HALVES>, T>;

/// A warp's operands for one slice: four warp tiles of A, and four pairs of fragments from its two panels of B.
#[derive(Clone, Copy, Default)]
struct Fragments {
    left: [[u32; 4]; 4],
    right: [[u32; 4]; 4],
}

/// Each half has three panels in a stage: one of A, then two of B. A lone half also has the second of A, after those.
pub struct Wide<T, const HALVES: u32> {
    /// This thread's place in its half's panel of A, and in its first of B.
    sources: [Global<T>; 2],
    /// The vectors that it copies into each panel, and the offset of the first in a stage.
    passes: [u32; 4],
    target: u32,
    /// For each slice, the offsets in a stage of this lane's first row of A and of B. Computing them in the loop would
    /// delay each step's first loads.
    rows: [[u32; 2]; SLICES],
    steps_to_load: u32,
    /// The slice that is multiplied next, and the one after it.
    held: Fragments,
    next: Fragments,
    acc: WarpAcc<4, 4>,
}

impl<T: Half, const HALVES: u32> Wide<T, HALVES> {
    /// Those that a half copies.
    const PANELS: usize = 5 - HALVES as usize;

    fn fragments(&self, stage: Shared<u8>, slice: usize) -> Fragments {
        let load = |operand: usize, row: usize| {
            let place = stage.at(self.rows[slice][operand]).bytes_on(row as u32 * STEP_BYTES as u32);
            mma::load_matrices::<T, false>(place)
        };
        Fragments {
            left: array::from_fn(|i| load(0, 16 * i)),
            right: array::from_fn(|i| load(1, i / 2 * PANEL_ROWS as usize + i % 2 * 16)),
        }
    }

    /// Starts copying the next step of this half's `panel`.
    #[inline(always)]
    fn copy(&self, Problem { a, b, epilogue, .. }: &Problem, stage: Shared<u8>, panel: usize) {
        let gap = if epilogue.gated { epilogue.columns } else { PANEL_ROWS as usize };
        let [first_a, first_b] = self.sources;
        let mut source = [
            first_a,
            first_b,
            first_b.at(gap * b.line_stride),
            first_a.at(PANEL_ROWS as usize * a.line_stride),
        ][panel];
        let target = stage.at(self.target).bytes_on::<Vector<T>>(panel as u32 * PANEL_BYTES);
        for pass in 0..PANEL_ROWS / PASS_ROWS {
            copy::start_if(target.at(pass * PASS_ROWS * VECTORS), source.cast(), pass < self.passes[panel]);
            source = source
                .at(PASS_ROWS as usize * if panel.is_multiple_of(3) { a.line_stride } else { b.line_stride });
        }
    }

    #[inline(always)]
    fn multiply_held(&mut self) {
        let Fragments { left, right } = self.held;
        for (column, row) in (0..32).map(|index| (index / 4, index % 4)) {
            let right = array::from_fn(|i| right[column / 2][column % 2 * 2 + i]);
            mma::multiply::<T>(&mut self.acc[row][column / 4][column % 4], left[row], right);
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

/// The offset in a stage of a `vector` in a `row` of one `half`'s panels.
fn offset(half: u32, row: u32, vector: u32) -> u32 {
    let first = Shared::<Tile<u16, { PANEL_ROWS as usize }>>::base();
    thread::opaque(first.at(3 * half).vector(row, vector).address() - first.address())
}

impl<T: Half, const HALVES: u32> MainLoop for Wide<T, HALVES> {
    const THREADS: u32 = HALVES * engine::THREADS;
    const BLOCKS_PER_SM: u32 = 2 / HALVES;
    /// These just fit the target's shared memory.
    const STAGES: u32 = 4 - HALVES;
    const STAGE_BYTES: u32 = (2 + 2 * HALVES) * PANEL_BYTES;
    const RECOMPUTES_ORIGIN: bool = true;
    const LOADS_EVERY_ROUND: bool = true;

    fn new(problem: &Problem, work: Work) -> Self {
        let (warp, start) = (warp::index(), work.first_step as usize * Strided::<TensorCores<T>>::STEP_K);
        let work = Work { origin: work.origin.moved(0, half_column(&problem.epilogue, warp)), ..work };
        let cursors: [_; 4] = array::from_fn(|index| {
            let (is_a, index) = (index.is_multiple_of(3), index as u32);
            let (operand, panel) =
                if is_a { (problem.a, warp / 4 + index / 3) } else { (problem.b, index - 1) };
            let operand = &Operand { access: Access::KMajor, k_stride: 1, ..operand };
            let side = Side { operand, is_a, rows: PANEL_ROWS };
            TensorCores::cursor(side, Strided::<TensorCores<T>>::source(problem, side, work, panel, start))
        });
        let ([row, column], lane, own) = (in_half(warp), warp::lane(), thread::index() % engine::THREADS);
        let rows = array::from_fn(|slice| {
            let (vector, right_row) = (2 * slice as u32, PANEL_ROWS + column + lane / 16 * 8 + lane % 8);
            [
                offset(row / PANEL_ROWS, lane % 16, vector + lane / 16),
                offset(warp / 4, right_row, vector + lane / 8 % 2),
            ]
        });
        // The first step starts by multiplying these zeros.
        Self {
            sources: [cursors[0].first, cursors[1].first],
            passes: cursors.map(|cursor| thread::opaque(cursor.passes.count_ones())),
            target: offset(warp / 4, own / VECTORS, own % VECTORS),
            rows,
            steps_to_load: work.steps,
            held: Fragments::default(),
            next: Fragments::default(),
            acc: Default::default(),
        }
    }

    /// Nothing is copied after the last step. On an H100, copies that start later in a step cost up to 15%.
    #[inline(always)]
    fn load(&mut self, problem: &Problem, stage: Shared<u8>) {
        (0..Self::PANELS).for_each(|panel| self.copy(problem, stage, panel));
        self.sources =
            self.sources.map(|source| opaque_pointer(source.at(Strided::<TensorCores<T>>::STEP_K)));
        self.steps_to_load = self.steps_to_load.saturating_sub(1);
        self.passes =
            self.passes.map(|passes| thread::opaque(if self.steps_to_load > 0 { passes } else { 0 }));
    }

    #[inline(always)]
    fn start_reading(&mut self, stage: Shared<u8>) {
        self.next = self.fragments(stage, 0);
    }

    #[inline(always)]
    fn multiply(&mut self, _: &Problem, stage: Shared<u8>) {
        for slice in 0..SLICES {
            self.multiply_held();
            self.held = self.next;
            if slice + 1 < SLICES {
                self.next = self.fragments(stage, slice + 1);
            }
        }
    }

    fn finish<F: Fusion>(mut self, epilogue: &Epilogue, origin: TileOrigin) {
        self.multiply_held();
        let warp = warp::index();
        let [row, column] = in_half(warp);
        let origin = origin.moved(row, half_column(epilogue, warp) + column);
        if staged::suits(epilogue) {
            return staged::finish_warp::<T, F>(&self.acc, epilogue, origin);
        }
        finish_warp::<TensorCores<T>, F, 4, 4>(self.acc, epilogue, origin);
    }
}
