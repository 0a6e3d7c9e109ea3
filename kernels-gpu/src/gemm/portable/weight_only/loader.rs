//! A thread's part in filling the stages of one tile. It copies just the units of the weight that it will decode.

use ferrokern_simt::{Address, Global, Half, Shared, Vector, copy, field, thread, warp};

use super::{COLUMNS, THREADS};
use crate::gemm::problem::{Access, Problem};
use crate::gemm::schedule::{STEP_UNITS, Work};
use crate::parts::rows::Gather;
use crate::parts::schedule::remaining;
use crate::parts::weight::{Row, UNIT, Unit};

/// A vector for each thread.
type Slots = [Vector<u32>; THREADS as usize];

/// A step's operands. Rows past the input's edge keep stale data, which only reaches results that are not stored.
#[repr(C)]
pub struct Stage<const TILES: usize> {
    /// For each of a thread's two rows.
    low: [Slots; 2],
    high: [Slots; 2],
    /// Each row's coarse word, and the word that has its fine bits.
    scaling: Slots,
    /// For each 8 rows, each half of the step and each vector of a unit, that vector of each lane's row and unit.
    input: [[[[Vector<u32>; 32]; 4]; 2]; TILES],
}

pub struct Loader<T> {
    pub rows: [Row; 2],
    /// This thread's unit in the next step.
    pub unit: u32,
    /// The first row of the input that it copies from, and how many are left from there.
    input: Global<T>,
    input_rows: u32,
    /// In a grouped product, the sources of those rows.
    gather: Gather,
}

impl<T: Half> Loader<T> {
    pub fn new(
        Problem { a, b, weight, epilogue, .. }: &Problem,
        Work { origin, first_step, gather, .. }: Work,
    ) -> Self {
        let (warp, lane) = (warp::index(), warp::lane());
        let gap = if epilogue.gated { epilogue.columns } else { COLUMNS as usize / 2 };
        let first = origin.column + warp as usize / 4 * gap + (warp / 2 % 2 * 16 + lane / 4) as usize;
        // Rows past the weight's edge are clamped to it, which spares a test in every step.
        let row = |later: usize| weight.row((first + later).min(b.rows - 1));
        let input_row = origin.row + (warp / 2 * 2 + lane / 4 % 2) as usize;
        Self {
            rows: [row(0), row(8)],
            unit: first_step * STEP_UNITS + warp % 2 * 4 + lane % 4,
            input: a.at([0; 2], if gather.sources.is_some() { 0 } else { input_row }, 0),
            gather: gather.rows_on(input_row),
            input_rows: remaining(input_row, a.rows, u32::MAX),
        }
    }

    /// Starts filling `stage` with the next step.
    pub fn advance<const TILES: usize>(&mut self, problem: &Problem, stage: Shared<Stage<TILES>>) {
        if (self.unit as usize) < problem.weight.units {
            (0..2).for_each(|index| self.copy_unit(stage, index));
        }
        self.fill_input(problem, stage);
        self.unit += STEP_UNITS;
    }

    fn copy_unit<const TILES: usize>(&self, stage: Shared<Stage<TILES>>, index: usize) {
        let (row, unit, [low_slot, high_slot, scaling]) = (&self.rows[index], self.unit, slots(stage, index));
        let ([low, high], [has_coarse, has_fine]) =
            (row.encoding.codes.plane_words(), row.encoding.scaling.planes());
        copy::start_if(low_slot, row.low(unit), low > 0);
        copy::start_if(high_slot, row.high(unit).cast(), high == 4);
        copy::start_if(high_slot.cast(), row.high(unit), high & 3 > 0);
        copy::start_if(high_slot.cast().at(1), row.high(unit).at(1), high == 2);
        let scaling = scaling.cast::<u32>().at(2 * index as u32);
        copy::start_if(scaling, row.coarse(unit), has_coarse);
        copy::start_if(scaling.at(1), Address(row.fine(unit).address() & !3).of(), has_fine);
    }

    /// What [`advance`](Self::advance) copied for this thread's row `index`.
    pub fn staged<const TILES: usize>(&self, stage: Shared<Stage<TILES>>, index: usize) -> Unit {
        let [low, high, scaling] = slots(stage, index);
        let ([low, high], [coarse, fine]) =
            ([low.load().words, high.load().words], scaling.cast::<[u32; 2]>().at(index as u32).load());
        let fine = (fine >> (self.rows[index].fine(0).address() as u32 % 4 * 8)) as u16;
        Unit { words: core::array::from_fn(|i| if i < 4 { low[i] } else { high[i - 4] }), coarse, fine }
    }

    /// A warp takes two rows of half a step at a time. Columns past K are zeros.
    fn fill_input<const TILES: usize>(&self, problem: &Problem, stage: Shared<Stage<TILES>>) {
        let (Problem { a, k, weight, .. }, thread) = (problem, thread::index());
        let (warp, lane) = (thread / warp::LANES, warp::lane());
        let first = self.unit as usize * UNIT + (lane / 8 * 8) as usize;
        let count = remaining(first, *k, 8);
        let is_direct = a.access == Access::KMajor && !weight.order.is_some();
        for tile in 0..TILES as u32 {
            let target = input(stage, tile, warp % 2, lane / 8).get(warp / 2 * 8 + lane % 8);
            if 8 * tile >= self.input_rows {
                continue;
            }
            let row = self.input.at(self.gather.source(8 * tile as usize) * a.row_stride);
            if is_direct {
                copy::start(target, row.at(first).cast(), 2 * count);
            } else {
                // Unrolled, this would have its addresses computed in every step.
                for i in 0..thread::opaque(8) {
                    thread::keep_rolled();
                    let place = || row.at(weight.column(first + i as usize)).cast::<u16>();
                    target.cast::<u16>().at(i).store(if i < count { place().load() } else { 0 });
                }
            }
        }
    }
}

/// This thread's places for the planes of its row `index`, and for the scaling of both rows.
fn slots<const TILES: usize>(stage: Shared<Stage<TILES>>, index: usize) -> [Shared<Vector<u32>>; 3] {
    let (low, high) = (field!(stage => Stage<TILES>, low), field!(stage => Stage<TILES>, high));
    [low.get(index as u32), high.get(index as u32), field!(stage => Stage<TILES>, scaling)]
        .map(|slots| slots.get(thread::index()))
}

/// One `vector` of every lane's unit, for a `tile` of the input and a `half` of the step.
pub fn input<const TILES: usize>(
    stage: Shared<Stage<TILES>>,
    tile: u32,
    half: u32,
    vector: u32,
) -> Shared<[Vector<u32>; 32]> {
    field!(stage => Stage<TILES>, input).get(tile).get(half).get(vector)
}
