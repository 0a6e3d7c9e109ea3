//! The product of up to 16 rows with a [regular](Weight::is_regular) quantized weight.
//!
//! A block takes 16 rows of the weight as `mma`'s A operand: neighbours, or eight gates and their values. Its warps
//! share K, so no split-K reduction is needed. A sum may take K in any order that both operands share, so each lane
//! supplies a whole unit of two rows, and decodes their scales just once. Decoding is as much of a limit as memory, so
//! nothing passes through shared memory, and the input stays in L1.

use core::array;

use ferrokern_simt::mma::{self, AccFragment};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Global, Half, Shared, Vector, thread};

use super::epilogue::{Epilogue, Fusion, Grouped};
use super::grouped::Groups;
use super::schedule::{TileOrigin, Work};
use crate::parts::fragment;
use crate::parts::schedule::{admit_and_await, thread_items};
use crate::parts::vectors::opaque_pointer;
use crate::parts::weight::rows::{Rows, Scales};
use crate::parts::weight::{Codes, Part, UNIT, Weight, Words};

/// Rows of input in a B operand. One kernel takes one such tile, and another two.
pub const TILE_ROWS: usize = 8;
/// Rows of the weight in a block. It has a whole number of those.
pub const COLUMNS: usize = 16;
/// Units of a row that a quad of lanes takes at a time.
pub const STEP_UNITS: u32 = 4;
/// The most warps in a block.
pub const WARPS: u32 = 14;
/// The same for the grouped kernel, which needs a few more registers.
pub const GROUPED_WARPS: u32 = 12;
/// An SM has registers for twice [`WARPS`].
pub const BLOCKS_PER_SM: u32 = 2;
/// The shared memory of a warp, for each tile.
pub const SHARE_BYTES: u32 = size_of::<[f32; COLUMNS * TILE_ROWS]>() as u32;

/// Warps whose sums are loaded together.
const BURST: u32 = 4;
/// How far ahead a warp prefetches, in its own steps. It loads one ahead.
const STEPS_AHEAD: u32 = 3;
/// Vectors of input in a unit.
const VECTORS: usize = UNIT / 8;

/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// Its rows are aligned, and whole steps. For two tiles it is what [`arrange`] wrote.
    pub input: Address,
    /// In elements.
    pub row_stride: usize,
    /// Whether each two warps swap halves of their work, so that one has eight rows of the weight over both their
    /// steps. Its loads then ask L2 for whole lines. Each half of the B operand serves one of the steps, so the input
    /// has at most four rows, and both the steps and the warps are an even number.
    pub swaps_halves: bool,
    /// Stands for the second operand.
    pub weight: Weight,
    /// What becomes of the sums.
    pub epilogue: Epilogue,
}

impl Params {
    /// This lane's first row of the block's 16, and its place among the warps' turns at K.
    fn own_weights(&self, warp: u32) -> (u32, u32) {
        let quad = fragment::row(0);
        if self.swaps_halves {
            (warp % 2 * 8 + quad / 2 * 2, warp / 2 * 2 + quad % 2)
        } else {
            (2 * quad, warp)
        }
    }

    /// The row of input in a `column` of the B operand, and the turn that it serves.
    fn input_in(&self, column: u32, warp: u32) -> (u32, u32) {
        if self.swaps_halves { (column % 4, warp / 2 * 2 + column / 4) } else { (column, warp) }
    }

    /// Where this lane's first unit of the input starts, given the `source` of each of the tile's rows.
    fn own_input<T, const TILES: usize>(
        &self,
        warp: u32,
        source: impl Fn(u32) -> usize,
    ) -> Global<Vector<T>> {
        let lane = fragment::opaque_lane();
        if TILES == 2 {
            return self.input.of().at(warp as usize * arranged(VECTORS, 0) + lane as usize);
        }
        let (row, turn) = self.input_in(lane / 4, warp);
        let start = self.input.of::<T>().at(source(row) * self.row_stride);
        start.cast().at((turn * STEP_UNITS + lane % STEP_UNITS) as usize * VECTORS)
    }

    fn first_column(&self, block: u32) -> u32 {
        (block * COLUMNS as u32) >> u32::from(self.epilogue.gated)
    }
}

/// The parameters of the grouped kernels, whose rows need only be whole units.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct GroupedParams {
    pub groups: Groups,
    pub params: Params,
}

pub(super) fn run<T: Half + Fusion, const TILES: usize>(params: &Params) {
    let source = |row: u32| row.min(params.epilogue.rows as u32 - 1) as usize;
    let first = || params.weight.part_of(params.first_column(thread::block()) as usize);
    let acc = partial_sums::<T, TILES, false>(params, first, source, false);
    // The shuffles make ptxas recompute these, where it would keep them in registers across the loop.
    let (own_warp, column) = (warp::index(), params.first_column(warp::broadcast(thread::block(), 0)));
    finish::<T, TILES>(params, acc, own_warp, TileOrigin { batch: [0; 2], row: 0, column: column as usize });
}

/// One that `PREFETCHES` asks L2 for later steps, at the price of a twentieth more instructions.
pub(super) fn run_grouped<T: Half, const PREFETCHES: bool>(GroupedParams { groups, params }: &GroupedParams) {
    thread::await_inputs();
    let Some(work @ Work { origin, end_row, .. }) = groups.work(thread::block()) else { return };
    let source = |row: u32| groups.gather.source((origin.row + row as usize).min(end_row - 1));
    let own = Params { weight: groups.weight(&params.weight, work), ..*params };
    let acc = partial_sums::<T, 1, true>(&own, || (own.weight.parts[0], origin.column), source, PREFETCHES);
    let Some(work) = groups.work(warp::broadcast(thread::block(), 0)) else { return };
    let own = Params { epilogue: groups.epilogue(&params.epilogue, work), ..*params };
    finish::<Grouped<T>, 1>(&own, acc, warp::index(), work.origin);
}

/// This warp's share of the tile from the `first` row of a part. Unless K `IS_RAGGED`, it is whole steps.
#[inline(always)]
fn partial_sums<T: Half, const TILES: usize, const IS_RAGGED: bool>(
    params @ Params { weight, epilogue, .. }: &Params,
    first: impl Fn() -> (Part, usize),
    source: impl Fn(u32) -> usize + Copy,
    prefetches: bool,
) -> [AccFragment; TILES] {
    let (own_warp, mut acc) = (warp::index(), [[0.0; 4]; TILES]);
    let (row, turn) = params.own_weights(own_warp);
    let gap = if epilogue.gated { epilogue.columns as u32 } else { COLUMNS as u32 / 2 };
    Rows::specialize(weight, first(), row / 8 * gap + row % 8, |rows| {
        let unit = thread::opaque(turn * STEP_UNITS + fragment::opaque_lane() % STEP_UNITS);
        let input = opaque_pointer(params.own_input::<T, TILES>(own_warp, source));
        let input_turn = || params.input_in(fragment::opaque_lane() / 4, own_warp).1;
        let skew = if IS_RAGGED { input_turn().wrapping_sub(turn).wrapping_mul(STEP_UNITS) } else { 0 };
        acc = multiply::<T, TILES, IS_RAGGED>(rows, unit, input, skew, prefetches);
    });
    acc
}

/// Adds up the warps' shares, and takes them through the epilogue.
#[inline(always)]
fn finish<F: Fusion, const TILES: usize>(
    params @ Params { epilogue, .. }: &Params,
    acc: [AccFragment; TILES],
    own_warp: u32,
    origin: TileOrigin,
) {
    let (row, turn) = params.own_weights(own_warp);
    let share = |turn: u32, input_row: u32| {
        Shared::<[f32; COLUMNS]>::base().at(turn * (TILES * TILE_ROWS) as u32 + input_row)
    };
    for (tile, i) in (0..2 * TILES).map(|index| (index / 2, index % 2)) {
        let (input_row, input_turn) = params.input_in(fragment::column(tile) + i as u32, own_warp);
        if input_turn == turn {
            share(turn, input_row).get(row).cast().store([acc[tile][i], acc[tile][2 + i]]);
        }
    }
    // Reading the epilogue's parameters now hides their cache misses, and those of its operands, behind the barrier.
    let terms = if own_warp == 0 { epilogue.terms::<F>(origin) } else { Default::default() };
    if own_warp == 0 && epilogue.has_addends {
        epilogue.prefetch_addends::<F::Output>(origin, 1);
    }
    thread::sync_block();
    if own_warp == 0 {
        let mut total = [[0.0; 4]; 2];
        let turns = thread::threads() / LANES;
        for first in (0..turns).step_by(BURST as usize) {
            thread::keep_rolled();
            // Turns past the last are clamped to it, since each load would otherwise get a branch.
            let load = |i: usize, index: usize| -> [f32; 2] {
                let row = share((first + i as u32).min(turns - 1), fragment::row(index / 2));
                row.get(fragment::column(index % 2)).cast().load()
            };
            let pairs: [[_; 4]; BURST as usize] = array::from_fn(|i| {
                array::from_fn(|index| if index < 2 * TILES { load(i, index) } else { [0.0; 2] })
            });
            for (i, index) in
                (0..BURST as usize * 2 * TILES).map(|it| (it % BURST as usize, it / BURST as usize))
            {
                if first + (i as u32) < turns {
                    (0..2).for_each(|j| total[index % 2][index / 2 * 2 + j] += pairs[i][index][j]);
                }
            }
        }
        if epilogue.gated {
            epilogue.finish::<F, 1>(|second| [total[usize::from(second)]], terms, origin);
        } else {
            epilogue.finish::<F, 2>(|_| total, terms, origin);
        }
    }
}

/// The transposed product over a warp's steps, given this lane's first `unit` of the weight and of the `input`. The
/// warps take turns, so that memory serves long runs of each row. The input's unit lies `skew` after the weight's.
#[inline(always)]
fn multiply<T: Half, const TILES: usize, const IS_RAGGED: bool>(
    rows: Rows,
    mut unit: u32,
    mut input: Global<Vector<T>>,
    skew: u32,
    prefetches: bool,
) -> [AccFragment; TILES] {
    let stride = thread::threads() / LANES * STEP_UNITS;
    let input_stride = stride as usize * if TILES == 1 { VECTORS } else { arranged(1, 0) };
    // The registers cannot hold two steps of wider values, or with two tiles a table too.
    let codes = rows.encoding().codes;
    let words = codes.plane_words()[0] + codes.plane_words()[1];
    let loads_ahead = if TILES == 1 { words <= 6 } else { words <= 4 && codes != Codes::Iq4Nl };
    // Past the end of K, the last unit is multiplied by zeros.
    let load = |unit: u32| rows.load(if IS_RAGGED { unit.min(rows.units - 1) } else { unit });
    // No launch writes a weight.
    let (mut acc, mut next) = ([[0.0; 4]; TILES], thread::ahead_of_inputs(|| load(unit)));
    let prefetch = |unit: u32| {
        if prefetches {
            rows.prefetch(unit.min(rows.units - 1));
        }
    };
    (2..STEPS_AHEAD).for_each(|step| prefetch(unit + step * stride));
    thread::await_inputs();
    loop {
        thread::keep_rolled();
        let (stored, own) = (next, unit);
        // Without `opaque`, LLVM would turn a step's predicated loads into two copies of the step.
        let exists = || !IS_RAGGED || thread::opaque(own).wrapping_add(skew) < rows.units;
        prefetch(unit + STEPS_AHEAD * stride);
        unit += stride;
        let has_more = warp::ballot(unit < rows.units) != 0;
        if has_more && loads_ahead {
            next = load(unit);
        }
        accumulate::<T, TILES>(&mut acc, &rows, stored, (input, exists));
        if !has_more {
            return acc;
        } else if !loads_ahead {
            next = load(unit);
        }
        input = input.at(input_stride);
    }
}

/// Adds the product of a step, given this lane's unit of both rows and of the `input`, if that `exists`.
#[inline(always)]
fn accumulate<T: Half, const TILES: usize>(
    acc: &mut [AccFragment; TILES],
    rows: &Rows,
    (words, scales): ([Words; 2], Scales),
    (input, exists): (Global<Vector<T>>, impl Fn() -> bool),
) {
    let decoder = rows.encoding().for_products::<T>();
    let factors = |row: usize| decoder.factors::<T>(scales.of(row).0, scales.of(row).1);
    let factors = [factors(0), factors(1)];
    for vector in 0..VECTORS {
        // ptxas would start more work than the registers hold. It moves no load across a warp's barrier, and nothing
        // across a branch, though this one is never taken: rows are whole steps.
        match vector {
            1 | 2 if TILES == 2 => warp::sync(),
            3 if TILES == 2 && thread::opaque(rows.units) == 1 => return,
            _ => {}
        }
        let offset = |tile: usize| if TILES == 1 { vector } else { arranged(vector, tile) };
        let inputs: [[u32; 4]; TILES] =
            array::from_fn(|tile| if exists() { input.at(offset(tile)).load().words } else { [0; 4] });
        for half in 0..2 {
            let pairs = [4 * vector + 2 * half, 4 * vector + 2 * half + 1];
            let decode = |row: usize| decoder.pairs::<T, 2>(words[row], factors[row], pairs);
            let ([a, c], [b, d]) = (decode(0), decode(1));
            for tile in 0..TILES {
                mma::multiply::<T>(
                    &mut acc[tile],
                    [a, b, c, d],
                    [inputs[tile][2 * half], inputs[tile][2 * half + 1]],
                );
            }
        }
    }
}

/// Where a step of an arranged input has the first lane's `vector` of a `tile`. The other lanes' follow.
fn arranged(vector: usize, tile: usize) -> usize {
    (vector * 2 + tile) * LANES as usize
}

/// The parameters of [`arrange`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Arrangement {
    /// The input, as in [`Params`].
    pub input: Address,
    /// In elements.
    pub row_stride: usize,
    /// Those of the input.
    pub rows: usize,
    /// Where it goes, as two whole tiles.
    pub target: Address,
    /// Those of the target.
    pub vectors: usize,
}

/// Copies the input into the order in which the lanes load it. As it lies, 16 rows would make L1 the limit.
pub(super) fn arrange(Arrangement { input, row_stride, rows, target, vectors }: &Arrangement) {
    admit_and_await();
    for item in thread_items(*vectors) {
        let (rest, lane) = (item / LANES as usize, item % LANES as usize);
        let (step, vector, tile) = (rest / 2 / VECTORS, rest / 2 % VECTORS, rest % 2);
        let row = input.of::<u16>().at((TILE_ROWS * tile + lane / 4).min(rows - 1) * row_stride);
        let source = row.cast::<Vector<u16>>().at((step * STEP_UNITS as usize + lane % 4) * VECTORS + vector);
        target.of().at(item).store(source.load());
    }
}
