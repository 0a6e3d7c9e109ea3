//! Chooses among the depthwise kernel, the implicit GEMM and the direct kernel.

use ferrokern_kernels::conv::depthwise::{
    self, BLOCKS_PER_SM, SHARED_BYTES, STRIP, THREADS, UNIT, unit_bytes,
};
use ferrokern_kernels::conv::{DEPTHWISE, I8_DEPTHWISE, I8_NAIVE, NAIVE, Params};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::image::Items;

use super::Conv2d;
use crate::error::Argument;
use crate::ops::gemm::convolution::Implicit;
use crate::ops::image::{self, has_runs, image};
use crate::ops::{Launcher, axes, slow_path};
use crate::{Element, Float, Result, View};

/// A warp then reads one run of a pixel, and more would only add to what a block stages.
const MOST_UNITS: usize = 32;
/// More would even out the SMs better, but each block first stages its filters.
const DEPTHWISE_WAVES: usize = 2;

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
    if size_of::<T>() == 2 && is_depthwise && unit_bytes(rows * columns) <= SHARED_BYTES as usize {
        let vectorized = has_runs(op.input, UNIT)
            && has_runs(output, UNIT)
            && op.options.residual.is_none_or(|it| has_runs(it, UNIT))
            && op.options.i8_residual.is_none_or(|it| has_runs(it, UNIT));
        launcher.slow_if(!vectorized, &slow_path::UNALIGNED_CHANNELS);
        return depthwise::<T, E>(params, output.shape(), vectorized, launcher);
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

fn depthwise<T: Float, E>(
    convolution: Params,
    shape: [usize; 4],
    vectorized: bool,
    launcher: &mut Launcher,
) -> Result<()> {
    let ([images, height, width, channels], [rows, columns]) = (shape, convolution.geometry.window);
    let (all_units, bytes) = (channels.div_ceil(UNIT), unit_bytes((rows * columns) as usize));
    let units = all_units.div_ceil(all_units.div_ceil(MOST_UNITS.min(SHARED_BYTES as usize / bytes)));
    let (channel_blocks, items) =
        (all_units.div_ceil(units), Items::new([images, height, width.div_ceil(STRIP), units]));
    let wanted = DEPTHWISE_WAVES * (launcher.properties().sm_count * BLOCKS_PER_SM) as usize;
    let block_items =
        items.count.div_ceil((wanted / channel_blocks).max(1)).next_multiple_of(THREADS as usize);
    let launch = launcher.blocks::<T, _>(if size_of::<E>() == 1 { &I8_DEPTHWISE } else { &DEPTHWISE }, 1);
    let launch = launch.with_blocks((items.count.div_ceil(block_items) * channel_blocks) as u32);
    let channel_blocks = Divisor::<u32>::new(channel_blocks as u32);
    let params = depthwise::Params { convolution, items, block_items, channel_blocks, vectorized };
    // SAFETY: the parameters describe the checked views, and a block's filters fit its shared memory.
    unsafe { launcher.launch(launch.with_shared_bytes((units * bytes) as u32), &params) }
}

pub fn naive<T: Float, E>(params: &Params, launcher: &mut Launcher) -> Result<()> {
    let launch =
        launcher.threads::<T, _>(if size_of::<E>() == 1 { &I8_NAIVE } else { &NAIVE }, params.items.count);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launch, params) }
}
