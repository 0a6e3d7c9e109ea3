//! Chooses between decoding the weights in registers and expanding them once, and launches either.

use ferrokern_kernels::gemm::int4::{self, UNIT, Weight, expand, portable};
use ferrokern_kernels::gemm::{Access, Matrix, Operand, Problem, Schedule};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_simt::Address;

use super::hopper;
use super::tiling::counts;
use crate::ops::gemm::problem::Call;
use crate::ops::gemm::split_k::in_splits;
use crate::ops::gemm::{naive, plan};
use crate::ops::{Launcher, slow_path};
use crate::{Arch, Float, Properties, Result};

/// The most rows for which the portable kernel, and Hopper's, decode the weights in registers. Expanding the weights
/// moves nine times their bytes, which pays only beyond this. The first is an estimate, and the second was measured
/// on an H200 at 14336 × 4096.
const MOST_ROWS_IN_REGISTERS: [usize; 2] = [128, 512];
/// An expanded part is whole tiles of this many columns.
const PART_STEP: usize = 128;

pub fn tuned(call: &Call, weight: Weight, launcher: &mut Launcher) -> Result<()> {
    let problem = call.problem();
    launcher.slow_if(problem.a.access == Access::Gathered, &slow_path::GATHERED_OPERAND);
    let device = launcher.properties();
    let on_hopper = device.arch == Arch::Sm90 && hopper::can_address(&problem, &weight);
    match part_columns(&problem, device) {
        Some(columns) if problem.a.rows > MOST_ROWS_IN_REGISTERS[usize::from(on_hopper)] => {
            expanded(call, &problem, weight, columns, launcher)
        }
        _ if on_hopper => hopper::launch(call, &problem, &weight, launcher),
        _ => portable(call, &problem, weight, launcher),
    }
}

fn portable(call: &Call, problem: &Problem, weight: Weight, launcher: &mut Launcher) -> Result<()> {
    let (kernel, tile_rows) = if problem.a.rows <= 16 { (&int4::SM80_16, 16) } else { (&int4::SM80_32, 32) };
    let counts = counts(problem, [tile_rows, portable::COLUMNS], 2, launcher.properties());
    let schedule = Schedule::<u32>::new(counts);
    in_splits(call, *problem, counts.splits, launcher, |Problem { a: input, epilogue, .. }, launcher| {
        let params = portable::Params { input, weight, epilogue, schedule };
        // SAFETY: the parameters describe the checked views, or scratch memory that the sums fit.
        unsafe {
            launcher.launch(launcher.blocks_of(kernel, call.kind, schedule.tiles.count as usize), &params)
        }
    })
}

/// The columns of the output whose weights to expand at a time, if any fit the scratch memory.
fn part_columns(problem: &Problem, device: &Properties) -> Option<usize> {
    let column_bytes = (2 * (problem.k + 1)) << u32::from(problem.epilogue.gated);
    let (most, columns) =
        (device.scratch_bytes() / column_bytes / PART_STEP * PART_STEP, problem.epilogue.columns);
    (problem.k > 0 && most > 0).then(|| columns.div_ceil(columns.div_ceil(most)).next_multiple_of(PART_STEP))
}

/// For each part of the columns, one kernel writes its weights and biases to scratch memory, and the 16-bit
/// product reads them.
fn expanded(
    call: &Call,
    problem: &Problem,
    weight: Weight,
    width: usize,
    launcher: &mut Launcher,
) -> Result<()> {
    let (whole, k, matrix) = (problem.epilogue, problem.k, launcher.scratch());
    for first in (0..whole.columns).step_by(width) {
        let columns = width.min(whole.columns - first);
        let (rows, row_runs) = (columns << u32::from(whole.gated), weight.units.div_ceil(expand::RUN_UNITS));
        let params = expand::Params {
            weight,
            bias: whole.bias,
            first_rows: [first, whole.columns + first],
            half_rows: columns as u32,
            row_runs: Divisor::<u32>::new(row_runs as u32),
            runs: (rows * row_runs) as u32,
            matrix,
            matrix_bias: Address(matrix.0 + (2 * rows * UNIT * weight.units) as u64),
        };
        let launch = launcher.blocks_of(&int4::EXPAND, call.kind, (rows * row_runs).div_ceil(expand::WARPS));
        // SAFETY: the rows lie in the weight and in its bias, and `part_columns` made them fit the scratch memory.
        unsafe { launcher.launch(launch, &params) }?;

        let mut epilogue = whole;
        epilogue.columns = columns;
        epilogue.bias = if whole.bias.is_some() { params.matrix_bias } else { Address::NULL };
        epilogue.output = from_column(whole.output, first);
        epilogue.addends.iter_mut().for_each(|addend| addend.matrix = from_column(addend.matrix, first));
        let access = Access::KMajor;
        let b = Operand { address: matrix, rows, row_stride: k, k_stride: 1, batch_strides: [0; 2], access };
        // The expanded weights take the scratch memory, so there is none for split-K.
        plan::product(call, Problem { b, epilogue, ..*problem }, 0, launcher)?;
    }
    Ok(())
}

fn from_column(matrix: Matrix, column: usize) -> Matrix {
    let offset = if matrix.address.is_some() { 2 * column as u64 } else { 0 };
    Matrix { address: Address(matrix.address.0 + offset), ..matrix }
}

pub fn naive<T: Float>(call: &Call, weight: Weight, launcher: &mut Launcher) -> Result<()> {
    naive::launch_with::<T>(call, launcher, |plain, elements, launcher| {
        // SAFETY: the parameters describe the checked views, and a temporary that holds every sum.
        unsafe {
            launcher.launch(
                launcher.threads::<T, _>(&int4::NAIVE_PRODUCT, elements),
                &int4::NaiveParams { plain, weight },
            )
        }
    })
}
