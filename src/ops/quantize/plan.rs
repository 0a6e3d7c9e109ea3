use ferrokern_kernels::quantize::{
    self as kernels, Params, SEARCH_THREADS, SEARCH_VECTORS, SearchParams, held,
};
use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Address, Kernel, ScalarKind};

use super::{Dequantize, Quantize, Scales, blocks, encoding};
use crate::ops::Launcher;
use crate::ops::axes::{self, Leading, placed};
use crate::ops::elementwise::{ElementwiseCall, PerThread};
use crate::ops::launcher::Launch;
use crate::ops::row_op::{RowCall, in_one_step};
use crate::{Element, Float, Quantized, Result, View};

pub fn quantize<T: Float, Q: Quantized, const R: usize>(
    op: &Quantize<T, R>,
    launcher: &mut Launcher,
    output: View<Q, R>,
    naive: bool,
) -> Result<()> {
    let scales = match op.scales {
        Scales::Rows(scales) => scales,
        Scales::Blocks(scales) => return blocks::quantize(op.input, None, scales, launcher, output, naive),
    };
    if op.is_dynamic {
        if let Some((launch, params)) = in_one_pass(op, launcher, output).filter(|_| !naive) {
            // SAFETY: the parameters describe the checked views, and there is a writable scale for each row.
            return unsafe { launcher.launch(launch, &params) };
        }
        search(op.input, scales, Q::MAX_VALUE, launcher, naive)?;
    }
    let kernels = match Q::KIND {
        ScalarKind::I8 => [&kernels::TO_I8, &kernels::NAIVE_TO_I8],
        _ => [&kernels::TO_E4M3, &kernels::NAIVE_TO_E4M3],
    };
    let per_thread = if naive { PerThread::Element } else { PerThread::Vectors(kernels::QUANTIZE_PIECES) };
    convert((kernels[usize::from(naive)], T::KIND), per_thread, op.input, scales, launcher, output)
}

/// The launch that finds each row's scale and quantizes it, if one block can hold a row.
fn in_one_pass<T: Float, Q: Quantized, const R: usize>(
    op: &Quantize<T, R>,
    launcher: &Launcher,
    output: View<Q, R>,
) -> Option<(Launch<held::Params>, held::Params)> {
    let (shape, tensors) =
        (output.shape(), [placed(Some(op.input)), placed::<T, R>(None), placed(Some(output))]);
    let leading = Leading::new(&shape[..R - 1], tensors);
    let call =
        |plain_vectors| RowCall { leading, columns: shape[R - 1], affine: [Address::NULL; 2], plain_vectors };
    let rows =
        Some(call(held::VECTORS).rows::<T>()).filter(|rows| rows.vectorized && rows.space.is_small())?;
    // Many rows take the most vectors a thread, which spreads the instructions of the reduction over the most elements.
    // A few are bound by latency, so they take more threads. A maximum is exact, so no bit depends on this.
    let least = if rows.space.count < launcher.properties().sm_count as usize { 2 } else { held::VECTORS };
    let mapping = (least..=held::VECTORS).find_map(|most| call(most).plain_mapping::<T>())?;
    let (launch, rows) = in_one_step::<T, _>(launcher, &held::KERNEL, mapping, rows);
    Some((
        launch,
        held::Params { rows, scales: op.scales.in_space(leading.sizes), encoding: encoding::<Q>() },
    ))
}

pub fn dequantize<Q: Quantized, T: Float, const R: usize>(
    op: &Dequantize<Q, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
    naive: bool,
) -> Result<()> {
    let scales = match op.scales {
        Scales::Rows(scales) => scales,
        Scales::Blocks(scales) => return blocks::dequantize(op.input, scales, launcher, output, naive),
    };
    let kernels = match Q::KIND {
        ScalarKind::I8 => [&kernels::FROM_I8, &kernels::NAIVE_FROM_I8],
        _ => [&kernels::FROM_E4M3, &kernels::NAIVE_FROM_E4M3],
    };
    let per_thread = if naive { PerThread::Element } else { PerThread::Vectors(kernels::DEQUANTIZE_PIECES) };
    convert((kernels[usize::from(naive)], T::KIND), per_thread, op.input, scales, launcher, output)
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
    input: View<T, R>,
    scales: View<f32, 1>,
    largest_quantized: f32,
    launcher: &mut Launcher,
    naive: bool,
) -> Result<()> {
    let shape = input.shape();
    let (leading, columns) = (Leading::new(&shape[..R - 1], [placed(Some(input))]), shape[R - 1]);
    let wanted = columns.div_ceil(SEARCH_VECTORS * T::PER_VECTOR).min(SEARCH_THREADS as usize) as u32;
    let params = SearchParams {
        input: leading.tensors[0],
        space: leading.space(),
        columns,
        scales: axes::scales(scales),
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
