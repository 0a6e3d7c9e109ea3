//! Plans a depthwise convolution.

use ferrokern_kernels::conv::depthwise::{
    self, BLOCKS_PER_SM, SHARED_BYTES, STRIP, THREADS, UNIT, channel_bytes, square,
};
use ferrokern_kernels::conv::{self, Params};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::image::{Geometry, Items};

use super::Conv2d;
use crate::ops::image::has_runs;
use crate::ops::{Launcher, slow_path};
use crate::{Element, Float, Result, View};

/// The threads that share a pixel. These read runs of 192 bytes or more, and more would add to what a block stages.
const MOST_UNITS: usize = 48;
/// More would even out the SMs better, but each block first stages its filters.
const WAVES: usize = 2;

/// Whether a block has room for the filters of a thread.
pub fn takes(taps: usize) -> bool {
    UNIT * channel_bytes(taps) <= SHARED_BYTES as usize
}

pub fn launch<T: Float, E: Element, O: Element>(
    op: &Conv2d<T, E, O>,
    convolution: Params,
    output: View<O, 4>,
    launcher: &mut Launcher,
) -> Result<()> {
    let is_vectorized = |unit: usize| {
        has_runs(op.input, unit)
            && has_runs(output, unit)
            && op.options.residual.is_none_or(|it| has_runs(it, unit))
            && op.options.i8_residual.is_none_or(|it| has_runs(it, unit))
    };
    let Geometry { window: [rows, columns], stride, dilation, .. } = convolution.geometry;
    let is_square =
        rows == columns && stride[0] == stride[1] && dilation == [1; 2] && square::takes(rows, stride[0]);
    let (kernels, unit, blocks_per_sm) = match rows {
        3 if is_square && is_vectorized(square::SMALL_UNIT) => {
            ([&conv::DEPTHWISE_SMALL, &conv::I8_DEPTHWISE_SMALL], square::SMALL_UNIT, BLOCKS_PER_SM)
        }
        5.. if is_square && is_vectorized(square::LARGE_UNIT) => (
            [&conv::DEPTHWISE_LARGE, &conv::I8_DEPTHWISE_LARGE],
            square::LARGE_UNIT,
            square::LARGE_BLOCKS_PER_SM,
        ),
        _ => ([&conv::DEPTHWISE, &conv::I8_DEPTHWISE], UNIT, BLOCKS_PER_SM),
    };
    let vectorized = is_vectorized(unit);
    launcher.slow_if(!vectorized, &slow_path::UNALIGNED_CHANNELS);

    let ([images, height, width, channels], taps) = (output.shape(), rows * columns);
    let (all_units, bytes) = (channels.div_ceil(unit), unit * channel_bytes(taps as usize));
    let units = all_units.div_ceil(all_units.div_ceil(MOST_UNITS.min(SHARED_BYTES as usize / bytes)));
    let (channel_blocks, strips) = (all_units.div_ceil(units), width.div_ceil(STRIP));
    let wanted = (WAVES * (launcher.properties().sm_count * blocks_per_sm) as usize / channel_blocks).max(1);
    // Neighbouring segments both read the rows between them, so they are as tall as still fills the waves.
    let segments = (wanted * THREADS as usize / (images * strips * units)).max(1);
    let segment = if unit == UNIT { 1 } else { height.div_ceil(segments) };
    let items = Items::new([images, height.div_ceil(segment), strips, units]);
    let block_items = items.count.div_ceil(wanted).next_multiple_of(THREADS as usize);
    let params = depthwise::Params {
        convolution,
        items,
        segment: segment as u32,
        block_items,
        channel_blocks: Divisor::<u32>::new(channel_blocks as u32),
        taps: Divisor::<u32>::new(taps),
        columns: Divisor::<u32>::new(columns),
        vectorized,
    };
    let launch = launcher.blocks::<T, _>(kernels[usize::from(size_of::<E>() == 1)], 1);
    let launch = launch.with_blocks((items.count.div_ceil(block_items) * channel_blocks) as u32);
    // SAFETY: the parameters describe the checked views, and a block's filters fit its shared memory.
    unsafe { launcher.launch(launch.with_shared_bytes((units * bytes) as u32), &params) }
}
