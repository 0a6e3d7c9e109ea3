use ferrokern_kernels::bias_activation::{
    NAIVE, NAIVE_FROM_F32, NAIVE_TO_F32, PLAIN, PLAIN_PIECES, Params, RAGGED, RAGGED_PIECES,
};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::elementwise::PLAIN_ELEMENTS;
use ferrokern_simt::{Address, Kernel};

use super::BiasActivation;
use crate::error::Argument;
use crate::ops::Launcher;
use crate::ops::axes::{self, Placed, optional, placed};
use crate::ops::elementwise::{ElementwiseCall, PerThread};
use crate::tensor::Layout;
use crate::{Activation, Float, Result, View};

/// Has `kernel` do `op` to the tensors of `call`.
fn launch<T: Float, const R: usize>(
    op: &BiasActivation<T, R>,
    launcher: &mut Launcher,
    kernel: &Kernel<Params>,
    call: &ElementwiseCall<3>,
    per_thread: PerThread,
) -> Result<()> {
    let ([_, input, other], elementwise) =
        (call.tensors(), call.elementwise::<T>(per_thread, call.is_aligned::<T>()));
    let (bias, activation) = (optional(op.bias), op.activation.on_device());
    let bias_len = Divisor::<u32>::new(op.bias.map_or(1, |bias| bias.len()).min(PLAIN_ELEMENTS - 1) as u32);
    let vectorized_bias = bias.is_some() && axes::is_aligned::<T>(bias, [bias_len.value() as usize, 0, 0]);
    let params =
        Params { elementwise, input, other, bias, bias_len, vectorized_bias, activation, gated: op.gated };
    // SAFETY: the parameters describe the checked views, or a temporary of the same shape.
    unsafe { launcher.launch(per_thread.launch(launcher, kernel, T::KIND, &elementwise), &params) }
}

pub fn tuned<T: Float, const R: usize>(
    op: &BiasActivation<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let rows =
        ElementwiseCall::new(output.shape(), [Some(output), op.input.or(Some(output)), op.other].map(placed));
    let (joined, per_thread) = (rows.joined(), PerThread::Vectors(PLAIN_PIECES));
    if joined.elementwise::<T>(per_thread, joined.is_aligned::<T>()).plain {
        return launch(op, launcher, &PLAIN, &joined, per_thread);
    }
    // Only the plain kernel can repeat the bias.
    let call = if op.bias.is_none() { joined } else { rows };
    launch(op, launcher, &RAGGED, &call, PerThread::Vectors(RAGGED_PIECES))
}

/// One kernel adds the bias, and another does the rest.
pub fn naive<T: Float, const R: usize>(
    op: &BiasActivation<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let shape = output.shape();
    let [input, output, other] = [op.input.or(Some(output)), Some(output), op.other].map(placed);
    let (sums, first, second) = if op.activation.commutes_with_rounding() && op.other.is_none() {
        (output, &NAIVE, &NAIVE)
    } else {
        (packed(launcher.temporary(&shape)?, shape)?, &NAIVE_TO_F32, &NAIVE_FROM_F32)
    };
    let add = BiasActivation { activation: Activation::Identity, ..*op };
    let activate = BiasActivation { bias: None, ..*op };
    let steps =
        [(first, add, [sums, input, placed::<T, R>(None)]), (second, activate, [output, sums, other])];
    steps.into_iter().try_for_each(|(kernel, step, tensors)| {
        launch(&step, launcher, kernel, &ElementwiseCall::new(shape, tensors), PerThread::Element)
    })
}

fn packed<const R: usize>(address: Address, shape: [usize; R]) -> Result<Placed<R>> {
    Ok((address, Layout::packed::<f32>(Argument("launch_naive", "output"), shape)?.strides))
}
