//! Chooses among the depthwise kernel, the implicit GEMM and the direct kernel.

use ferrokern_kernels::conv::{I8_NAIVE, NAIVE, Params};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::image::{Geometry, Image, Items};

use super::{Conv2d, depthwise};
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
    let shape @ [.., width, filters] = output.shape();
    match Implicit::new::<T, E>(&params, shape) {
        Some(implicit) => implicit.launch(launcher),
        // The direct kernel's sums have another order, so it may take only what it would in any batch.
        None if launcher.is_batch_invariant
            && size_of::<E>() == 2
            && Implicit::new::<T, E>(&params, [1, 1, width, filters]).is_some() =>
        {
            in_halves::<T, E>(params, shape, launcher)
        }
        None => {
            launcher.slow_if(true, &slow_path::DIRECT_CONVOLUTION);
            naive::<T, E>(&params, launcher)
        }
    }
}

/// Halves the images of an output of this `shape`, and then its rows, until the implicit GEMM takes them. It must take
/// one row.
fn in_halves<T: Float, E: Element>(params: Params, shape: [usize; 4], launcher: &mut Launcher) -> Result<()> {
    if let Some(implicit) = Implicit::new::<T, E>(&params, shape) {
        return implicit.launch(launcher);
    }
    let axis = usize::from(shape[0] == 1);
    let (half, mut rest, mut shapes) = (shape[axis] / 2, params, [shape; 2]);
    (shapes[0][axis], shapes[1][axis]) = (half, shape[axis] - half);
    let advance = |image: &mut Image| image.address.0 += (half * image.strides[axis] * size_of::<E>()) as u64;
    [&mut rest.output, &mut rest.residual].into_iter().filter(|it| it.address.is_some()).for_each(advance);
    if axis == 0 {
        advance(&mut rest.input);
    } else {
        // Coordinates wrap, so the later rows' windows start after a negative padding.
        let Geometry { stride, padding, .. } = &mut rest.geometry;
        padding[0] = padding[0].wrapping_sub(half as u32 * stride[0]);
    }
    in_halves::<T, E>(params, shapes[0], launcher)?;
    in_halves::<T, E>(rest, shapes[1], launcher)
}

pub fn naive<T: Float, E>(params: &Params, launcher: &mut Launcher) -> Result<()> {
    let launch =
        launcher.threads::<T, _>(if size_of::<E>() == 1 { &I8_NAIVE } else { &NAIVE }, params.items.count);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launch, params) }
}
