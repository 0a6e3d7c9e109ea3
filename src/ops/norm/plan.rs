use ferrokern_kernels::norm::{LAYER, NAIVE, Params, Prescale, RMS, VECTORS, quantized};
use ferrokern_kernels::parts::row_op::RowParams;
use ferrokern_kernels::parts::rows::Rows;
use ferrokern_simt::ScalarKind;

use super::{Norm, QuantizedNorm};
use crate::ops::axes::{Leading, Placed, optional, placed, stride_of};
use crate::ops::row_op::{RowCall, in_one_step};
use crate::ops::{Launcher, slow_path};
use crate::{Float, Quantized, Result, View};

fn call<T: Float, const R: usize>(op: &Norm<T, R>, input: View<T, R>, output: Placed<R>) -> RowCall<4> {
    let (shape, tensors) =
        (input.shape(), [placed(Some(input)), placed(op.residual), output, placed(op.sum)]);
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
    let call = call(op, op.input.unwrap_or(output), placed(Some(output)));
    let (launch, rows) = call.plan::<T, _>(launcher, if op.centred { &LAYER } else { &RMS })?;
    // SAFETY: the parameters describe the checked views, or copies of the weight and bias in scratch memory.
    unsafe { launcher.launch(launch, &params(op, &call, rows)) }
}

pub fn naive<T: Float, const R: usize>(
    op: &Norm<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let call = call(op, op.input.unwrap_or(output), placed(Some(output)));
    let params = params(op, &call, call.rows::<T>());
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, params.rows.space.count), &params) }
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
    let (norm, call) = (&op.norm, call(&op.norm, op.input()?, placed(Some(output))));
    let rows = call.rows::<T>();
    let is_held = !naive
        && rows.vectorized
        && rows.space.is_small()
        && (!launcher.is_batch_invariant || is_held_in_any_batch(op, output)?);
    let (launch, rows) = match call.plain_mapping::<T>().filter(|_| is_held) {
        Some(mapping) => in_one_step::<T, _>(
            launcher,
            if norm.centred { &quantized::LAYER } else { &quantized::RMS },
            mapping,
            rows,
        ),
        None => {
            launcher.slow_if(!naive, &slow_path::REREAD_ROWS);
            (launcher.blocks::<T, _>(&quantized::NAIVE, rows.space.count), rows)
        }
    };
    let ([inner, middle, _], stride) = (call.leading.sizes, stride_of(op.scales, 0));
    let params = quantized::Params {
        norm: params(norm, &call, rows),
        scales: Rows {
            address: op.scales.address(),
            strides: [1, inner, inner * middle].map(|rows| rows * stride),
        },
        is_dynamic: op.is_dynamic,
        is_integer: Q::KIND == ScalarKind::I8,
    };
    // SAFETY: the parameters describe the checked views, with a scale for each row or one for all.
    unsafe { launcher.launch(launch, &params) }
}
