//! The Hopper kernels. Blocks are persistent, and each takes tile after tile.
//!
//! - The first one or two warpgroups are consumers. Each multiplies 64 rows with `wgmma`, and runs their epilogue.
//! - The next two warps are producers, which load B and A by TMA. In a cluster of two, each block multicasts half of
//!   the shared operand.
//! - A stage's full barrier completes when both producers have arrived and their bytes have landed. Its empty barrier
//!   takes an arrival from every consumer in the cluster, since either block's multicast writes the stage.
//! - The consumers initialise those barriers, and one block or cluster barrier makes them visible.
//! - Each consumer warp has output buffers of its own. It reuses one after waiting for the TMA store that read it.
//!
//! The host chooses the tile's width, the number of stages and the cluster. Only the few instructions of the main
//! loop are compiled for each width and layout.

mod boxes;
mod main_loop;
mod params;
mod producer;
mod scaled;
mod store;

pub use boxes::{Axes, BoxLayout};
use ferrokern_simt::wgmma::Accumulator;
use ferrokern_simt::{Float, Shared, thread, warp, wgmma};
use main_loop::Consumer;
pub use main_loop::{WIDTH_STEP, takes_width};
pub use params::{BARRIER_BYTES, CONSUMER_ROWS, MAX_STAGES, Params};
pub use store::{BUFFER_BYTES, PART_COLUMNS};

use super::scaling::Scaled;
use crate::parts::pipeline::{Pipeline, Registers, StageBarriers};

/// The registers of a block with two consumers. With one, `setmaxnreg` is not needed.
type Budget = Registers<40, 232, 2>;

/// Threads in a block. `setmaxnreg` acts on a whole warpgroup, so with two consumers the producers' has two idle
/// warps.
pub(super) const fn threads(consumers: u32) -> u32 {
    if consumers == 1 { wgmma::THREADS + 2 * warp::LANES } else { Budget::THREADS }
}

/// Runs the producers in their warps, and `$consume` in the others, with the pipeline, the warp's index and the
/// tile's rows as its last arguments. It is a macro because a function with a closure is optimised in another order,
/// and compiles to different code.
///
/// Start-up is a good part of a short product's time. So the consumers, which must wait for data anyway, initialise
/// the barriers while the producers compute their first boxes.
macro_rules! take_roles {
    ($params:ident, $consumers:ident, $consume:expr, $($argument:expr),+) => {
        let barriers = Shared::<StageBarriers>::base();
        let pipeline =
            Pipeline::<u8>::sized(barriers.bytes_on(BARRIER_BYTES), barriers, $params.stages, $params.stage_bytes);
        let (warp, tile_rows) = (warp::index(), $consumers * CONSUMER_ROWS);
        if warp / 4 == $consumers {
            if $consumers > 1 {
                Budget::become_producer();
            }
            match warp % 4 {
                0 => producer::produce($params, pipeline, tile_rows, true),
                1 => producer::produce($params, pipeline, tile_rows, false),
                _ => $params.await_barrier_init(),
            }
        } else {
            if warp::elect() {
                pipeline.init([warp, 4 * $consumers], 2, $consumers * $params.cluster());
            }
            $params.await_barrier_init();
            if $consumers > 1 {
                Budget::become_consumer();
            }
            $consume($($argument,)+ pipeline, warp, tile_rows);
        }
    };
}

/// A consumer has room for `TILES` × 8 columns.
pub(super) fn run<T: Float, const CONSUMERS: u32, const TILES: usize>(params: &Params) {
    take_roles!(params, CONSUMERS, consume::<T, TILES>, params);
}

/// [`run`] for 8-bit operands.
pub(super) fn run_scaled<T: Float, const CONSUMERS: u32, const TILES: usize, const PROMOTES: bool>(
    Scaled { plain, scaling }: &Scaled<Params>,
) {
    take_roles!(plain, CONSUMERS, scaled::consume::<T, TILES, PROMOTES>, plain, scaling);
}

fn consume<T: Float, const TILES: usize>(params: &Params, pipeline: Pipeline<u8>, warp: u32, tile_rows: u32) {
    let mut consumer =
        Consumer { params, pipeline, index: warp / 4, accumulator: Accumulator::<TILES>::ZERO };
    let mut output = store::Output::<T>::new(params, warp);
    for work in params.own_work(tile_rows, true) {
        // Recompute the warp index: no uniform register is free to hold it across the main loop.
        let origin = work.origin.moved(16 * warp::index(), 0);
        thread::await_inputs();
        let biases = output.prepare(origin, TILES);
        consumer.multiply::<T>(work);
        output.finish(consumer.accumulator.fragments(), biases, origin);
    }
    output.drain();
}
