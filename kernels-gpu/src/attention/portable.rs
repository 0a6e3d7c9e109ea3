//! The portable kernel. Each warp takes 16 queries. The values of a tile of keys arrive while its scores
//! are computed, and the next keys while the values are mixed.

use ferrokern_simt::{Shared, copy, field, thread, warp};

use super::Problem;
use super::products::Products;
use super::softmax::{self, Softmax};
use crate::parts::divisor::Divisor;
use crate::parts::fragment;
use crate::parts::schedule::{block_items, every, remaining};
use crate::parts::tile::{SharedTile, Tile};

/// Queries in a block's tile.
pub const QUERIES: usize = 64;
pub(super) const THREADS: u32 = 128;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub problem: Problem,
    /// Tiles of queries in one head.
    pub query_tiles: Divisor<usize>,
}

impl Params {
    /// Tiles in all.
    pub fn tiles(&self) -> usize {
        self.problem.batches * self.problem.heads.value() * self.query_tiles.value()
    }
}

#[repr(C)]
pub(super) struct Storage<T, const KEYS: usize, const SLABS: usize> {
    q: Tile<T, QUERIES, SLABS>,
    k: Tile<T, KEYS, SLABS>,
    v: Tile<T, KEYS, SLABS>,
}

/// A step takes `KEYS` = 8 × `KEY_TILES` keys. A head has 8 × `DIM_TILES` elements, which fit `SLABS` slabs.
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
        let (rest, from_last) = params.query_tiles.split(item);
        let (batch, head) = problem.heads.split(rest);
        let kv_head = problem.group.split(head).0;
        // The last queries see the most keys, so they start first.
        let first_query = (params.query_tiles.value() - 1 - from_last) * QUERIES;
        let own_query = first_query + own_row as usize;
        let keys = problem.visible_keys(first_query + QUERIES - 1);
        let fetch = |tile: Shared<Tile<T, KEYS, SLABS>>, source: &super::Heads, key: usize| {
            if key < keys {
                tile.fill(source.window(batch, kv_head, key, [KEYS as u32, dim]), width, THREADS);
            }
        };
        let land = || {
            copy::commit();
            copy::wait::<0>();
            thread::sync_block();
        };

        q.fill(problem.query.window(batch, head, first_query, [QUERIES as u32, dim]), width, THREADS);
        fetch(k, &problem.key, 0);
        land();
        let (mut output, mut softmax) = ([[0.0; 4]; DIM_TILES], Softmax::NEW);
        for key in every(0, KEYS, keys) {
            fetch(v, &problem.value, key);
            let mut scores = [[0.0; 4]; KEY_TILES];
            T::score(&mut scores, q, own_row, k, dim);
            land();

            fetch(k, &problem.key, key + KEYS);
            if problem.visible_keys(own_query) < key + KEYS {
                let visible =
                    [0, 1].map(|half| problem.visible_keys(own_query + fragment::row(half) as usize));
                softmax::mask(&mut scores, visible.map(|visible| remaining(key, visible, KEYS as u32)));
            }
            let decay = softmax.weigh::<T>(&mut scores, problem.scale_log2);
            softmax::rescale(&mut output, decay);
            T::mix(&mut output, &scores, v);
            land();
        }
        softmax::normalize(&mut output, softmax.normalizers());
        fragment::store::<T>(&output, problem.output.window(batch, head, own_query, [16, dim]));
    }
}
