//! Decoding: a few queries over a long cache, at the speed of memory.
//!
//! A block takes one split of one KV head's keys, for up to 16 rows: the queries times the heads that share it.
//! Each warp streams 16 keys at a time through a pipeline of its own, so the loop has no barrier, and no step
//! crosses a page.

mod partial;

use core::array;

use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::{Address, Global, Half, Shared, copy, thread, warp};
pub(super) use partial::combine;
pub use partial::{CombineParams, partial_len};

use super::problem::opaque_pointer;
use super::products::{Products, accumulate};
use super::scoring::Row;
use super::sequences::{SMALLEST_PAGE, Sequence};
use super::softmax::{self, Softmax};
use super::{Heads, Problem};
use crate::parts::divisor::Divisor;
use crate::parts::tile::{SharedTile, Tile};
use crate::parts::{fragment, vectors};
use partial::Partial;

/// Rows that share one read of the keys and values.
pub const ROWS: usize = 16;
/// The warps' pipelines take all of it. Two blocks then keep nearly 200 KB in flight on a Hopper SM, which it needs
/// to stream at full speed.
pub const SHARED_BYTES: u32 = 96 * 1024;
const STEP: u32 = SMALLEST_PAGE;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub problem: Problem,
    /// Tiles of rows for one KV head.
    pub row_tiles: Divisor<usize>,
    pub kv_heads: Divisor<usize>,
    pub splits: Divisor<usize>,
    /// `f32`, of shape [batch, queries, heads, splits, [`partial_len`]]. Null with one split.
    pub partials: Address,
    /// The work item of the first block. Each block takes just one, since a loop over items would spill.
    pub first_item: usize,
}

/// A block's work item.
struct Item {
    sequence: Sequence,
    kv_head: usize,
    first_row: usize,
    split: u32,
}

/// The keys and the values of a step.
type Stage<T, const ATOMS: usize> = [Tile<T, { STEP as usize }, ATOMS>; 2];

impl Params {
    /// The number of work items.
    pub fn items(&self) -> usize {
        self.problem.sequences.count * self.splits.value() * self.kv_heads.value() * self.row_tiles.value()
    }

    /// This block's sequence, split, KV head and tile of rows. Neighbouring blocks read the same keys, or other heads
    /// of the same pages.
    fn own_place(&self) -> [usize; 4] {
        let (rest, row_tile) = self.row_tiles.div_rem(self.first_item + thread::block() as usize);
        let (rest, kv_head) = self.kv_heads.div_rem(rest);
        let (batch, split) = self.splits.div_rem(rest);
        [batch, split, kv_head, row_tile]
    }

    fn own_item(&self) -> Item {
        let [batch, split, kv_head, row_tile] = self.own_place();
        Item {
            sequence: self.problem.sequences.get(batch),
            kv_head,
            first_row: row_tile * ROWS,
            split: split as u32,
        }
    }

    /// Prefetches this block's length and page ids into L2. They would otherwise be two dependent loads from memory.
    fn prefetch_indices(&self) {
        let [batch, ..] = self.own_place();
        let (sequences, entry) = (&self.problem.sequences, 32 * thread::index() as usize);
        if sequences.key_lengths.is_some() && entry == 0 {
            sequences.key_lengths.of::<i32>().at(batch).prefetch();
        }
        if sequences.pages.table.is_some() && entry < sequences.pages.width.value() {
            sequences.pages.table.of::<i32>().at(batch * sequences.pages.row_stride + entry).prefetch();
        }
    }

    /// The query and head of the item's `row`. A padding row gets a query past the sequence's last.
    fn row(&self, item: &Item, row: u32) -> Row {
        let (query, member) = self.problem.group.div_rem(item.first_row + row as usize);
        Row { query: query as u32, head: item.kv_head * self.problem.group.value() + member }
    }

    /// The first key and the end of this split: an even share of the steps that any query sees.
    fn keys(&self, Item { sequence, split, .. }: &Item) -> [u32; 2] {
        let first = self.problem.scoring.visible(sequence, 0)[0] / STEP;
        let steps = (sequence.keys.div_ceil(STEP) - first) as usize;
        [0, 1].map(|side| (first + self.splits.div_rem(steps * (split + side) as usize).0 as u32) * STEP)
    }
}

/// A head has up to 64 × `ATOMS` = 8 × `DIM_TILES` elements. Every tensor is aligned.
///
/// While a warp computes on one of its `STAGES`, copies into the other `LATER` stages are in flight.
pub(super) fn run<
    T: Half + Products,
    const ATOMS: usize,
    const DIM_TILES: usize,
    const WARPS: u32,
    const STAGES: usize,
    const LATER: usize,
>(
    params: &Params,
) {
    const { assert!(STAGES == LATER + 1) };
    const { assert!(DIM_TILES == 8 * ATOMS) };
    const { assert!(WARPS as usize * size_of::<[Stage<T, ATOMS>; STAGES]>() == SHARED_BYTES as usize) };
    let (problem, own_warp, stride) = (&params.problem, warp::index(), WARPS * STEP);
    let pipeline = |warp: u32| Shared::<[Stage<T, ATOMS>; STAGES]>::base().at(warp);
    params.prefetch_indices();
    thread::await_inputs();

    let item = params.own_item();
    let (sequence, [first, end]) = (&item.sequence, params.keys(&item));
    let row = |half| params.row(&item, fragment::row(half));
    let refill = |stage: u32, page: u32, key: u32| {
        if key < end {
            fetch(problem, &item, pipeline(own_warp).get(stage), page, key);
        }
        copy::commit();
    };

    let (mut key, mut stage, ahead) = (first + own_warp * STEP, 0, STAGES as u32 * stride);
    let pages: [u32; STAGES] = array::from_fn(|stage| problem.page_of(sequence, key + stage as u32 * stride));
    let queries = load_queries::<T, DIM_TILES>(problem, sequence, [row(0), row(1)]);
    for stage in 0..STAGES {
        refill(stage as u32, pages[stage], key + stage as u32 * stride);
    }
    let (mut output, mut softmax) = ([[0.0; 4]; DIM_TILES], Softmax::NEW);
    while key < end {
        let (next_page, tiles) = (problem.page_of(sequence, key + ahead), pipeline(own_warp).get(stage));
        copy::wait::<LATER>();
        warp::sync();
        let mut scores = [[0.0; 4]; 2];
        for step in 0..DIM_TILES / 2 {
            let ([a, b], [c, d]) = (queries[2 * step], queries[2 * step + 1]);
            accumulate::<T, 1, 2>(array::from_mut(&mut scores), [[a, b, c, d]], |key| {
                fragment::load_right(tiles.get(0), key, step as u32)
            });
        }
        if key + STEP > problem.scoring.untouched(sequence, key, [0, sequence.queries - 1]) {
            thread::keep_branch();
            // The shuffle makes ptxas recompute the rows here, where it would keep them in registers across the loop.
            let upper = warp::broadcast(fragment::row(0), warp::lane());
            let row = |half: usize| params.row(&item, upper + 8 * half as u32);
            problem.scoring.apply::<T>(&mut scores, sequence, key, [0, sequence.queries - 1], row);
        }
        let correction = softmax.update::<T, 2>(&mut scores, problem.scoring.scale_log2);
        softmax::rescale(&mut output, correction);
        T::pv_product(array::from_mut(&mut output), array::from_ref(&scores), tiles.get(1));
        warp::sync();
        refill(stage, next_page, key + ahead);
        (key, stage) = (key + stride, if stage + 1 == STAGES as u32 { 0 } else { stage + 1 });
    }

    share(pipeline(warp::index()).cast(), &output, &softmax);
    thread::sync_block();
    join_warps::<T, DIM_TILES, WARPS>(params, &item, |warp| pipeline(warp).cast());
    problem.sequences.validate(thread::index(), WARPS * warp::LANES);
}

/// Loads Q as `mma` operands: for each 8 columns, this lane's pair of the upper and of the lower row.
fn load_queries<T, const DIM_TILES: usize>(
    problem: &Problem,
    sequence: &Sequence,
    rows: [Row; 2],
) -> [[u32; 2]; DIM_TILES] {
    let starts = rows
        .map(|row| problem.query.row::<T>(sequence, row).at(fragment::column(0) as usize))
        .map(opaque_pointer);
    let columns = rows.map(|row| if row.query < sequence.queries { problem.head_dim } else { 0 });
    array::from_fn(|tile| {
        [0, 1].map(|half| {
            vectors::load_bits::<u32>(starts[half].at(8 * tile).cast(), 8 * (tile as u32) < columns[half])
        })
    })
}

/// Has the warp start copying the step from `key`, which is on `page`, with zeros for what does not exist.
fn fetch<T: Half, const ATOMS: usize>(
    problem: &Problem,
    item: &Item,
    stage: Shared<Stage<T, ATOMS>>,
    page: u32,
    key: u32,
) {
    let run = problem.key_run_on(page, &item.sequence, key, STEP);
    let (first_row, first_vector) = (fragment::opaque_lane() / 8, fragment::opaque_lane() % 8);
    let for_each_vector = |tile: u32, tensor: &Heads, whole: bool| {
        let first: Global<T> = opaque_pointer(
            tensor.token(run.batch, item.kv_head, run.token + first_row).at(8 * first_vector as usize),
        );
        // The loop stays rolled for the widest heads, whose addresses would not fit the registers beside the
        // accumulator.
        for pass in 0..if whole && ATOMS < 4 { STEP / 4 } else { thread::opaque(STEP / 4) } {
            thread::keep_rolled();
            for atom in 0..ATOMS as u32 {
                let (row, vector) = (first_row + 4 * pass, first_vector + 8 * atom);
                let source = first.at(4 * pass as usize * tensor.token_stride + 64 * atom as usize).cast();
                let target = stage.get(tile).vector(row, vector);
                if whole {
                    copy::start_if(target, source, true);
                } else {
                    copy::start(
                        target,
                        source,
                        if row < run.keys && 8 * vector < problem.head_dim { 16 } else { 0 },
                    );
                }
            }
        }
    };
    if run.keys == STEP && problem.head_dim == 64 * ATOMS as u32 {
        for_each_vector(0, &problem.key, true);
        for_each_vector(1, &problem.value, true);
    } else {
        for_each_vector(0, &problem.key, false);
        for_each_vector(1, &problem.value, false);
    }
}

/// Stores a warp's partial result for each row in shared memory, over the stages that it is done with.
fn share(rows: Shared<f32>, output: &[AccFragment], softmax: &Softmax) {
    let (dim, totals) = (8 * output.len() as u32, softmax.totals());
    for half in 0..2 {
        let row = rows.at(fragment::row(half) * partial_len(dim));
        for tile in 0..output.len() {
            row.at(fragment::column(tile)).cast().store([output[tile][2 * half], output[tile][2 * half + 1]]);
        }
        if fragment::column(0) == 0 {
            row.at(dim).cast().store(totals[half]);
        }
    }
}

/// Combines the warps' partial results, and stores the output or, if the keys are split, this split's partial result.
fn join_warps<T: Half, const DIM_TILES: usize, const WARPS: u32>(
    params: &Params,
    item: &Item,
    shared: impl Fn(u32) -> Shared<f32>,
) {
    let (problem, dim, threads) = (&params.problem, 8 * DIM_TILES as u32, WARPS * warp::LANES);
    for pass in 0..thread::opaque(ROWS as u32 * dim / 4 / threads) {
        let first = 4 * (pass * threads + thread::index());
        let (index, column) = (first / dim, first % dim);
        let row = params.row(item, index);
        if row.query < item.sequence.queries && column < problem.head_dim {
            let joined = (0..WARPS).fold(Partial::EMPTY, |joined, warp| {
                let row = shared(warp).at(index * partial_len(dim));
                let part = Partial { acc: row.at(column).cast().load(), totals: row.at(dim).cast().load() };
                joined.join(part, problem.scoring.scale_log2)
            });
            if params.partials.is_some() {
                joined.store(
                    params.partial(&item.sequence, row, item.split as usize),
                    column,
                    problem.head_dim,
                );
            } else {
                joined.store_output::<T>(problem, &item.sequence, row, column);
            }
        }
    }
}
