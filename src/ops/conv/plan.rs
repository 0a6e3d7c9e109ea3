//! Chooses among the depthwise kernel, the implicit GEMM and the direct kernel.

use ferrokern_kernels::conv::{I8_NAIVE, NAIVE, Params};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::image::Items;

use super::{Conv2d, depthwise};
use crate::error::Argument;
use crate::ops::gemm::convolution::Implicit;
use crate::ops::image::{self, image};
use crate::ops::{Launcher, axes, slow_path};
use crate::{Element, Float, Result, View};

pub fn params<T: Float, E: Element, O: Element>(op: &Conv2d<T, E, O>, output: View<O, 4>) -> Params {
    let (options, [filters, .., group_channels]) = (&op.options, op.filters.shape());
    Params {
        input: image(op.input),
        filters: image(op.filters),
        output: image(output),
        residual: options.residual.map(image).or(options.i8_residual.map(image)).unwrap_or_default(),
        bias: axes::optional(options.bias),
        scales: options.filter_scales.map(axes::scales).unwrap_or_default(),
        geometry: options.sliding.geometry(image::size(op.input)),
        items: Items::new(output.shape()),
        group_channels,
        group_filters: Divisor::<usize>::new(filters / options.groups),
        input_scale: options.input_scale,
        residual_scale: options.residual_scale,
        output_factor: if size_of::<O>() == 1 { options.output_scale.recip() } else { 0.0 },
        activation: options.activation.on_device(),
        is_residual_early: options.is_residual_early,
        is_residual_i8: options.i8_residual.is_some(),
    }
}

pub fn tuned<T: Float, E: Element, O: Element>(
    op: &Conv2d<T, E, O>,
    launcher: &mut Launcher,
    output: View<O, 4>,
) -> Result<()> {
    let (params, [_, rows, columns, channels]) = (params(op, output), op.filters.shape());
    let is_depthwise = channels == 1 && params.group_filters.value() == 1;
    if size_of::<T>() == 2 && is_depthwise && depthwise::takes(rows * columns) {
        return depthwise::launch(op, params, output, launcher);
    }
    match Implicit::new::<T, E>(&params, output.shape()) {
        Some(implicit) => implicit.launch(launcher),
        // Its sums have another order than the direct kernel's, and whether it is taken can depend on the batch.
        None if launcher.is_batch_invariant && size_of::<E>() == 2 && channels > 0 => {
            let expected = "under batch invariance, pixels that lie evenly apart in it and in the residual, and \
                            contiguous filters";
            Err(Argument("Conv2d", "output").bad_strides(&output.strides(), expected))
        }
        None => {
            launcher.slow_if(true, &slow_path::DIRECT_CONVOLUTION);
            naive::<T, E>(&params, launcher)
        }
    }
}

pub fn naive<T: Float, E>(params: &Params, launcher: &mut Launcher) -> Result<()> {
    let launch =
        launcher.threads::<T, _>(if size_of::<E>() == 1 { &I8_NAIVE } else { &NAIVE }, params.items.count);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launch, params) }
}
