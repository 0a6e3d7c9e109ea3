//! Hopper's decoding under batch invariance, where a few blocks each take all of a sequence's keys.
//!
//! A row gets the same bits as in the [Hopper kernel](super::sm90), since this takes the same steps in the same order,
//! and `mma` adds up 16 products as `wgmma` does. But there one warp has a row, and here twelve share its step:
//!
//! 1. Eight warps take the scores of 16 keys each, and post their largest.
//! 2. They all update the row's max alike, and post their weights.
//! 3. Four other warps add up the weights, and multiply them by a quarter of the values' columns each.
//!
//! One barrier ends each phase, and three steps are in their phases at once. What is posted alternates between two
//! places, so none is written while it is read.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::mma::{self, AccFragment};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Global, Half, Shared, Vector, copy, field, thread};

use super::loader::{KvLoader, RUN_KEYS, Side};
use super::softmax::{self, ROW_LANES, Softmax};
use super::work::Work;
use super::{Params, decode, products, sm90};
use crate::parts::fragment;
use crate::parts::reduce::across_lanes;
use crate::parts::tile::{SharedTile, Tile};

/// Rows in a tile: the upper half of a warp tile.
pub const ROWS: u32 = 8;
/// The widest heads.
pub const MOST_DIM: u32 = 128;

const KEYS: u32 = sm90::step_keys(MOST_DIM);
const KEY_WARPS: usize = (KEYS / RUN_KEYS) as usize;
/// Each copies two runs of a step.
const VALUE_WARPS: usize = KEY_WARPS / 2;
/// The most that fit with the widest heads.
const STAGES: usize = 3;

type PerLane<V> = [V; LANES as usize];

/// What the warps of the keys post of one step.
#[repr(C)]
struct Posted {
    largest: [PerLane<f32>; KEY_WARPS],
    weights: [PerLane<Vector<f32>>; KEY_WARPS],
    /// What the sums so far are multiplied by.
    correction: PerLane<f32>,
}

#[repr(C)]
struct Storage<T, const ATOMS: usize> {
    k: [[Tile<T, { RUN_KEYS as usize }, ATOMS>; KEY_WARPS]; STAGES],
    v: [Tile<T, { KEYS as usize }, ATOMS>; STAGES],
    posted: [Posted; 2],
    max: PerLane<f32>,
}

/// Every tensor is aligned, and each run of keys lies in one page.
///
/// For heads of up to 64 × `ATOMS` = 8 × `DIM_TILES` elements, of which a warp of the values has `OWN_TILES` × 8.
pub struct Kernel<T, const ATOMS: usize, const DIM_TILES: usize, const OWN_TILES: usize>(PhantomData<T>);

pub(super) type Heads64<T> = Kernel<T, 1, 8, 2>;
pub(super) type Heads128<T> = Kernel<T, 2, 16, 4>;

/// What [`Steps::locate`] gives.
type Located<T> = (Global<T>, u32);

/// A block's steps, from the last key to the first.
#[derive(Clone, Copy)]
struct Steps<'a> {
    loader: KvLoader<'a>,
    last_key: u32,
    count: u32,
}

impl Steps<'_> {
    fn key(&self, step: u32, run: u32) -> u32 {
        self.last_key.saturating_sub(step * KEYS) + run * RUN_KEYS
    }

    /// Where a `run` of the keys or the values starts, and how many of them are left from there. Each lane finds that
    /// for one of the 32 steps from `first`, since finding it in each step would take half of a warp's instructions.
    fn locate<T>(&self, side: Side, first: u32, run: u32) -> Located<T> {
        let key = self.key(first + warp::lane(), run);
        self.loader.token(side, self.loader.page_of(key), key)
    }

    /// Starts copying that run of a `step` into the rows of `tile` from `first_row`, with zeros for absent keys.
    fn copy<T: Half, Target: SharedTile<T>>(
        &self,
        (tile, first_row): (Target, u32),
        side: Side,
        (start, keys): Located<T>,
        step: u32,
    ) {
        let of_step = |word: u32| warp::broadcast(word, step % LANES);
        let [low, high] = [0, 32].map(|shift| u64::from(of_step((start.address() >> shift) as u32)));
        let ((tensor, dim), keys) = (self.loader.tensor(side), of_step(keys));
        let (own_row, own_vector) = (warp::lane() / 8, warp::lane() % 8);
        for (pass, atom) in (0..4 * Target::ATOMS).map(|index| (index / Target::ATOMS, index % Target::ATOMS))
        {
            let (row, vector) = (own_row + 4 * pass, own_vector + 8 * atom);
            let source = Address(high << 32 | low).of::<T>().at(row as usize * tensor.token_stride);
            let bytes = if row < keys && 8 * vector < dim { 16 } else { 0 };
            copy::start(tile.vector(first_row + row, vector), source.cast().at(vector as usize), bytes);
        }
    }
}

impl<T: Half, const ATOMS: usize, const DIM_TILES: usize, const OWN_TILES: usize>
    Kernel<T, ATOMS, DIM_TILES, OWN_TILES>
{
    pub(super) const THREADS: u32 = (KEY_WARPS + VALUE_WARPS) as u32 * LANES;
    pub(super) const BLOCKS_PER_SM: u32 = 1;
    pub(super) const SHARED_BYTES: u32 = size_of::<Storage<T, ATOMS>>() as u32;

    fn posted(step: u32) -> Shared<Posted> {
        field!(Shared::base() => Storage<T, ATOMS>, posted).get(step % 2)
    }

    fn max() -> Shared<f32> {
        field!(Shared::base() => Storage<T, ATOMS>, max).get(warp::lane())
    }

    pub(super) fn run(params: &Params) {
        const { assert!(DIM_TILES == 8 * ATOMS && DIM_TILES == VALUE_WARPS * OWN_TILES) };
        params.schedule.prefetch(&params.problem, params.own_item(), thread::index());
        let last_keys = |[first, end]: [u32; 2], count: u32| [first.max(end.saturating_sub(count)), end];
        decode::run_item::<T>(params, [Self::THREADS, KEYS, 8 * DIM_TILES as u32], last_keys, |work| {
            let loader =
                KvLoader { problem: &params.problem, sequence: &work.split.sequence, kv_head: work.kv_head };
            let last_key = work.last_step(KEYS);
            let steps = Steps { loader, last_key, count: (last_key - work.split.keys[0]) / KEYS + 1 };
            match warp::index().checked_sub(KEY_WARPS as u32) {
                None => Self::weigh_keys(params, work, steps),
                Some(own_warp) => Self::add_values(params, work, steps, own_warp),
            }
        });
    }

    /// A decode step finds this code in no cache, so the first copies share the loop with the rest.
    fn weigh_keys(params @ Params { problem, schedule, .. }: &Params, work: &Work, steps: Steps) {
        let (own_warp, sequence, tile_queries) =
            (warp::index(), &work.split.sequence, schedule.real_queries(work));
        let untouched = problem.scoring.untouched_keys(sequence, tile_queries);
        let mut located = problem.sequences.once_written(|| steps.locate(Side::Keys, 0, own_warp));
        thread::await_inputs();
        let queries = decode::load_queries::<T, T, DIM_TILES>(params, work);
        let left = |k: usize| [array::from_fn(|i| if i % 2 == 0 { queries[2 * k + i / 2][0] } else { 0 })];
        let (mut softmax, mut scores) = (Softmax::NEW, [[0.0; 4]; 2]);
        for copied in 0..steps.count + STAGES as u32 + 1 {
            thread::keep_rolled();
            let tile =
                field!(Shared::base() => Storage<T, ATOMS>, k).get(copied % STAGES as u32).get(own_warp);
            let step = thread::opaque(copied).wrapping_sub(STAGES as u32);
            if (1..=steps.count).contains(&step) {
                Self::post_weights(&mut softmax, scores, step - 1, problem.scoring.scale_log2);
            }
            if step < steps.count {
                copy::wait::<{ STAGES - 1 }>();
                warp::sync();
                scores = [[0.0; 4]; 2];
                products::qk_by_mma::<T, T, 1, 2>(
                    array::from_mut(&mut scores),
                    left,
                    tile,
                    8 * DIM_TILES as u32,
                );
                let key = steps.key(step, own_warp);
                if key < untouched[0] || key + RUN_KEYS > untouched[1] {
                    thread::keep_branch();
                    let row = |_| schedule.row(problem, work, fragment::row(0));
                    problem.scoring.apply::<T>(&mut scores, sequence, key, tile_queries, row);
                }
                let largest = scores[0][0].max(scores[0][1]).max(scores[1][0].max(scores[1][1]));
                field!(Self::posted(step) => Posted, largest).get(own_warp).get(warp::lane()).store(largest);
                warp::sync();
            }
            if copied < steps.count {
                if copied > 0 && copied.is_multiple_of(LANES) {
                    located = steps.locate(Side::Keys, copied, own_warp);
                }
                steps.copy((tile, 0), Side::Keys, located, copied);
            }
            copy::commit();
            if step <= steps.count {
                thread::sync_roles();
            }
        }
        if own_warp == 0 {
            Self::max().store(softmax.totals()[0][0]);
        }
        thread::sync_roles();
    }

    /// The lower rows repeat the upper, so that they take no slower path.
    fn post_weights(softmax: &mut Softmax, scores: [AccFragment; 2], step: u32, scale_log2: f32) {
        let (posted, own_warp, lane) = (Self::posted(step), warp::index(), warp::lane());
        let largest = |warp: usize| field!(posted => Posted, largest).get(warp as u32).get(lane).load();
        let all: [f32; KEY_WARPS] = array::from_fn(largest);
        let all: [AccFragment; KEY_WARPS / 2] =
            array::from_fn(|pair| array::from_fn(|i| all[2 * pair + i % 2]));
        let [correction, _] = softmax.update_max::<T>(&all, scale_log2);
        let mut weights = softmax.exponents::<T, 2>(&mut scores.map(|[a, b, ..]| [a, b, a, b]), scale_log2);
        softmax.exp2_and_sum_row(&mut weights, 0);
        let vector = Vector::from_fn(|i| weights[i / 2][i % 2]);
        field!(posted => Posted, weights).get(own_warp).get(lane).store(vector);
        if own_warp == 0 {
            field!(posted => Posted, correction).get(lane).store(correction);
        }
    }

    fn add_values(params: &Params, work: &Work, steps: Steps, own_warp: u32) {
        let (first_run, first_column) = (2 * own_warp, own_warp * 8 * OWN_TILES as u32);
        let locate = |first: u32| [0, 1].map(|own| steps.locate(Side::Values, first, first_run + own));
        let mut located = params.problem.sequences.once_written(|| locate(0));
        thread::await_inputs();
        let (mut output, mut sum) = ([[0.0; 4]; OWN_TILES], 0.0);
        for copied in 0..steps.count + STAGES as u32 {
            thread::keep_rolled();
            let tile = field!(Shared::base() => Storage<T, ATOMS>, v).get(copied % STAGES as u32);
            if let Some(step) = thread::opaque(copied).checked_sub(STAGES as u32) {
                if step == 0 {
                    // The first step's keys are in their two phases.
                    thread::sync_roles();
                    copy::wait::<{ STAGES - 1 }>();
                    thread::sync_roles();
                }
                Self::add_step((&mut output, &mut sum), Self::posted(step), tile, first_column);
                copy::wait::<{ STAGES - 2 }>();
                thread::sync_roles();
            }
            if copied < steps.count {
                if copied > 0 && copied.is_multiple_of(LANES) {
                    located = locate(copied);
                }
                for own in 0..2 {
                    steps.copy(
                        (tile, (first_run + own) * RUN_KEYS),
                        Side::Values,
                        located[own as usize],
                        copied,
                    );
                }
            }
            copy::commit();
        }
        let totals = [Self::max().load(), across_lanes(sum, ROW_LANES, |a, b| a + b)];
        Self::store(params, work, (&mut output, first_column), totals);
    }

    fn add_step(
        (output, sum): (&mut [AccFragment; OWN_TILES], &mut f32),
        posted: Shared<Posted>,
        values: impl SharedTile<T>,
        first_column: u32,
    ) {
        let correction = field!(posted => Posted, correction).get(warp::lane()).load();
        *sum *= correction;
        softmax::for_each(output, |part, _| *part *= correction);
        for k in 0..KEY_WARPS as u32 {
            let weights = field!(posted => Posted, weights).get(k).get(warp::lane()).load();
            *sum = (0..4).fold(*sum, |sum, i| sum + weights.get(i));
            let left =
                fragment::narrow::<T>(&[0, 2].map(|i| [weights.get(i), weights.get(i + 1), 0.0, 0.0]), 0);
            for pair in 0..OWN_TILES / 2 {
                let right = fragment::load_right_transposed(values, first_column + 16 * pair as u32, k);
                (0..2).for_each(|i| mma::multiply::<T>(&mut output[2 * pair + i], left, right[i]));
            }
        }
    }

    fn store(
        Params { problem, schedule, .. }: &Params,
        work: &Work,
        (output, first_column): (&mut [AccFragment; OWN_TILES], u32),
        totals: [f32; 2],
    ) {
        let ((row, is_real), sequence) =
            (schedule.real_row(problem, work, fragment::row(0)), &work.split.sequence);
        let first = first_column + fragment::column(0);
        softmax::normalize(
            output,
            [problem.finish_row::<T>(totals, (sequence, row), is_real && first == 0); 2],
        );
        let start = problem.output.row::<T>(sequence, row);
        for (tile, column) in (0..OWN_TILES).map(|tile| (tile, first + 8 * tile as u32)) {
            if is_real && column < problem.value_dim {
                start.at(column as usize).cast().store(T::to_word(|i| output[tile][i]));
            }
        }
    }
}
