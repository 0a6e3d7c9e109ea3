//! The main loop for operands of one type, which an [`Engine`] multiplies.
//!
//! A stage holds *panels* of up to 64 rows of an operand: one or two of A, then two of B. Each of four warps takes a
//! piece of both panels of B, so that in a gated product it has the gates and the values of the same columns.

use core::hint::select_unpredictable;
use core::marker::PhantomData;

use ferrokern_simt::{Scalar, ScalarKind, Shared, e4m3, thread, warp};

use super::driver::{Driver, MainLoop};
use super::engine::{Engine, PANEL_ROWS, STEP_BYTES, Side, THREADS, WarpAcc, WarpPanel};
use super::loader::{Loader, Strided};
use crate::gemm::epilogue::{Epilogue, Fusion};
use crate::gemm::problem::Problem;
use crate::gemm::schedule::{TileOrigin, Work};
use crate::parts::fragment;
use crate::parts::schedule::remaining;

/// Columns of a block's accumulator.
pub const COLUMNS: usize = 2 * PANEL_ROWS as usize;

/// Tiles of 128 rows.
pub type Rows128<E, F> = Driver<Panels<E, 4, 4>, F>;
/// Tiles of 64 rows.
pub type Rows64<E, F> = Driver<Panels<E, 2, 4>, F>;
/// Tiles of 16 rows. The tensor cores cannot take an MN-major A in these.
pub type Rows16<E, F> = Driver<Panels<E, 1, 2>, F>;

/// Each warp has `M` × 16 rows, and `N` × 8 columns of both panels of B. `A` and `B` load the operands.
pub struct Panels<E: Engine, const M: usize, const N: usize, A = Strided<E>, B = Strided<E>> {
    pub(super) loaders: (A, B),
    pub(super) acc: WarpAcc<M, N>,
    pub(super) own: [u32; 2],
    engine: PhantomData<E>,
}

impl<E: Engine, const M: usize, const N: usize, A, B> Panels<E, M, N, A, B> {
    const WARPS_ACROSS: u32 = PANEL_ROWS / (8 * N as u32);
    const TILE_ROWS: u32 = THREADS / warp::LANES / Self::WARPS_ACROSS * 16 * M as u32;
    const A_PANELS: u32 = Self::TILE_ROWS.div_ceil(PANEL_ROWS);
    const A_PANEL_ROWS: u32 = Self::TILE_ROWS / Self::A_PANELS;

    /// This warp's first row in the tile, and first column in each panel of B.
    fn own_origin() -> [u32; 2] {
        let warp = warp::index();
        [warp / Self::WARPS_ACROSS * 16 * M as u32, warp % Self::WARPS_ACROSS * 8 * N as u32]
    }

    /// Where a panel starts in its stage.
    const fn offset(is_a: bool, index: u32) -> u32 {
        let a_bytes = Self::A_PANEL_ROWS * STEP_BYTES as u32 + E::PADDING_BYTES;
        let b_bytes = PANEL_ROWS * STEP_BYTES as u32 + E::PADDING_BYTES;
        if is_a { index * a_bytes } else { Self::A_PANELS * a_bytes + index * b_bytes }
    }

    fn sides(Problem { a, b, .. }: &Problem) -> [Side<'_>; 2] {
        [
            Side { operand: a, is_a: true, rows: Self::A_PANEL_ROWS },
            Side { operand: b, is_a: false, rows: PANEL_ROWS },
        ]
    }
}

impl<E: Engine, const M: usize, const N: usize, A: Loader, B: Loader> MainLoop for Panels<E, M, N, A, B> {
    const THREADS: u32 = THREADS;
    const BLOCKS_PER_SM: u32 = if M == 1 { E::SHORT_TILE_BLOCKS_PER_SM } else { 2 };
    /// Memory limits the shortest tile, whose small stages leave room for one more.
    const STAGES: u32 = E::STAGES + (M == 1) as u32;
    const STAGE_BYTES: u32 = Self::offset(false, 2);

    fn new(problem: &Problem, work: Work) -> Self {
        let [a, b] = Self::sides(problem);
        let loaders = (A::new(problem, a, work), B::new(problem, b, work));
        Self { loaders, acc: [[[[0.0; 4]; N]; 2]; M], own: Self::own_origin(), engine: PhantomData }
    }

    fn load(&mut self, problem: &Problem, stage: Shared<u8>) {
        let [a, b] = Self::sides(problem);
        self.loaders.0.load(problem, a, stage, Self::A_PANELS);
        self.loaders.1.load(problem, b, stage.at(Self::offset(false, 0)), 2);
    }

    #[inline(always)]
    fn multiply(&mut self, problem: &Problem, stage: Shared<u8>) {
        let [row, column] = self.own;
        let own = |offset, row, access| WarpPanel { panel: stage.at(offset), row, access };
        let a = own(Self::offset(true, row / PANEL_ROWS), row % PANEL_ROWS, problem.a.access);
        let b = |index| own(Self::offset(false, index), column, problem.b.access);
        E::multiply(&mut self.acc, [a, b(0), b(1)]);
    }

    fn finish<F: Fusion>(self, epilogue: &Epilogue, origin: TileOrigin) {
        let [row, column] = Self::own_origin();
        finish_warp::<E, F, M, N>(self.acc, epilogue, origin.moved(row, column));
    }
}

/// Takes a warp's accumulator, whose first element is at `own`, through the epilogue.
pub(super) fn finish_warp<E: Engine, F: Fusion, const M: usize, const N: usize>(
    acc: WarpAcc<M, N>,
    epilogue: &Epilogue,
    own: TileOrigin,
) {
    let gated = epilogue.gated;
    let second = if gated { own.column } else { own.column + PANEL_ROWS as usize };
    let columns =
        [epilogue.scale_and_bias::<F>(own.column, false), epilogue.scale_and_bias::<F>(second, gated)];
    let rows: [_; M] = core::array::from_fn(|m| epilogue.row_scales::<F>(own.row + 16 * m));
    let (pieces, mut index) = (2 * remaining(own.row, epilogue.rows, 16 * M as u32).div_ceil(16), 0);
    while index < thread::opaque(pieces) {
        let piece = |second: bool| {
            let piece = fragment::select(acc.as_flattened(), index + u32::from(second));
            // FP8 was widened to `f16`s that are too small by this factor.
            let restored = |sum: f32| sum * (e4m3::HALF_FACTOR * e4m3::HALF_FACTOR);
            if E::Element::KIND == ScalarKind::E4m3 { piece.map(|acc| acc.map(restored)) } else { piece }
        };
        let rows =
            (1..M).fold(rows[0], |chosen, m| select_unpredictable(index / 2 == m as u32, rows[m], chosen));
        let columns = [if index % 2 == 0 { columns[0] } else { columns[1] }, columns[1]];
        epilogue.finish::<F, N>(piece, (rows, columns), own.moved(index / 2 * 16, index % 2 * PANEL_ROWS));
        index += 1 + u32::from(gated);
    }
}
