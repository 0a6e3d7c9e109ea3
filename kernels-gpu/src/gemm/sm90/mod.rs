//! The Hopper kernels. Each block stays on its SM and takes tile after tile. Two warps feed a pipeline of
//! stages by TMA, and one or two warpgroups multiply 64 rows each with `wgmma`.
//!
//! The host chooses the tile's width, the pipeline's size and the cluster. Only the few instructions of the main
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

/// One consumer has registers enough as it is.
type Budget = Registers<40, 232, 2>;

/// The consumers come first. Trading registers takes a whole warpgroup for the producers; else two warps do.
pub(super) const fn threads(consumers: u32) -> u32 {
    if consumers == 1 { wgmma::THREADS + 2 * warp::LANES } else { Budget::THREADS }
}

/// Runs the producers, and in each other warp `$consume`, which also gets the pipeline, the warp's index and the rows
/// of a tile. As a function with a closure, it would be optimised in another order, and give other code.
///
/// The start of a short product is a good part of its time. So the consumers, who must wait for data anyway,
/// set up the pipeline while the producers work out their first boxes.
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

/// [`run`] for 8-bit quantized values.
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
        // Asked again, since the uniform registers have no room to keep it.
        let origin = work.origin.moved(16 * warp::index(), 0);
        thread::await_inputs();
        let biases = output.prepare(origin, TILES);
        consumer.multiply::<T>(work);
        output.finish(consumer.accumulator.fragments(), biases, origin);
    }
    output.drain();
}
