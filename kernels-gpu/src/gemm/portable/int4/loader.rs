//! A thread's part in filling the stages of one tile.

use ferrokern_simt::{Global, Half, Shared, Vector, copy, field, thread, warp};

use crate::gemm::problem::{Access, Operand, Problem};
use crate::gemm::schedule::{STEP_UNITS, Work};
use crate::parts::schedule::remaining;
use crate::parts::tile::{SharedTile, Tile, Window};
use crate::parts::weight::UNIT;

/// Columns of a block's accumulator.
pub const COLUMNS: u32 = 2 * HALF_COLUMNS;
pub const HALF_COLUMNS: u32 = 32;
pub const QUARTERS: u32 = 4;
pub const THREADS: u32 = 2 * QUARTERS * warp::LANES;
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

pub struct Loader<T, const ROWS: usize> {
    /// This thread's first vector or word in the next step.
    quantized: [Global<Vector<u32>>; 2],
    scale_zero: Global<u32>,
    input: Global<T>,
    input_rows: u32,
    /// The units that are still to be fetched.
    pub units: u32,
}

impl<T: Half, const ROWS: usize> Loader<T, ROWS> {
    pub fn new(Problem { a, weight, epilogue, .. }: &Problem, work: Work) -> Self {
        let (tile, thread, part) = (work.origin, thread::index(), &weight.parts[0]);
        let first_unit = work.first_step as usize * STEP_UNITS as usize;
        let gap = if epilogue.gated { epilogue.columns } else { HALF_COLUMNS as usize };
        // Rows past the weight's edge are clamped to it, which spares a test in every step.
        let weight_row =
            |half: u32, column: u32| (tile.column + half as usize * gap + column as usize).min(part.rows - 1);
        let unit = first_unit + (thread % STEP_UNITS) as usize;
        let quantized =
            [0, 1].map(|half| part.low.of().at(weight_row(half, thread / STEP_UNITS) * weight.units + unit));
        let row = weight_row(thread % COLUMNS / HALF_COLUMNS, thread % HALF_COLUMNS);
        let group = (first_unit >> part.group.log2()) + (thread / COLUMNS) as usize;
        let scale_zero = part.coarse.of().at(group * part.stride + row);
        let k = first_unit * UNIT + (thread % STEP_VECTORS * 8) as usize;
        let input = a.at([0; 2], tile.row + (thread / STEP_VECTORS) as usize, k);
        let units = remaining(first_unit, weight.units, work.steps * STEP_UNITS);
        Self { quantized, scale_zero, input, input_rows: remaining(tile.row, a.rows, ROWS as u32), units }
    }

    /// Starts filling `stage` with the next step.
    pub fn advance(&mut self, problem: &Problem, stage: Shared<Stage<T, ROWS>>) {
        let (part, thread, units) = (&problem.weight.parts[0], thread::index(), self.units.min(STEP_UNITS));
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
            let source = self.scale_zero.at(later as usize * part.stride);
            let exists = (group + later) << part.group.log2() < units;
            copy::start_if(target.cast::<u32>().at(later * COLUMNS + column / 8), source, exists);
        }
        let groups = (STEP_UNITS >> part.group.log2()) as usize;
        self.scale_zero = self.scale_zero.at(groups * part.stride);

        self.fill_input(&problem.a, field!(stage => Stage<T, ROWS>, input), units);
        self.input = self.input.at(STEP_UNITS as usize * UNIT);
        self.units -= units;
    }

    fn fill_input<S: SharedTile<T>>(&self, input: &Operand, tile: S, units: u32) {
        let thread = thread::index();
        let (row, vector) = (thread / STEP_VECTORS, thread % STEP_VECTORS);
        if input.access != Access::KMajor {
            let (thread, row_stride) = (thread::opaque(thread), input.row_stride);
            let own_offset =
                (thread / STEP_VECTORS) as usize * row_stride + (thread % STEP_VECTORS * 8) as usize;
            let (origin, columns) = (self.input.at(own_offset.wrapping_neg()), units * UNIT as u32);
            let window = Window { origin, row_stride, rows: self.input_rows, columns, aligned: false };
            return tile.fill(window, STEP_VECTORS, THREADS);
        }
        for later in (0..S::ROWS / PASS_ROWS).map(|pass| pass * PASS_ROWS) {
            let source = self.input.at(later as usize * input.row_stride).cast();
            let exists = row + later < self.input_rows && vector < units * UNIT_VECTORS;
            copy::start_if(tile.vector(row, vector).at(later * 8), source, exists);
        }
    }
}
