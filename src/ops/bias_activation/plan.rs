use ferrokern_kernels::bias_activation::{BLOCK_PACKETS, NAIVE, NAIVE_FROM_F32, NAIVE_TO_F32, Params, TUNED};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_simt::Address;

use super::BiasActivation;
use crate::error::Argument;
use crate::ops::Launcher;
use crate::ops::axes::{Leading, optional, placed};
use crate::tensor::Layout;
use crate::{Activation, Float, Result, View};

type Placed<const R: usize> = (Address, [usize; R]);

/// The parameters for a kernel whose threads take `item` elements at a time.
fn params<T, const R: usize>(
    shape: [usize; R],
    tensors: [Placed<R>; 2],
    bias: Address,
    activation: Activation,
    item: usize,
) -> Params {
    let (leading, columns) = (Leading::new(&shape[..R - 1], tensors), shape[R - 1]);
    Params {
        input: leading.tensors[0],
        output: leading.tensors[1],
        bias,
        space: leading.space(),
        columns,
        items_per_row: Divisor::<usize>::new(columns.div_ceil(item)),
        activation: activation.on_device(),
        wide: leading.is_wide::<T>(columns, &[bias]),
    }
}

pub fn tuned<T: Float, const R: usize>(
    op: &BiasActivation<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let tensors = [op.input.or(Some(output)), Some(output)].map(placed);
    let params = params::<T, R>(output.shape(), tensors, optional(op.bias), op.activation, T::PER_PACKET);
    let chunks = (params.space.count * params.items_per_row.value()).div_ceil(BLOCK_PACKETS);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launcher.blocks::<T, _>(&TUNED, chunks), &params) }
}

/// One kernel adds the bias and another applies the activation.
pub fn naive<T: Float, const R: usize>(
    op: &BiasActivation<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let (shape, len) = (output.shape(), output.len());
    let [input, output] = [op.input.or(Some(output)), Some(output)].map(placed);
    let (sums, first, second) = if op.activation.commutes_with_rounding() {
        (output, &NAIVE, &NAIVE)
    } else {
        (packed(launcher.temporary(&shape)?, shape)?, &NAIVE_TO_F32, &NAIVE_FROM_F32)
    };
    let add = params::<T, R>(shape, [input, sums], optional(op.bias), Activation::Identity, 1);
    let activate = params::<T, R>(shape, [sums, output], Address::NULL, op.activation, 1);
    // SAFETY: the parameters describe the checked views, and a temporary of the same shape.
    unsafe {
        launcher.launch(launcher.threads::<T, _>(first, len), &add)?;
        launcher.launch(launcher.threads::<T, _>(second, len), &activate)
    }
}

fn packed<const R: usize>(address: Address, shape: [usize; R]) -> Result<Placed<R>> {
    Ok((address, Layout::packed::<f32>(Argument("launch_naive", "output"), shape)?.strides))
}
