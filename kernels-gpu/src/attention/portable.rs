//! The portable kernel. Each warp takes one or two strips of 16 queries.
//!
//! With two stages, the next keys and values arrive during a step. With one, a step's values arrive while its
//! scores are computed, and the next keys while the values are mixed.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::{Packet, Scalar, Shared, copy, field, thread, warp};

use super::products::Products;
use super::scoring::Row;
use super::sequences::{SMALLEST_PAGE, Sequence};
use super::softmax::{self, Softmax};
use super::{Heads, Problem};
use crate::parts::divisor::Divisor;
use crate::parts::fragment;
use crate::parts::tile::{SharedTile, Tile, Window};

pub(super) const THREADS: u32 = 128;
/// The most pages in a step.
const STEP_PAGES: usize = 4;

/// Queries in a block's tile. With two strips a warp, each key that it loads serves twice the products; they
/// would not fit the registers beside the widest heads.
pub const fn tile_queries<T>(head_dim: u32) -> u32 {
    if size_of::<T>() == 2 && 64 < head_dim && head_dim <= 128 { 128 } else { 64 }
}

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub problem: Problem,
    /// Tiles of queries in one head of a sequence, or for packed queries the slots of all.
    pub query_tiles: Divisor<usize>,
    /// The tile of the first block. Each takes just one: a loop over them would spill.
    pub first_tile: usize,
}

impl Params {
    /// Tiles in all.
    pub fn tiles(&self) -> usize {
        let sequences = &self.problem.sequences;
        let batches = if sequences.query_starts.is_some() { 1 } else { sequences.count };
        batches * self.problem.heads.value() * self.query_tiles.value()
    }

    /// A tile's sequence and its first row. The last queries see the most keys, so they start first.
    fn tile(&self, item: usize, queries: u32) -> (Sequence, Row) {
        let (rest, from_last) = self.query_tiles.split(item);
        let (batch, head) = self.problem.heads.split(rest);
        let (sequences, tile) = (&self.problem.sequences, self.query_tiles.value() - 1 - from_last);
        let (sequence, query) = if sequences.query_starts.is_some() {
            sequences.in_slot(tile, queries)
        } else {
            (sequences.get(batch), tile as u32 * queries)
        };
        (sequence, Row { query, head })
    }
}

/// The rows of a `Whole` tile that the smallest page fills.
#[derive(Clone, Copy)]
struct PageRows<T, Whole>(Shared<Packet<T>>, PhantomData<Whole>);

impl<T: Scalar, Whole: SharedTile<T>> SharedTile<T> for PageRows<T, Whole> {
    const SLAB_BYTES: u32 = Whole::SLAB_BYTES;
    const ROWS: u32 = SMALLEST_PAGE;
    const SLABS: u32 = Whole::SLABS;

    fn start(self) -> Shared<Packet<T>> {
        self.0
    }
}

/// Starts filling `width` packets of each row of `tile` with the keys or values from `key`.
fn fetch<T: Scalar, Step: SharedTile<T>>(
    problem: &Problem,
    (tile, width): (Step, u32),
    source: &Heads,
    (sequence, kv_head): (&Sequence, usize),
    key: u32,
) {
    const { assert!(Step::ROWS <= STEP_PAGES as u32 * SMALLEST_PAGE) };
    let window = |page: u32, key: u32, most: u32| {
        let run = problem.key_run_on(page, sequence, key, most);
        source.window(run.batch, kv_head, run.token, [run.keys, problem.head_dim])
    };
    let is_whole = key + Step::ROWS <= sequence.keys && problem.head_dim == width * T::PER_PACKET as u32;
    if !problem.sequences.pages.table.is_some() && is_whole && source.aligned {
        // The usual step, in a third of the instructions.
        let token = sequence.first_key + key;
        return tile.fill(
            Window { aligned: true, ..source.window(sequence.index, kv_head, token, [u32::MAX; 2]) },
            width,
            THREADS,
        );
    }
    thread::keep_branch();
    if !problem.sequences.pages.table.is_some() {
        return tile.fill(window(0, key, Step::ROWS), width, THREADS);
    }
    let pages: [u32; STEP_PAGES] = array::from_fn(|part| {
        let row = part as u32 * SMALLEST_PAGE;
        if row < Step::ROWS { problem.page_of(sequence, key + row) } else { 0 }
    });
    let threads = THREADS.min(SMALLEST_PAGE * width);
    if threads == THREADS || warp::index() < threads / warp::LANES {
        for part in 0..Step::ROWS / SMALLEST_PAGE {
            let row = part * SMALLEST_PAGE;
            let rows = PageRows::<T, Step>(tile.slab_row(0, row), PhantomData);
            rows.fill(window(pages[part as usize], key + row, SMALLEST_PAGE), width, threads);
        }
    }
}

#[repr(C)]
pub(super) struct Storage<T, const QUERIES: usize, const KEYS: usize, const SLABS: usize, const STAGES: usize>
{
    q: Tile<T, QUERIES, SLABS>,
    k: [Tile<T, KEYS, SLABS>; STAGES],
    v: [Tile<T, KEYS, SLABS>; STAGES],
}

/// A tile has `QUERIES` = 64 × `STRIPS` queries.
/// A step takes `KEYS` = 8 × `KEY_TILES` keys. A head has up to 8 × `DIM_TILES` elements, which fit `SLABS` slabs.
pub(super) fn run<
    T: Products,
    const QUERIES: usize,
    const STRIPS: usize,
    const KEYS: usize,
    const KEY_TILES: usize,
    const SLABS: usize,
    const DIM_TILES: usize,
    const STAGES: usize,
>(
    params: &Params,
) {
    const { assert!(KEYS == 8 * KEY_TILES && SLABS == (8 * DIM_TILES * size_of::<T>()).div_ceil(128)) };
    const { assert!(QUERIES == 64 * STRIPS && QUERIES as u32 == tile_queries::<T>(8 * DIM_TILES as u32)) };
    let (problem, storage) = (&params.problem, Shared::<Storage<T, QUERIES, KEYS, SLABS, STAGES>>::base());
    let q = field!(storage => Storage<T, QUERIES, KEYS, SLABS, STAGES>, q);
    let k = field!(storage => Storage<T, QUERIES, KEYS, SLABS, STAGES>, k);
    let v = field!(storage => Storage<T, QUERIES, KEYS, SLABS, STAGES>, v);
    let (dim, own_row) = (8 * DIM_TILES as u32, 16 * STRIPS as u32 * warp::index());
    let width = dim / T::PER_PACKET as u32;

    problem.sequences.audit(thread::index(), THREADS);
    // No data depends on this barrier. Without it, ptxas spills in the kernels for heads of 128.
    thread::sync_block();
    let (sequence, first) = params.tile(params.first_tile + thread::block() as usize, QUERIES as u32);
    if first.query >= sequence.queries {
        return;
    }
    let (scoring, step) = (&problem.scoring, KEYS as u32);
    let kv_head = problem.group.split(first.head).0;
    // Through a shuffle, since the assembler would keep all that follows from it in registers across the loop.
    let own =
        |strip: usize| Row { query: warp::broadcast(first.query + own_row, 0) + 16 * strip as u32, ..first };
    let row = |own: Row| move |half| Row { query: own.query + fragment::row(half), ..own };
    let mut key = scoring.visible(&sequence, first.query)[0] / step * step;
    let end = scoring.visible(&sequence, first.query + QUERIES as u32 - 1)[1];
    // Most steps have no mask and no bias, and the rest can afford to work theirs out anew.
    let untouched = scoring.untouched(&sequence, key, [own(0).query, own(STRIPS - 1).query + 15]);
    let fetch = |tile: Shared<Tile<T, KEYS, SLABS>>, source: &Heads, key: u32| {
        if key < end {
            fetch(problem, (tile, width), source, (&sequence, kv_head), key);
        }
    };
    let land = || {
        copy::commit();
        copy::wait::<0>();
        thread::sync_block();
    };

    q.fill(problem.rows(&problem.query, &sequence, first, QUERIES as u32), width, THREADS);
    let stage = |key: u32| key / step % STAGES as u32;
    fetch(k.get(stage(key)), &problem.key, key);
    if STAGES > 1 {
        fetch(v.get(stage(key)), &problem.value, key);
    }
    land();
    let (mut output, mut softmax) = ([[[0.0; 4]; DIM_TILES]; STRIPS], [Softmax::NEW; STRIPS]);
    while key < end {
        let (next, ahead) = (key + step, key + (STAGES as u32 - 1) * step);
        if STAGES > 1 {
            fetch(k.get(stage(next)), &problem.key, next);
        }
        fetch(v.get(stage(ahead)), &problem.value, ahead);
        let mut scores = [[[0.0; 4]; KEY_TILES]; STRIPS];
        T::score(&mut scores, q, own_row, k.get(stage(key)), dim);
        if STAGES == 1 {
            land();
            fetch(k.get(0), &problem.key, next);
        }
        if next > untouched {
            thread::keep_branch();
            for strip in 0..STRIPS {
                let own = own(strip);
                scoring.apply::<T>(&mut scores[strip], &sequence, key, [own.query, own.query + 15], row(own));
            }
        }
        // Step by step, so that the strips hide each other's latencies, and the products their exponentials.
        let decays: [_; STRIPS] =
            array::from_fn(|strip| softmax[strip].follow::<T>(&scores[strip], scoring.scale_log2));
        (0..STRIPS).for_each(|strip| softmax::rescale(&mut output[strip], decays[strip]));
        (0..STRIPS).for_each(|strip| {
            scores[strip] = softmax[strip].lower::<T, KEY_TILES>(&mut scores[strip], scoring.scale_log2)
        });
        (0..STRIPS).for_each(|strip| softmax[strip].raise(&mut scores[strip]));
        T::mix(&mut output, &scores, v.get(stage(key)));
        land();
        key = next;
    }
    for strip in 0..STRIPS {
        let own = own(strip);
        softmax::normalize(&mut output[strip], softmax[strip].normalizers());
        problem.store_log_sums::<T>(&softmax[strip], &sequence, row(own));
        fragment::store::<T>(&output[strip], problem.rows(&problem.output, &sequence, own, 16));
    }
}
