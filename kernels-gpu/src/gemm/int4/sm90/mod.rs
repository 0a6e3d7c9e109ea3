//! The Hopper kernel. A warp feeds a pipeline by TMA, and two warpgroups decode 64 rows of the weight each.
//!
//! `wgmma` takes only its left operand from registers. So that is the weight, the input is the right one, and
//! the sums come out transposed.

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
