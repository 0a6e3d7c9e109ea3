//! Decoding: a few queries over a long cache, at the speed of memory.
//!
//! A block takes one split of one KV head's keys, for a tile of 16 rows. Each warp streams 16 keys at a time through a
//! pipeline of its own, so the loop has no barrier. Further blocks, after those of the items, check the lengths and ids.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::{Half, Shared, Variant, Vector, copy, e4m3, thread, warp};

use super::Params;
use super::combine::Partial;
use super::loader::{KvLoader, RUN_KEYS, Run, RunPages, Side};
use super::output::partial_len;
use super::products::{self, Products, column, column_offset};
use super::softmax::{self, Softmax};
use super::work::{Split, Work};
use crate::parts::tile::Tile;
use crate::parts::vectors::opaque_pointer;
use crate::parts::{fragment, vectors};

/// Rows that share one read of the keys and values.
pub const ROWS: u32 = 16;
/// Keys that a warp takes at a time.
pub const STEP: u32 = RUN_KEYS;
/// A long split admits the next kernel this many steps before its end. The next two kernels then have the 3 µs that
/// they need to start. On an H100 a call over 8192 keys takes 1% longer with 4, and 6% with 8.
const ADMITTING_STEPS: u32 = 6;

/// The blocks on an SM, for heads of up to `dim`. Memory idles whenever a whole wave of blocks starts or ends, so there
/// are as many as have registers.
pub const fn blocks_per_sm(dim: u32) -> u32 {
    if dim <= 64 { 4 } else { 2 }
}

/// The most that a block's pipelines take. A Hopper SM then has nearly 200 KB in flight, which it needs to stream at
/// full speed.
pub const fn pipeline_bytes(dim: u32) -> u32 {
    192 * 1024 / blocks_per_sm(dim)
}

/// The keys and the values of a step.
type Stage<C, const ATOMS: usize> = [Tile<C, { STEP as usize }, ATOMS>; 2];

/// The kernel for queries of `T` over a cache of `C`. Every tensor is aligned.
///
/// A head has up to 8 × `DIM_TILES` elements, which in the cache fit `ATOMS` atoms. While a warp computes on one of its
/// `STAGES`, copies into the other `LATER` stages are in flight.
pub struct Kernel<T, C, const DIM_TILES: usize, const ATOMS: usize, const STAGES: usize, const LATER: usize>(
    PhantomData<(T, C)>,
);

pub(super) type Heads64<T> = Kernel<T, T, 8, 1, 3, 2>;
pub(super) type Heads128<T> = Kernel<T, T, 16, 2, 3, 2>;
pub(super) type Heads256<T> = Kernel<T, T, 32, 4, 3, 2>;
pub(super) type Fp8Heads64<T> = Kernel<T, e4m3, 8, 1, 3, 2>;
pub(super) type Fp8Heads128<T> = Kernel<T, e4m3, 16, 1, 6, 5>;
pub(super) type Fp8Heads256<T> = Kernel<T, e4m3, 32, 2, 5, 4>;

impl<
    T: Half,
    C: Products<T>,
    const DIM_TILES: usize,
    const ATOMS: usize,
    const STAGES: usize,
    const LATER: usize,
> Kernel<T, C, DIM_TILES, ATOMS, STAGES, LATER>
{
    const WARPS: u32 = pipeline_bytes(Self::DIM) / size_of::<[Stage<C, ATOMS>; STAGES]>() as u32;
    const DIM: u32 = 8 * DIM_TILES as u32;
    const IS_FP8: bool = size_of::<C>() == 1;
    /// No older GPU has the shared memory for four.
    pub(super) const BLOCKS_PER_SM: u32 = if DIM_TILES <= 8 {
        Variant::blocks_by_target(blocks_per_sm(Self::DIM), 3)
    } else {
        blocks_per_sm(Self::DIM)
    };
    pub(super) const THREADS: u32 = Self::WARPS * warp::LANES;
    const PIPELINE_BYTES: u32 = Self::WARPS * size_of::<[Stage<C, ATOMS>; STAGES]>() as u32;
    /// The widest heads have too few registers for all of Q, so as many of its first steps as fit stay in shared
    /// memory.
    const SHARED_STEPS: u32 = match DIM_TILES {
        ..=16 => 0,
        _ if Self::IS_FP8 => 16,
        _ => 3,
    };
    pub(super) const SHARED_BYTES: u32 = Self::PIPELINE_BYTES + Self::SHARED_STEPS * Self::THREADS * 16;

    /// Where this thread keeps its operand of Q for one of those steps.
    fn shared_query(step: usize) -> Shared<Vector<T>> {
        Shared::<u8>::base().bytes_on(Self::PIPELINE_BYTES).at(step as u32 * Self::THREADS + thread::index())
    }

    fn pipeline(warp: u32) -> Shared<[Stage<C, ATOMS>; STAGES]> {
        Shared::base().at(warp)
    }

    pub(super) fn run(params: &Params) {
        const { assert!(STAGES == LATER + 1 && ATOMS == (8 * DIM_TILES * size_of::<C>()).div_ceil(128)) };
        // With the widest heads, ptxas would keep some of its addresses for later, and spill.
        if DIM_TILES <= 16 {
            params.schedule.prefetch(&params.problem, params.own_item(), thread::index());
        }
        let first_keys = |[first, end]: [u32; 2], count: u32| [first, end.min(first.saturating_add(count))];
        run_item::<C>(params, [Self::THREADS, STEP, Self::DIM], first_keys, |work| {
            let (output, softmax) = Self::attend(params, work);
            Self::share(&output, &softmax);
            thread::sync_block();
            Self::join_warps(params, work);
        });
    }

    /// This warp's result over every [`WARPS`](Self::WARPS)th step of the split.
    fn attend(params: &Params, work: &Work) -> ([AccFragment; DIM_TILES], Softmax) {
        let (Params { problem, schedule, .. }, own_warp) = (params, warp::index());
        let (sequence, [first, end], stride) = (&work.split.sequence, work.split.keys, Self::WARPS * STEP);
        let loader = KvLoader { problem, sequence, kv_head: work.kv_head };
        let refill = |stage: u32, pages: u32, key: u32| {
            if key < end {
                let tiles = Self::pipeline(own_warp).get(stage);
                let run = Run {
                    first_row: 0,
                    rows: STEP,
                    width: Self::DIM / C::PER_VECTOR as u32,
                    may_gather: false,
                };
                loader.copy_run(
                    &[(tiles.get(0), Side::Keys), (tiles.get(1), Side::Values)],
                    run,
                    [pages, key],
                );
            }
            copy::commit();
        };

        // For batch invariance, a key has the same warp wherever the tile's keys start.
        let own_keys = (own_warp * STEP + stride - first % stride) % stride;
        let (mut key, mut stage, ahead) = (first + own_keys, 0, STAGES as u32 * stride);
        let (pages, mut later_pages): ([u32; STAGES], _) = problem.sequences.once_written(|| {
            let pages = array::from_fn(|stage| loader.pages_of_run(key + stage as u32 * stride));
            (pages, RunPages::new(&loader, key + ahead, stride))
        });
        thread::await_previous_kernel();
        // The next kernels' early loads would compete with those of a long split, so it admits them near its end.
        let is_long = work.split.splits > 1 && end - first > ahead;
        if !is_long {
            thread::admit_next_kernel();
        }
        // Memory is the limit, so the first copies start before anything else.
        refill(0, pages[0], key);
        let queries = load_queries::<T, C, DIM_TILES>(params, work);
        let key_scale = if Self::IS_FP8 { loader.scale(Side::Keys) } else { 1.0 };
        for stage in 1..STAGES {
            refill(stage as u32, pages[stage], key + stage as u32 * stride);
        }
        let operand = |step: usize| array::from_fn(|i| queries[2 * step + i / 2][i % 2]);
        for step in 0..Self::SHARED_STEPS as usize {
            Self::shared_query(step).store(Vector::from_words(operand(step)));
        }
        let (mut output, mut softmax) = ([[0.0; 4]; DIM_TILES], Softmax::NEW);
        let tile_queries = || schedule.real_queries(work);
        let untouched = problem.scoring.untouched_keys(sequence, tile_queries());
        while key < end {
            let (next_pages, tiles) =
                (later_pages.take(&loader, key + ahead), Self::pipeline(own_warp).get(stage));
            if is_long && key + ADMITTING_STEPS * stride >= end {
                thread::admit_next_kernel();
            }
            copy::wait::<LATER>();
            warp::sync();
            let mut scores = [[0.0; 4]; 2];
            let left = |step: usize| {
                [if step < Self::SHARED_STEPS as usize {
                    Self::shared_query(step).load().words
                } else {
                    operand(step)
                }]
            };
            products::qk_by_mma::<T, C, 1, 2>(array::from_mut(&mut scores), left, tiles.get(0), Self::DIM);
            softmax::for_each(&mut scores, |score, _| *score *= key_scale);
            if key < untouched[0] || key + STEP > untouched[1] {
                thread::keep_branch();
                // The shuffle makes ptxas recompute the rows here, where it would keep them in registers across
                // the loop.
                let upper = warp::broadcast(fragment::row(0), warp::lane());
                let row = |half: usize| schedule.row(problem, work, upper + 8 * half as u32);
                problem.scoring.apply::<T>(&mut scores, sequence, key, tile_queries(), row);
            }
            softmax::update::<T, 1, _, _>(
                array::from_mut(&mut softmax),
                array::from_mut(&mut scores),
                array::from_mut(&mut output),
                problem.scoring.scale_log2,
            );
            C::pv_product(array::from_mut(&mut output), array::from_ref(&scores), tiles.get(1));
            warp::sync();
            refill(stage, next_pages, key + ahead);
            (key, stage) = (key + stride, if stage + 1 == STAGES as u32 { 0 } else { stage + 1 });
        }
        if Self::IS_FP8 {
            products::sort_columns::<C>(&mut output);
            softmax::rescale(&mut output, [loader.scale(Side::Values); 2]);
        }
        (output, softmax)
    }

    /// Stores a warp's partial result for each row in shared memory, over the stages that it is done with.
    fn share(output: &[AccFragment], softmax: &Softmax) {
        let (rows, totals) = (Self::pipeline(warp::index()).cast::<f32>(), softmax.totals());
        for half in 0..2 {
            let row = rows.at(fragment::row(half) * partial_len(Self::DIM));
            for tile in 0..DIM_TILES {
                row.at(column::<C>(tile)).cast().store([output[tile][2 * half], output[tile][2 * half + 1]]);
            }
            if fragment::column(0) == 0 {
                row.at(Self::DIM).cast().store(totals[half]);
            }
        }
    }

    /// Combines the warps' partial results, and stores the output or, if the keys are split, this split's partial
    /// result.
    fn join_warps(Params { problem, schedule, .. }: &Params, work: &Work) {
        // Heads are innermost, so the real rows come first.
        let queries = schedule.tile.queries.value().min(work.split.sequence.queries - work.split.query);
        let rows = queries * schedule.tile.heads.value();
        for pass in 0..(rows * Self::DIM / 4).div_ceil(Self::THREADS) {
            thread::keep_rolled();
            let first = 4 * (pass * Self::THREADS + thread::index());
            let (index, column) = (first / Self::DIM, first % Self::DIM);
            let (row, is_real) = schedule.real_row(problem, work, index);
            if is_real && column < problem.value_dim {
                let joined = (0..Self::WARPS).fold(Partial::EMPTY, |joined, warp| {
                    let row = Self::pipeline(warp).cast::<f32>().at(index * partial_len(Self::DIM));
                    let part = Partial {
                        acc: row.at(column).cast().load(),
                        totals: row.at(Self::DIM).cast().load(),
                    };
                    joined.join(part, problem.scoring.scale_log2)
                });
                if work.split.splits > 1 {
                    joined.store(problem.partial_of(&work.split, row), column, problem.value_dim);
                } else {
                    joined.store_output::<T>(problem, &work.split.sequence, row, column);
                }
            }
        }
    }
}

/// Runs a block of so many `threads`, which takes `step` keys at a time from a cache of `C` with heads of up to `dim`.
/// It calls `attend`, unless it only checks or has no work. `early` picks so many of an item's keys to prefetch.
#[inline(always)]
pub(super) fn run_item<C>(
    params: &Params,
    [threads, step, dim]: [u32; 3],
    early: impl Fn([u32; 2], u32) -> [u32; 2],
    attend: impl FnOnce(&Work),
) {
    let (mut work, is_early) = (Work::default(), params.own_item() < params.schedule.early_blocks as usize);
    if is_early {
        thread::ahead_of_inputs(|| {
            work = params.own_work(step);
            let Work { split: Split { sequence, keys, .. }, kv_head, .. } = work;
            let loader = KvLoader { problem: &params.problem, sequence: &sequence, kv_head };
            loader.prefetch::<C>(early(keys, params.schedule.early_keys), thread::index(), threads);
        });
    }
    if let Some(block) = params.own_item().checked_sub(params.schedule.items) {
        thread::await_inputs();
        let member = block * threads as usize + thread::index() as usize;
        if member < params.problem.validation.members {
            params.problem.validate_as(member);
        }
        return;
    }
    // Settled lengths need no second look, but the widest heads would spill if they kept the first.
    if !(is_early && params.problem.sequences.are_settled && dim <= 128) {
        work = params.problem.sequences.once_written(|| params.own_work(step));
    }
    if work.is_padding() {
        thread::await_inputs();
    } else {
        attend(&work);
    }
}

/// Loads Q as `mma` operands: for each fragment, this lane's word of the upper and of the lower row.
pub(super) fn load_queries<T: Half, C, const DIM_TILES: usize>(
    Params { problem, schedule, .. }: &Params,
    work: &Work,
) -> [[u32; 2]; DIM_TILES] {
    let own_row = |half: usize| {
        let ((row, is_real), first) = (schedule.real_row(problem, work, fragment::row(half)), column::<C>(0));
        let start = problem.query.row::<T>(&work.split.sequence, row).at(first as usize);
        (opaque_pointer(start), if is_real { problem.head_dim.saturating_sub(first) } else { 0 })
    };
    let rows = [own_row(0), own_row(1)];
    let words: [[u32; 2]; DIM_TILES] = array::from_fn(|tile| {
        let offset = column_offset::<C>(tile);
        [0, 1].map(|half| {
            vectors::load_bits::<u32>(rows[half].0.at(offset as usize).cast(), offset < rows[half].1)
        })
    });
    array::from_fn(|tile| {
        let operand = products::query_operand::<C>(tile / 2, |half, tile| words[tile][half]);
        [operand[tile % 2 * 2], operand[tile % 2 * 2 + 1]]
    })
}
