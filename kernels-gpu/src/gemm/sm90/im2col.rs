//! Hopper's convolution. A step is 128 bytes of the channels under one tap, which TMA loads in its im2col mode. It
//! fills the padding with zeros, and the end of a tap's last step too, in both operands.

use core::cell::Cell;
use core::marker::PhantomData;

use ferrokern_simt::tma::{ROW_BYTES, Tensor};
use ferrokern_simt::{Float, thread, warp};

use super::boxes::{Axes, BoxLayout};
use super::consumer::{Consumer, MainLoop};
use super::params::Params;
use super::producer::{Absent, Loader};
use super::store::Output;
use super::{Driver, Plain};
use crate::gemm::convolution::Patches;
use crate::gemm::epilogue::{Convolving, Epilogue, Fusion};
use crate::gemm::schedule::Work;
use crate::parts::pipeline::Pipeline;

pub(in crate::gemm) type Rows128<E, F> = super::Rows128<Convolution<E>, Convolving<F>>;
pub(in crate::gemm) type Rows64<E, F> = super::Rows64<Convolution<E>, Convolving<F>>;

/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct ConvolutionParams {
    /// Each operand has one box in a stage, from its first map. B's axes are the channels, the filters and the taps.
    pub params: Params,
    pub patches: Patches,
}

/// The plain main loop, fed by [`Taps`].
pub(in crate::gemm) struct Convolution<E>(PhantomData<E>);

impl<E: Float> MainLoop for Convolution<E> {
    type LoaderA = Absent<()>;
    type LoaderB = Taps<true>;

    fn consume<F: Fusion, const N: usize>(
        consumer: &mut Consumer<N>,
        _: &Patches,
        output: &mut Output<F>,
        work: Work,
    ) {
        Plain::<E>::consume(consumer, &(), output, work)
    }
}

impl<E: Float, F: Fusion, const CONSUMERS: u32, const TILES: usize, const BLOCKS: u32>
    Driver<Convolution<E>, F, CONSUMERS, TILES, BLOCKS>
{
    pub(in crate::gemm) fn convolve(ConvolutionParams { params, patches }: &ConvolutionParams) {
        // With these as constants, the kernel has one main loop for each width.
        let fixed = |layout: BoxLayout| BoxLayout { axes: Axes::KMajor, multicast: 0, ..layout };
        let epilogue = Epilogue { gated: false, has_i32_sums: size_of::<E>() == 1, ..params.epilogue };
        let params = &Params {
            a: fixed(params.a),
            b: fixed(params.b),
            atoms: 1,
            prefetched_steps: 0,
            next_weight: Default::default(),
            epilogue,
            ..*params
        };
        let scheduler = || params.schedule.walk(thread::block(), thread::blocks(), 0);
        // Memory limits the short tiles of 16-bit layers, and looking ahead would cost them their uniform registers.
        if const { !F::IS_SCALED } {
            return Self::run_on::<Taps<false>, _>(
                params,
                (patches, patches),
                scheduler,
                |consumer, output, work| Convolution::<E>::consume(consumer, patches, output, work),
            );
        }
        // A short main loop would not cover the latency of its tile's residual, so the consumers look one tile ahead.
        let ahead = Cell::new((thread::block(), params.schedule.work(thread::block(), 0)));
        Self::run_on::<Taps<false>, _>(params, (patches, patches), scheduler, |consumer, output, _| {
            let (item, work) = ahead.get();
            let (item, next) = (item + thread::blocks(), params.schedule.work(item + thread::blocks(), 0));
            ahead.set((item, next));
            if item < params.schedule.tiles.count {
                output.prefetch_residual(next.origin.moved(16 * warp::index(), 0));
            }
            Convolution::<E>::consume(
                consumer,
                patches,
                output,
                Work { origin: work.origin.narrowed(), ..work },
            )
        });
    }
}

/// The loader of the input, or of the filters.
pub(in crate::gemm) struct Taps<const IS_B: bool> {
    tensor: Tensor,
    patches: Patches,
    /// The first box's place along all axes but that of the channels.
    origin: [u32; 3],
    first_step: u32,
}

impl<const IS_B: bool> Loader for Taps<IS_B> {
    type Source = Patches;

    fn new(params: &Params, patches: &Patches, work: Work) -> Self {
        let (image, [row, column]) = patches.window(work.origin.row as u32);
        let (tensor, origin) = match IS_B {
            true => (params.b_maps[0].within(params), [work.origin.column as u32, 0, 0]),
            false => (params.a_maps[0].within(params), [column, row, image]),
        };
        Self { tensor, patches: *patches, origin, first_step: work.first_step }
    }

    fn prefetch(&self, _: &Params, _: u32) {
        if warp::elect() {
            self.tensor.prefetch_descriptor();
        }
    }

    fn load<const IS_THIN: bool>(&self, params: &Params, steps: u32, pipeline: &mut Pipeline<u8>) {
        let (layout, [x, y, z]) = (if IS_B { &params.b } else { &params.a }, self.origin);
        let is_settled = IS_B && params.has_settled_b;
        if !is_settled {
            thread::await_inputs();
        }
        for step in self.first_step..self.first_step + steps {
            thread::keep_rolled();
            let ((tap, part), [down, across]) =
                (self.patches.tap_length.div_rem(step), self.patches.shift(step));
            let (stage, full) = pipeline.acquire_part(layout.box_rows * ROW_BYTES, warp::elect);
            let (target, channel) = (stage.at(layout.offset), part * layout.step_k);
            if warp::elect() {
                match IS_B {
                    true => thread::ahead_of_inputs_if(is_settled, || {
                        self.tensor.load(target, [channel, x, tap, 0], full, layout.policy())
                    }),
                    false => self.tensor.load_im2col(
                        target,
                        [channel, x, y, z],
                        [across as u16, down as u16],
                        full,
                    ),
                }
            }
        }
    }
}
