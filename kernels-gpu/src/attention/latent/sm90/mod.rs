//! The Hopper kernel. A block takes one tile of 64 rows, whose Q and two stages of 64 keys fill shared memory.
//!
//! - Warpgroup 0 is the producer. Warpgroups 1 and 2 are consumers, each with half of the output's columns.
//! - The first consumer also computes QKᵀ and the softmax, and leaves P in shared memory. Its rescale factors, and at
//!   the end its totals, reach the second through a pipeline of one stage.
//! - A stage has two parts, each with barriers of its own: one consumer's values, then the other's and the rest of the
//!   key. So QKᵀ starts when the first has landed, and each consumer releases its own.
//! - At named barrier 1 the consumers meet once P is stored. At barrier 2 the first waits until the second has read it.

mod consumer;
mod producer;

use ferrokern_simt::tma::TensorMap;
use ferrokern_simt::{Half, Mbarrier, thread, warp, wgmma};

use super::{KEY_DIM, VALUE_DIM};
use crate::attention;
use crate::attention::work::{EncodedWork, Work};
use crate::parts::pipeline::{Pipeline, Registers, StageBarriers, in_warpgroup, warpgroup};
use crate::parts::tile::Tile;

/// Rows in a block's tile, and the most in a box of Q.
pub const ROWS: u32 = 64;
/// Keys in a step, and the most in a box.
pub const STEP: u32 = 64;
/// The columns in the first part of a stage.
pub const FIRST_PART: u32 = VALUE_DIM / CONSUMERS;
/// Threads of a block that check the lengths and page ids: the second consumer, which has to wait for P anyway.
pub const CHECKERS: u32 = wgmma::THREADS;
pub(in crate::attention) const THREADS: u32 = PlainBudget::THREADS;

const STAGES: usize = 2;
const CONSUMERS: u32 = 2;
const ATOMS: usize = KEY_DIM as usize / 64;
/// The atoms of one consumer's values.
const VALUE_ATOMS: usize = FIRST_PART as usize / 64;

type PlainBudget = Registers<40, 232, CONSUMERS>;
/// The producer holds FP8 keys in registers until it has widened them.
type Fp8Budget = Registers<88, 208, CONSUMERS>;

type Stage<T, const ATOMS: usize> = Tile<T, { STEP as usize }, ATOMS>;
/// For each row, what its output must be rescaled by; or at the end, its max and the sum of its weights.
type RowValues = [[f32; 2]; ROWS as usize];

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// Its axes are the head dim, heads, tokens and the batch.
    pub query: TensorMap,
    /// The key's columns before [`FIRST_PART`], and the rest. Their axes are the head dim, tokens, heads and the batch.
    /// An FP8 cache has no maps.
    pub key: [TensorMap; 2],
    /// The base-2 logarithm of the tokens in a box of keys.
    pub box_shift: u32,
    /// The rest, as the portable kernel takes it.
    pub common: attention::Params,
}

#[repr(C)]
pub(in crate::attention) struct Storage<T> {
    q: Tile<T, { ROWS as usize }, ATOMS>,
    stages: [Stage<T, ATOMS>; STAGES],
    p: Tile<T, { ROWS as usize }>,
    row_values: [RowValues; 1],
    /// The consumers read it here when they need it, since they have no registers to hold it.
    work: EncodedWork,
    barriers: [[StageBarriers; STAGES]; CONSUMERS as usize],
    row_barriers: [StageBarriers; 1],
    q_full: Mbarrier,
}

macro_rules! stored {
    ($name:ident) => {
        ferrokern_simt::field!(ferrokern_simt::Shared::base() => $crate::attention::latent::sm90::Storage<T>, $name)
    };
}
use stored;

/// The pipeline of the part of each stage that `consumer` releases.
fn pipeline<T>(consumer: u32) -> Pipeline<Stage<T, ATOMS>> {
    Pipeline::new(stored!(stages), stored!(barriers).get(consumer))
}

fn row_pipeline<T>() -> Pipeline<RowValues> {
    Pipeline::new(stored!(row_values), stored!(row_barriers))
}

fn posted_work<T>() -> Work {
    Work::posted(stored!(work))
}

pub(in crate::attention) fn run<T: Half, const FP8: bool>(params: &Params) {
    let (common, role) = (&params.common, warpgroup());
    if thread::index() == 0 {
        params.query.within(params).prefetch_descriptor();
        if !FP8 {
            (0..2).for_each(|part| params.key[part].within(params).prefetch_descriptor());
        }
        stored!(q_full).init(1);
        // Each warp that widens arrives for itself.
        let producers = if FP8 { wgmma::THREADS / warp::LANES } else { 1 };
        (0..CONSUMERS).for_each(|consumer| pipeline::<T>(consumer).init([0, 1], producers, 1));
        // One lane stores the values of each two rows.
        row_pipeline::<T>().init([0, 1], ROWS / 2, wgmma::THREADS);
    }
    if role == 1 {
        common.schedule.prefetch(&common.problem, common.own_item(), in_warpgroup());
    }
    thread::await_inputs();
    if thread::index() == 0 {
        common.own_work(STEP).post(stored!(work));
    }
    thread::sync_block();
    if role == 2 {
        common.problem.validate(in_warpgroup(), CHECKERS);
    }
    if warp::broadcast(posted_work::<T>().is_padding().into(), 0) == 1 {
        return;
    }
    if role != 0 {
        if FP8 {
            Fp8Budget::become_consumer()
        } else {
            PlainBudget::become_consumer()
        }
        consumer::run::<T, FP8>(common, role - 1);
    } else if FP8 {
        Fp8Budget::become_producer();
        producer::widen_keys::<T>(params);
    } else {
        PlainBudget::become_producer();
        if warp::index() == 0 {
            producer::load_keys::<T>(params);
        }
    }
}
