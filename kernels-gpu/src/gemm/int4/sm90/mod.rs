//! The Hopper kernel for 4-bit weights. Each block loops over its tiles.
//!
//! - Warps 0 to 7 are two consumer warpgroups, which each decode 64 rows of the weight in registers. Warp 8 is the
//!   producer, which loads the 4-bit values, their scales and zero points, and the input by TMA.
//! - A stage's full barrier completes when its TMA bytes have landed. Its empty barrier takes an arrival from each
//!   consumer, once that one's `wgmma`s have read the input.
//! - The consumers read the weight with ordinary loads, so the producer issues a proxy fence before it refills a
//!   stage.
//! - The consumers initialise the barriers, and one block barrier makes them visible to the producer.
//!
//! `wgmma` takes only its A operand from registers. So the weight is A, the input is B, and the accumulator holds the
//! transpose of the output.

mod consumer;
mod params;
mod producer;

use ferrokern_simt::{Half, Shared, thread, warp, wgmma};
pub use params::{COLUMNS, HALF_COLUMNS, Params, TILE_ROWS, stage_bytes};

use crate::gemm::sm90::BARRIER_BYTES;
use crate::parts::pipeline::{Pipeline, StageBarriers};

pub(super) const THREADS: u32 = CONSUMERS * wgmma::THREADS + warp::LANES;
const CONSUMERS: u32 = 2;

pub(super) fn run<T: Half, const MOST_TILES: usize>(params: &Params) {
    let (barriers, warp) = (Shared::<StageBarriers>::base(), warp::index());
    let pipeline = Pipeline::<u8>::sized(
        barriers.bytes_on(BARRIER_BYTES),
        barriers,
        params.stages,
        stage_bytes(params.tile_rows),
    );
    if warp == 4 * CONSUMERS {
        return producer::produce(params, pipeline);
    }
    if warp::elect() {
        pipeline.init([warp, 4 * CONSUMERS], 1, CONSUMERS);
    }
    thread::sync_roles();
    consumer::run::<T, MOST_TILES>(params, pipeline, warp);
}
