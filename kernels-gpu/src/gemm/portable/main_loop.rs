//! The walk over a block's tiles, and the main loop of one tile.

use ferrokern_simt::{Float, Shared, copy, thread, warp};

use super::engine::{Cursor, Engine, PANEL_ROWS, STEP_BYTES, Side, Source, THREADS, WarpAcc, WarpPanel};
use crate::gemm::epilogue::TileOrigin;
use crate::gemm::problem::Problem;
use crate::gemm::schedule::Schedule;
use crate::parts::divisor::Divisor;
use crate::parts::fragment;
use crate::parts::schedule::{block_items, remaining};

/// Columns of a block's accumulator.
pub const COLUMNS: usize = 2 * PANEL_ROWS as usize;
/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub problem: Problem,
    pub schedule: Schedule<usize>,
    /// The size of the batch's inner axis.
    pub inner_batches: Divisor<usize>,
}

/// How the warps divide a block's tile. Each has `WARP_TILES` × 16 rows, and `PIECE` × 8 columns of both panels of B.
pub(super) struct Warps<const WARP_TILES: usize, const PIECE: usize>;

impl<const WARP_TILES: usize, const PIECE: usize> Warps<WARP_TILES, PIECE> {
    const ACROSS: u32 = PANEL_ROWS / (8 * PIECE as u32);
    const TILE_ROWS: u32 = THREADS / warp::LANES / Self::ACROSS * 16 * WARP_TILES as u32;
    const A_PANELS: u32 = Self::TILE_ROWS.div_ceil(PANEL_ROWS);
    const A_PANEL_ROWS: u32 = Self::TILE_ROWS / Self::A_PANELS;

    /// This warp's first row in the tile, and first column in each panel of B.
    pub(super) fn own_origin() -> (u32, u32) {
        let warp = warp::index();
        (warp / Self::ACROSS * 16 * WARP_TILES as u32, warp % Self::ACROSS * 8 * PIECE as u32)
    }
}

pub fn run<E: Engine, const WARP_TILES: usize, const PIECE: usize, const STAGES: u32>(params: &Params) {
    for_each_tile::<E::Element, WARP_TILES, PIECE>(params, |tile| {
        multiply::<E, WARP_TILES, PIECE, STAGES>(params, tile)
    });
}

/// Calls `multiply` for each of this block's tiles, and applies the epilogue to its accumulator.
pub(super) fn for_each_tile<T: Float, const WARP_TILES: usize, const PIECE: usize>(
    params: &Params,
    multiply: impl Fn(TileOrigin) -> WarpAcc<WARP_TILES, PIECE>,
) {
    let epilogue = &params.problem.epilogue;
    let (gated, tile_rows) = (epilogue.gated, Warps::<WARP_TILES, PIECE>::TILE_ROWS as usize);
    for item in block_items(params.schedule.tiles.count) {
        let place = params.schedule.tiles.place(item);
        let column = place.column * (COLUMNS >> u32::from(gated));
        let tile = TileOrigin {
            batch: params.inner_batches.div_rem(place.batch).into(),
            row: place.row * tile_rows,
            column,
        };
        let acc = multiply(tile);

        let (row, column) = Warps::<WARP_TILES, PIECE>::own_origin();
        let own = tile.moved(row, column);
        let second = if gated { own.column } else { own.column + PANEL_ROWS as usize };
        let biases = [epilogue.biases::<T>(own.column, false), epilogue.biases::<T>(second, gated)];
        let pieces = 2 * remaining(own.row, epilogue.rows, 16 * WARP_TILES as u32).div_ceil(16);
        let mut index = 0;
        while index < thread::opaque(pieces) {
            let piece = |index: u32| fragment::select(acc.as_flattened(), index);
            let biases = [if index % 2 == 0 { biases[0] } else { biases[1] }, biases[1]];
            let origin = own.moved(index / 2 * 16, index % 2 * PANEL_ROWS);
            epilogue.finish::<T, PIECE>(piece(index), || piece(index + 1), biases, origin);
            index += 1 + u32::from(gated);
        }
    }
}

/// Fills one operand's panels, for one tile.
struct Loader<'a, E: Engine> {
    side: Side<'a>,
    panels: u32,
    batch: [usize; 2],
    row: usize,
    /// Rows from the first panel to the second.
    gap: usize,
    cursors: [Cursor<E::Element>; 2],
}

impl<'a, E: Engine> Loader<'a, E> {
    const STEP_K: u32 = (STEP_BYTES / size_of::<E::Element>()) as u32;

    fn new(side: Side<'a>, panels: u32, batch: [usize; 2], [row, start]: [usize; 2], gap: usize) -> Self {
        let cursor = |row: usize| E::cursor(side, Self::source(side, batch, [row, start], Self::STEP_K));
        Self { side, panels, batch, row, gap, cursors: [cursor(row), cursor(row + gap)] }
    }

    fn source(side: Side, batch: [usize; 2], [row, start]: [usize; 2], k: u32) -> Source<E::Element> {
        Source {
            origin: side.operand.at(batch, row, start),
            rows: remaining(row, side.operand.rows, PANEL_ROWS),
            k,
        }
    }

    /// Starts filling the panels from `first` with the next step: `k` elements from `start`.
    fn advance(&mut self, first: Shared<u8>, start: usize, k: u32) {
        let panel = |index: u32| first.at(index * E::panel_bytes(self.side.rows));
        if k == Self::STEP_K && E::has_cursors(self.side.operand) {
            let (side, step) = (self.side, Self::STEP_K as usize * self.side.operand.k_stride);
            let fill_from_cursor = |panel: Shared<u8>, cursor: &mut Cursor<E::Element>| {
                E::fill_from_cursor(side, panel, Cursor { passes: thread::opaque(cursor.passes), ..*cursor });
                cursor.first = cursor.first.at(step);
            };
            let second = panel(1);
            fill_from_cursor(first, &mut self.cursors[0]);
            if self.panels == 2 {
                fill_from_cursor(second, &mut self.cursors[1]);
            }
            return;
        }
        for index in 0..thread::opaque(self.panels) {
            thread::keep_rolled();
            let row = self.row + thread::opaque(index) as usize * self.gap;
            E::fill(self.side, panel(index), Self::source(self.side, self.batch, [row, start], k));
        }
    }
}

pub(super) fn multiply<E: Engine, const WARP_TILES: usize, const PIECE: usize, const STAGES: u32>(
    params: &Params,
    tile: TileOrigin,
) -> WarpAcc<WARP_TILES, PIECE> {
    let Problem { a, b, k, epilogue, .. } = &params.problem;
    let (a_panels, a_rows) = (Warps::<WARP_TILES, PIECE>::A_PANELS, Warps::<WARP_TILES, PIECE>::A_PANEL_ROWS);
    let a_panel = |stage: Shared<u8>, index: u32| stage.at(index * E::panel_bytes(a_rows));
    let b_panel =
        |stage: Shared<u8>, index: u32| a_panel(stage, a_panels).at(index * E::panel_bytes(PANEL_ROWS));
    let stage = |index: u32| {
        Shared::base().at(index * (a_panels * E::panel_bytes(a_rows) + 2 * E::panel_bytes(PANEL_ROWS)))
    };

    let (outer, first_step, steps) = params.schedule.split(tile.batch[0]);
    let (batch, step_k) = ([outer, tile.batch[1]], STEP_BYTES / size_of::<E::Element>());
    let second = if epilogue.gated { epilogue.columns } else { PANEL_ROWS as usize };
    let (first_k, a_side) = (first_step * step_k, Side { operand: a, is_a: true, rows: a_rows });
    let mut a_loader = Loader::<E>::new(a_side, a_panels, batch, [tile.row, first_k], PANEL_ROWS as usize);
    let b_side = Side { operand: b, is_a: false, rows: PANEL_ROWS };
    let mut b_loader = Loader::<E>::new(b_side, 2, batch, [tile.column, first_k], second);

    let mut acc = [[[[0.0; 4]; PIECE]; 2]; WARP_TILES];
    let (row, column) = Warps::<WARP_TILES, PIECE>::own_origin();
    let mut filling = 0;
    // The first rounds only load. Each round starts with a barrier, so no warp still reads the previous tile.
    for round in 0..steps + (STAGES - 1) as usize {
        match STAGES {
            2 => copy::wait::<0>(),
            3 => copy::wait::<1>(),
            _ => copy::wait::<2>(),
        }
        thread::sync_block();
        if round < steps {
            let start = first_k + round * step_k;
            let k = remaining(start, *k, step_k as u32);
            a_loader.advance(a_panel(stage(filling), 0), start, k);
            b_loader.advance(b_panel(stage(filling), 0), start, k);
        }
        copy::commit();
        filling = if filling + 1 == STAGES { 0 } else { filling + 1 };
        if round >= (STAGES - 1) as usize {
            let oldest = stage(filling);
            let own_a = WarpPanel { panel: a_panel(oldest, row / PANEL_ROWS), row: row % PANEL_ROWS };
            let own_b = [0, 1].map(|index| WarpPanel { panel: b_panel(oldest, index), row: column });
            E::multiply(&mut acc, own_a, own_b, [a.access, b.access]);
        }
    }
    acc
}
