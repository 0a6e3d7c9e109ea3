use ferrokern_kernels::norm::{LAYER, NAIVE, PACKETS, Params, RMS};

use super::Norm;
use crate::ops::Launcher;
use crate::ops::axes::{Leading, optional, placed};
use crate::ops::row_op::{deal, row_params};
use crate::{Float, Result, View};

fn params<T: Float, const R: usize>(op: &Norm<T, R>, output: View<T, R>) -> Params {
    let (shape, weight, bias) = (output.shape(), op.weight.address(), optional(op.bias));
    let views = [op.input.or(Some(output)), op.residual, Some(output), op.sum];
    let (leading, columns) = (Leading::new(&shape[..R - 1], views.map(placed)), shape[R - 1]);
    Params {
        rows: row_params::<T, _>(&leading, columns, &[weight, bias]),
        sum: leading.tensors[3],
        weight,
        bias,
        weight_offset: op.weight_offset,
        inverse_columns: (columns as f64).recip() as f32,
        epsilon: op.epsilon,
        centred: op.centred,
    }
}

pub fn tuned<T: Float, const R: usize>(
    op: &Norm<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let mut params = params(op, output);
    let launch = deal::<T, _>(launcher, if op.centred { &LAYER } else { &RMS }, PACKETS, &mut params.rows);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launch, &params) }
}

pub fn naive<T: Float, const R: usize>(
    op: &Norm<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let params = params(op, output);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, params.rows.space.count), &params) }
}
