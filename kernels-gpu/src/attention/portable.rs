//! The portable kernel. Each warp takes 16 queries. The values of a tile of keys arrive while its scores
//! are computed, and the next keys while the values are mixed.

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
use crate::parts::schedule::block_items;
use crate::parts::tile::{SharedTile, Tile};

/// Queries in a block's tile.
pub const QUERIES: usize = 64;
pub(super) const THREADS: u32 = 128;
/// The most pages in a step.
const STEP_PAGES: usize = 4;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub problem: Problem,
    /// Tiles of queries in one head of a sequence, or for packed queries the slots of all.
    pub query_tiles: Divisor<usize>,
}

impl Params {
    /// Tiles in all.
    pub fn tiles(&self) -> usize {
        let sequences = &self.problem.sequences;
        let batches = if sequences.query_starts.is_some() { 1 } else { sequences.count };
        batches * self.problem.heads.value() * self.query_tiles.value()
    }

    /// A tile's sequence and its first row. The last queries see the most keys, so they start first.
    fn tile(&self, item: usize) -> (Sequence, Row) {
        let (rest, from_last) = self.query_tiles.split(item);
        let (batch, head) = self.problem.heads.split(rest);
        let (sequences, tile) = (&self.problem.sequences, self.query_tiles.value() - 1 - from_last);
        let (sequence, query) = if sequences.query_starts.is_some() {
            sequences.in_slot(tile, QUERIES as u32)
        } else {
            (sequences.get(batch), (tile * QUERIES) as u32)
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
pub(super) struct Storage<T, const KEYS: usize, const SLABS: usize> {
    q: Tile<T, QUERIES, SLABS>,
    k: Tile<T, KEYS, SLABS>,
    v: Tile<T, KEYS, SLABS>,
}

/// A step takes `KEYS` = 8 × `KEY_TILES` keys. A head has up to 8 × `DIM_TILES` elements, which fit `SLABS` slabs.
pub(super) fn run<
    T: Products,
    const KEYS: usize,
    const KEY_TILES: usize,
    const SLABS: usize,
    const DIM_TILES: usize,
>(
    params: &Params,
) {
    const { assert!(KEYS == 8 * KEY_TILES && SLABS == (8 * DIM_TILES * size_of::<T>()).div_ceil(128)) };
    let (problem, storage) = (&params.problem, Shared::<Storage<T, KEYS, SLABS>>::base());
    let q = field!(storage => Storage<T, KEYS, SLABS>, q);
    let (k, v) =
        (field!(storage => Storage<T, KEYS, SLABS>, k), field!(storage => Storage<T, KEYS, SLABS>, v));
    let (dim, own_row) = (8 * DIM_TILES as u32, 16 * warp::index());
    let width = dim / T::PER_PACKET as u32;

    for item in block_items(params.tiles()) {
        let ((sequence, first), scoring, step) = (params.tile(item), &problem.scoring, KEYS as u32);
        if first.query >= sequence.queries {
            continue;
        }
        let (kv_head, own) =
            (problem.group.split(first.head).0, Row { query: first.query + own_row, ..first });
        let row = |half| Row { query: own.query + fragment::row(half), ..own };
        let mut key = scoring.visible(&sequence, first.query)[0] / step * step;
        let end = scoring.visible(&sequence, first.query + QUERIES as u32 - 1)[1];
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
        fetch(k, &problem.key, key);
        land();
        let (mut output, mut softmax) = ([[0.0; 4]; DIM_TILES], Softmax::NEW);
        while key < end {
            fetch(v, &problem.value, key);
            let mut scores = [[0.0; 4]; KEY_TILES];
            T::score(&mut scores, q, own_row, k, dim);
            land();

            fetch(k, &problem.key, key + step);
            scoring.apply::<T>(&mut scores, &sequence, key, [own.query, own.query + 15], row);
            let decay = softmax.weigh::<T>(&mut scores, scoring.scale_log2);
            softmax::rescale(&mut output, decay);
            T::mix(&mut output, &scores, v);
            land();
            key += step;
        }
        softmax::normalize(&mut output, softmax.normalizers());
        problem.store_log_sums(&softmax, &sequence, row);
        fragment::store::<T>(&output, problem.rows(&problem.output, &sequence, own, 16));
    }
    problem.sequences.audit(thread::index(), THREADS);
}
