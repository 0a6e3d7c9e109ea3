//! The main loop for 16-bit products whose rows would leave much of a taller tile empty, such as a group's.
//!
//! `wgmma` has 64 rows, but any multiple of 8 columns. So the weight is its A operand and the input its B, and a tile
//! is just as tall as its rows need. Each consumer takes 128 rows of the weight, and the halves of its accumulator hold
//! the transposed sums of 64 each: gates and their values, or else alternate groups of eight, so that a warp's are
//! neighbours.

use core::marker::PhantomData;

use ferrokern_simt::tma::{CachePolicy, ROW_BYTES, Tensor};
use ferrokern_simt::wgmma::{self, Descriptor};
use ferrokern_simt::{Half, thread, warp};

use super::Driver;
use super::boxes::{Axes, BoxLayout};
use super::consumer::{Consumer, MainLoop};
use super::params::{CONSUMER_ROWS, Params};
use super::producer::{Absent, Loader, Strided};
use super::store::Output;
use crate::gemm::epilogue::Fusion;
use crate::gemm::schedule::Work;
use crate::parts::pipeline::Pipeline;

/// The most rows of input in a tile. Four stages of these fill shared memory.
pub const ROWS: u32 = 160;
/// Rows of the weight in a tile.
pub const WIDTH: u32 = 4 * CONSUMER_ROWS;
/// A tile's height is a multiple of this.
pub const GRAIN: u32 = 8;
/// The rows in a box of each of A's maps. A tile takes as many of the first as fit, and at most three of the second.
pub const BOX_ROWS: [u32; 2] = [32, GRAIN];
/// Fragments in half of the accumulator.
const TILES: usize = (ROWS / GRAIN) as usize;

pub(in crate::gemm) type Kernel<T, F = T> = Driver<Swapped<T>, F, 2, { 2 * TILES }, 1>;

pub(in crate::gemm) struct Swapped<T>(PhantomData<T>);

/// A dense product of one matrix, with no addend. Its tiles are as tall as [`Params::width`].
pub(in crate::gemm) fn run<T: Half>(params: &Params) {
    let fixed = |layout: BoxLayout| BoxLayout { axes: Axes::KMajor, multicast: 0, ..layout };
    let params = &Params { a: fixed(params.a), b: fixed(params.b), ..*params };
    let scheduler = || {
        params.schedule.walk(thread::block(), thread::blocks(), 0).map(|work| {
            let height = (params.epilogue.rows as u32 - work.origin.row as u32).min(params.width);
            Work { end_row: work.origin.row + height as usize, height, ..work }
        })
    };
    Kernel::<T>::run_on::<Rows<()>, _>(params, (&(), &()), scheduler, |consumer, output, work| {
        thread::await_inputs();
        Swapped::<T>::consume(consumer, &(), output, work)
    });
}

impl<T: Half> MainLoop for Swapped<T> {
    type LoaderA = Absent<()>;
    type LoaderB = Strided<true>;

    fn consume<F: Fusion, const N: usize>(
        consumer: &mut Consumer<N>,
        (): &(),
        output: &mut Output<F>,
        work: Work,
    ) {
        let biases = output.prepare_transposed(work.origin);
        let tiles = work.height.div_ceil(GRAIN);
        macro_rules! heights {
            ($($tiles:literal)+) => {
                match tiles {
                    $($tiles => main_loop::<T, N, $tiles>(consumer, work.steps),)+
                    _ => main_loop::<T, N, TILES>(consumer, work.steps),
                }
            };
        }
        heights!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19);
        output.finish_transposed(consumer.accumulator.fragments(), biases, work);
    }
}

fn main_loop<T: Half, const N: usize, const HEIGHT: usize>(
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
        previous.release_if(accumulate > 0);
        // `opaque` keeps the compiler from peeling the first iteration.
        (previous, accumulate, steps) = (slot, thread::opaque(1), steps - 1);
        if steps == 0 {
            break;
        }
    }
    wgmma::wait::<0>();
    accumulator.pin();
    previous.release();
}

/// The loader of the input, whose rows lie in order. It loads only those of the tile, to a whole [`GRAIN`].
pub(super) struct Rows<S> {
    tensors: [Tensor; 2],
    first: u32,
    count: u32,
    first_step: u32,
    source: PhantomData<S>,
}

impl<S> Loader for Rows<S> {
    type Source = S;

    fn new(params: &Params, _: &S, work: Work) -> Self {
        let (first, tensors) = (work.origin.row as u32, [0, 1].map(|map| params.a_maps[map].within(params)));
        Self {
            tensors,
            first,
            count: (work.end_row as u32 - first).next_multiple_of(GRAIN),
            first_step: work.first_step,
            source: PhantomData,
        }
    }

    fn prefetch(&self, _: &Params, step: u32) {
        if step == 0 && warp::elect() {
            self.tensors.into_iter().for_each(Tensor::prefetch_descriptor);
        }
    }

    fn load<const IS_THIN: bool>(&self, _: &Params, steps: u32, pipeline: &mut Pipeline<u8>) {
        thread::await_inputs();
        for step in self.first_step..self.first_step + steps {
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
