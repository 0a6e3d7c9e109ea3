//! Split-K: partial products into scratch memory, and the kernel that reduces them.

use ferrokern_kernels::gemm::{
    self, Epilogue, Format, Matrix, Partition, Problem, Schedule, convolution, split_k,
};
use ferrokern_simt::ScalarKind;

use super::problem::Call;
use super::tiling::scratch_row;
use crate::Result;
use crate::ops::Launcher;

/// Has `multiply` launch the call. With several `splits`, it gets a batch of products without an epilogue, one for each
/// split, and a second kernel reduces them. They must fit the scratch memory.
pub fn in_splits(
    call: &Call,
    splits: usize,
    launcher: &mut Launcher,
    multiply: impl FnOnce(&Call, &mut Launcher) -> Result<()>,
) -> Result<()> {
    if splits == 1 {
        return multiply(call, launcher);
    }
    let Problem { a, b, batches, epilogue, format, .. } = call.problem;
    let (address, row_stride) = (launcher.scratch(), scratch_row(b.rows));
    let batch_strides = [batches[1], 1].map(|matrices| matrices * a.rows * row_stride);
    let partials =
        Matrix { address, row_stride, batch_strides, paired: true, is_f32: true, vectorized: false };
    let mut parts = Call { custom: None, ..*call };
    parts.problem.epilogue = Epilogue::plain(partials, a.rows, b.rows.next_multiple_of(2));
    parts.problem.epilogue.has_i32_sums = epilogue.has_i32_sums;
    multiply(&parts, launcher)?;

    let partition =
        Partition { tile: [16, split_k::COLUMNS], cluster: [1; 2], group_rows: 1, steps: 0, splits: 1 };
    let warp_tiles = Schedule::new(batches, [a.rows, epilogue.columns], partition);
    let (kernel, kind) = match format {
        Format::I8 if call.is_convolution => (&convolution::I8_SPLIT_K_REDUCE, call.kind),
        _ if call.is_convolution => (&convolution::SPLIT_K_REDUCE, call.kind),
        // Its sums are scaled already, and its bias has the output's type.
        Format::E4m3Blocks if epilogue.output.is_f32 => (&gemm::SPLIT_K_REDUCE, ScalarKind::F32),
        Format::I8 | Format::E4m3 | Format::E4m3FastAccumulation => (&gemm::SCALED_SPLIT_K_REDUCE, call.kind),
        _ => (&gemm::SPLIT_K_REDUCE, call.kind),
    };
    let kernel = call.custom.map_or(kernel, |custom| &custom.split_k_reduce);
    let launch = launcher.blocks_of(kernel, kind, (warp_tiles.tiles.count as usize).div_ceil(split_k::WARPS));
    // SAFETY: the epilogue describes the checked views, and the sums fit the scratch memory.
    unsafe { launcher.launch(launch, &split_k::Params { partials, splits, warp_tiles, epilogue }) }
}
