//! Split-K: partial products into scratch memory, and the kernel that reduces them.

use ferrokern_kernels::gemm::{self, Epilogue, Matrix, Problem, scaled, split_k};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::schedule::Rasterization;
use ferrokern_simt::Address;

use super::kernel_types::KernelTypes;
use super::problem::Call;
use crate::Result;
use crate::ops::Launcher;

/// Elements from one row of partial sums to the next: whole 32-byte sectors.
pub fn scratch_row(columns: usize) -> usize {
    columns.next_multiple_of(8)
}

/// Has `multiply` launch the problem. With several `splits`, it gets a batch of products without an epilogue, one for
/// each split, and a second kernel reduces them. They must fit the scratch memory.
pub fn in_splits(
    call: &Call,
    problem: Problem,
    splits: usize,
    launcher: &mut Launcher,
    multiply: impl FnOnce(Problem, &mut Launcher) -> Result<()>,
) -> Result<()> {
    // The scaling of 8-bit operands applies alpha and the bias, so the epilogue must not.
    let epilogue = match call.scaling {
        Some(_) => Epilogue { bias: Address::NULL, alpha: 1.0, ..problem.epilogue },
        None => problem.epilogue,
    };
    if splits == 1 {
        return multiply(Problem { epilogue, ..problem }, launcher);
    }
    let (rows, columns) = (problem.a.rows, problem.b.rows);
    let matrix = rows * scratch_row(columns);
    let partials = Matrix {
        address: launcher.scratch(),
        row_stride: scratch_row(columns),
        batch_strides: [problem.batches[1] * matrix, matrix],
        paired: true,
        is_f32: true,
    };
    multiply(
        Problem { epilogue: Epilogue::plain(partials, rows, columns.next_multiple_of(2)), ..problem },
        launcher,
    )?;

    let warp_tiles = Rasterization::<u32>::new(
        problem.matrices() as u32,
        epilogue.rows.div_ceil(16) as u32,
        epilogue.columns.div_ceil(split_k::COLUMNS) as u32,
        1,
    );
    let inner_batches = Divisor::<u32>::new(problem.batches[1] as u32);
    let params = split_k::Params { partials, splits, warp_tiles, inner_batches, epilogue };
    let blocks = (warp_tiles.count as usize).div_ceil(split_k::WARPS);
    let types = KernelTypes { kind: call.kind, scaling: call.scaling };
    // SAFETY: the epilogue describes the checked views, and the sums fit the scratch memory.
    unsafe { types.launch((&gemm::SPLIT_K_REDUCE, &scaled::SPLIT_K_REDUCE), blocks, None, params, launcher) }
}
