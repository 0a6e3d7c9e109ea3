//! A counting sort of the pairs by expert.
//!
//! Each block counts all the pairs, and then places only its own chunk of them. So blocks need nothing from each other,
//! and share the scattered stores, which take the most time. The order of an expert's rows varies from run to run,
//! which changes no result.

use core::array;

use ferrokern_simt::warp;
use ferrokern_simt::{Address, Float, Shared, thread};

use super::{Culprit, route};
use crate::gemm::grouped::{Entry, TileList};
use crate::parts::divisor::Divisor;
use crate::parts::faults::Faults;
use crate::parts::reduce::{Partials, exclusive_sum};
use crate::parts::schedule::{admit_and_await, every};

/// The most tokens that the block routes itself. On an H100, 32 take one SM longer than a launch of their own.
pub const ROUTED_TOKENS: u32 = 8;
/// The sums' partials, a count for each expert, then the keys.
pub const SHARED_BYTES: u32 = KEYS + ROUTED_TOKENS * route::key_bytes(route::MAX_EXPERTS);
const COUNTS: u32 = size_of::<Partials>() as u32;
/// Where the keys start.
pub const KEYS: u32 = COUNTS + 4 * route::MAX_EXPERTS;

/// Stands for the id and the row of a pair that has no expert here.
pub(super) const NONE: u32 = u32::MAX;
/// Ids that a thread has in flight.
const BURST: usize = 8;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// It has the ids, and the number of experts in all. With logits too, there is one block, and a warp for each
    /// token.
    pub router: route::Params,
    pub k: Divisor<u32>,
    pub pairs: u32,
    /// The pairs that a block places.
    pub chunk: u32,
    /// The first local expert, and their number. A block has a thread for each, unless it routes one token.
    pub local: [u32; 2],
    /// A `u32` for each row: its token.
    pub sources: Address,
    /// A `u32` for each pair: its row.
    pub places: Address,
    /// A `u32`: the number of rows that have a pair.
    pub used_rows: Address,
    /// For the two products. They may be the same.
    pub lists: [TileList; 2],
    pub faults: Faults,
}

impl Params {
    pub(super) fn id(&self, pair: u32) -> u32 {
        let (token, choice) = self.k.div_rem(pair);
        self.router.ids.of().at(token as usize * self.router.id_stride + choice as usize).load()
    }

    /// The index among the local experts, if `id` is one.
    pub(super) fn local(&self, id: u32) -> Option<u32> {
        Some(id.wrapping_sub(self.local[0])).filter(|&index| index < self.local[1])
    }

    /// Reports the `id` of a `pair`, if it is its token's first bad one.
    pub(super) fn check(&self, pair: u32, id: u32) {
        let (is_bad, (token, choice)) =
            (|id: u32| id >= self.router.experts && id != NONE, self.k.div_rem(pair));
        if is_bad(id) && !(pair - choice..pair).any(|earlier| is_bad(self.id(earlier))) {
            self.faults.report(Culprit::Ids, token as usize, id);
        }
    }

    /// One token's experts differ, so each pair is a tile, and nothing needs sorting. A lane has each pair's `expert`.
    fn list_one_token(&self, expert: u32) {
        let (pair, index) = (warp::lane(), self.local(expert));
        let is_local = pair < self.pairs && index.is_some();
        let local = warp::ballot(is_local);
        let (earlier, used_rows) = ((local & ((1 << pair) - 1)).count_ones(), local.count_ones());
        // The other pairs clear the entries after the last tile.
        let row = if is_local { earlier } else { used_rows + pair - earlier };
        let entry = index.map(|group| Entry::of_row(group, row)).unwrap_or_default();
        if pair < self.pairs {
            self.places.of().at(pair as usize).store(if is_local { row } else { NONE });
            self.sources.of().at(pair as usize).store(0u32);
            self.lists.iter().filter(|list| row < list.len).for_each(|list| list.store(row, entry));
        }
        if pair == 0 {
            self.used_rows.of().store(used_rows);
        }
    }

    /// Has the block `visit` the pairs from `start` to `end`, each with its id.
    fn for_pairs(&self, [start, end]: [u32; 2], visit: impl Fn(u32, u32)) {
        let threads = thread::threads();
        for first in every((start + thread::index()) as usize, BURST * threads as usize, end as usize) {
            thread::keep_rolled();
            let pair = |i: usize| first as u32 + i as u32 * threads;
            let ids: [u32; BURST] = array::from_fn(|i| self.id(pair(i).min(end - 1)));
            for i in 0..BURST {
                if pair(i) < end {
                    visit(pair(i), ids[i]);
                }
            }
        }
    }
}

pub(super) fn run<T: Float>(params @ Params { router, .. }: &Params) {
    let counts = Shared::<u8>::base().bytes_on::<u32>(COUNTS);
    let (own, own_warp) = (counts.at(thread::index()), warp::index());
    own.store(0);
    admit_and_await();
    if router.logits.is_some() && (own_warp as usize) < router.tokens {
        let keys = Shared::<u8>::base().bytes_on(KEYS + own_warp * route::key_bytes(router.experts));
        let expert = router.route::<T>(own_warp as usize, keys);
        if router.tokens == 1 {
            return params.list_one_token(expert);
        }
    }
    // Returns this thread's expert's count so far.
    let count = |pairs: [u32; 2]| {
        thread::sync_block();
        params.for_pairs(pairs, |_, id| {
            params.local(id).into_iter().for_each(|it| _ = counts.at(it).fetch_add(1))
        });
        thread::sync_block();
        own.load()
    };
    let start = thread::block() * params.chunk;
    let before = if start > 0 { count([0, start]) } else { 0 };
    let rows = count([start, params.pairs]);
    let (first, used_rows) = exclusive_sum(rows);
    own.store(first + before);
    thread::sync_block();
    params.for_pairs([start, params.pairs.min(start + params.chunk)], |pair, id| {
        let row = params.local(id).map(|index| counts.at(index).fetch_add(1));
        params.places.of().at(pair as usize).store(row.unwrap_or(NONE));
        match row {
            Some(row) => params.sources.of().at(row as usize).store(params.k.div_rem(pair).0),
            None => params.check(pair, id),
        }
    });
    if thread::block() + 1 == thread::blocks() {
        params.lists[0].write(first, rows);
        if params.lists[1].address != params.lists[0].address {
            params.lists[1].write(first, rows);
        }
        if thread::index() == 0 {
            params.used_rows.of().store(used_rows);
        }
    }
}
