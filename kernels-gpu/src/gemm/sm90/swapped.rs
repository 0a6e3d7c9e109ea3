//! The main loop of a 16-bit product whose rows do not divide well into tiles of 128.
//!
//! `wgmma` has 64 rows, but any multiple of 8 columns. So the weight is its A operand and the input its B, and a tile
//! is just as tall as its rows need. Each consumer takes 128 rows of the weight, and the halves of its accumulator
//! hold the transposed sums of 64 each: gates and their values, or else alternate groups of eight, so that a warp's are
//! neighbours.

use core::marker::PhantomData;

use ferrokern_simt::tma::{CachePolicy, ROW_BYTES, Tensor};
use ferrokern_simt::wgmma::{self, Descriptor};
use ferrokern_simt::{Half, thread, warp};

use super::consumer::{Consumer, MainLoop};
use super::gathering::Input;
use super::params::{CONSUMER_ROWS, Params};
use super::producer::{Absent, Loader, Strided};
use super::store::Output;
use super::{Driver, WideBudget};
use crate::gemm::epilogue::{Epilogue, Fusion, Matrix};
use crate::gemm::schedule::Work;
use crate::parts::pipeline::Pipeline;

/// The most rows of input in a grouped product's tile. Four stages of these fill shared memory.
pub const GROUPED_ROWS: u32 = 160;
/// The most in a dense product's, which fill the registers.
pub const MOST_DENSE_ROWS: u32 = 200;
/// The fewest in a dense product's. A shorter tile reads more of shared memory than one that is not swapped.
pub const LEAST_DENSE_ROWS: u32 = 72;
/// Rows of the weight in a tile.
pub const WIDTH: u32 = 4 * CONSUMER_ROWS;
/// A tile's height is a multiple of this.
pub const GRAIN: u32 = 8;
/// The rows in a box of each of A's maps. A tile takes as many of the first as fit, and at most three of the second.
pub const BOX_ROWS: [u32; 2] = [32, GRAIN];
const GROUPED_TILES: usize = (GROUPED_ROWS / GRAIN) as usize;
const DENSE_TILES: usize = (MOST_DENSE_ROWS / GRAIN) as usize;

/// With so many `TILES`, or fragments, in each half of the accumulator.
pub(in crate::gemm) struct Swapped<T, const TILES: usize>(PhantomData<T>);

pub(in crate::gemm) type Grouped<T, F> = Driver<Swapped<T, GROUPED_TILES>, F, 2, { 2 * GROUPED_TILES }, 1>;
type Dense<T> = Driver<Swapped<T, DENSE_TILES>, T, 2, { 2 * DENSE_TILES }, 1>;

impl<T: Half, const TILES: usize> MainLoop for Swapped<T, TILES> {
    type LoaderA = Absent<()>;
    type LoaderB = Strided<true>;

    fn consume<F: Fusion, const N: usize>(
        consumer: &mut Consumer<N>,
        (): &(),
        output: &mut Output<F>,
        work: Work,
    ) {
        let biases = output.prepare_transposed(work.origin);
        // A group's last tile takes as long as the others, so that they all find the weight in L2.
        let tiles = work.height.div_ceil(GRAIN);
        macro_rules! heights {
            ($($tiles:literal)+) => {
                match tiles {
                    $($tiles if const { $tiles < TILES && (F::IS_GROUPED || $tiles * GRAIN >= LEAST_DENSE_ROWS) } => {
                        main_loop::<T, N, TILES, $tiles>(consumer, work.steps)
                    })+
                    _ => main_loop::<T, N, TILES, TILES>(consumer, work.steps),
                }
            };
        }
        heights!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24);
        output.finish_transposed(consumer.accumulator.fragments(), biases, work.origin);
    }
}

/// Threads in a block.
pub const THREADS: u32 = WideBudget::THREADS;

/// The kernel of a dense product, whose epilogue has no addend and stores whole, aligned vectors of `T`.
pub(in crate::gemm) fn run<T: Half + Fusion<Output = T>>(params: &Params) {
    let (tiles, height) = (|| params.own_tiles(), u32::from(params.height));
    Dense::<T>::run_on::<Strided<false>, _>(params, (&(), &()), tiles, |consumer, output, work| {
        thread::await_inputs();
        // `wgmma` reads its accumulator, so the last rows' registers would otherwise stay live through the epilogue.
        for half in consumer.accumulator.fragments().as_chunks_mut::<DENSE_TILES>().0 {
            half[GROUPED_TILES..].fill([0.0; 4]);
        }
        consumer.accumulator.pin();
        let rows = params.epilogue.rows.min(work.origin.row + height as usize);
        let matrix = Matrix { vectorized: true, ..params.epilogue.output };
        let epilogue = Epilogue { rows, output: matrix, ..params.epilogue };
        output.under(&Params { epilogue, ..*params }, |output| {
            Swapped::<T, DENSE_TILES>::consume(consumer, &(), output, Work { height, ..work })
        });
    });
}

fn main_loop<T: Half, const N: usize, const TILES: usize, const HEIGHT: usize>(
    Consumer { params, pipeline, index, accumulator }: &mut Consumer<N>,
    mut steps: u32,
) {
    let [second_row, group_rows] = if params.epilogue.gated { [CONSUMER_ROWS, 8] } else { [8, 16] };
    let (mut previous, mut accumulate) = (pipeline.peek(), 0);
    loop {
        thread::keep_rolled();
        let slot = pipeline.wait();
        let own = slot.data.at(params.b.offset + *index * WIDTH / 2 * ROW_BYTES);
        let weight = Descriptor::new(own, 0).with_group_bytes(group_rows * ROW_BYTES);
        wgmma::fence();
        for k in 0..4 {
            let (weight, input) = (weight.bytes_on(32 * k), Descriptor::new(slot.data, 0).bytes_on(32 * k));
            let (later, adds) = (weight.bytes_on(second_row * ROW_BYTES), k > 0 || accumulate > 0);
            accumulator.multiply_part::<T, 0, HEIGHT, false, false>(weight, input, adds);
            accumulator.multiply_part::<T, TILES, HEIGHT, false, false>(later, input, adds);
        }
        wgmma::commit();
        // One group always stays in flight, so the tensor cores never wait for this warpgroup.
        wgmma::wait::<1>();
        previous.release_to_cluster(accumulate * params.cluster());
        // `opaque` keeps the compiler from peeling the first iteration.
        (previous, accumulate, steps) = (slot, thread::opaque(1), steps - 1);
        if steps == 0 {
            break;
        }
    }
    wgmma::wait::<0>();
    accumulator.pin();
    previous.release_to_cluster(params.cluster());
}

/// The loader of the input, whose rows lie in order. It loads only those of the tile, to a whole [`GRAIN`].
pub(super) struct Rows {
    tensors: [Tensor; 2],
    first: u32,
    count: u32,
}

impl Loader for Rows {
    type Source = Input;

    fn new(params: &Params, _: &Input, work: Work) -> Self {
        let (first, tensors) = (work.origin.row as u32, [0, 1].map(|map| params.a_maps[map].within(params)));
        Self { tensors, first, count: (work.end_row as u32 - first).next_multiple_of(GRAIN) }
    }

    fn prefetch(&self, _: &Params, _: u32) {
        if warp::elect() {
            self.tensors.into_iter().for_each(Tensor::prefetch_descriptor);
        }
    }

    fn load<const IS_THIN: bool>(&self, _: &Params, steps: u32, pipeline: &mut Pipeline<u8>) {
        for step in 0..steps {
            thread::keep_rolled();
            let ((stage, full), mut row) = (pipeline.acquire_part(self.count * ROW_BYTES, warp::elect), 0);
            while row < self.count {
                thread::keep_rolled();
                let (tensor, rows) = match row + BOX_ROWS[0] <= self.count {
                    true => (self.tensors[0], BOX_ROWS[0]),
                    false => (self.tensors[1], BOX_ROWS[1]),
                };
                if warp::elect() {
                    let origin = [step * (ROW_BYTES / 2), self.first + row, 0, 0];
                    tensor.load(stage.at(row * ROW_BYTES), origin, full, CachePolicy::Normal);
                }
                row += rows;
            }
        }
    }
}
