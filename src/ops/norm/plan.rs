use ferrokern_kernels::norm::{LAYER, NAIVE, Params, Prescale, RMS, VECTORS, block_scaled, quantized};
use ferrokern_kernels::parts::row_op::RowParams;
use ferrokern_simt::Kernel;

use super::{Norm, QuantizedNorm};
use crate::ops::axes::{Leading, Placed, optional, placed, stride_of};
use crate::ops::launcher::Launch;
use crate::ops::quantize::{Scales, encoding};
use crate::ops::row_op::{RowCall, in_one_step};
use crate::ops::{Launcher, slow_path};
use crate::{Float, Quantized, Result, View};

fn call<T: Float, const R: usize>(op: &Norm<T, R>, input: View<T, R>, output: Placed<R>) -> RowCall<4> {
    call_on(op, input.shape(), [placed(Some(input)), placed(op.residual), output, placed(op.sum)])
}

/// The `tensors` are the input, the residual, the output and the sum.
fn call_on<T: Float, const R: usize>(
    op: &Norm<T, R>,
    shape: [usize; R],
    tensors: [Placed<R>; 4],
) -> RowCall<4> {
    RowCall {
        leading: Leading::new(&shape[..R - 1], tensors),
        columns: shape[R - 1],
        affine: [op.weight.address(), optional(op.bias)],
        plain_vectors: VECTORS,
    }
}

fn params<T: Float, const R: usize>(op: &Norm<T, R>, call: &RowCall<4>, rows: RowParams) -> Params {
    Params {
        rows,
        sum: call.leading.tensors[3],
        weight_offset: op.weight_offset,
        inverse_columns: (call.columns as f64).recip() as f32,
        epsilon: op.epsilon,
        centred: op.centred,
        prescale: Prescale::new(call.columns),
    }
}

pub fn tuned<T: Float, const R: usize>(
    op: &Norm<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    // SAFETY: the call describes the checked views.
    unsafe { launch(op, &call(op, op.input.unwrap_or(output), placed(Some(output))), false, launcher) }
}

pub fn naive<T: Float, const R: usize>(
    op: &Norm<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    // SAFETY: the call describes the checked views.
    unsafe { launch(op, &call(op, op.input.unwrap_or(output), placed(Some(output))), true, launcher) }
}

/// Launches an RMSNorm as a step of another op. It may use the start of the scratch memory.
///
/// # Safety
/// `input` and `output` must be matrices of `shape`, which is not empty, in memory that the op may read and write.
/// `weight` is one of its operands, and as long as a row.
pub unsafe fn rms_of_rows<T: Float>(
    [input, output]: [Placed<2>; 2],
    [rows, columns]: [usize; 2],
    (weight, epsilon): (View<T, 1>, f32),
    is_naive: bool,
    launcher: &mut Launcher,
) -> Result<()> {
    let (op, absent) = (Norm::<T, 2> { epsilon, ..Norm::new(false, weight) }, placed::<T, 2>(None));
    let call = call_on(&op, [rows, columns], [input, absent, output, absent]);
    // SAFETY: the caller vouches for the call.
    unsafe { launch(&op, &call, is_naive, launcher) }
}

/// # Safety
/// `call` must keep to the memory of the launcher's op.
unsafe fn launch<T: Float, const R: usize>(
    op: &Norm<T, R>,
    call: &RowCall<4>,
    is_naive: bool,
    launcher: &mut Launcher,
) -> Result<()> {
    let (launch, rows) = if is_naive {
        let rows = call.rows::<T>();
        (launcher.threads::<T, _>(&NAIVE, rows.space.count), rows)
    } else {
        call.plan::<T, _>(launcher, if op.centred { &LAYER } else { &RMS })?
    };
    // SAFETY: the parameters describe the call, or copies of its weight and bias in scratch memory.
    unsafe { launcher.launch(launch, &params(op, call, rows)) }
}

/// Whether any other number of rows in the same layout would take the kernel that holds them, too. An axis of size 1
/// counts here: with more rows its stride could spoil their alignment, or keep the leading axes from merging.
fn is_held_in_any_batch<T: Float, Q: Quantized, const R: usize>(
    op: &QuantizedNorm<T, R>,
    output: View<Q, R>,
) -> Result<bool> {
    let is_aligned = |(_, strides): Placed<R>, bytes: usize| {
        strides[..R - 1].iter().all(|stride| (stride * bytes).is_multiple_of(16))
    };
    let floats = [Some(op.input()?), op.norm.residual, op.norm.sum];
    Ok(R < 4
        && floats.into_iter().all(|view| is_aligned(placed(view), size_of::<T>()))
        && is_aligned(placed(Some(output)), size_of::<Q>()))
}

pub fn quantized<T: Float, Q: Quantized, const R: usize>(
    op: &QuantizedNorm<T, R>,
    launcher: &mut Launcher,
    output: View<Q, R>,
    naive: bool,
) -> Result<()> {
    let call = call(&op.norm, op.input()?, placed(Some(output)));
    let may_hold = !naive && (!launcher.is_batch_invariant || is_held_in_any_batch(op, output)?);
    let (scales, encoding) = (op.scales.in_space(call.leading.sizes), encoding::<Q>());
    if let Scales::Blocks(view) = op.scales {
        let kernels = [&block_scaled::LAYER, &block_scaled::RMS, &block_scaled::NAIVE];
        let (launch, norm) = choose(&op.norm, &call, kernels, [may_hold, naive], launcher);
        let params = block_scaled::Params { norm, scales, scale_stride: stride_of(view, 1), encoding };
        // SAFETY: the parameters describe the checked views, with a writable scale for each block.
        return unsafe { launcher.launch(launch, &params) };
    }
    let kernels = [&quantized::LAYER, &quantized::RMS, &quantized::NAIVE];
    let (launch, norm) = choose(&op.norm, &call, kernels, [may_hold, naive], launcher);
    // SAFETY: the parameters describe the checked views, with a scale for each row or one for all.
    unsafe {
        launcher.launch(launch, &quantized::Params { norm, scales, is_dynamic: op.is_dynamic, encoding })
    }
}

/// Chooses between the quantizing kernels that hold a row, and the one that loops over it.
fn choose<T: Float, P, const R: usize>(
    norm: &Norm<T, R>,
    call: &RowCall<4>,
    [layer, rms, looping]: [&Kernel<P>; 3],
    [may_hold, naive]: [bool; 2],
    launcher: &mut Launcher,
) -> (Launch<P>, Params) {
    let rows = call.rows::<T>();
    let is_held = may_hold && rows.vectorized && rows.space.is_small();
    let (launch, rows) = match call.plain_mapping::<T>().filter(|_| is_held) {
        Some(mapping) => in_one_step::<T, _>(launcher, if norm.centred { layer } else { rms }, mapping, rows),
        None => {
            launcher.slow_if(!naive, &slow_path::REREAD_ROWS);
            (launcher.blocks::<T, _>(looping, rows.space.count), rows)
        }
    };
    (launch, params(norm, call, rows))
}
