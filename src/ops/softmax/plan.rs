use ferrokern_kernels::softmax::{BUILDS, NAIVE, Params, packets};

use super::Softmax;
use crate::ops::Launcher;
use crate::ops::axes::{Leading, placed};
use crate::ops::row_op::{deal, row_params};
use crate::{Float, Result, View};

fn params<T: Float, const R: usize>(op: &Softmax<T, R>, output: View<T, R>) -> Params {
    let (shape, views) = (output.shape(), [op.input.or(Some(output)), op.mask, Some(output)]);
    let rows = row_params::<T, _>(&Leading::new(&shape[..R - 1], views.map(placed)), shape[R - 1], &[]);
    Params { rows, scale: op.scale, logarithm: op.logarithm }
}

pub fn tuned<T: Float, const R: usize>(
    op: &Softmax<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let mut params = params(op, output);
    let launch = deal::<T, _>(launcher, &BUILDS, packets::<T>(), &mut params.rows);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launch, &params) }
}

pub fn naive<T: Float, const R: usize>(
    op: &Softmax<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let params = params(op, output);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, params.rows.space.count), &params) }
}
