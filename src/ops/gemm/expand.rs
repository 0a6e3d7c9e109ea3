//! With many rows of input, a quantized weight is decoded once into scratch memory, for the 16-bit kernels.

use ferrokern_kernels::gemm::{EXPAND, Format, Matrix, Operand, Problem, expand};
use ferrokern_kernels::parts::weight::UNIT;
use ferrokern_kernels::parts::weight::runs::{self, Runs};
use ferrokern_simt::Address;

use super::problem::Call;
use super::tiling::{Family, Shape};
use crate::Result;
use crate::ops::Launcher;

/// An expanded part is whole tiles of this many columns.
const PART_STEP: usize = 128;

/// The columns of the output whose weights to expand at a time, if that pays and any fit the scratch memory.
pub fn part_columns(shape @ &Shape { k, gated, scratch_bytes, .. }: &Shape) -> Option<usize> {
    // Expanding the weights moves nine times their bytes, which pays only beyond these rows. Hopper's were measured on
    // an H200 at 14336 × 4096, and the other is an estimate.
    let most_rows = match (shape.family, shape.format) {
        (Family::Hopper, Format::Int4) => 512,
        (Family::Hopper, _) => 256,
        _ => 128,
    };
    let pays = shape.format.has_weight() && k > 0 && shape.rows > most_rows;
    let (columns, column_bytes) =
        (shape.columns >> u32::from(gated), (2 * (k.next_multiple_of(UNIT) + 1)) << u32::from(gated));
    let most = scratch_bytes / column_bytes / PART_STEP * PART_STEP;
    (pays && most > 0).then(|| columns.div_ceil(columns.div_ceil(most)).next_multiple_of(PART_STEP))
}

/// For each `width` columns, writes their weights and biases to scratch memory, and has `multiply` read them there.
pub fn in_parts(
    call: &Call,
    width: usize,
    launcher: &mut Launcher,
    multiply: impl Fn(&Call, &mut Launcher) -> Result<()>,
) -> Result<()> {
    let (Problem { k, epilogue: whole, weight, .. }, matrix) = (call.problem, launcher.scratch());
    for first in (0..whole.columns).step_by(width) {
        let columns = width.min(whole.columns - first);
        let (rows, row_stride) = (columns << u32::from(whole.gated), weight.units * UNIT);
        let params = expand::Params {
            runs: Runs::new(weight, rows, k),
            bias: whole.bias,
            first_rows: [first, whole.columns + first],
            half_rows: columns,
            matrix,
            matrix_bias: Address(matrix.0 + (2 * rows * row_stride) as u64),
        };
        let launch = launcher.blocks_of(&EXPAND, call.kind, params.runs.count.div_ceil(runs::WARPS));
        // SAFETY: the rows lie in the weight and in its bias, and `part_columns` made them fit the scratch memory.
        unsafe { launcher.launch(launch, &params) }?;

        let mut epilogue = whole;
        epilogue.columns = columns;
        epilogue.bias = if whole.bias.is_some() { params.matrix_bias } else { Address::NULL };
        epilogue.output = from_column(whole.output, first);
        epilogue.addends.iter_mut().for_each(|addend| addend.matrix = from_column(addend.matrix, first));
        let b = Operand {
            address: matrix,
            rows,
            row_stride,
            k_stride: 1,
            line_stride: row_stride,
            ..call.problem.b
        };
        let problem = Problem { b, epilogue, format: Format::Float, ..call.problem };
        multiply(&Call { problem, ..*call }, launcher)?;
    }
    Ok(())
}

fn from_column(matrix: Matrix, column: usize) -> Matrix {
    let offset = if matrix.address.is_some() { (2 * column as u64) << u32::from(matrix.is_f32) } else { 0 };
    Matrix { address: Address(matrix.address.0 + offset), ..matrix }
}
