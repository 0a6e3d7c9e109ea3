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
/// The same under a large filter, whose staging takes longer. On an H200 that is 5 to 11% faster than 48.
const MOST_LARGE_UNITS: usize = 16;
/// The strips that a thread takes. More would even out the SMs better, but each reads the rows above it again.
const TURNS: usize = 2;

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
    let most_units = if unit == square::LARGE_UNIT { MOST_LARGE_UNITS } else { MOST_UNITS };
    let units = all_units.div_ceil(all_units.div_ceil(most_units.min(SHARED_BYTES as usize / bytes)));
    let (channel_blocks, strips) = (all_units.div_ceil(units), width.div_ceil(STRIP));
    let resident = ((launcher.properties().sm_count * blocks_per_sm) as usize / channel_blocks).max(1);
    // Neighbouring segments both read the rows between them, so they are as tall as still keeps every thread busy.
    let segments = (TURNS * resident * THREADS as usize / (images * strips * units)).max(1);
    let segment = if unit == UNIT { 1 } else { height.div_ceil(segments) };
    let items = Items::new([images, height.div_ceil(segment), strips, units]);
    // Blocks are persistent, since each first stages its filters. These are the fewest that need no more turns.
    let all_blocks = items.count.div_ceil(THREADS as usize);
    let turns = all_blocks.div_ceil(resident);
    let blocks = all_blocks.div_ceil(turns);
    // Single rows share their input with a block's next turn in L1, and segments with other blocks in L2.
    let steps = if unit == UNIT { [turns, 1] } else { [1, blocks] }.map(|it| it * THREADS as usize);
    let packed = [taps as usize, columns as usize, 1];
    let params = depthwise::Params {
        convolution,
        items,
        segment: segment as u32,
        turns: turns as u32,
        steps,
        channel_blocks: Divisor::<u32>::new(channel_blocks as u32),
        taps: Divisor::<u32>::new(taps),
        columns: Divisor::<u32>::new(columns),
        vectorized,
        is_packed: (0..3)
            .all(|axis| op.filters.shape()[axis] == 1 || op.filters.strides()[axis] == packed[axis]),
    };
    let launch = launcher.blocks::<T, _>(kernels[usize::from(size_of::<E>() == 1)], 1);
    let launch = launch.with_blocks((blocks * channel_blocks) as u32);
    // SAFETY: the parameters describe the checked views, and a block's filters fit its shared memory.
    unsafe { launcher.launch(launch.with_shared_bytes((units * bytes) as u32), &params) }
}
