//! The ops. A call goes one way: check the arguments, plan the kernels, launch them.
//!
//! Whatever is `pub` here is exported at the root of the crate.

mod activation;
mod adjust;
mod attention;
mod axes;
mod bias_activation;
mod calibration;
mod cast;
mod conv;
mod drafts;
mod elementwise;
mod embedding;
mod experts;
pub(crate) mod gemm;
mod group_norm;
mod image;
mod launcher;
mod norm;
mod pages;
mod plan;
mod pool;
mod pool2d;
mod preprocess;
mod quantize;
mod resize;
mod rope;
mod row_op;
mod sample;
mod segments;
mod slow_path;
mod softmax;
mod top_k;
pub(crate) mod trace;
mod transpose;

pub use activation::Activation;
pub use adjust::AdjustLogits;
pub use attention::{Attention, MergeAttention, WorkList};
pub use bias_activation::{BiasActivation, GatedActivation, QuantizedGatedActivation};
pub use calibration::{Calibration, Observe};
pub use cast::Cast;
pub use conv::{Conv2d, Filters, StoredFilters};
pub use drafts::VerifyDrafts;
pub use embedding::Embedding;
pub use experts::{MixtureOfExperts, Route};
pub use gemm::{
    ExpertWeights, GgufType, GroupedLinear, Linear, MatMul, QuantizedExperts, QuantizedLinear,
    QuantizedWeight, StoredScales, StoredWeight, WeightOnlyLinear,
};
pub use group_norm::GroupNorm;
use launcher::Launcher;
pub use norm::{LayerNorm, QuantizedNorm, RmsNorm};
pub use pages::CopyPages;
pub use plan::{Plan, PlannedLaunch};
pub use pool::MeanPool;
pub use pool2d::Pool2d;
pub use preprocess::{PixelFormat, Preprocess};
pub use quantize::{Dequantize, Quantize};
pub use resize::Resize;
pub use rope::{CacheAppend, Rope, RopeFrequencies, Yarn};
pub use sample::Sample;
pub use softmax::Softmax;
pub use top_k::TopK;
pub use transpose::{Permute, Transpose};

use crate::device::{Operand, Operands, Role};
use crate::error::Argument;
use crate::{Device, Element, Reference, Result, Stream, View, ViewMut};

/// What every op can do, given an output of `R` axes of `T`. It cannot be implemented outside this crate, and
/// the items of its private supertrait are no part of the API.
///
/// Inputs and outputs may have any size, zero included, any offset, and any strides on their leading axes.
/// The same call gives the same bits every time. An argument that an op does not take is an
/// [`Error`](crate::Error), returned before anything is written.
pub trait Op<T: Element, const R: usize>: sealed::Steps<T, R> {
    /// Queues the op on `stream`. Once its kernel is loaded, this does not wait for the device, and allocates
    /// only to keep track of [bad entries](crate::Error::Index) in unusual cases.
    fn launch<'a>(&self, stream: &Stream, output: impl Into<ViewMut<'a, T, R>>) -> Result<()> {
        run(self, stream, output.into(), &[], tuned)
    }

    /// Queues the obvious, unfused and untiled kernels in place of the tuned one, as a baseline.
    /// They allocate what they need.
    fn launch_naive<'a>(&self, stream: &Stream, output: impl Into<ViewMut<'a, T, R>>) -> Result<()> {
        run(self, stream, output.into(), &[], Self::naive)
    }

    /// The kernels that [`launch`](Self::launch) would queue for this output.
    fn plan<'a>(&self, output: impl Into<View<'a, T, R>>) -> Result<Plan> {
        let output = output.into();
        let operands = checked_operands(self, output.device(), output)?;
        let mut launcher = Launcher::planning(Self::NAME, output.device(), operands);
        if output.len() > 0 {
            tuned(self, &mut launcher, output)?;
        }
        Ok(launcher.into_plan())
    }

    /// Downloads the inputs, and returns what the op should make of them, computed in `f64` on the CPU.
    ///
    /// An op that works in place reads `output` too, so take the reference before the launch.
    fn reference<'a>(&self, stream: &Stream, output: impl Into<View<'a, T, R>>) -> Result<Reference> {
        let output = output.into();
        checked_operands(self, stream.device(), output)?;
        self.specify(stream, output)
    }
}

mod sealed {
    use super::{Launcher, Operand, Operands, Reference, Result, Role, Stream, View};

    /// The parts of an op. All but `check` get arguments that have passed it.
    #[doc(hidden)]
    pub trait Steps<T, const R: usize> {
        const NAME: &'static str;

        fn inputs(&self) -> Operands<'_>;
        /// Whether the output's earlier contents are read, or remain in part.
        fn updates_output(&self) -> bool {
            false
        }
        fn output<'a>(&self, output: Operand<'a>) -> Operand<'a> {
            output.written(if self.updates_output() { Role::Updated } else { Role::Output })
        }
        fn check(&self, output: View<T, R>) -> Result<()>;
        /// The output is not empty.
        fn tuned(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()>;
        /// The output is not empty.
        fn naive(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()>;
        fn specify(&self, stream: &Stream, output: View<T, R>) -> Result<Reference>;
    }
}

fn checked_operands<'a, O: Op<T, R> + ?Sized, T: Element, const R: usize>(
    op: &'a O,
    device: &Device,
    output: View<'a, T, R>,
) -> Result<Operands<'a>> {
    op.check(output)?;
    let mut operands = op.inputs();
    operands.push(op.output(output.operand("output")));
    for operand in &operands {
        device.require_owns(Argument(O::NAME, operand.name), operand.allocation.device())?;
    }
    Ok(operands)
}

fn tuned<O: Op<T, R> + ?Sized, T: Element, const R: usize>(
    op: &O,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    launcher.tuned(|launcher| op.tuned(launcher, output))
}

/// `others` are operands besides the op's own, and must fit beside them.
fn run<O: Op<T, R> + ?Sized, T: Element, const R: usize>(
    op: &O,
    stream: &Stream,
    output: ViewMut<T, R>,
    others: &[Operand],
    kernels: impl FnOnce(&O, &mut Launcher, View<T, R>) -> Result<()>,
) -> Result<()> {
    #[cfg(feature = "nvtx")]
    let _range = trace::Range::open(O::NAME);
    let output = output.as_view();
    let mut operands = checked_operands(op, stream.device(), output)?;
    operands.extend(others.iter().copied());
    for operand in &operands {
        stream.require_usable(Argument(O::NAME, operand.name), operand.allocation)?;
    }
    let mut launcher = Launcher::queueing(O::NAME, stream, operands);
    if output.len() > 0 {
        kernels(op, &mut launcher, output)?;
    }
    launcher.log_plan();
    Ok(())
}
