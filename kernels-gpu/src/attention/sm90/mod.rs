//! The Hopper kernel. Blocks are persistent, and each takes tile after tile of 128 rows.
//!
//! - Warpgroup 0 is the producer, which loads Q, K and V by TMA. Warpgroups 1 and 2 are consumers, with 64 rows each.
//! - Q has a pipeline of one stage, and K and V one of several each. A stage's full barrier completes when its TMA
//!   bytes have landed, and its empty barrier when both consumers have released it.
//! - In the general kernel the producer of Q also posts each tile's work in shared memory, under Q's full barrier.
//!   The consumers read it there when they need it, since they have no registers to hold it.
//! - Named barriers 1 and 2 guard each consumer's output buffer, between its `stmatrix` and its TMA store. Barriers 3
//!   and 4 give the consumers their turns. Barrier 5 follows the zeroing of V's rows past the end
//!   of a sequence. While the second consumer sits out a tile, barrier 2 orders its releases of the stages.
//!
//! The softmax overlaps the products in two ways. A consumer computes one step's softmax during the previous step's
//! PV product, and the two consumers ping-pong: one issues `wgmma`s while the other computes `exp2`. With heads of up
//! to 64, `exp2` is the limit, so each consumer issues its next QKᵀ early, and they take turns at `exp2` instead.
//!
//! It is built twice. The plain kernel has only the causal mask, and one head in a tile. The general one has every
//! option. Its second consumer sits out a tile of up to 64 rows, so that decoding keeps up with memory.

mod consumer;
mod producer;
mod work;

use ferrokern_simt::tma::{Tensor, TensorMap};
use ferrokern_simt::{Half, Shared, field, thread, warp, wgmma};
use producer::Role;

use super::work::EncodedWork;
use super::{Problem, Schedule};
use crate::parts::divisor::Divisor;
use crate::parts::pipeline::{Pipeline, Registers, StageBarriers, in_warpgroup, warpgroup};
use crate::parts::tile::Tile;

/// Rows in a block's tile, and the most in a box of Q.
pub const ROWS: u32 = 128;
/// One consumer's rows, and those in a box of the output.
pub const CONSUMER_ROWS: u32 = 64;
/// Threads of a block that check the lengths and page ids: the consumers, while their first tile loads.
pub const CHECKERS: u32 = CONSUMERS * wgmma::THREADS;
/// Tiles whose work is posted at once. The producer may post one while the consumers store the one before the last.
const POSTED: usize = 4;
const CONSUMERS: u32 = 2;

type PlainBudget = Registers<24, 240, CONSUMERS>;
/// The general producer looks up sequences and pages, which takes more than the minimum of 24 registers.
type GeneralBudget = Registers<40, 232, CONSUMERS>;
pub(super) const THREADS: u32 = PlainBudget::THREADS;

/// Keys in a step, and tokens in a box of K or V, in the kernel for values of up to `value_dim`. For the widest heads,
/// two stages of 128 keys would not fit.
pub const fn step_keys(value_dim: u32) -> u32 {
    if value_dim > 128 { 64 } else { 128 }
}

/// The fewest tokens in a box of K or V: the rows of a swizzle atom.
pub const LEAST_BOX_KEYS: u32 = 8;

/// The kernel's parameters. The maps' axes are the head dim, tokens, heads and the batch. In the general kernel, Q and
/// the output have the heads before the tokens.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub query: TensorMap,
    pub key: TensorMap,
    pub value: TensorMap,
    pub output: TensorMap,
    /// Tiles across all heads.
    pub heads: Divisor<u32>,
    /// Query heads for each head of the keys and values.
    pub group: Divisor<u32>,
    /// Tiles of queries in one head.
    pub query_tiles: u32,
    /// A job is one tile, or if `paired` a late and an early one. Under a causal mask, all pairs cost the same.
    pub jobs_per_head: Divisor<u32>,
    pub jobs: u32,
    pub keys: u32,
    /// Query `i` sees the keys before `i + diagonal`. Without a mask it is `keys`.
    pub diagonal: i32,
    pub scale_log2: f32,
    pub paired: bool,
    /// The rest is for the general kernel. This says whether a consumer's rows are a box of the output.
    pub stores_boxes: bool,
    /// The base-2 logarithm of the tokens in a box of K or V.
    pub box_shift: u32,
    pub schedule: Schedule,
    pub problem: Problem,
}

type Queries<T, const ATOMS: usize> = Tile<T, { ROWS as usize }, ATOMS>;
/// A consumer's output buffer. Beside keys of 192 or 256 only half of its rows' columns fit, so those take two rounds.
type OutputTile<T, const ATOMS: usize> = Tile<T, { CONSUMER_ROWS as usize }, ATOMS>;

#[repr(C)]
pub(super) struct Storage<
    T,
    const KEYS: usize,
    const ATOMS: usize,
    const STAGES: usize,
    const VALUE_ATOMS: usize = ATOMS,
    const BUFFER_ATOMS: usize = 2,
> {
    q: [Queries<T, ATOMS>; 1],
    k: [Tile<T, KEYS, ATOMS>; STAGES],
    v: [Tile<T, KEYS, VALUE_ATOMS>; STAGES],
    output: [OutputTile<T, BUFFER_ATOMS>; CONSUMERS as usize],
    posted: [EncodedWork; POSTED],
    q_barriers: [StageBarriers; 1],
    k_barriers: [StageBarriers; STAGES],
    v_barriers: [StageBarriers; STAGES],
}

struct Pipelines<T, const KEYS: usize, const ATOMS: usize, const VALUE_ATOMS: usize> {
    q: Pipeline<Queries<T, ATOMS>>,
    k: Pipeline<Tile<T, KEYS, ATOMS>>,
    v: Pipeline<Tile<T, KEYS, VALUE_ATOMS>>,
    posted: Shared<[EncodedWork; POSTED]>,
}

impl Params {
    fn inputs(&self) -> [Tensor; 3] {
        [self.query.within(self), self.key.within(self), self.value.within(self)]
    }
}

/// A step takes `KEYS` = 8 × `KEY_TILES` keys. A key has up to 64 × `ATOMS` elements, and a value up to
/// 64 × `VALUE_ATOMS` = 8 × `DIM_TILES`. K and V each have `STAGES`, and an output buffer has `BUFFER_ATOMS`.
pub(super) fn run<
    T: Half,
    const KEYS: usize,
    const KEY_TILES: usize,
    const ATOMS: usize,
    const VALUE_ATOMS: usize,
    const DIM_TILES: usize,
    const STAGES: usize,
    const BUFFER_ATOMS: usize,
    const GENERAL: bool,
>(
    params: &Params,
) {
    const { assert!(DIM_TILES == 8 * VALUE_ATOMS && KEYS == 8 * KEY_TILES) };
    const { assert!(KEYS as u32 == step_keys(64 * VALUE_ATOMS as u32)) };
    macro_rules! stored {
        ($name:ident) => {
            field!(Shared::base() => Storage<T, KEYS, ATOMS, STAGES, VALUE_ATOMS, BUFFER_ATOMS>, $name)
        };
    }
    let pipelines = Pipelines {
        q: Pipeline::new(stored!(q), stored!(q_barriers)),
        k: Pipeline::new(stored!(k), stored!(k_barriers)),
        v: Pipeline::new(stored!(v), stored!(v_barriers)),
        posted: stored!(posted),
    };
    let role = warpgroup();
    if thread::index() == 0 {
        params.inputs().into_iter().for_each(Tensor::prefetch_descriptor);
        pipelines.q.init([0, 1], 1, CONSUMERS);
        pipelines.k.init([0, 1], 1, CONSUMERS);
        pipelines.v.init([0, 1], 1, CONSUMERS);
    }
    if GENERAL && role == 1 {
        params.schedule.prefetch(&params.problem, thread::block() as usize, in_warpgroup());
    }
    thread::sync_block();
    thread::await_inputs();
    if role != 0 {
        if GENERAL {
            GeneralBudget::become_consumer();
            params.problem.validate(thread::index() - wgmma::THREADS, CHECKERS);
            warp::sync();
        } else {
            PlainBudget::become_consumer()
        }
        let (index, buffers) = (role - 1, stored!(output));
        consumer::run::<T, KEYS, KEY_TILES, ATOMS, VALUE_ATOMS, DIM_TILES, BUFFER_ATOMS, GENERAL>(
            params,
            pipelines,
            index,
            buffers.get(index),
        );
    } else if GENERAL {
        GeneralBudget::become_producer();
        match warp::index() {
            0 => producer::produce::<T, KEYS, ATOMS, VALUE_ATOMS, true>(
                params,
                pipelines,
                Role::QueriesAndKeys,
            ),
            1 => producer::produce::<T, KEYS, ATOMS, VALUE_ATOMS, true>(params, pipelines, Role::Values),
            _ => {}
        }
    } else {
        PlainBudget::become_producer();
        if thread::index() == 0 {
            producer::produce::<T, KEYS, ATOMS, VALUE_ATOMS, false>(params, pipelines, Role::All);
        }
    }
}
