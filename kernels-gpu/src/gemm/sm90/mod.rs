//! The Hopper kernels. Each block stays on its SM and takes tile after tile. Two warps feed a pipeline of
//! stages by TMA, and one or two warpgroups multiply 64 rows each with `wgmma`.
//!
//! The host chooses the tile's width, the pipeline's size and the cluster. Only the few instructions of the main
//! loop are compiled for each width and layout.

mod main_loop;
mod producer;
mod scaled;
mod store;

use ferrokern_simt::tma::TensorMap;
use ferrokern_simt::wgmma::Accumulator;
use ferrokern_simt::{Float, Shared, cluster, thread, warp, wgmma};
use main_loop::Consumer;
pub use main_loop::{WIDTH_STEP, takes_width};
pub use producer::{Axes, BoxLayout};
pub use store::{BUFFER_BYTES, PART_COLUMNS};

use super::epilogue::TileOrigin;
use super::{Epilogue, Schedule};
use crate::parts::divisor::Divisor;
use crate::parts::pipeline::{Pipeline, Registers, StageBarriers};

/// Rows of a tile for each consumer.
pub const CONSUMER_ROWS: u32 = 64;
/// Shared memory before the stages, for the barriers.
pub const BARRIER_BYTES: u32 = 1024;
/// The most stages that have barriers.
pub const MAX_STAGES: u32 = BARRIER_BYTES / size_of::<StageBarriers>() as u32;

/// One consumer has registers enough as it is.
type Budget = Registers<40, 232, 2>;

/// The consumers come first. Trading registers takes a whole warpgroup for the producers; else two warps do.
pub(super) const fn threads(consumers: u32) -> u32 {
    if consumers == 1 { wgmma::THREADS + 2 * warp::LANES } else { Budget::THREADS }
}

/// The kernels' parameters. Shared memory holds the barriers, the pipeline, then each warp's output buffers.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// For whole boxes, and for the one at the edge.
    pub a_maps: [TensorMap; 2],
    pub b_maps: [TensorMap; 2],
    /// Used only if `stores_boxes`.
    pub output_map: TensorMap,
    pub epilogue: Epilogue,
    /// A tile here is a whole cluster's.
    pub schedule: Schedule<u32>,
    pub a: BoxLayout,
    pub b: BoxLayout,
    pub stages: u32,
    pub stage_bytes: u32,
    /// Atoms of 128 bytes of K in a step.
    pub atoms: u32,
    /// Columns of a block's sums.
    pub width: u32,
    /// Output buffers of a warp: 1, 2 or 4.
    pub buffers: u32,
    /// Steps of its first tile that a block asks L2 for while the previous kernel runs.
    pub prefetched_steps: u32,
    pub stores_boxes: bool,
    /// The size of the batch's inner axis.
    pub inner_batches: Divisor<u32>,
}

/// A block's tile.
#[derive(Clone, Copy)]
struct Work {
    origin: TileOrigin,
    /// Of the operands, along the batch's outer axis.
    outer_batch: u32,
    first_step: u32,
    /// At least one, since TMA cannot address an empty matrix.
    steps: u32,
}

impl Params {
    /// Two blocks that share A lie side by side, and two that share B one above the other.
    fn cluster(&self) -> u32 {
        1 + self.a.multicast + self.b.multicast
    }

    /// Columns of the output in a block's tile.
    fn tile_columns(&self) -> u32 {
        self.width >> u32::from(self.epilogue.gated)
    }

    /// This block's tiles: at least one. Unless it `has_inner_axis`, the batch's is taken to be of size 1.
    fn own_work(&self, tile_rows: u32, has_inner_axis: bool) -> impl Iterator<Item = Work> {
        let shift = self.cluster() - 1;
        let mut next = thread::block() >> shift;
        core::iter::from_fn(move || {
            let item = next;
            next += thread::blocks() >> shift;
            (item < self.schedule.tiles.count).then(|| self.work(item, tile_rows, has_inner_axis))
        })
    }

    fn work(&self, item: u32, tile_rows: u32, has_inner_axis: bool) -> Work {
        let place = self.schedule.tiles.place(item);
        let own = |index: u32, paired: u32| (index << paired) + (cluster::rank() & paired);
        let row = own(place.row, self.b.multicast) * tile_rows;
        let column = own(place.column, self.a.multicast) * self.tile_columns();
        let (outer, inner) =
            if has_inner_axis { self.inner_batches.div_rem(place.batch) } else { (place.batch, 0) };
        let (outer_batch, first_step, steps) = self.schedule.split(outer);
        let batch = [outer as usize, inner as usize];
        let origin = TileOrigin { batch, row: row as usize, column: column as usize };
        Work { origin, outer_batch, first_step, steps }
    }

    /// Every warp calls this once, before it uses the pipeline.
    fn await_barrier_init(&self) {
        if self.cluster() > 1 { cluster::sync_relaxed() } else { thread::sync_roles() }
    }
}

/// Runs the producers, and in each other warp `$consume`, which also gets the pipeline, the warp's index and the rows
/// of a tile. As a function with a closure, it would be optimised in another order, and give other code.
///
/// The start of a short product is a good part of its time. So the consumers, who must wait for data anyway,
/// set up the pipeline while the producers work out their first boxes.
macro_rules! take_roles {
    ($params:ident, $consumers:ident, $consume:expr, $($argument:expr),+) => {
        let barriers = Shared::<StageBarriers>::base();
        let pipeline = Pipeline::<u8>::sized(barriers.bytes_on(BARRIER_BYTES), barriers, $params.stages, $params.stage_bytes);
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
    super::scaled::Params { plain, scaling }: &super::scaled::Params<Params>,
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
