//! The parameters of the portable kernels.

use ferrokern_kernels::gemm::{Access, Schedule, portable};

use super::problem::Call;
use super::tiling::{Shape, Tiling};
use crate::Result;
use crate::ops::{Launcher, axes};

pub fn launch(call: &Call, shape: &Shape, tiling: &Tiling, launcher: &mut Launcher) -> Result<()> {
    let mut problem = call.problem;
    if tiling.rows < 64 && problem.a.access == Access::MnMajor {
        problem.a.access = Access::Gathered;
    }
    let (matrix, output) = (&mut problem.epilogue.output, [problem.epilogue.rows, problem.epilogue.columns]);
    let [outer, inner] = matrix.batch_strides;
    matrix.vectorized = output[1].is_multiple_of(8)
        && axes::is_aligned::<u16>(matrix.address, [matrix.row_stride, outer, inner]);
    let schedule = Schedule::new(problem.batches, output, tiling.partition(shape));
    let custom = call.custom.map(|custom| &custom.portable[tiling.rows as usize / 64]);
    let kernel = custom.unwrap_or(tiling.portable_kernel(shape));
    let launch = launcher.blocks_of(kernel, call.kind, 1).with_blocks(schedule.tiles.count);
    // SAFETY: the problem describes the checked views, or scratch memory that its sums fit.
    unsafe { launcher.launch(launch, &portable::Params { schedule, problem }) }
}
