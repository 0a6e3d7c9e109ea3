//! The portable kernel. Each warp takes one or two warp tiles of 16 queries.
//!
//! With two stages, the next K and V arrive during a step. With one, a step's V arrives during its QKᵀ, and the next
//! K during its PV product.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::{Scalar, Shared, Vector, copy, field, thread, warp};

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

/// Queries in a block's tile. With two warp tiles to a warp, each load of K serves twice the products. The widest
/// heads have registers for only one.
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
    /// The tile of the first block. Each block takes just one, since a loop over tiles would spill.
    pub first_tile: usize,
}

impl Params {
    /// The number of tiles.
    pub fn tiles(&self) -> usize {
        let sequences = &self.problem.sequences;
        let batches = if sequences.query_starts.is_some() { 1 } else { sequences.count };
        batches * self.problem.heads.value() * self.query_tiles.value()
    }

    /// A tile's sequence and its first row. The last queries see the most keys, so they start first.
    fn tile(&self, item: usize, queries: u32) -> (Sequence, Row) {
        let (rest, from_last) = self.query_tiles.div_rem(item);
        let (batch, head) = self.problem.heads.div_rem(rest);
        let (sequences, tile) = (&self.problem.sequences, self.query_tiles.value() - 1 - from_last);
        let (sequence, query) = if sequences.query_starts.is_some() {
            sequences.in_slot(tile, queries)
        } else {
            (sequences.get(batch), tile as u32 * queries)
        };
        (sequence, Row { query, head })
    }
}

/// The rows of a `Whole` tile that one page of the smallest size fills.
#[derive(Clone, Copy)]
struct PageRows<T, Whole>(Shared<Vector<T>>, PhantomData<Whole>);

impl<T: Scalar, Whole: SharedTile<T>> SharedTile<T> for PageRows<T, Whole> {
    const ATOM_BYTES: u32 = Whole::ATOM_BYTES;
    const ROWS: u32 = SMALLEST_PAGE;
    const ATOMS: u32 = Whole::ATOMS;

    fn start(self) -> Shared<Vector<T>> {
        self.0
    }
}

/// Starts filling `width` vectors of each row of `tile` with the keys or values from `key`.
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
    let is_whole = key + Step::ROWS <= sequence.keys && problem.head_dim == width * T::PER_VECTOR as u32;
    if !problem.sequences.pages.table.is_some() && is_whole && source.aligned {
        // A whole, aligned step of a dense cache needs no bounds, and so takes a third of the instructions.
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
            let rows = PageRows::<T, Step>(tile.atom_row(0, row), PhantomData);
            rows.fill(window(pages[part as usize], key + row, SMALLEST_PAGE), width, threads);
        }
    }
}

#[repr(C)]
pub(super) struct Storage<T, const QUERIES: usize, const KEYS: usize, const ATOMS: usize, const STAGES: usize>
{
    q: Tile<T, QUERIES, ATOMS>,
    k: [Tile<T, KEYS, ATOMS>; STAGES],
    v: [Tile<T, KEYS, ATOMS>; STAGES],
}

/// A tile has `QUERIES` = 64 × `WARP_TILES` queries.
/// A step takes `KEYS` = 8 × `KEY_TILES` keys. A head has up to 8 × `DIM_TILES` elements, which fit `ATOMS` atoms.
pub(super) fn run<
    T: Products,
    const QUERIES: usize,
    const WARP_TILES: usize,
    const KEYS: usize,
    const KEY_TILES: usize,
    const ATOMS: usize,
    const DIM_TILES: usize,
    const STAGES: usize,
>(
    params: &Params,
) {
    const { assert!(KEYS == 8 * KEY_TILES && ATOMS == (8 * DIM_TILES * size_of::<T>()).div_ceil(128)) };
    const { assert!(QUERIES == 64 * WARP_TILES && QUERIES as u32 == tile_queries::<T>(8 * DIM_TILES as u32)) };
    let (problem, storage) = (&params.problem, Shared::<Storage<T, QUERIES, KEYS, ATOMS, STAGES>>::base());
    let q = field!(storage => Storage<T, QUERIES, KEYS, ATOMS, STAGES>, q);
    let k = field!(storage => Storage<T, QUERIES, KEYS, ATOMS, STAGES>, k);
    let v = field!(storage => Storage<T, QUERIES, KEYS, ATOMS, STAGES>, v);
    let (dim, own_row) = (8 * DIM_TILES as u32, 16 * WARP_TILES as u32 * warp::index());
    let width = dim / T::PER_VECTOR as u32;

    problem.sequences.validate(thread::index(), THREADS);
    // No data depends on this barrier. Without it, ptxas spills in the kernels for heads of 128.
    thread::sync_block();
    let (sequence, first) = params.tile(params.first_tile + thread::block() as usize, QUERIES as u32);
    if first.query >= sequence.queries {
        return;
    }
    let (scoring, step) = (&problem.scoring, KEYS as u32);
    let kv_head = problem.group.div_rem(first.head).0;
    // The shuffle makes ptxas recompute the rows at each use, where it would keep them in registers across the loop.
    let own = |warp_tile: usize| Row {
        query: warp::broadcast(first.query + own_row, 0) + 16 * warp_tile as u32,
        ..first
    };
    let row = |own: Row| move |half| Row { query: own.query + fragment::row(half), ..own };
    let mut key = scoring.visible(&sequence, first.query)[0] / step * step;
    let end = scoring.visible(&sequence, first.query + QUERIES as u32 - 1)[1];
    // The keys before this one need no mask and no bias, so their steps skip the scoring.
    let untouched = scoring.untouched(&sequence, key, [own(0).query, own(WARP_TILES - 1).query + 15]);
    let fetch = |tile: Shared<Tile<T, KEYS, ATOMS>>, source: &Heads, key: u32| {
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
    let (mut output, mut softmax) = ([[[0.0; 4]; DIM_TILES]; WARP_TILES], [Softmax::NEW; WARP_TILES]);
    while key < end {
        let (next, ahead) = (key + step, key + (STAGES as u32 - 1) * step);
        if STAGES > 1 {
            fetch(k.get(stage(next)), &problem.key, next);
        }
        fetch(v.get(stage(ahead)), &problem.value, ahead);
        let mut scores = [[[0.0; 4]; KEY_TILES]; WARP_TILES];
        T::qk_product(&mut scores, q, own_row, k.get(stage(key)), dim);
        if STAGES == 1 {
            land();
            fetch(k.get(0), &problem.key, next);
        }
        if next > untouched {
            thread::keep_branch();
            for warp_tile in 0..WARP_TILES {
                let own = own(warp_tile);
                scoring.apply::<T>(
                    &mut scores[warp_tile],
                    &sequence,
                    key,
                    [own.query, own.query + 15],
                    row(own),
                );
            }
        }
        // Each part of the softmax runs for all the warp tiles before the next part. They then hide each other's
        // latencies, and PV overlaps `exp2`.
        let corrections: [_; WARP_TILES] = array::from_fn(|warp_tile| {
            softmax[warp_tile].update_max::<T>(&scores[warp_tile], scoring.scale_log2)
        });
        (0..WARP_TILES)
            .for_each(|warp_tile| softmax::rescale(&mut output[warp_tile], corrections[warp_tile]));
        (0..WARP_TILES).for_each(|warp_tile| {
            scores[warp_tile] =
                softmax[warp_tile].exponents::<T, KEY_TILES>(&mut scores[warp_tile], scoring.scale_log2)
        });
        (0..WARP_TILES).for_each(|warp_tile| softmax[warp_tile].exp2_and_sum(&mut scores[warp_tile]));
        T::pv_product(&mut output, &scores, v.get(stage(key)));
        land();
        key = next;
    }
    for warp_tile in 0..WARP_TILES {
        let own = own(warp_tile);
        softmax::normalize(&mut output[warp_tile], softmax[warp_tile].normalizers());
        problem.store_lse::<T>(&softmax[warp_tile], &sequence, row(own));
        fragment::store::<T>(&output[warp_tile], problem.rows(&problem.output, &sequence, own, 16));
    }
}
