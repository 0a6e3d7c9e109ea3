//! The parameters of the portable kernels.

use ferrokern_kernels::gemm::{Access, Format, Problem, Schedule, portable, scaled};
use ferrokern_kernels::parts::divisor::Divisor;

use super::kernel_types::KernelTypes;
use super::tiling::{Shape, Tiling};
use crate::Result;
use crate::ops::Launcher;

pub fn launch(
    types: KernelTypes,
    mut problem: Problem,
    shape: &Shape,
    tiling: &Tiling,
    launcher: &mut Launcher,
) -> Result<()> {
    let quantized = match (types.format() == Some(Format::I8), tiling.rows) {
        (true, 128) => &scaled::I8_SM80_128,
        (true, 64) => &scaled::I8_SM80_64,
        (true, _) => &scaled::I8_SM80_16,
        (false, 64) => &scaled::E4M3_SM80_64,
        (false, _) => &scaled::E4M3_SM80_16,
    };
    if tiling.rows < 64 && problem.a.access == Access::MnMajor {
        problem.a.access = Access::Gathered;
    }
    let params = portable::Params {
        problem,
        schedule: Schedule::<usize>::new(tiling.counts(shape)),
        inner_batches: Divisor::<usize>::new(problem.batches[1]),
    };
    let (kernels, blocks) = ((tiling.portable_kernel(shape), quantized), params.schedule.tiles.count);
    // SAFETY: the problem describes the checked views, or scratch memory that its sums fit.
    unsafe { types.launch(kernels, blocks, None, params, launcher) }
}
