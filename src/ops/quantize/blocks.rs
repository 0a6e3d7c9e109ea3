//! Plans the conversions with a scale for each block of a row.

use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::quantize::{DEQUANTIZE_PIECES, blocks, from_blocks};

use super::scales::{block_scales, encoding};
use crate::ops::axes::{Leading, placed};
use crate::ops::elementwise::{ElementwiseCall, PerThread};
use crate::ops::{Launcher, slow_path};
use crate::{Activation, Float, Quantized, Result, View};

/// With a `gate`, of an activation and `up`, what is quantized is `activation(input) · up`.
pub fn quantize<T: Float, Q: Quantized, const R: usize>(
    input: View<T, R>,
    gate: Option<(Activation, View<T, R>)>,
    scales: View<f32, 2>,
    launcher: &mut Launcher,
    output: View<Q, R>,
    naive: bool,
) -> Result<()> {
    let (shape, (activation, up)) = (input.shape(), gate.unzip());
    let leading = Leading::new(&shape[..R - 1], [placed(Some(input)), placed(up), placed(Some(output))]);
    let [input, up, output] = leading.tensors;
    let params = blocks::Params {
        input,
        up,
        output,
        scales: block_scales(scales),
        space: leading.space(),
        columns: shape[R - 1],
        count: scales.len(),
        per_row: Divisor::<usize>::new(scales.shape()[1]),
        first: 0,
        activation: activation.unwrap_or(Activation::Identity).on_device(),
        encoding: encoding::<Q>(),
    };
    if naive {
        // SAFETY: the parameters describe the checked views, and there is a writable scale for each block.
        return unsafe { launcher.launch(launcher.threads::<T, _>(&blocks::NAIVE, params.count), &params) };
    }
    let is_aligned = input.is_aligned::<T>() && up.is_aligned::<T>() && output.is_aligned::<Q>();
    launcher.slow_if(!is_aligned, &slow_path::UNALIGNED_BLOCKS);
    let (kernel, each) =
        (if gate.is_some() { &blocks::GATED } else { &blocks::PLAIN }, blocks::scales_per_block::<T>());
    launcher.one_block_each::<T, _>(kernel, params.count.div_ceil(each)).try_for_each(|(first, launch)| {
        // SAFETY: as above.
        unsafe { launcher.launch(launch, &blocks::Params { first: first * each, ..params }) }
    })
}

pub fn dequantize<Q: Quantized, T: Float, const R: usize>(
    input: View<Q, R>,
    scales: View<f32, 2>,
    launcher: &mut Launcher,
    output: View<T, R>,
    naive: bool,
) -> Result<()> {
    let (kernel, per_thread) = match naive {
        true => (&from_blocks::NAIVE, PerThread::Element),
        false => (&from_blocks::TUNED, PerThread::Vectors(DEQUANTIZE_PIECES)),
    };
    let call = ElementwiseCall::new(output.shape(), [placed(Some(output)), placed(Some(input))]);
    let [output, input] = call.tensors();
    // The kernel that writes `f32` has no plain path.
    let aligned = size_of::<T>() < 4 && input.is_aligned::<Q>() && output.is_aligned::<T>();
    let elementwise = call.elementwise::<T>(per_thread, aligned);
    let params =
        from_blocks::Params { elementwise, input, scales: block_scales(scales), encoding: encoding::<Q>() };
    // SAFETY: the parameters describe the checked views, with a scale for each block.
    unsafe { launcher.launch(per_thread.launch(launcher, kernel, T::KIND, &elementwise), &params) }
}
