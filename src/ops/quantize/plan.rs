use ferrokern_kernels::quantize::{self as kernels, Params, SEARCH_THREADS, SEARCH_VECTORS, SearchParams};
use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Kernel, ScalarKind};

use super::{Dequantize, Quantize};
use crate::ops::Launcher;
use crate::ops::axes::{self, Leading, placed};
use crate::ops::elementwise::{ElementwiseCall, PerThread};
use crate::{Element, Float, Quantized, Result, View};

pub fn quantize<T: Float, Q: Quantized, const R: usize>(
    op: &Quantize<T, R>,
    launcher: &mut Launcher,
    output: View<Q, R>,
    naive: bool,
) -> Result<()> {
    if op.is_dynamic {
        search(op, Q::MAX_VALUE, launcher, naive)?;
    }
    let kernels = match Q::KIND {
        ScalarKind::I8 => [&kernels::TO_I8, &kernels::NAIVE_TO_I8],
        _ => [&kernels::TO_E4M3, &kernels::NAIVE_TO_E4M3],
    };
    let per_thread = if naive { PerThread::Element } else { PerThread::Vectors(kernels::QUANTIZE_PIECES) };
    convert((kernels[usize::from(naive)], T::KIND), per_thread, op.input, op.scales, launcher, output)
}

pub fn dequantize<Q: Quantized, T: Float, const R: usize>(
    op: &Dequantize<Q, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
    naive: bool,
) -> Result<()> {
    let kernels = match Q::KIND {
        ScalarKind::I8 => [&kernels::FROM_I8, &kernels::NAIVE_FROM_I8],
        _ => [&kernels::FROM_E4M3, &kernels::NAIVE_FROM_E4M3],
    };
    let per_thread = if naive { PerThread::Element } else { PerThread::Vectors(kernels::DEQUANTIZE_PIECES) };
    convert((kernels[usize::from(naive)], T::KIND), per_thread, op.input, op.scales, launcher, output)
}

fn convert<In: Element, Out: Element, const R: usize>(
    (kernel, kind): (&Kernel<Params>, ScalarKind),
    per_thread: PerThread,
    input: View<In, R>,
    scales: View<f32, 1>,
    launcher: &mut Launcher,
    output: View<Out, R>,
) -> Result<()> {
    let (call, scales) = (
        ElementwiseCall::new(output.shape(), [placed(Some(output)), placed(Some(input))]),
        axes::scales(scales),
    );
    let call = if scales.stride == 0 { call.joined() } else { call };
    let [output, input] = call.tensors();
    // The kernels that write `f32` have no plain path.
    let aligned = size_of::<Out>() < 4 && input.is_aligned::<In>() && output.is_aligned::<Out>();
    let elementwise = call.elementwise::<Out>(per_thread, aligned);
    let launch = per_thread.launch(launcher, kernel, kind, &elementwise);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launch, &Params { elementwise, input, scales }) }
}

fn search<T: Float, const R: usize>(
    op: &Quantize<T, R>,
    largest_quantized: f32,
    launcher: &mut Launcher,
    naive: bool,
) -> Result<()> {
    let shape = op.input.shape();
    let (leading, columns) = (Leading::new(&shape[..R - 1], [placed(Some(op.input))]), shape[R - 1]);
    let wanted = columns.div_ceil(SEARCH_VECTORS * T::PER_VECTOR).min(SEARCH_THREADS as usize) as u32;
    let params = SearchParams {
        input: leading.tensors[0],
        space: leading.space(),
        columns,
        scales: axes::scales(op.scales),
        largest_quantized,
        threads: wanted.next_multiple_of(LANES),
        vectorized: leading.is_vectorized::<T>(columns, &[]),
    };
    let launch = if naive {
        launcher.threads::<T, _>(&kernels::NAIVE_SEARCH, params.space.count)
    } else {
        launcher.blocks::<T, _>(&kernels::SEARCH, params.space.count).with_threads(params.threads)
    };
    // SAFETY: the parameters describe the checked views, and there is a writable scale for each row.
    unsafe { launcher.launch(launch, &params) }
}
