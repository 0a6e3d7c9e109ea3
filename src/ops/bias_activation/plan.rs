use ferrokern_kernels::bias_activation::{
    NAIVE, NAIVE_FROM_F32, NAIVE_TO_F32, PLAIN, PLAIN_PIECES, Params, RAGGED, RAGGED_PIECES,
};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::sweep::PLAIN_ELEMENTS;
use ferrokern_simt::{Address, Kernel};

use super::BiasActivation;
use crate::error::Argument;
use crate::ops::Launcher;
use crate::ops::axes::{self, Placed, optional, placed};
use crate::ops::sweep::{Pace, Swept};
use crate::tensor::Layout;
use crate::{Activation, Float, Result, View};

/// Has `kernel` do `op` to the tensors of `swept`.
fn launch<T: Float, const R: usize>(
    op: &BiasActivation<T, R>,
    launcher: &mut Launcher,
    kernel: &Kernel<Params>,
    swept: &Swept<3>,
    pace: Pace,
) -> Result<()> {
    let ([_, input, other], sweep) = (swept.tensors(), swept.sweep::<T>(pace, swept.is_aligned::<T>()));
    let (bias, activation) = (optional(op.bias), op.activation.on_device());
    let bias_len = Divisor::<u32>::new(op.bias.map_or(1, |bias| bias.len()).min(PLAIN_ELEMENTS - 1) as u32);
    let wide_bias = bias.is_some() && axes::is_aligned::<T>(bias, [bias_len.value() as usize, 0, 0]);
    let params = Params { sweep, input, other, bias, bias_len, wide_bias, activation, gated: op.gated };
    // SAFETY: the parameters describe the checked views, or a temporary of the same shape.
    unsafe { launcher.launch(pace.launch(launcher, kernel, T::KIND, &sweep), &params) }
}

pub fn tuned<T: Float, const R: usize>(
    op: &BiasActivation<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let rows = Swept::new(output.shape(), [Some(output), op.input.or(Some(output)), op.other].map(placed));
    let (joined, pace) = (rows.joined(), Pace::Packets(PLAIN_PIECES));
    if joined.sweep::<T>(pace, joined.is_aligned::<T>()).plain {
        return launch(op, launcher, &PLAIN, &joined, pace);
    }
    // Only a plain sweep can repeat the bias.
    let swept = if op.bias.is_none() { joined } else { rows };
    launch(op, launcher, &RAGGED, &swept, Pace::Packets(RAGGED_PIECES))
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
        launch(&step, launcher, kernel, &Swept::new(shape, tensors), Pace::Naive)
    })
}

fn packed<const R: usize>(address: Address, shape: [usize; R]) -> Result<Placed<R>> {
    Ok((address, Layout::packed::<f32>(Argument("launch_naive", "output"), shape)?.strides))
}
