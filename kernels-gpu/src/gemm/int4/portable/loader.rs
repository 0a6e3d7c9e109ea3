//! A thread's part in filling the stages of one tile.

use ferrokern_simt::{Global, Half, Shared, Vector, copy, field, thread};

use super::params::{COLUMNS, HALF_COLUMNS, Params, THREADS};
use crate::gemm::epilogue::TileOrigin;
use crate::gemm::int4::weight::{STEP_UNITS, UNIT};
use crate::gemm::problem::Access;
use crate::parts::schedule::remaining;
use crate::parts::tile::{SharedTile, Tile, Window};

/// Vectors of a row of the input in a unit, and in a step.
const UNIT_VECTORS: u32 = UNIT as u32 / 8;
const STEP_VECTORS: u32 = STEP_UNITS * UNIT_VECTORS;
/// Rows of the input, and groups' scales and zero points, that the block copies at once.
const PASS_ROWS: u32 = THREADS / STEP_VECTORS;
const PASS_GROUPS: u32 = THREADS / COLUMNS;

/// A step's operands. Space past their edges keeps stale data, which is skipped or only reaches results that are not
/// stored.
#[repr(C)]
pub struct Stage<T, const ROWS: usize> {
    pub quantized: Tile<u32, { COLUMNS as usize }>,
    pub input: Tile<T, ROWS, { STEP_VECTORS as usize / 8 }>,
    /// For each group and each half of the columns, vector `i` has the scales and zero points of columns `i`, `i + 8`
    /// and so on.
    pub scale_zero: [[[Vector<u32>; 8]; 2]; STEP_UNITS as usize],
}

pub struct Loader<'a, T> {
    params: &'a Params,
    /// This thread's first vector or word in the next step.
    quantized: [Global<Vector<u32>>; 2],
    scale_zero: Global<u32>,
    input: Global<T>,
    input_rows: u32,
    /// The units that are still to be fetched.
    units: u32,
}

impl<'a, T: Half> Loader<'a, T> {
    /// For a tile of `rows`, and `units` of K from `first_unit`.
    pub fn new(params: &'a Params, tile: TileOrigin, rows: u32, first_unit: usize, units: u32) -> Self {
        let (Params { input, weight, epilogue, .. }, thread) = (params, thread::index());
        let gap = if epilogue.gated { epilogue.columns } else { HALF_COLUMNS as usize };
        // Rows past the weight's edge are clamped to it, which spares a test in every step.
        let weight_row = |half: u32, column: u32| {
            (tile.column + half as usize * gap + column as usize).min(weight.rows - 1)
        };
        let unit = first_unit + (thread % STEP_UNITS) as usize;
        let quantized = [0, 1].map(|half| weight.quantized(weight_row(half, thread / STEP_UNITS), unit));
        let row = weight_row(thread % COLUMNS / HALF_COLUMNS, thread % HALF_COLUMNS);
        let scale_zero =
            weight.scale_zero(row, first_unit).at((thread / COLUMNS) as usize * weight.scale_zero_stride);
        let input_row = tile.row + (thread / STEP_VECTORS) as usize;
        Self {
            params,
            quantized,
            scale_zero,
            input: input.at([0; 2], input_row, first_unit * UNIT + (thread % STEP_VECTORS * 8) as usize),
            input_rows: remaining(tile.row, input.rows, rows),
            units,
        }
    }

    /// Starts filling `stage` with the next step.
    pub fn advance<const ROWS: usize>(&mut self, stage: Shared<Stage<T, ROWS>>) {
        let (weight, thread, units) = (&self.params.weight, thread::index(), self.units.min(STEP_UNITS));
        let (column, unit) = (thread / STEP_UNITS, thread % STEP_UNITS);
        let target = field!(stage => Stage<T, ROWS>, quantized).vector(column, unit);
        for half in 0..2 {
            let source = self.quantized[half];
            copy::start_if(target.at(half as u32 * HALF_COLUMNS * STEP_UNITS), source, unit < units);
            self.quantized[half] = source.at(STEP_UNITS as usize);
        }

        let (group, half, column) =
            (thread / COLUMNS, thread % COLUMNS / HALF_COLUMNS, thread % HALF_COLUMNS);
        let target = field!(stage => Stage<T, ROWS>, scale_zero).get(group).get(half).get(column % 8);
        for later in (0..STEP_UNITS / PASS_GROUPS).map(|pass| pass * PASS_GROUPS) {
            copy::start_if(
                target.cast::<u32>().at(later * COLUMNS + column / 8),
                self.scale_zero.at(later as usize * weight.scale_zero_stride),
                (group + later) << weight.group_shift < units,
            );
        }
        self.scale_zero =
            self.scale_zero.at((STEP_UNITS >> weight.group_shift) as usize * weight.scale_zero_stride);

        self.fill_input(field!(stage => Stage<T, ROWS>, input), units);
        self.input = self.input.at(STEP_UNITS as usize * UNIT);
        self.units -= units;
    }

    fn fill_input<S: SharedTile<T>>(&self, tile: S, units: u32) {
        let (input, thread) = (&self.params.input, thread::index());
        let (row, vector) = (thread / STEP_VECTORS, thread % STEP_VECTORS);
        if input.access != Access::KMajor {
            let thread = thread::opaque(thread);
            let own_offset =
                (thread / STEP_VECTORS) as usize * input.row_stride + (thread % STEP_VECTORS * 8) as usize;
            let window = Window {
                origin: self.input.at(own_offset.wrapping_neg()),
                row_stride: input.row_stride,
                rows: self.input_rows,
                columns: units * UNIT as u32,
                aligned: false,
            };
            return tile.fill(window, STEP_VECTORS, THREADS);
        }
        for later in (0..S::ROWS / PASS_ROWS).map(|pass| pass * PASS_ROWS) {
            copy::start_if(
                tile.vector(row, vector).at(later * 8),
                self.input.at(later as usize * input.row_stride).cast(),
                row + later < self.input_rows && vector < units * UNIT_VECTORS,
            );
        }
    }
}
