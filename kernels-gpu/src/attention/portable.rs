//! The portable kernel. Each warp takes one or two warp tiles of 16 rows, and loads a quarter of each step's keys.
//!
//! With two stages, the next K and V arrive during a step. With one, a step's V arrives during its QKᵀ, and the next
//! K during its PV product.

use core::marker::PhantomData;

use ferrokern_simt::{Float, Shared, copy, field, thread, warp};

use super::Params;
use super::loader::{KvLoader, Run, Side};
use super::products::{self, Products, WarpTiles};
use super::softmax::{self, Softmax};
use super::work::{EncodedWork, Split, Work};
use crate::parts::tile::{SharedTile, Tile};
use crate::parts::{fragment, vectors};

const WARPS: u32 = 4;
const THREADS: u32 = WARPS * warp::LANES;

/// Rows in a block's tile, and keys in a step, for values of up to `dim` elements of `bytes`.
///
/// With two warp tiles to a warp, each load of K serves twice the products. The widest heads have registers for only
/// one.
pub const fn tile(dim: u32, bytes: usize) -> [u32; 2] {
    match (bytes, dim) {
        (2, ..=64) => [64, 64],
        (2, ..=128) => [128, 32],
        (4, 129..) => [64, 16],
        _ => [64, 32],
    }
}

#[repr(C)]
struct Storage<T, C, const ROWS: usize, const KEYS: usize, const ATOMS: usize, const STAGES: usize> {
    q: Tile<T, ROWS, ATOMS>,
    k: [Tile<C, KEYS, ATOMS>; STAGES],
    v: [Tile<C, KEYS, ATOMS>; STAGES],
    work: EncodedWork,
}

/// The kernel for queries of `T` over a cache of `C`.
///
/// A tile has `ROWS` = 64 × `WARP_TILES` rows, and a step takes `KEYS` = 8 × `KEY_TILES` keys. A head has up to
/// 8 × `DIM_TILES` elements, which fit `ATOMS` atoms, and a value up to 8 × `VALUE_TILES`.
pub struct Kernel<
    T,
    C,
    const ROWS: usize,
    const WARP_TILES: usize,
    const KEYS: usize,
    const KEY_TILES: usize,
    const DIM_TILES: usize,
    const ATOMS: usize,
    const STAGES: usize,
    const VALUE_TILES: usize = DIM_TILES,
>(PhantomData<(T, C)>);

pub(super) type Heads32<T, C = T> = Kernel<T, C, 64, 1, 64, 8, 4, 1, 1>;
pub(super) type Heads64<T, C = T> = Kernel<T, C, 64, 1, 64, 8, 8, 1, 1>;
pub(super) type Heads128<T, C = T> = Kernel<T, C, 128, 2, 32, 4, 16, 2, 2>;
/// With a second stage, no GPU before Hopper would have the shared memory for two blocks on an SM.
pub(super) type Heads192<T> = Kernel<T, T, 128, 2, 32, 4, 24, 3, 1, 16>;
pub(super) type Heads256<T, C = T> = Kernel<T, C, 64, 1, 32, 4, 32, 4, 1>;
pub(super) type ExactHeads32 = Kernel<f32, f32, 64, 1, 32, 4, 4, 1, 1>;
pub(super) type ExactHeads64 = Kernel<f32, f32, 64, 1, 32, 4, 8, 2, 1>;
pub(super) type ExactHeads128 = Kernel<f32, f32, 64, 1, 32, 4, 16, 4, 1>;
pub(super) type ExactHeads256 = Kernel<f32, f32, 64, 1, 16, 2, 32, 8, 1>;

impl<
    T: Float,
    C: Products<T>,
    const ROWS: usize,
    const WARP_TILES: usize,
    const KEYS: usize,
    const KEY_TILES: usize,
    const DIM_TILES: usize,
    const ATOMS: usize,
    const STAGES: usize,
    const VALUE_TILES: usize,
> Kernel<T, C, ROWS, WARP_TILES, KEYS, KEY_TILES, DIM_TILES, ATOMS, STAGES, VALUE_TILES>
{
    const DIM: u32 = 8 * DIM_TILES as u32;
    const VALUE_DIM: u32 = 8 * VALUE_TILES as u32;
    const STEP: u32 = KEYS as u32;
    const IS_FP8: bool = size_of::<C>() == 1;
    pub(super) const BLOCKS_PER_SM: u32 = 2;
    pub(super) const THREADS: u32 = THREADS;
    pub(super) const SHARED_BYTES: u32 = size_of::<Storage<T, C, ROWS, KEYS, ATOMS, STAGES>>() as u32;

    pub(super) fn run(params: &Params) {
        const {
            assert!(KEYS == 8 * KEY_TILES && ATOMS == (8 * DIM_TILES * size_of::<T>()).div_ceil(128));
            let [rows, keys] = tile(Self::VALUE_DIM, size_of::<T>());
            assert!(ROWS == 64 * WARP_TILES && ROWS as u32 == rows && Self::STEP == keys);
        }
        params.problem.validate(thread::index(), THREADS);
        let work = params.own_work(Self::STEP);
        if thread::index() == 0 {
            work.post(Self::post());
        }
        thread::sync_block();
        if !work.is_padding() {
            let (output, softmax) = Self::attend(params, &work);
            Self::store(params, &Self::posted(&work), output, softmax);
        }
    }

    fn post() -> Shared<EncodedWork> {
        field!(Shared::base() => Storage<T, C, ROWS, KEYS, ATOMS, STAGES>, work)
    }

    /// Reads `work` back from shared memory, so that registers need hold only what every step uses of it.
    fn posted(work: &Work) -> Work {
        let mut posted = Work::posted(Self::post());
        posted.split.sequence.index = work.split.sequence.index;
        posted
    }

    /// The first of a warp tile's rows.
    fn first_row(warp_tile: usize) -> u32 {
        16 * (WARP_TILES as u32 * warp::index() + warp_tile as u32)
    }

    fn attend(params: &Params, work: &Work) -> (WarpTiles<WARP_TILES, VALUE_TILES>, [Softmax; WARP_TILES]) {
        let (Params { problem, schedule, .. }, storage) = (params, Shared::base());
        let q = field!(storage => Storage<T, C, ROWS, KEYS, ATOMS, STAGES>, q);
        let k = field!(storage => Storage<T, C, ROWS, KEYS, ATOMS, STAGES>, k);
        let v = field!(storage => Storage<T, C, ROWS, KEYS, ATOMS, STAGES>, v);
        let (scoring, step, own_row) = (&problem.scoring, Self::STEP, Self::first_row(0));
        let Split { ref sequence, keys: [mut key, end], .. } = work.split;
        // The keys before this one need no mask and no bias, so their steps skip the scoring.
        let own_queries = schedule.queries(work, [own_row, own_row + 16 * WARP_TILES as u32 - 1]);
        let untouched = scoring.untouched(sequence, key, own_queries);
        let loader = KvLoader { problem, sequence, kv_head: work.kv_head };
        let width = Self::DIM / C::PER_VECTOR as u32;
        let dense_keys = thread::opaque(loader.dense_keys::<C>(width));
        let fetch = |tile: Shared<Tile<C, KEYS, ATOMS>>, side: Side, key: u32| {
            if key < end {
                let rows = step / WARPS;
                let run = Run {
                    first_row: own_row / (16 * WARP_TILES as u32) * rows,
                    rows,
                    width: if VALUE_TILES < DIM_TILES && side == Side::Values {
                        Self::VALUE_DIM / C::PER_VECTOR as u32
                    } else {
                        width
                    },
                    may_gather: true,
                };
                let key = key + run.first_row;
                if key + rows <= dense_keys {
                    loader.copy_dense((tile, side), run, key);
                } else {
                    thread::keep_branch();
                    let work = Self::posted(work);
                    let loader = KvLoader { problem, sequence: &work.split.sequence, kv_head: work.kv_head };
                    loader.copy_run(&[(tile, side)], run, [loader.pages_of_run(key), key]);
                }
            }
        };
        let land = || {
            copy::commit();
            copy::wait::<0>();
            thread::sync_block();
        };

        Self::fetch_queries(params, work, q);
        let stage = |key: u32| key / step % STAGES as u32;
        fetch(k.get(stage(key)), Side::Keys, key);
        if STAGES > 1 {
            fetch(v.get(stage(key)), Side::Values, key);
        }
        land();
        let (mut output, mut softmax) = ([[[0.0; 4]; VALUE_TILES]; WARP_TILES], [Softmax::NEW; WARP_TILES]);
        while key < end {
            let (next, ahead) = (key + step, key + (STAGES as u32 - 1) * step);
            if STAGES > 1 {
                fetch(k.get(stage(next)), Side::Keys, next);
            }
            fetch(v.get(stage(ahead)), Side::Values, ahead);
            let mut scores = [[[0.0; 4]; KEY_TILES]; WARP_TILES];
            C::qk_product(&mut scores, q, own_row, k.get(stage(key)), Self::DIM);
            if STAGES == 1 {
                land();
                fetch(k.get(0), Side::Keys, next);
            }
            if Self::IS_FP8 {
                let scale = loader.scale(Side::Keys);
                softmax::for_each(scores.as_flattened_mut(), |score, _| *score *= scale);
            }
            if next > untouched {
                thread::keep_branch();
                let work @ Work { split: Split { sequence, .. }, .. } = &Self::posted(work);
                for warp_tile in 0..WARP_TILES {
                    // The shuffle in `first_row` makes ptxas recompute the rows here, where it would keep them in
                    // registers across the loop.
                    let first = Self::first_row(warp_tile);
                    let row = |half| schedule.row(problem, work, first + fragment::row(half));
                    scoring.apply::<T>(
                        &mut scores[warp_tile],
                        sequence,
                        key,
                        schedule.queries(work, [first, first + 15]),
                        row,
                    );
                }
            }
            softmax::update::<T, _, _, _>(&mut softmax, &mut scores, &mut output, scoring.scale_log2);
            C::pv_product(&mut output, &scores, v.get(stage(key)));
            land();
            key = next;
        }
        (output, softmax)
    }

    /// Starts filling `q` with the tile's rows, and its padding with zeros.
    fn fetch_queries(
        Params { problem, schedule, .. }: &Params,
        work: &Work,
        q: Shared<Tile<T, ROWS, ATOMS>>,
    ) {
        let (per_vector, width) = (T::PER_VECTOR as u32, Self::DIM / T::PER_VECTOR as u32);
        // Eight lanes take a row's atom, so that a row's address serves all its atoms.
        let lanes = width.min(8);
        let (first_row, own_vector) = (thread::index() / lanes, thread::index() % lanes);
        for pass in 0..thread::opaque(ROWS as u32 * lanes / THREADS) {
            let index = first_row + pass * (THREADS / lanes);
            let (row, is_real) = schedule.real_row(problem, work, index);
            let start = problem.query.row::<T>(&work.split.sequence, row);
            for vector in (0..ATOMS as u32).map(|atom| own_vector + 8 * atom) {
                let (target, source) = (q.vector(index, vector), start.at((vector * per_vector) as usize));
                let count = if is_real && vector * per_vector < problem.head_dim { per_vector } else { 0 };
                if problem.query.aligned {
                    copy::start(target, source.cast(), count * size_of::<T>() as u32);
                } else {
                    target.store(vectors::load(source, count, false));
                }
            }
        }
    }

    fn store(
        Params { problem, schedule, .. }: &Params,
        work: &Work,
        mut output: WarpTiles<WARP_TILES, VALUE_TILES>,
        softmax: [Softmax; WARP_TILES],
    ) {
        let sequence = &work.split.sequence;
        for warp_tile in 0..WARP_TILES {
            let (acc, totals, first) =
                (&mut output[warp_tile], softmax[warp_tile].totals(), Self::first_row(warp_tile));
            let row = |half| schedule.real_row(problem, work, first + fragment::row(half));
            if Self::IS_FP8 {
                products::sort_columns::<C>(acc);
                softmax::rescale(
                    acc,
                    [KvLoader { problem, sequence, kv_head: work.kv_head }.scale(Side::Values); 2],
                );
            }
            if size_of::<T>() == 2 && work.split.splits > 1 {
                problem.store_partials::<C>(&work.split, acc, totals, [row(0), row(1)]);
            } else {
                problem.normalize::<T>(sequence, acc, totals, [row(0), row(1)]);
                problem.store_output::<T, C>(sequence, acc, [row(0), row(1)], problem.output.aligned);
            }
        }
    }
}
