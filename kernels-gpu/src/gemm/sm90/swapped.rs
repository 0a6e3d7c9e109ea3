//! The main loop of a 16-bit product whose rows do not divide well into tiles of 128.
//!
//! `wgmma` has 64 rows, but any multiple of 8 columns. So the weight is its A operand and the input its B, and a tile
//! is just as tall as its rows need. Each consumer takes 128 rows of the weight, and the halves of its accumulator
//! hold the transposed sums of 64 each: gates and their values, or else alternate groups of eight, so that a warp's are
//! neighbours. In a narrow tile, each of up to three consumers takes 64 rows, and so has only one half.

use core::marker::PhantomData;

use ferrokern_simt::tma::{CachePolicy, ROW_BYTES, Tensor};
use ferrokern_simt::wgmma::{self, Descriptor};
use ferrokern_simt::{Half, thread, warp};

use super::consumer::{Consumer, MainLoop};
use super::gathering::Input;
use super::params::{CONSUMER_ROWS, Params};
use super::producer::{Absent, Loader, Strided};
use super::store::Output;
use super::turns::{self, InTurns};
use super::{Axes, BoxLayout, Driver, TripleBudget, WidestBudget};
use crate::gemm::epilogue::{Epilogue, Fusion, Matrix};
use crate::gemm::schedule::Work;
use crate::parts::pipeline::Pipeline;

/// The most rows of input in a grouped product's tile. Four stages of these fill shared memory.
pub const GROUPED_ROWS: u32 = 160;
/// The most in a dense product's, which fill the registers.
pub const MOST_DENSE_ROWS: u32 = 200;
/// The fewest in a dense product's. A shorter tile's step would end sooner than its producers can start the next.
pub const LEAST_DENSE_ROWS: u32 = 56;
/// Rows of the weight in a tile.
pub const WIDTH: u32 = 4 * CONSUMER_ROWS;
/// The same in the narrow tiles, which have no gate.
pub const NARROW_WIDTHS: [u32; 3] = [CONSUMER_ROWS, 2 * CONSUMER_ROWS, 3 * CONSUMER_ROWS];
/// A tile's height is a multiple of this.
pub const GRAIN: u32 = 8;
/// The rows in a box of each of A's maps. A tile takes as many of the first as fit, and at most three of the second.
pub const BOX_ROWS: [u32; 2] = [32, GRAIN];
const GROUPED_TILES: usize = (GROUPED_ROWS / GRAIN) as usize;
const DENSE_TILES: usize = (MOST_DENSE_ROWS / GRAIN) as usize;

/// With so many `TILES`, or fragments, in each of the accumulator's one or two `HALVES`. `B` loads the weight.
pub(in crate::gemm) struct Swapped<T, B, const TILES: usize, const HALVES: usize>(PhantomData<(T, B)>);

pub(in crate::gemm) type Grouped<T, F> =
    Driver<Swapped<T, Strided<true>, GROUPED_TILES, 2>, F, 2, { 2 * GROUPED_TILES }, 1>;
type Dense<T, const HALVES: usize> = Swapped<T, InTurns<true>, DENSE_TILES, HALVES>;

impl<T: Half, B: Loader<Source = ()>, const TILES: usize, const HALVES: usize> MainLoop
    for Swapped<T, B, TILES, HALVES>
{
    type LoaderA = Absent<()>;
    type LoaderB = B;

    fn consumers(params: &Params) -> Option<u32> {
        (HALVES == 1).then_some(params.width / CONSUMER_ROWS)
    }

    fn consume<F: Fusion, const N: usize>(
        consumer: &mut Consumer<N>,
        (): &(),
        output: &mut Output<F>,
        work: Work,
    ) {
        let biases = output.prepare_transposed::<HALVES>(work.origin);
        // A group's last tile takes as long as the others, so that they all find the weight in L2.
        let tiles = work.height.div_ceil(GRAIN);
        macro_rules! heights {
            ($($tiles:literal)+) => {
                match tiles {
                    $($tiles if const { $tiles < TILES && (F::IS_GROUPED || $tiles * GRAIN >= LEAST_DENSE_ROWS) } => {
                        main_loop::<T, F, N, TILES, HALVES, $tiles>(consumer, work.steps)
                    })+
                    _ => main_loop::<T, F, N, TILES, HALVES, TILES>(consumer, work.steps),
                }
            };
        }
        heights!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24);
        output.finish_transposed(consumer.accumulator.fragments(), biases, work.origin);
    }
}

/// Threads in a block.
pub const THREADS: u32 = WidestBudget::THREADS;
/// The same with narrow tiles.
pub const NARROW_THREADS: u32 = TripleBudget::THREADS;

/// The kernel of a dense product. Its epilogue has no addend, and stores whole, aligned vectors of `T`, or else a
/// split's sums.
pub(in crate::gemm) fn run<T: Half + Fusion<Output = T>>(params: &Params) {
    run_dense::<T, 2, 2, { 2 * DENSE_TILES }>(params);
}

/// The same with narrow tiles.
pub(in crate::gemm) fn run_narrow<T: Half + Fusion<Output = T>>(params: &Params) {
    let b = BoxLayout { paired: 0, boxes: 1, ..params.b };
    let epilogue = Epilogue { gated: false, ..params.epilogue };
    run_dense::<T, 3, 1, DENSE_TILES>(&Params { b, epilogue, ..*params });
}

fn run_dense<T: Half + Fusion<Output = T>, const CONSUMERS: u32, const HALVES: usize, const N: usize>(
    params: &Params,
) {
    // With these as constants, the producers start in fewer instructions.
    let [a, b] = [params.a, params.b].map(|layout| BoxLayout { axes: Axes::KMajor, box_atoms: 1, ..layout });
    let a = BoxLayout { paired: 0, boxes: 1, ..a };
    let (params, height) = (&Params { a, b, ..*params }, u32::from(params.height));
    let consume = |consumer: &mut Consumer<N>, output: &mut Output<T>, work: Work| {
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
            if params.buffers == 0 {
                output.move_into_weight::<HALVES>();
            }
            Dense::<T, HALVES>::consume(consumer, &(), output, Work { height, ..work })
        });
    };
    Driver::<Dense<T, HALVES>, T, CONSUMERS, N, 1>::run_on::<InTurns<false>, _>(
        params,
        (&(), &()),
        || turns::own_tiles(params),
        consume,
    );
}

fn main_loop<
    T: Half,
    F: Fusion,
    const N: usize,
    const TILES: usize,
    const HALVES: usize,
    const HEIGHT: usize,
>(
    Consumer { params, pipeline, index, accumulator }: &mut Consumer<N>,
    mut steps: u32,
) {
    let [second_row, group_rows] =
        if params.epilogue.gated || HALVES == 1 { [CONSUMER_ROWS, 8] } else { [8, 16] };
    let (mut previous, mut accumulate) = (pipeline.peek(), 0);
    // The largest dense tiles have the fewest stages. They gain 1% if a consumer releases its stage as soon as it is
    // done, while another keeps the tensor cores busy.
    let always_early = !F::IS_GROUPED && HALVES == 2;
    let releases_early = always_early || HALVES == 1 && params.width == NARROW_WIDTHS[2];
    let late_blocks = if releases_early { 0 } else { params.cluster() };
    loop {
        thread::keep_rolled();
        let slot = pipeline.wait();
        let own = slot.data.at(params.b.offset + *index * HALVES as u32 * CONSUMER_ROWS * ROW_BYTES);
        let weight = Descriptor::new(own, 0).with_group_bytes(group_rows * ROW_BYTES);
        wgmma::fence();
        for k in 0..4 {
            let (weight, input) = (weight.bytes_on(32 * k), Descriptor::new(slot.data, 0).bytes_on(32 * k));
            let (later, adds) = (weight.bytes_on(second_row * ROW_BYTES), k > 0 || accumulate > 0);
            accumulator.multiply_part::<T, 0, HEIGHT, false, false>(weight, input, adds);
            if const { HALVES == 2 } {
                accumulator.multiply_part::<T, TILES, HEIGHT, false, false>(later, input, adds);
            }
        }
        wgmma::commit();
        if !always_early {
            wgmma::wait::<1>();
            previous.release_to_cluster(accumulate * late_blocks);
        }
        if releases_early {
            wgmma::wait::<0>();
            slot.release_to_cluster(params.cluster());
        }
        // `opaque` keeps the compiler from peeling the first iteration.
        (previous, accumulate, steps) = (slot, thread::opaque(1), steps - 1);
        if steps == 0 {
            break;
        }
    }
    wgmma::wait::<0>();
    accumulator.pin();
    previous.release_to_cluster(late_blocks);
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
