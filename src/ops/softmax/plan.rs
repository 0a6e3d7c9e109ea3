use ferrokern_kernels::parts::row_op::RowParams;
use ferrokern_kernels::softmax::{KERNELS, NAIVE, Params, vectors};

use super::Softmax;
use crate::ops::Launcher;
use crate::ops::axes::{Leading, placed};
use crate::ops::row_op::RowCall;
use crate::{Float, Result, View};

fn call<T: Float, const R: usize>(op: &Softmax<T, R>, output: View<T, R>) -> RowCall<3> {
    let (shape, views) = (output.shape(), [op.input.or(Some(output)), op.mask, Some(output)]);
    let (leading, columns) = (Leading::new(&shape[..R - 1], views.map(placed)), shape[R - 1]);
    RowCall { plain_vectors: vectors::<T>(), leading, columns, affine: Default::default() }
}

fn params<T: Float, const R: usize>(op: &Softmax<T, R>, rows: RowParams) -> Params {
    Params { rows, scale: op.scale, logarithm: op.logarithm }
}

pub fn tuned<T: Float, const R: usize>(
    op: &Softmax<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let (launch, rows) = call(op, output).plan::<T, _>(launcher, &KERNELS)?;
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launch, &params(op, rows)) }
}

pub fn naive<T: Float, const R: usize>(
    op: &Softmax<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let rows = call(op, output).rows::<T>();
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, rows.space.count), &params(op, rows)) }
}
