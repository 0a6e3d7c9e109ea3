use ferrokern_kernels::gemm::{
    FMA, FMA_SIDE, Matrix, NAIVE, NaiveParams, Params, Problem, SM80, SM90, sm80, sm90,
};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::schedule::BandOrder;
use ferrokern_simt::Address;
use ferrokern_simt::tma::{TensorMap, TensorSpec};

use super::Linear;
use crate::ops::Launcher;
use crate::ops::axes::{Leading, is_aligned, optional, placed, stride_of};
use crate::ops::bias_activation::finish_naive;
use crate::{Arch, Float, Result, View};

/// Rows of tiles in a band. A wave of tiles is then about square, which needs the least of L2.
const BAND_ROWS: usize = 8;

fn matrix<T>(
    address: Address,
    [rows, columns]: [usize; 2],
    [row_stride, batch_stride]: [usize; 2],
) -> Matrix {
    Matrix {
        address,
        rows,
        columns,
        row_stride,
        batch_stride,
        aligned: is_aligned::<T>(address, [row_stride, batch_stride, 0]),
    }
}

fn problem<T: Float, const R: usize>(op: &Linear<T, R>, output: View<T, R>) -> Problem {
    let leading = Leading::new(&output.shape()[..R - 1], [Some(op.input), Some(output)].map(placed));
    let ([m, batches, _], [n, k], [a, output]) = (leading.sizes, op.weight.shape(), leading.tensors);
    Problem {
        a: matrix::<T>(a.address, [m, k], [a.strides[0], a.strides[1]]),
        b: matrix::<T>(op.weight.address(), [n, k], [stride_of(op.weight, 0), 0]),
        output: matrix::<T>(output.address, [m, n], [output.strides[0], output.strides[1]]),
        batches,
        bias: optional(op.bias),
        activation: op.activation.on_device(),
    }
}

fn tile_order(problem: &Problem, rows: usize, columns: usize) -> BandOrder {
    BandOrder::new(
        problem.batches,
        problem.output.rows.div_ceil(rows),
        problem.output.columns.div_ceil(columns),
        BAND_ROWS,
    )
}

/// The matrices as TMA would address them, if it can.
fn boxes<T>(matrix: &Matrix, batches: usize, box_rows: usize) -> Option<TensorSpec> {
    let spec = TensorSpec {
        address: matrix.address.0,
        sizes: [matrix.columns, matrix.rows, batches, 1].map(|size| size as u64),
        strides: [matrix.row_stride, matrix.batch_stride, 0].map(|stride| (stride * size_of::<T>()) as u64),
        element_bytes: size_of::<T>() as u32,
        box_rows: box_rows as u32,
    };
    spec.is_addressable().then_some(spec)
}

pub fn tuned<T: Float, const R: usize>(
    op: &Linear<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let (problem, is_half) = (problem(op, output), size_of::<T>() == 2);
    if is_half
        && launcher.properties().arch == Arch::Sm90
        && let Some(a) = boxes::<T>(&problem.a, problem.batches, sm90::ROWS)
        && let Some(b) = boxes::<T>(&problem.b, 1, sm90::ROWS)
    {
        return hopper::<T>(problem, [a, b], launcher);
    }
    let (kernel, side) = if is_half { (&SM80, sm80::SIDE) } else { (&FMA, FMA_SIDE) };
    let params = Params { problem, tiles: tile_order(&problem, side, side) };
    // SAFETY: the problem describes the checked views.
    unsafe { launcher.launch(launcher.blocks::<T, _>(kernel, params.tiles.count), &params) }
}

fn hopper<T: Float>(problem: Problem, [a, b]: [TensorSpec; 2], launcher: &mut Launcher) -> Result<()> {
    let sms = launcher.properties().sm_count as usize;
    let cluster = if problem.output.rows > sm90::ROWS && sms > 1 { 2 } else { 1 };
    let output = boxes::<T>(&problem.output, problem.batches, sm90::OUTPUT_ROWS)
        .filter(|_| problem.output.columns.is_multiple_of(T::PER_PACKET));
    let params = sm90::Params {
        a: launcher.tensor_map(&a)?,
        b: launcher.tensor_map(&b)?,
        output: output.map_or(Ok(TensorMap::default()), |output| launcher.tensor_map(&output))?,
        problem,
        tiles: tile_order(&problem, cluster * sm90::ROWS, sm90::COLUMNS),
        cluster: cluster as u32,
        stores_boxes: output.is_some(),
    };
    let launch = launcher.blocks::<T, _>(&SM90, params.tiles.count.min(sms / cluster) * cluster);
    // SAFETY: the problem and the maps describe the checked views.
    unsafe { launcher.launch(launch.in_clusters_of(params.cluster), &params) }
}

/// One kernel stores the sums, and another adds the bias and applies the activation.
pub fn naive<T: Float, const R: usize>(
    op: &Linear<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let (mut problem, sums) = (problem(op, output), launcher.temporary(&output.shape())?);
    let Matrix { rows, columns, .. } = problem.output;
    problem.output = matrix::<f32>(sums, [rows, columns], [columns, rows * columns]);
    let params =
        NaiveParams { problem, rows: Divisor::<usize>::new(rows), columns: Divisor::<usize>::new(columns) };
    // SAFETY: the problem describes the checked views, and a temporary of the output's shape.
    unsafe {
        launcher.launch(launcher.threads::<T, _>(&NAIVE, output.len()), &params)?;
        finish_naive(launcher, sums, op.bias, op.activation, output)
    }
}
