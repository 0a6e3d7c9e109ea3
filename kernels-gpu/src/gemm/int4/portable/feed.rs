//! A thread's part in filling the stages of one tile.

use ferrokern_simt::{Global, Half, Packet, Shared, copy, field, thread};

use super::{COLUMNS, HALF_COLUMNS, Params, THREADS};
use crate::gemm::Access;
use crate::gemm::epilogue::Corner;
use crate::gemm::int4::{STEP_UNITS, UNIT};
use crate::parts::schedule::remaining;
use crate::parts::tile::{SharedTile, Tile, Window};

/// Packets of a row of the input in a unit, and in a step.
const UNIT_PACKETS: u32 = UNIT as u32 / 8;
const STEP_PACKETS: u32 = STEP_UNITS * UNIT_PACKETS;
/// Rows of the input, and groups of terms, that the block copies at once.
const PASS_ROWS: u32 = THREADS / STEP_PACKETS;
const PASS_GROUPS: u32 = THREADS / COLUMNS;

/// A step's operands. What lies outside them is left stale: it is skipped, or goes into sums that are not stored.
#[repr(C)]
pub struct Stage<T, const ROWS: usize> {
    pub codes: Tile<u32, { COLUMNS as usize }>,
    pub input: Tile<T, ROWS, { STEP_PACKETS as usize / 8 }>,
    /// For each group and each half of the columns, packet `i` has the terms of its columns `i`, `i + 8` and so on.
    pub terms: [[[Packet<u32>; 8]; 2]; STEP_UNITS as usize],
}

pub struct Feed<'a, T> {
    params: &'a Params,
    /// This thread's first packet or word in the next step.
    codes: [Global<Packet<u32>>; 2],
    terms: Global<u32>,
    input: Global<T>,
    input_rows: u32,
    /// The units that are still to be fetched.
    units: u32,
}

impl<'a, T: Half> Feed<'a, T> {
    /// For a tile of `rows`, and `units` of the depth from `first_unit`.
    pub fn new(params: &'a Params, tile: Corner, rows: u32, first_unit: usize, units: u32) -> Self {
        let (Params { input, weight, epilogue, .. }, thread) = (params, thread::index());
        let gap = if epilogue.gated { epilogue.columns } else { HALF_COLUMNS as usize };
        // Rows past the weight's edge repeat it, which spares a test in every step.
        let weight_row = |half: u32, column: u32| {
            (tile.column + half as usize * gap + column as usize).min(weight.rows - 1)
        };
        let unit = first_unit + (thread % STEP_UNITS) as usize;
        let codes = [0, 1].map(|half| weight.codes(weight_row(half, thread / STEP_UNITS), unit));
        let row = weight_row(thread % COLUMNS / HALF_COLUMNS, thread % HALF_COLUMNS);
        let terms = weight.terms(row, first_unit).at((thread / COLUMNS) as usize * weight.terms_stride);
        let input_row = tile.row + (thread / STEP_PACKETS) as usize;
        Self {
            params,
            codes,
            terms,
            input: input.at([0; 2], input_row, first_unit * UNIT + (thread % STEP_PACKETS * 8) as usize),
            input_rows: remaining(tile.row, input.rows, rows),
            units,
        }
    }

    /// Starts filling `stage` with the next step.
    pub fn advance<const ROWS: usize>(&mut self, stage: Shared<Stage<T, ROWS>>) {
        let (weight, thread, units) = (&self.params.weight, thread::index(), self.units.min(STEP_UNITS));
        let (column, unit) = (thread / STEP_UNITS, thread % STEP_UNITS);
        let target = field!(stage => Stage<T, ROWS>, codes).packet(column, unit);
        for half in 0..2 {
            let source = self.codes[half];
            copy::start_if(target.at(half as u32 * HALF_COLUMNS * STEP_UNITS), source, unit < units);
            self.codes[half] = source.at(STEP_UNITS as usize);
        }

        let (group, half, column) =
            (thread / COLUMNS, thread % COLUMNS / HALF_COLUMNS, thread % HALF_COLUMNS);
        let target = field!(stage => Stage<T, ROWS>, terms).get(group).get(half).get(column % 8);
        for later in (0..STEP_UNITS / PASS_GROUPS).map(|pass| pass * PASS_GROUPS) {
            copy::start_if(
                target.cast::<u32>().at(later * COLUMNS + column / 8),
                self.terms.at(later as usize * weight.terms_stride),
                (group + later) << weight.group_shift < units,
            );
        }
        self.terms = self.terms.at((STEP_UNITS >> weight.group_shift) as usize * weight.terms_stride);

        self.fill_input(field!(stage => Stage<T, ROWS>, input), units);
        self.input = self.input.at(STEP_UNITS as usize * UNIT);
        self.units -= units;
    }

    fn fill_input<S: SharedTile<T>>(&self, tile: S, units: u32) {
        let (input, thread) = (&self.params.input, thread::index());
        let (row, packet) = (thread / STEP_PACKETS, thread % STEP_PACKETS);
        if input.access != Access::AlongDepth {
            let thread = thread::opaque(thread);
            let own_offset =
                (thread / STEP_PACKETS) as usize * input.row_stride + (thread % STEP_PACKETS * 8) as usize;
            let window = Window {
                corner: self.input.at(own_offset.wrapping_neg()),
                row_stride: input.row_stride,
                rows: self.input_rows,
                columns: units * UNIT as u32,
                aligned: false,
            };
            return tile.fill(window, STEP_PACKETS, THREADS);
        }
        for later in (0..S::ROWS / PASS_ROWS).map(|pass| pass * PASS_ROWS) {
            copy::start_if(
                tile.packet(row, packet).at(later * 8),
                self.input.at(later as usize * input.row_stride).cast(),
                row + later < self.input_rows && packet < units * UNIT_PACKETS,
            );
        }
    }
}
