//! The Hopper kernel. Each block stays on its SM and takes tile after tile of 128 queries. One warpgroup
//! feeds Q, K and V by TMA, and two take 64 queries each.
//!
//! The exponentials hide under the products in two ways. A consumer weighs one tile of keys while the
//! previous tile's values are mixed, and the two consumers take turns at the tensor cores.

use core::array;

use ferrokern_simt::thread::NamedBarrier;
use ferrokern_simt::tma::{self, Tensor, TensorMap};
use ferrokern_simt::wgmma::{self, Accumulator};
use ferrokern_simt::{Half, Shared, field, thread};

use super::softmax::{self, Softmax};
use crate::parts::divisor::Divisor;
use crate::parts::fragment;
use crate::parts::pipeline::{Gate, Registers, Ring, Slot, in_warpgroup, strip_row, warpgroup};
use crate::parts::tile::{SharedTile, Tile};

/// Queries in a block's tile, keys in a step, and tokens in a box of Q, K or V.
pub const TOKENS: u32 = 128;
/// Tokens in a box of the output: one consumer's queries.
pub const OUTPUT_TOKENS: u32 = 64;
const KEY_TILES: usize = TOKENS as usize / 8;
const STAGES: usize = 2;
const CONSUMERS: u32 = 2;

type Budget = Registers<24, 240, CONSUMERS>;
pub(super) const THREADS: u32 = Budget::THREADS;

/// The kernel's parameters. The maps' axes are the head dim, tokens, heads and the batch.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub query: TensorMap,
    pub key: TensorMap,
    pub value: TensorMap,
    pub output: TensorMap,
    pub heads: Divisor<u32>,
    /// Query heads for each head of the keys and values.
    pub group: Divisor<u32>,
    /// Tiles of queries in one head.
    pub query_tiles: u32,
    /// A job is one tile, or if `paired` a late and an early one, whose causal work adds up to a constant.
    pub jobs_per_head: Divisor<u32>,
    pub jobs: u32,
    pub keys: u32,
    /// Query `i` sees the keys before `i + diagonal`. Without a mask it is `keys`.
    pub diagonal: i32,
    pub scale_log2: f32,
    pub paired: bool,
}

type Tokens<T, const SLABS: usize> = Tile<T, { TOKENS as usize }, SLABS>;
type OutputTile<T, const SLABS: usize> = Tile<T, { OUTPUT_TOKENS as usize }, SLABS>;

#[repr(C)]
pub(super) struct Storage<T, const SLABS: usize> {
    q: [Tokens<T, SLABS>; 1],
    k: [Tokens<T, SLABS>; STAGES],
    v: [Tokens<T, SLABS>; STAGES],
    output: [OutputTile<T, SLABS>; CONSUMERS as usize],
    q_gates: [Gate; 1],
    k_gates: [Gate; STAGES],
    v_gates: [Gate; STAGES],
}

struct Rings<T, const SLABS: usize> {
    q: Ring<Tokens<T, SLABS>>,
    k: Ring<Tokens<T, SLABS>>,
    v: Ring<Tokens<T, SLABS>>,
}

/// One tile of queries. It takes its keys from the last to the first, so that the masked steps come first.
#[derive(Clone, Copy)]
struct Work {
    batch: u32,
    head: u32,
    query: u32,
    last_key: u32,
}

impl Params {
    fn inputs(&self) -> [Tensor; 3] {
        [self.query.within(self), self.key.within(self), self.value.within(self)]
    }

    fn visible_keys(&self, query: u32) -> u32 {
        (query.wrapping_add_signed(self.diagonal) as i32).max(0).min(self.keys as i32) as u32
    }

    fn own_work(&self) -> impl Iterator<Item = Work> {
        let (mut job, mut second) = (thread::block(), false);
        core::iter::from_fn(move || {
            if job >= self.jobs {
                return None;
            }
            let (rest, early) = self.jobs_per_head.split(job);
            let (batch, head) = self.heads.split(rest);
            let late = self.query_tiles - 1 - early;
            let query = if second { early } else { late } * TOKENS;
            second = self.paired && !second && early != late;
            job += if second { 0 } else { thread::blocks() };
            // A tile that sees no key still takes one step, wholly masked.
            let last_key = self.visible_keys(query + TOKENS - 1).saturating_sub(1) / TOKENS * TOKENS;
            Some(Work { batch, head, query, last_key })
        })
    }
}

/// A head has 64 × `SLABS` = 8 × `DIM_TILES` elements.
pub(super) fn run<T: Half, const SLABS: usize, const DIM_TILES: usize>(params: &Params) {
    const { assert!(DIM_TILES == 8 * SLABS) };
    let storage = Shared::<Storage<T, SLABS>>::base();
    let rings = Rings {
        q: Ring::new(field!(storage => Storage<T, SLABS>, q), field!(storage => Storage<T, SLABS>, q_gates)),
        k: Ring::new(field!(storage => Storage<T, SLABS>, k), field!(storage => Storage<T, SLABS>, k_gates)),
        v: Ring::new(field!(storage => Storage<T, SLABS>, v), field!(storage => Storage<T, SLABS>, v_gates)),
    };
    let role = warpgroup();
    if thread::index() == 0 {
        params.inputs().into_iter().for_each(Tensor::prepare);
        rings.q.init([0, 1], 1, CONSUMERS);
        rings.k.init([0, 1], 1, CONSUMERS);
        rings.v.init([0, 1], 1, CONSUMERS);
    }
    thread::sync_block();
    thread::await_inputs();
    if role == 0 {
        Budget::become_producer();
        if thread::index() == 0 {
            produce(params, rings);
        }
    } else {
        Budget::become_consumer();
        let index = role - 1;
        let buffer = field!(storage => Storage<T, SLABS>, output).get(index);
        Consumer { params, rings, index, buffer, scores: Accumulator::ZERO }.run::<DIM_TILES>();
    }
}

fn produce<T: Half, const SLABS: usize>(params: &Params, mut rings: Rings<T, SLABS>) {
    let [q, k, v] = params.inputs();
    let load =
        |(tile, full): (Shared<Tokens<T, SLABS>>, _), tensor: Tensor, token: u32, head: u32, batch: u32| {
            tile.load_boxes(tensor, [0, token, head, batch], full);
        };
    for Work { batch, head, query, last_key } in params.own_work() {
        let (kv_head, mut key) = (params.group.split(head).0, last_key);
        // K's stage comes free before Q's does, and K stays a step ahead of V, as the consumers use them.
        load(rings.k.acquire(), k, key, kv_head, batch);
        load(rings.q.acquire(), q, query, head, batch);
        while key > 0 {
            load(rings.k.acquire(), k, key - TOKENS, kv_head, batch);
            load(rings.v.acquire(), v, key, kv_head, batch);
            key -= TOKENS;
        }
        load(rings.v.acquire(), v, 0, kv_head, batch);
    }
}

/// The weights of one step, as the left operands of the second product.
type Weights = [[u32; 4]; KEY_TILES / 2];

struct Consumer<'a, T, const SLABS: usize> {
    params: &'a Params,
    rings: Rings<T, SLABS>,
    index: u32,
    buffer: Shared<OutputTile<T, SLABS>>,
    scores: Accumulator<KEY_TILES>,
}

/// Opens when it is `consumer`'s turn to issue products.
fn turn(consumer: u32) -> NamedBarrier {
    NamedBarrier { id: 1 + CONSUMERS + consumer, threads: CONSUMERS * wgmma::THREADS }
}

impl<T: Half, const SLABS: usize> Consumer<'_, T, SLABS> {
    fn run<const DIM_TILES: usize>(mut self) {
        if self.index == 1 {
            turn(0).arrive();
        }
        for work in self.params.own_work() {
            self.attend::<DIM_TILES>(work);
        }
        tma::wait_stores::<0>();
    }

    fn attend<const DIM_TILES: usize>(&mut self, work: Work) {
        let (mut output, mut softmax) = (Accumulator::<DIM_TILES>::ZERO, Softmax::NEW);
        let (query, mut key) = (work.query + self.index * OUTPUT_TOKENS, work.last_key);
        let (q, k) = (self.rings.q.wait(), self.rings.k.wait());
        self.start_scores(&q, &k);
        wgmma::wait::<0>();
        k.release();
        self.weigh(&mut softmax, query, key);
        let (mut weights, mut decay) = (self.weights(), [1.0; 2]);

        while key > 0 {
            key -= TOKENS;
            let k = self.rings.k.wait();
            turn(self.index).sync();
            self.start_scores(&q, &k);
            // Here the rescaling runs under the first product: 3% faster than after the softmax.
            let v = self.start_mixing(&mut output, decay, &weights);
            turn(self.index ^ 1).arrive();
            wgmma::wait::<1>();
            k.release();
            decay = self.weigh(&mut softmax, query, key);
            self.scores.pin();
            wgmma::wait::<0>();
            output.pin();
            v.release();
            weights = self.weights();
        }

        q.release();
        let v = self.start_mixing(&mut output, decay, &weights);
        let normalizers = softmax.normalizers();
        wgmma::wait::<0>();
        v.release();
        let sums = output.sums();
        softmax::normalize(sums, normalizers);
        self.store(sums, [query, work.head, work.batch]);
    }

    fn start_scores(&mut self, q: &Slot<Tokens<T, SLABS>>, k: &Slot<Tokens<T, SLABS>>) {
        wgmma::fence();
        for step in 0..4 * SLABS as u32 {
            let (q, k) =
                (q.data.depth_along_rows(self.index * OUTPUT_TOKENS, step), k.data.depth_along_rows(0, step));
            self.scores.multiply::<T, false, false>(q, k, step > 0);
        }
        wgmma::commit();
    }

    fn start_mixing<const DIM_TILES: usize>(
        &mut self,
        output: &mut Accumulator<DIM_TILES>,
        decay: [f32; 2],
        weights: &Weights,
    ) -> Slot<Tokens<T, SLABS>> {
        softmax::rescale(output.sums(), decay);
        let v = self.rings.v.wait();
        output.pin();
        wgmma::fence();
        for step in 0..weights.len() {
            output.multiply_registers::<T, true>(weights[step], v.data.depth_down_columns(step as u32), true);
        }
        wgmma::commit();
        v
    }

    /// `query` is the consumer's first, and `key` the step's.
    fn weigh(&mut self, softmax: &mut Softmax, query: u32, key: u32) -> [f32; 2] {
        let (params, scores) = (self.params, self.scores.sums());
        if params.visible_keys(query) < key + TOKENS {
            let visible =
                |half| params.visible_keys(query + strip_row() + fragment::row(half)).saturating_sub(key);
            softmax::mask(scores, [visible(0), visible(1)]);
        }
        softmax.weigh::<T>(scores, params.scale_log2)
    }

    fn weights(&mut self) -> Weights {
        let scores = self.scores.sums();
        array::from_fn(|step| fragment::narrow::<T>(scores, step))
    }

    fn store(&self, sums: &[[f32; 4]], [query, head, batch]: [u32; 3]) {
        let warpgroup = NamedBarrier { id: 1 + self.index, threads: wgmma::THREADS };
        tma::wait_stores::<0>();
        warpgroup.sync();
        fragment::stage(sums, self.buffer, strip_row());
        tma::publish_writes();
        warpgroup.sync();
        if in_warpgroup() == 0 {
            for slab in 0..SLABS as u32 {
                self.params
                    .output
                    .within(self.params)
                    .store(self.buffer.slab_row(slab, 0), [64 * slab, query, head, batch]);
            }
            tma::commit_stores();
        }
    }
}
