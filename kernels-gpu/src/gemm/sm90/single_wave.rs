//! The kernel for a product with a block for each tile, so that no other tile hides a block's start and end.
//!
//! Those are chains of dependent instructions, of some five cycles each. So this kernel takes only the usual case, which
//! needs few: one matrix, K-major operands of 16 bits, one atom in a stage, no gate, and an output that TMA stores.
//! On an H100 that saves 0.5 µs.

use core::iter;
use core::marker::PhantomData;

use ferrokern_simt::thread::NamedBarrier;
use ferrokern_simt::tma::{CachePolicy, ROW_BYTES, Tensor};
use ferrokern_simt::wgmma::{self, Accumulator};
use ferrokern_simt::{Half, cluster, thread, warp};

use super::consumer::{Consumer, MainLoop};
use super::params::{CONSUMER_ROWS, Params};
use super::producer::Loader;
use super::store::Output;
use super::{Axes, BoxLayout, PART_COLUMNS, Rows128, WideBudget};
use crate::gemm::epilogue::{Epilogue, Fusion, Matrix};
use crate::gemm::schedule::Work;
use crate::parts::pipeline::Pipeline;

/// Threads in a block.
pub const THREADS: u32 = WideBudget::THREADS;
/// The stages that it needs: one as the buffer of each part of the widest tile. That is a power of two, as buffers are.
pub const LEAST_STAGES: u32 = 256 / PART_COLUMNS;

/// All blocks store at once, which L2 limits. So the second consumer holds back its last steps until the first has
/// started all of its own, and the first then stores while the second multiplies. The widest tile gains 0.6 µs.
/// With one step more, the first would wait for a stage that the second still holds.
const LAG_STEPS: u32 = LEAST_STAGES - 1;
/// Numbers 1 and 2 are each consumer's own.
const FIRST_HAS_ENDED: NamedBarrier = NamedBarrier { id: 3, threads: 2 * wgmma::THREADS };

pub(in crate::gemm) fn run<T: Half + Fusion<Output = T>>(params: &Params) {
    let [a, b] = [params.a, params.b].map(|layout| BoxLayout { axes: Axes::KMajor, ..layout });
    let output = Matrix { is_f32: false, ..params.epilogue.output };
    let epilogue = Epilogue { gated: false, output, ..params.epilogue };
    let a = BoxLayout { offset: 0, ..a };
    let params = &Params { a, b, atoms: 1, buffers: LEAST_STAGES, stores_boxes: true, epilogue, ..*params };
    let tile = || params.schedule.work_in_matrix(thread::block() >> (params.cluster() - 1), cluster::rank());
    let consume = |consumer: &mut Consumer<_>, output: &mut Output<T>| {
        let work = tile();
        OneTile::<T>::consume(consumer, &(), output, Work { origin: work.origin.narrowed(), ..work })
    };
    Rows128::<OneTile<T>, T>::run_roles::<OneBox<false>, _>(
        params,
        (&(), &()),
        || iter::once(tile()),
        consume,
    );
}

struct OneTile<T>(PhantomData<T>);

impl<T: Half> MainLoop for OneTile<T> {
    type LoaderA = OneBox<false>;
    type LoaderB = OneBox<true>;

    fn consume<F: Fusion, const N: usize>(
        consumer: &mut Consumer<N>,
        (): &(),
        output: &mut Output<F>,
        work: Work,
    ) {
        let (params, mut loaded) = (consumer.params, Default::default());
        let origin = params.warp_origin::<F>(work.origin);
        output.move_into_stages();
        // If there is nothing to load, the main loop is ready by the time that the previous kernel ends.
        if params.epilogue.bias.is_some() || params.epilogue.has_addends {
            thread::await_previous_kernel();
            loaded = output.prepare::<N>(origin);
        }
        consumer.accumulator = Accumulator::unset();
        multiply::<T, N>(consumer, work);
        thread::await_inputs();
        output.finish(consumer.accumulator.fragments(), loaded, origin);
    }
}

fn multiply<T: Half, const N: usize>(consumer: &mut Consumer<N>, work @ Work { steps, .. }: Work) {
    let (params, index, mut left) = (consumer.params, consumer.index, steps);
    let both_multiply = work.origin.row + (CONSUMER_ROWS as usize) < params.epilogue.rows;
    let left_at_barrier = if both_multiply && steps > LAG_STEPS { index * LAG_STEPS } else { u32::MAX };
    let lag = || {
        left -= 1;
        if left == left_at_barrier {
            if index == 0 { FIRST_HAS_ENDED.arrive() } else { FIRST_HAS_ENDED.sync() }
        }
    };
    macro_rules! widths {
        ($($tiles:literal)+) => {
            match params.width / 8 {
                _ if !consumer.has_rows(work) => consumer.skip(steps),
                $($tiles => consumer.main_loop::<T, $tiles, false, false>(steps, [0; 2], lag),)+
                _ => consumer.main_loop::<T, N, false, false>(steps, [0; 2], lag),
            }
        };
    }
    widths!(2 4 6 8 10 12 14 16 18 20 22 24 26 28 30);
}

/// The loader of an operand of which a block loads one box in each step.
struct OneBox<const IS_B: bool> {
    tensor: Tensor,
    /// The box's first row, and its place in a stage.
    row: u32,
    offset: u32,
    is_inside: bool,
    /// The operand's bytes in a stage, including those that the other block multicasts.
    bytes: u32,
}

impl<const IS_B: bool> OneBox<IS_B> {
    fn origin(&self, step: u32) -> [u32; 4] {
        [step * (ROW_BYTES / 2), self.row, 0, 0]
    }
}

impl<const IS_B: bool> Loader for OneBox<IS_B> {
    type Source = ();

    fn new(params: &Params, (): &(), work: Work) -> Self {
        let (layout, maps) = if IS_B { (&params.b, &params.b_maps) } else { (&params.a, &params.a_maps) };
        let first = if IS_B { work.origin.column } else { work.origin.row } as u32;
        let rows = layout.rows.saturating_sub(first).min(layout.box_rows << layout.multicast);
        let skipped = (cluster::rank() & layout.multicast) * layout.box_rows;
        let is_partial = rows < skipped + layout.box_rows;
        Self {
            tensor: maps[0].within(params).nth(is_partial.into()),
            row: first + skipped,
            offset: layout.offset + skipped * ROW_BYTES,
            is_inside: skipped < rows,
            bytes: rows * ROW_BYTES,
        }
    }

    fn prefetch(&self, _: &Params, step: u32) {
        if self.is_inside && warp::elect() {
            self.tensor.prefetch(self.origin(step));
        }
    }

    fn load<const IS_THIN: bool>(&self, params: &Params, steps: u32, pipeline: &mut Pipeline<u8>) {
        let (layout, is_settled) = (if IS_B { &params.b } else { &params.a }, IS_B && params.has_settled_b);
        let policy = if IS_B { layout.policy() } else { CachePolicy::Normal };
        if !is_settled {
            thread::await_previous_kernel();
        }
        thread::admit_next_kernel();
        for step in 0..steps {
            thread::keep_rolled();
            let (stage, full) = pipeline.acquire_part(self.bytes, warp::elect);
            let (target, origin) = (stage.at(self.offset), self.origin(step));
            if self.is_inside && warp::elect() {
                thread::ahead_of_inputs_if(is_settled, || match layout.multicast {
                    1 => self.tensor.multicast(target, origin, full, 0b11, policy),
                    _ => self.tensor.load(target, origin, full, policy),
                });
            }
        }
    }
}
