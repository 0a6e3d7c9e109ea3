//! The main loop for a [regular](Weight::is_regular) quantized weight, which two consumers decode in registers.
//!
//! The weight is `wgmma`'s A operand, as [`transposed`](super::transposed) describes. It has no producer: each warp
//! streams its own 16 rows, and the stages hold only the input.

use core::marker::PhantomData;

use ferrokern_simt::wgmma::{self, Accumulator, Descriptor};
use ferrokern_simt::{Half, Shared, thread, warp};

use super::consumer::{Consumer, MainLoop};
use super::params::{BARRIER_BYTES, Params};
use super::producer::{Absent, Strided};
use super::store::Output;
use super::{Driver, transposed};
use crate::gemm::epilogue::Fusion;
use crate::gemm::schedule::Work;
use crate::parts::weight::Weight;
use crate::parts::weight::pipeline::{self, STEP_UNITS, WeightPipeline};
use crate::parts::weight::rows::Rows;

/// Swizzle atoms of the input in a step. Each covers two units of K.
pub const ATOMS: usize = STEP_UNITS as usize / 2;
/// The shared memory of all the warps' pipelines, which follow the stages.
pub const PIPELINES_BYTES: u32 = transposed::COLUMNS / 16 * pipeline::BYTES;

/// The kernels' parameters. Longer ones slow every launch, so the other kernels do without the weight.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct DecodingParams {
    pub params: Params,
    pub weight: Weight,
}

/// Tiles of 8 × `TILES` rows.
pub(in crate::gemm) type Kernel<T, const TILES: usize> = Driver<Decoding<T>, T, 2, TILES, 1>;

pub(in crate::gemm) fn run<T: Half + Fusion, const TILES: usize>(params: &DecodingParams) {
    Kernel::<T, TILES>::run_with(&params.params, &params.weight);
}

/// For an input of type `T`.
pub struct Decoding<T>(PhantomData<T>);

impl<T: Half> MainLoop for Decoding<T> {
    type LoaderA = Strided<false>;
    type LoaderB = Absent<Weight>;

    fn consume<F: Fusion, const TILES: usize>(
        consumer: &mut Consumer<TILES>,
        weight: &Weight,
        _: &mut Output<F>,
        work: Work,
    ) {
        let (epilogue, warp) = (&consumer.params.epilogue, warp::index());
        let ((_, first), (is_value, own)) = (
            transposed::weight_row(epilogue, warp, 0),
            transposed::weight_row(epilogue, 0, warp::lane() / 4 * 2),
        );
        let offset = own + if is_value { epilogue.columns as u32 } else { 0 };
        let first = (work.origin.column as u32 + first).min(weight.rows() as u32 - 1);
        Rows::specialize(weight, weight.part_of(first as usize), offset, |rows| {
            main_loop::<T, TILES>(consumer, rows, work)
        });
        transposed::finish::<F, TILES>(consumer, work.origin);
    }
}

/// Each unit is decoded while the previous one's `wgmma`s run.
#[inline(always)]
fn main_loop<T: Half, const TILES: usize>(consumer: &mut Consumer<TILES>, rows: Rows, work: Work) {
    let Consumer { params, pipeline, accumulator, .. } = consumer;
    let [mut unit, end] = [work.first_step, work.first_step + work.steps].map(|step| step * STEP_UNITS);
    let offset = BARRIER_BYTES + params.stages * params.stage_bytes + warp::index() * pipeline::BYTES;
    let mut weights =
        thread::ahead_of_inputs(|| WeightPipeline::start(rows, Shared::base().at(offset), [unit, end]));
    thread::await_inputs();
    let atom_bytes = params.a.atom_bytes(work.origin.row as u32);
    let mut acc = Accumulator::<TILES>::ZERO;
    acc.pin();
    let mut step = weights.read::<T>();
    while unit < end {
        thread::keep_rolled();
        let slot = pipeline.wait();
        let first = Descriptor::new(slot.data, 0);
        for index in 0..STEP_UNITS {
            let operands = step.decode::<T>(index as usize).map(|operand| operand.map(thread::opaque));
            wgmma::fence();
            for k in 0..2 {
                let input = first.bytes_on(index / 2 * atom_bytes).bytes_on(index % 2 * 64 + 32 * k as u32);
                acc.multiply_registers::<T, false>(operands[k], input, true);
            }
        }
        wgmma::commit();
        unit += STEP_UNITS;
        step = weights.read::<T>();
        // If operands were in flight from one step to the next, ptxas would keep each encoding's registers for good.
        wgmma::wait::<0>();
        slot.release();
    }
    *accumulator.fragments() = *acc.fragments();
}
