//! The portable kernels. Four warps copy stages ahead with `cp.async`, and multiply them with an [`Engine`].
//!
//! A stage holds *panels* of up to 64 rows of an operand: one or two of A, then two of B. Each warp takes a
//! piece of both panels of B, so that in a gated product it has the gates and the values of the same columns.

mod bytes;
mod fma;
pub(super) mod scaled;
mod tensor_cores;

use ferrokern_simt::mma::Sums;
use ferrokern_simt::{Float, Global, Shared, copy, thread, warp};
pub(super) use fma::Fma;
pub(super) use tensor_cores::TensorCores;

use super::epilogue::Corner;
use super::{Access, Factor, Problem, Schedule};
use crate::parts::divisor::Divisor;
use crate::parts::fragment;
use crate::parts::schedule::{block_items, remaining};

/// Columns of a block's tile of sums.
pub const COLUMNS: usize = 2 * PANEL_ROWS as usize;
/// The depth of a step, in bytes.
pub const STEP_BYTES: usize = 128;
pub(super) const THREADS: u32 = 128;
const PANEL_ROWS: u32 = 64;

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

/// A panel in global memory.
#[derive(Clone, Copy)]
pub(super) struct Source<T> {
    corner: Global<T>,
    /// How much of the panel lies inside the operand.
    rows: u32,
    depth: u32,
}

/// A thread's part in filling one panel, step after step.
#[derive(Clone, Copy)]
pub(super) struct Cursor<T> {
    first: Global<T>,
    /// A bit for each of its passes over the panel's rows that lies inside the operand.
    passes: u32,
}

/// Which operand a panel belongs to, and how many rows it has.
#[derive(Clone, Copy)]
pub(super) struct Side<'a> {
    factor: &'a Factor,
    is_a: bool,
    rows: u32,
}

/// A panel in shared memory, and the first of its rows that a warp takes.
#[derive(Clone, Copy)]
pub(super) struct Share {
    panel: Shared<u8>,
    row: u32,
}

/// A warp's sums: for each strip of 16 rows, a piece from each panel of B.
type WarpSums<const STRIPS: usize, const PIECE: usize> = [[[Sums; PIECE]; 2]; STRIPS];

/// A way to multiply panels, with the layout that it needs them in.
pub(super) trait Engine {
    type Element: Float;

    fn panel_bytes(rows: u32) -> u32;
    /// The block starts filling any panel, with zeros where the source ends.
    fn fill(side: Side, panel: Shared<u8>, source: Source<Self::Element>);
    /// Whether the operand's steps of full depth can go by [`follow`](Self::follow).
    fn has_cursors(factor: &Factor) -> bool;
    fn cursor(side: Side, source: Source<Self::Element>) -> Cursor<Self::Element>;
    /// A quicker `fill`. Rows outside the operand keep what they held, which spoils only sums that are not stored.
    fn follow(side: Side, panel: Shared<u8>, cursor: Cursor<Self::Element>);
    fn multiply<const STRIPS: usize, const PIECE: usize>(
        sums: &mut WarpSums<STRIPS, PIECE>,
        a: Share,
        b: [Share; 2],
        accesses: [Access; 2],
    );
}

/// How the warps divide a tile, if each has `STRIPS` strips of two pieces of `PIECE` tiles.
struct Warps<const STRIPS: usize, const PIECE: usize>;

impl<const STRIPS: usize, const PIECE: usize> Warps<STRIPS, PIECE> {
    const ACROSS: u32 = PANEL_ROWS / (8 * PIECE as u32);
    const TILE_ROWS: u32 = THREADS / warp::LANES / Self::ACROSS * 16 * STRIPS as u32;
    const A_PANELS: u32 = Self::TILE_ROWS.div_ceil(PANEL_ROWS);
    const A_PANEL_ROWS: u32 = Self::TILE_ROWS / Self::A_PANELS;

    /// This warp's first row in the tile, and first column in each panel of B.
    fn own_corner() -> (u32, u32) {
        let warp = warp::index();
        (warp / Self::ACROSS * 16 * STRIPS as u32, warp % Self::ACROSS * 8 * PIECE as u32)
    }
}

pub(super) fn run<E: Engine, const STRIPS: usize, const PIECE: usize, const STAGES: u32>(params: &Params) {
    for_each_tile::<E::Element, STRIPS, PIECE>(params, |tile| {
        multiply::<E, STRIPS, PIECE, STAGES>(params, tile)
    });
}

/// Takes the sums of each of this block's tiles from `multiply`, and applies the epilogue.
fn for_each_tile<T: Float, const STRIPS: usize, const PIECE: usize>(
    params: &Params,
    multiply: impl Fn(Corner) -> WarpSums<STRIPS, PIECE>,
) {
    let epilogue = &params.problem.epilogue;
    let (gated, tile_rows) = (epilogue.gated, Warps::<STRIPS, PIECE>::TILE_ROWS as usize);
    for item in block_items(params.schedule.tiles.count) {
        let place = params.schedule.tiles.place(item);
        let column = place.column * (COLUMNS >> u32::from(gated));
        let tile = Corner {
            batch: params.inner_batches.split(place.batch).into(),
            row: place.row * tile_rows,
            column,
        };
        let sums = multiply(tile);

        let (row, column) = Warps::<STRIPS, PIECE>::own_corner();
        let own = tile.moved(row, column);
        let second = if gated { own.column } else { own.column + PANEL_ROWS as usize };
        let biases = [epilogue.biases::<T>(own.column, false), epilogue.biases::<T>(second, gated)];
        let pieces = 2 * remaining(own.row, epilogue.rows, 16 * STRIPS as u32).div_ceil(16);
        let mut index = 0;
        while index < thread::opaque(pieces) {
            let piece = |index: u32| fragment::select(sums.as_flattened(), index);
            let biases = [if index % 2 == 0 { biases[0] } else { biases[1] }, biases[1]];
            let corner = own.moved(index / 2 * 16, index % 2 * PANEL_ROWS);
            epilogue.finish::<T, PIECE>(piece(index), || piece(index + 1), biases, corner);
            index += 1 + u32::from(gated);
        }
    }
}

/// Fills one operand's panels, for one tile.
struct Feed<'a, E: Engine> {
    side: Side<'a>,
    panels: u32,
    batch: [usize; 2],
    row: usize,
    /// Rows from the first panel to the second.
    gap: usize,
    cursors: [Cursor<E::Element>; 2],
}

impl<'a, E: Engine> Feed<'a, E> {
    const STEP_DEPTH: u32 = (STEP_BYTES / size_of::<E::Element>()) as u32;

    fn new(side: Side<'a>, panels: u32, batch: [usize; 2], [row, start]: [usize; 2], gap: usize) -> Self {
        let cursor = |row: usize| E::cursor(side, Self::source(side, batch, [row, start], Self::STEP_DEPTH));
        Self { side, panels, batch, row, gap, cursors: [cursor(row), cursor(row + gap)] }
    }

    fn source(side: Side, batch: [usize; 2], [row, start]: [usize; 2], depth: u32) -> Source<E::Element> {
        Source {
            corner: side.factor.at(batch, row, start),
            rows: remaining(row, side.factor.rows, PANEL_ROWS),
            depth,
        }
    }

    /// Starts filling the panels from `first` with the next step: `depth` elements from `start`.
    fn advance(&mut self, first: Shared<u8>, start: usize, depth: u32) {
        let panel = |index: u32| first.at(index * E::panel_bytes(self.side.rows));
        if depth == Self::STEP_DEPTH && E::has_cursors(self.side.factor) {
            let (side, step) = (self.side, Self::STEP_DEPTH as usize * self.side.factor.depth_stride);
            let follow = |panel: Shared<u8>, cursor: &mut Cursor<E::Element>| {
                E::follow(side, panel, Cursor { passes: thread::opaque(cursor.passes), ..*cursor });
                cursor.first = cursor.first.at(step);
            };
            let second = panel(1);
            follow(first, &mut self.cursors[0]);
            if self.panels == 2 {
                follow(second, &mut self.cursors[1]);
            }
            return;
        }
        for index in 0..thread::opaque(self.panels) {
            thread::keep_rolled();
            let row = self.row + thread::opaque(index) as usize * self.gap;
            E::fill(self.side, panel(index), Self::source(self.side, self.batch, [row, start], depth));
        }
    }
}

fn multiply<E: Engine, const STRIPS: usize, const PIECE: usize, const STAGES: u32>(
    params: &Params,
    tile: Corner,
) -> WarpSums<STRIPS, PIECE> {
    let Problem { a, b, depth, epilogue, .. } = &params.problem;
    let (a_panels, a_rows) = (Warps::<STRIPS, PIECE>::A_PANELS, Warps::<STRIPS, PIECE>::A_PANEL_ROWS);
    let a_panel = |stage: Shared<u8>, index: u32| stage.at(index * E::panel_bytes(a_rows));
    let b_panel =
        |stage: Shared<u8>, index: u32| a_panel(stage, a_panels).at(index * E::panel_bytes(PANEL_ROWS));
    let stage = |index: u32| {
        Shared::base().at(index * (a_panels * E::panel_bytes(a_rows) + 2 * E::panel_bytes(PANEL_ROWS)))
    };

    let (outer, first_step, steps) = params.schedule.split(tile.batch[0]);
    let (batch, step_depth) = ([outer, tile.batch[1]], STEP_BYTES / size_of::<E::Element>());
    let second = if epilogue.gated { epilogue.columns } else { PANEL_ROWS as usize };
    let (first_depth, a_side) = (first_step * step_depth, Side { factor: a, is_a: true, rows: a_rows });
    let mut a_feed = Feed::<E>::new(a_side, a_panels, batch, [tile.row, first_depth], PANEL_ROWS as usize);
    let b_side = Side { factor: b, is_a: false, rows: PANEL_ROWS };
    let mut b_feed = Feed::<E>::new(b_side, 2, batch, [tile.column, first_depth], second);

    let mut sums = [[[[0.0; 4]; PIECE]; 2]; STRIPS];
    let (row, column) = Warps::<STRIPS, PIECE>::own_corner();
    let mut filling = 0;
    // The first rounds only fetch. Each round starts with a barrier, so the previous tile is out of the way.
    for round in 0..steps + (STAGES - 1) as usize {
        match STAGES {
            2 => copy::wait::<0>(),
            3 => copy::wait::<1>(),
            _ => copy::wait::<2>(),
        }
        thread::sync_block();
        if round < steps {
            let start = first_depth + round * step_depth;
            let depth = remaining(start, *depth, step_depth as u32);
            a_feed.advance(a_panel(stage(filling), 0), start, depth);
            b_feed.advance(b_panel(stage(filling), 0), start, depth);
        }
        copy::commit();
        filling = if filling + 1 == STAGES { 0 } else { filling + 1 };
        if round >= (STAGES - 1) as usize {
            let oldest = stage(filling);
            let own_a = Share { panel: a_panel(oldest, row / PANEL_ROWS), row: row % PANEL_ROWS };
            let own_b = [0, 1].map(|index| Share { panel: b_panel(oldest, index), row: column });
            E::multiply(&mut sums, own_a, own_b, [a.access, b.access]);
        }
    }
    sums
}
