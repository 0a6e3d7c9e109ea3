//! The product of up to 16 rows with a [regular](Weight::is_regular) quantized weight.
//!
//! A block takes a *panel* of 16 rows of the weight as `mma`'s A operand: neighbours, or eight gates and their values.
//! Its warps share K, so no split-K reduction is needed. A sum may take K in any order that both operands share, so
//! each lane supplies a whole unit of two rows, and decodes their scales just once. Decoding is as much of a limit as
//! memory, so nothing passes through shared memory, and the input stays in L1.

use core::array;

use ferrokern_simt::mma::{self, AccFragment};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Global, Half, Shared, Vector, thread};

use super::epilogue::{Epilogue, Fusion, Grouped, Terms};
use super::grouped::Groups;
use super::schedule::{TileOrigin, Work};
use crate::parts::fragment;
use crate::parts::schedule::{admit_and_await, thread_items};
use crate::parts::vectors::opaque_pointer;
use crate::parts::weight::rows::{Rows, Scales};
use crate::parts::weight::{Codes, Part, UNIT, Weight, Words};

/// Rows of input in a B operand. One kernel takes one such tile, and another two.
pub const TILE_ROWS: usize = 8;
/// Rows of the weight in a panel. It has a whole number of those.
pub const COLUMNS: usize = 16;
/// Units of a row that a quad of lanes takes at a time.
pub const STEP_UNITS: u32 = 4;
/// The most warps in a block.
pub const WARPS: u32 = 14;
/// The same for the grouped kernels, which need a few more registers.
pub const GROUPED_WARPS: u32 = 12;
/// The most panels that a block of a grouped product takes, one after another.
pub const MOST_PANELS: u32 = 2;
/// An SM has registers for twice [`WARPS`].
pub const BLOCKS_PER_SM: u32 = 2;
/// The start of shared memory, where a grouped product keeps its tile's place. The warps' shares of the sums follow.
const PLACE_BYTES: u32 = 16;

/// The shared memory of a block of so many `warps`, for so many `tiles` of input or panels.
pub const fn shared_bytes(warps: u32, tiles: u32) -> u32 {
    PLACE_BYTES + warps * tiles * size_of::<[f32; COLUMNS * TILE_ROWS]>() as u32
}

/// Warps whose sums are loaded together.
const BURST: u32 = 4;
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

    fn first_column(&self, panel: u32) -> u32 {
        (panel * COLUMNS as u32) >> u32::from(self.epilogue.gated)
    }

    /// Stores a warp's sums for the panel that has so many `later` ones.
    #[inline(always)]
    fn share<const TILES: usize>(&self, acc: [AccFragment; TILES], own_warp: u32, later: u32) {
        let (row, turn) = self.own_weights(own_warp);
        for (tile, i) in (0..2 * TILES).map(|index| (index / 2, index % 2)) {
            let (input_row, input_turn) = self.input_in(fragment::column(tile) + i as u32, own_warp);
            if input_turn == turn {
                shared_sums::<TILES>(later, turn, input_row)
                    .get(row)
                    .cast()
                    .store([acc[tile][i], acc[tile][2 + i]]);
            }
        }
    }
}

/// The parameters of the grouped kernels, whose rows need only be whole units.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct GroupedParams {
    pub groups: Groups,
    pub params: Params,
    /// Those of a block. Several need whole steps, equally many for each warp, and no swapped halves.
    pub panels: u32,
}

pub(super) fn run<T: Half + Fusion, const TILES: usize>(params @ Params { epilogue, .. }: &Params) {
    let source = |row: u32| row.min(epilogue.rows as u32 - 1) as usize;
    let first = || params.weight.part_of(params.first_column(thread::block()) as usize);
    let acc = partial_sums::<T, TILES, false, false>(params, first, source, 1);
    // The shuffles make ptxas recompute these, where it would keep them in registers across the loop.
    let (own_warp, column) = (warp::index(), params.first_column(warp::broadcast(thread::block(), 0)));
    let origin = TileOrigin { batch: [0; 2], row: 0, column: column as usize };
    params.share(acc, own_warp, 0);
    // Reading the epilogue's parameters now hides their cache misses, and those of its operands, behind the barrier.
    let terms = if own_warp == 0 { epilogue.terms::<T>(origin) } else { Default::default() };
    if own_warp == 0 && epilogue.has_addends {
        epilogue.prefetch_addends::<T::Output>(origin, 1);
    }
    thread::sync_block();
    if own_warp == 0 {
        finish::<T, TILES>(epilogue, 0, terms, origin);
    }
}

/// Unless a block `HAS_PANELS`, K may end inside a step.
pub(super) fn run_grouped<T: Half, const HAS_PANELS: bool>(
    all @ GroupedParams { groups, params, .. }: &GroupedParams,
) {
    if !groups.has_settled_list {
        thread::await_inputs();
    }
    let work = thread::ahead_of_inputs_if(groups.has_settled_list, || groups.work(thread::block()));
    let Some(work @ Work { origin, end_row, .. }) = work else { return thread::await_inputs() };
    // The main loop has no registers for the tile's place.
    let (place, panels) = (Shared::<[u32; 4]>::base(), if HAS_PANELS { all.panels } else { 1 });
    if thread::index() == 0 {
        place.store([work.batch[0], origin.row, end_row, origin.column].map(|it| it as u32));
    }
    let source = |row: u32| groups.gather.source((origin.row + row as usize).min(end_row - 1));
    let own = Params { weight: groups.weight(&params.weight, work), ..*params };
    let first = || (own.weight.parts[0], origin.column);
    let acc = match HAS_PANELS {
        true => partial_sums::<T, 1, false, true>(&own, first, source, panels),
        false => partial_sums::<T, 1, true, false>(&own, first, source, panels),
    };
    let own_warp = warp::index();
    params.share(acc, own_warp, 0);
    thread::sync_block();
    if own_warp < panels {
        let [group, row, end_row, column] = place.load().map(|word| word as usize);
        let origin = TileOrigin { batch: [0; 2], row, column }.moved(0, params.first_column(own_warp));
        let epilogue = &groups.epilogue(&params.epilogue, Work { batch: [group, 0], end_row, ..work });
        finish::<Grouped<T>, 1>(
            epilogue,
            panels - 1 - own_warp,
            epilogue.terms::<Grouped<T>>(origin),
            origin,
        );
    }
}

/// This warp's share of the last of so many `panels`, from the `first` row of a part. It has stored those of the
/// others. Unless K `IS_RAGGED`, it is whole steps.
#[inline(always)]
fn partial_sums<T: Half, const TILES: usize, const IS_RAGGED: bool, const HAS_PANELS: bool>(
    params @ Params { weight, epilogue, .. }: &Params,
    first: impl Fn() -> (Part, usize),
    source: impl Fn(u32) -> usize + Copy,
    panels: u32,
) -> [AccFragment; TILES] {
    // With two tiles, ptxas would spill the shuffle's result.
    let own_warp = if TILES == 1 { warp::index() } else { thread::index() / LANES };
    let mut acc = [[0.0; 4]; TILES];
    let (row, turn) = params.own_weights(own_warp);
    let gap = if epilogue.gated { epilogue.columns as u32 } else { COLUMNS as u32 / 2 };
    Rows::specialize(weight, first(), row / 8 * gap + row % 8, |rows| {
        let unit = thread::opaque(turn * STEP_UNITS + fragment::opaque_lane() % STEP_UNITS);
        let input = opaque_pointer(params.own_input::<T, TILES>(own_warp, source));
        let input_turn = || params.input_in(fragment::opaque_lane() / 4, own_warp).1;
        let skew = if IS_RAGGED { input_turn().wrapping_sub(turn).wrapping_mul(STEP_UNITS) } else { 0 };
        acc = multiply::<T, TILES, IS_RAGGED, HAS_PANELS>(params, rows, unit, skew, panels, input);
    });
    acc
}

/// Where the warp of a `turn` leaves its sums for a `row` of input, in the panel that has so many `later` ones.
fn shared_sums<const TILES: usize>(later: u32, turn: u32, row: u32) -> Shared<[f32; COLUMNS]> {
    let index = later * (thread::threads() / LANES) + turn;
    Shared::<u8>::base().bytes_on(PLACE_BYTES).at(index * (TILES * TILE_ROWS) as u32 + row)
}

/// Has a warp add up the shares of the panel that has so many `later` ones, and take them through the epilogue.
#[inline(always)]
fn finish<F: Fusion, const TILES: usize>(epilogue: &Epilogue, later: u32, terms: Terms, origin: TileOrigin) {
    let (mut total, turns) = ([[0.0; 4]; 2], thread::threads() / LANES);
    for first in (0..turns).step_by(BURST as usize) {
        thread::keep_rolled();
        // Turns past the last are clamped to it, since each load would otherwise get a branch.
        let load = |i: usize, index: usize| -> [f32; 2] {
            let row =
                shared_sums::<TILES>(later, (first + i as u32).min(turns - 1), fragment::row(index / 2));
            row.get(fragment::column(index % 2)).cast().load()
        };
        let pairs: [[_; 4]; BURST as usize] = array::from_fn(|i| {
            array::from_fn(|index| if index < 2 * TILES { load(i, index) } else { [0.0; 2] })
        });
        for (i, index) in (0..BURST as usize * 2 * TILES).map(|it| (it % BURST as usize, it / BURST as usize))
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

/// The transposed product over a warp's steps, given this lane's first `unit` of the weight and of the `input`. The
/// warps take turns, so that memory serves long runs of each row. The input's unit lies `skew` after the weight's.
#[inline(always)]
fn multiply<T: Half, const TILES: usize, const IS_RAGGED: bool, const HAS_PANELS: bool>(
    params: &Params,
    rows: Rows,
    mut unit: u32,
    skew: u32,
    panels: u32,
    input: Global<Vector<T>>,
) -> [AccFragment; TILES] {
    let (stride, mut panel) = (thread::threads() / LANES * STEP_UNITS, 0);
    let unit_vectors = if TILES == 1 { VECTORS } else { arranged(1, 0) };
    // With panels, it stays at unit 0. Moving it back for each would take more registers.
    let mut input = if HAS_PANELS {
        opaque_pointer(input.at((unit as usize * unit_vectors).wrapping_neg()))
    } else {
        input
    };
    // The registers cannot hold two steps of wider values, or with two tiles a table too.
    let codes = rows.encoding().codes;
    let words = codes.plane_words()[0] + codes.plane_words()[1];
    let loads_ahead = if TILES == 1 { words <= 6 } else { words <= 4 && codes != Codes::Iq4Nl };
    // Past the end of K, the last unit is multiplied by zeros.
    let load = |unit: u32, panel: u32| {
        rows.load(if IS_RAGGED { unit.min(rows.units - 1) } else { unit }, params.first_column(panel))
    };
    // No launch writes a weight.
    let (mut acc, mut next) = ([[0.0; 4]; TILES], thread::ahead_of_inputs(|| load(unit, 0)));
    thread::await_inputs();
    loop {
        thread::keep_rolled();
        let (stored, own) = (next, unit);
        // Without `opaque`, LLVM would turn a step's predicated loads into two copies of the step.
        let exists = || !IS_RAGGED || thread::opaque(own).wrapping_add(skew) < rows.units;
        let ends_panel = warp::ballot(unit + stride < rows.units) == 0;
        unit = unit + stride - if ends_panel && HAS_PANELS { rows.units } else { 0 };
        panel += u32::from(ends_panel);
        let has_more = if HAS_PANELS { panel < panels } else { !ends_panel };
        let next_panel = if HAS_PANELS { panel } else { 0 };
        // Without the `Option`, a skipped load would keep the old registers, at the price of copying them all.
        let ahead = (has_more && loads_ahead).then(|| load(unit, next_panel));
        accumulate::<T, TILES>(
            &mut acc,
            &rows,
            stored,
            (if HAS_PANELS { input.at(own as usize * unit_vectors) } else { input }, exists),
        );
        next = match ahead {
            Some(loaded) => loaded,
            None if has_more && !loads_ahead => load(unit, next_panel),
            None => return acc,
        };
        input = if HAS_PANELS { input } else { input.at(stride as usize * unit_vectors) };
        if HAS_PANELS && ends_panel {
            let own_warp = thread::opaque(thread::index()) / LANES;
            Params { swaps_halves: false, ..*params }.share(acc, own_warp, panels - panel);
            acc = [[0.0; 4]; TILES];
        }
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
    // Two tiles, wider codes or a table leave no registers for widening by `mma`.
    let widens_by_mma =
        TILES == 1 && !matches!(rows.encoding().codes, Codes::Bits5 | Codes::Bits6 | Codes::Iq4Nl);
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
            let decode = |row: usize| match widens_by_mma {
                true => decoder.pairs_by_mma::<T>(words[row], factors[row], pairs),
                false => decoder.pairs::<T, 2>(words[row], factors[row], pairs),
            };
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
