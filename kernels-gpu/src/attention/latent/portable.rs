//! The portable kernel. A block has two warp tiles of 16 rows, and four warps for each.
//!
//! Each of the four takes a slice of the columns, with its part of Q in registers, since Q and two stages of keys would
//! not fit shared memory. The four add up their parts of QKᵀ through shared memory, in one order. So each has the same
//! softmax, and P stays in registers.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::{Half, Scalar, Shared, Vector, copy, e4m3, field, thread, warp};

use super::{KEY_DIM, VALUE_DIM};
use crate::attention::Params;
use crate::attention::loader::{Run, Side};
use crate::attention::products::{self, Products, column, column_offset};
use crate::attention::softmax::{self, Softmax};
use crate::attention::work::Work;
use crate::parts::tile::{SharedTile, Tile};
use crate::parts::vectors::opaque_pointer;
use crate::parts::{fragment, vectors};

/// Rows that share one read of the keys.
pub const ROWS: u32 = 32;
/// Keys in a step. Two stages of more would not fit.
pub const STEP: u32 = 32;

const SLICES: u32 = 4;
const WARPS: u32 = SLICES * ROWS / 16;
/// A slice's columns of the values.
const COLUMNS: u32 = VALUE_DIM / SLICES;
/// The first slices also take this many of the columns that only keys have. One load of FP8 brings no fewer.
const TAIL_COLUMNS: u32 = 32;
const KEY_TILES: usize = STEP as usize / 8;

type Scores = [AccFragment; KEY_TILES];
type Output = [AccFragment; COLUMNS as usize / 8];
type Stage<C, const ATOMS: usize> = Tile<C, { STEP as usize }, ATOMS>;

#[repr(C)]
struct Storage<C, const ATOMS: usize, const STAGES: usize> {
    stages: [Stage<C, ATOMS>; STAGES],
    /// Each warp's part of QKᵀ, with the lanes innermost.
    parts: [[[AccFragment; warp::LANES as usize]; KEY_TILES]; WARPS as usize],
}

/// The columns of a stage from vector `first`. They start an atom, or lie within one.
#[derive(Clone, Copy)]
struct Columns<C> {
    atom: Shared<Stage<C, 1>>,
    first: u32,
}

impl<C: Scalar> Columns<C> {
    fn new(stage: impl SharedTile<C>, first_column: u32) -> Self {
        let first = first_column / C::PER_VECTOR as u32;
        Self { atom: stage.atom_row(first / 8, 0).cast(), first: first % 8 }
    }
}

impl<C: Scalar> SharedTile<C> for Columns<C> {
    const ATOM_BYTES: u32 = Shared::<Stage<C, 1>>::ATOM_BYTES;
    const ROWS: u32 = STEP;
    const ATOMS: u32 = COLUMNS / Self::ATOM_COLUMNS;

    fn start(self) -> Shared<Vector<C>> {
        self.atom.start()
    }

    fn vector(self, row: u32, index: u32) -> Shared<Vector<C>> {
        self.atom.vector(row, self.first + index)
    }
}

/// The kernel for queries of `T` over a cache of `C`, whose keys fit `ATOMS` atoms. When a step starts, copies into
/// `PENDING` of the other `STAGES` are still in flight.
pub struct Kernel<T, C, const ATOMS: usize, const STAGES: usize, const PENDING: usize>(PhantomData<(T, C)>);

pub(in crate::attention) type Plain<T> = Kernel<T, T, 9, 2, 0>;
pub(in crate::attention) type Fp8<T> = Kernel<T, e4m3, 5, 4, 2>;

impl<T: Half, C: Products<T>, const ATOMS: usize, const STAGES: usize, const PENDING: usize>
    Kernel<T, C, ATOMS, STAGES, PENDING>
{
    const IS_FP8: bool = size_of::<C>() == 1;
    pub(in crate::attention) const BLOCKS_PER_SM: u32 = 1;
    pub(in crate::attention) const THREADS: u32 = WARPS * warp::LANES;
    pub(in crate::attention) const SHARED_BYTES: u32 = size_of::<Storage<C, ATOMS, STAGES>>() as u32;

    pub(in crate::attention) fn run(params: &Params) {
        const { assert!(STAGES == PENDING + 2 && ATOMS == (KEY_DIM as usize * size_of::<C>()).div_ceil(128)) };
        params.problem.validate(thread::index(), Self::THREADS);
        let work = params.own_work(STEP);
        if work.is_padding() {
            return;
        }
        let (mut output, softmax) = Self::attend(params, &work);
        if Self::IS_FP8 {
            products::sort_columns::<C>(&mut output);
            params.dequantize(&work, Side::Values, &mut output);
        }
        let (own_warp, is_aligned) = (warp::index(), params.problem.output.aligned);
        let origin = [own_warp / SLICES * 16, own_warp % SLICES * COLUMNS];
        params.store_columns::<T, C>(&work, (&mut output, origin), softmax.totals(), is_aligned);
    }

    fn stage(key: u32) -> Shared<Stage<C, ATOMS>> {
        field!(Shared::base() => Storage<C, ATOMS, STAGES>, stages).get(key / STEP % STAGES as u32)
    }

    /// This lane's fragment `tile` in a warp's part of QKᵀ.
    fn part(warp: u32, tile: usize) -> Shared<AccFragment> {
        let parts = field!(Shared::base() => Storage<C, ATOMS, STAGES>, parts);
        parts.get(warp).get(tile as u32).get(warp::lane())
    }

    fn attend(params @ Params { problem, schedule, .. }: &Params, work: &Work) -> (Output, Softmax) {
        let (own_warp, sequence, [mut key, end]) = (warp::index(), &work.split.sequence, work.split.keys);
        let (first_row, slice, loader) = (own_warp / SLICES * 16, own_warp % SLICES, params.loader(work));
        let rows = STEP / WARPS;
        let run = Run { first_row: own_warp * rows, rows, width: 8 * ATOMS as u32, may_gather: true };
        let (mut next, mut pages) = (key, loader.pages_of_run(key + run.first_row));
        let mut fetch = || {
            if next < end {
                loader.copy_run(&[(Self::stage(next), Side::Keys)], run, [pages, next + run.first_row]);
                next += STEP;
                pages = loader.pages_of_run(next + run.first_row);
            }
            copy::commit();
        };
        for _ in 0..thread::opaque(STAGES as u32 - 1) {
            thread::keep_rolled();
            fetch();
        }

        let (own_columns, tail_columns) = (slice * COLUMNS, VALUE_DIM + slice * TAIL_COLUMNS);
        let queries = Self::load_queries::<{ COLUMNS as usize / 16 }>(params, work, [first_row, own_columns]);
        let tail =
            Self::load_queries::<{ TAIL_COLUMNS as usize / 16 }>(params, work, [first_row, tail_columns]);
        // With up to 16 rows, the second warp tile's warps only load.
        let has_rows = schedule.real_row(problem, work, first_row).1;
        let own_queries = || schedule.queries(work, [first_row, first_row + 15]);
        let untouched = problem.scoring.untouched_keys(sequence, own_queries());
        let (mut output, mut softmax) = ([[[0.0; 4]; _]], [Softmax::NEW]);
        while key < end {
            copy::wait::<PENDING>();
            thread::sync_block();
            fetch();
            let keys = Columns::new(Self::stage(key), own_columns);
            if has_rows {
                let mut part = [[[0.0; 4]; KEY_TILES]];
                products::qk_by_mma::<T, C, 1, _>(&mut part, |step| [queries[step]], keys, COLUMNS);
                if tail_columns < KEY_DIM {
                    let keys = Columns::new(Self::stage(key), tail_columns);
                    products::qk_by_mma::<T, C, 1, _>(&mut part, |step| [tail[step]], keys, TAIL_COLUMNS);
                }
                (0..KEY_TILES).for_each(|tile| Self::part(own_warp, tile).store(part[0][tile]));
            }
            thread::sync_block();
            if has_rows {
                let mut scores = [Self::add_parts(own_warp - slice)];
                if Self::IS_FP8 {
                    params.dequantize(work, Side::Keys, &mut scores[0]);
                }
                if key < untouched[0] || key + STEP > untouched[1] {
                    thread::keep_branch();
                    let row = |half| schedule.row(problem, work, first_row + fragment::row(half));
                    problem.scoring.apply::<T>(&mut scores[0], sequence, key, own_queries(), row);
                }
                softmax::update::<T, 1, _, _>(
                    &mut softmax,
                    &mut scores,
                    &mut output,
                    problem.scoring.scale_log2,
                );
                C::pv_product(&mut output, &scores, keys);
            }
            key += STEP;
        }
        let ([output], [softmax]) = (output, softmax);
        (output, softmax)
    }

    /// QKᵀ, from the parts of the warps from `first_warp`.
    fn add_parts(first_warp: u32) -> Scores {
        array::from_fn(|tile| {
            let [a, b, c, d] = array::from_fn(|slice| Self::part(first_warp + slice as u32, tile).load());
            array::from_fn(|i| (a[i] + b[i]) + (c[i] + d[i]))
        })
    }

    /// Q's `mma` operands from a row of the tile and a column, with zeros for what does not exist. A block loads so
    /// little of Q that it goes element by element, which takes any alignment.
    fn load_queries<const STEPS: usize>(
        Params { problem, schedule, .. }: &Params,
        work: &Work,
        [first_row, first_column]: [u32; 2],
    ) -> [[u32; 4]; STEPS] {
        let own_row = |half: usize| {
            let (row, is_real) = schedule.real_row(problem, work, first_row + fragment::row(half));
            let first = first_column + column::<C>(0);
            let start = problem.query.row::<T>(&work.split.sequence, row).at(first as usize);
            (opaque_pointer(start), if is_real { problem.head_dim.saturating_sub(first) } else { 0 })
        };
        let rows = [own_row(0), own_row(1)];
        // The pairs are packed only once every load is in flight.
        let elements: [[u32; 8]; STEPS] = array::from_fn(|step| {
            array::from_fn(|i| {
                let (offset, (start, columns)) = (column_offset::<C>(2 * step + i / 4), rows[i / 2 % 2]);
                vectors::load_bits(start.at(offset as usize + i % 2), offset < columns)
            })
        });
        let pair = |half: usize, tile: usize| {
            let first = tile % 2 * 4 + 2 * half;
            elements[tile / 2][first] | elements[tile / 2][first + 1] << 16
        };
        array::from_fn(|step| products::query_operand::<C>(step, pair))
    }
}
