//! The Hopper kernels. Blocks are persistent, and each takes tile after tile, except in [`single_wave`].
//!
//! - The first one to three warpgroups are consumers. Each multiplies 64 rows with `wgmma`, and runs their epilogue.
//! - The next two warps are producers, which load B and A by TMA. In a cluster of two, each block multicasts half of
//!   the shared operand. Swapped tiles have larger clusters, whose blocks take [`turns`]. The consumers may load a
//!   quantized B themselves instead.
//! - A stage's full barrier completes when all producers have arrived and their bytes have landed. Its empty barrier
//!   takes an arrival from every consumer in the cluster, since any block's multicast writes the stage.
//! - The consumers initialise those barriers, and one block or cluster barrier makes them visible.
//! - Each consumer warp has output buffers of its own, which lie in the stages if its block has one tile. It reuses one
//!   after waiting for the TMA store that read it.
//!
//! The host chooses the tile's width, the number of stages and the cluster. Only the few instructions of the main
//! loop are compiled for each width and layout.

mod block_scaled;
mod boxes;
mod consumer;
pub mod decoding;
pub mod deferred;
mod gathering;
pub mod grouped;
pub mod im2col;
pub mod int4;
mod lookahead;
mod main_loop;
mod params;
mod producer;
mod promoting;
pub mod single_wave;
mod store;
pub mod swapped;
pub mod transposed;
mod turns;

use core::cmp::Ordering;
use core::marker::PhantomData;

pub use block_scaled::BlockScaled;
pub use boxes::{Axes, BoxLayout};
use consumer::{Consumer, MainLoop};
use ferrokern_simt::wgmma::{self, Accumulator};
use ferrokern_simt::{Shared, tma, warp};
pub use lookahead::{Lookahead, NextWeight};
pub use main_loop::{Plain, WIDTH_STEP, takes_width};
pub use params::{BARRIER_BYTES, CONSUMER_ROWS, MAX_STAGES, Params};
use producer::Loader;
pub use promoting::Promoting;
pub use store::{BUFFER_BYTES, PART_COLUMNS};

use super::epilogue::Fusion;
use super::schedule::Work;
use crate::parts::pipeline::{Pipeline, Registers, StageBarriers};

/// The registers of a block whose accumulators are too wide for an even share.
type WideBudget = Registers<40, 232, 2>;
/// The same for the widest accumulators, which take 200 registers.
type WidestBudget = Registers<24, 240, 2>;
/// The same for three consumers. ptxas holds each instruction to the 128 of the launch, which allows 200 columns.
type TripleBudget = Registers<32, 160, 3>;

/// A kernel with the main loop `M`, of which `BLOCKS` fit an SM. Each of its `CONSUMERS` has room for `TILES` × 8
/// columns.
pub struct Driver<M, F, const CONSUMERS: u32, const TILES: usize, const BLOCKS: u32>(PhantomData<(M, F)>);

/// Tiles of 128 rows.
pub type Rows128<M, F> = Driver<M, F, 2, 32, 1>;
/// Tiles of 64 rows. A block leaves room on its SM for the next kernel to start.
pub type Rows64<M, F> = Driver<M, F, 1, 16, 2>;

#[allow(missing_docs)]
impl<M: MainLoop, F: Fusion, const CONSUMERS: u32, const TILES: usize, const BLOCKS: u32>
    Driver<M, F, CONSUMERS, TILES, BLOCKS>
{
    const PRODUCERS: u32 = M::LoaderB::WARPS + 1;
    const IS_WIDE: bool = TILES > 16;
    const IS_WIDEST: bool = TILES >= 50;
    /// `setmaxnreg` acts on whole warpgroups, so with it the producers' has idle warps.
    pub const THREADS: u32 = if Self::IS_WIDE {
        (CONSUMERS + 1) * wgmma::THREADS
    } else {
        CONSUMERS * wgmma::THREADS + Self::PRODUCERS * warp::LANES
    };
    pub const BLOCKS_PER_SM: u32 = BLOCKS;

    pub fn run(params: &Params)
    where
        M::LoaderB: Loader<Source = ()>,
    {
        Self::run_with(params, &());
    }

    fn run_with(params: &Params, b: &<M::LoaderB as Loader>::Source) {
        let scheduler = || params.own_tiles();
        Self::run_on::<M::LoaderA, _>(params, (&(), b), scheduler, |consumer, output, work| {
            M::consume(consumer, b, output, work)
        });
    }

    /// `scheduler` gives each role the block's tiles, each of at least one step. A cluster's blocks get equally many.
    fn run_on<A: Loader, S: Iterator<Item = Work>>(
        params: &Params,
        sources: (&A::Source, &<M::LoaderB as Loader>::Source),
        scheduler: impl Fn() -> S,
        consume: impl Fn(&mut Consumer<TILES>, &mut store::Output<F>, Work),
    ) {
        Self::run_roles::<A, S>(params, sources, &scheduler, |consumer, output| {
            for work in scheduler() {
                consume(consumer, output, Work { origin: work.origin.narrowed(), ..work });
                // Unless the lanes reconverge here, ptxas may use no uniform registers in the main loop.
                warp::sync();
            }
        });
    }

    /// Start-up is a good part of a short product's time. So the consumers, which must wait for data anyway,
    /// initialise the barriers while the producers compute their first boxes.
    fn run_roles<A: Loader, S: Iterator<Item = Work>>(
        params: &Params,
        (a, b): (&A::Source, &<M::LoaderB as Loader>::Source),
        scheduler: impl Fn() -> S,
        consume_all: impl FnOnce(&mut Consumer<TILES>, &mut store::Output<F>),
    ) {
        let (barriers, warp) = (Shared::<StageBarriers>::base(), warp::index());
        let pipeline =
            Pipeline::sized(barriers.bytes_on(BARRIER_BYTES), barriers, params.stages, params.stage_bytes);
        if warp / 4 >= CONSUMERS {
            if CONSUMERS == 3 {
                TripleBudget::become_producer();
            } else if Self::IS_WIDEST {
                WidestBudget::become_producer();
            } else if Self::IS_WIDE {
                WideBudget::become_producer();
            }
            return match (warp - 4 * CONSUMERS).cmp(&M::LoaderB::WARPS) {
                Ordering::Less => {
                    producer::produce::<M::LoaderB, CONSUMERS, true>(params, b, pipeline, scheduler())
                }
                Ordering::Equal => producer::produce::<A, CONSUMERS, false>(params, a, pipeline, scheduler()),
                Ordering::Greater => {
                    params.await_barrier_init();
                    Params::prefetch_epilogue();
                }
            };
        }
        let consumers = M::consumers(params).unwrap_or(CONSUMERS);
        if warp::elect() {
            pipeline.init([warp, 4 * CONSUMERS], Self::PRODUCERS, consumers * params.cluster());
        }
        params.await_barrier_init();
        // An idle consumer had its share of the barriers to initialise.
        if warp / 4 >= consumers {
            return;
        }
        if CONSUMERS == 3 {
            TripleBudget::become_consumer();
        } else if Self::IS_WIDEST {
            WidestBudget::become_consumer();
        } else if Self::IS_WIDE {
            WideBudget::become_consumer();
        }
        let mut consumer =
            Consumer { params, pipeline, index: warp / 4, accumulator: Accumulator::<TILES>::ZERO };
        consume_all(&mut consumer, &mut store::Output::<F>::new(params, warp));
        // The block may exit only when the TMA stores have read their buffers.
        tma::wait_stores::<0>();
    }
}
