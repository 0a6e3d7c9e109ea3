//! Plans the product of a few rows with a quantized weight.

use ferrokern_kernels::gemm::weight_only_gemv::{BLOCKS_PER_SM, COLUMNS, Params, ROWS, STEP_UNITS, WARPS};
use ferrokern_kernels::gemm::{Access, Problem, WEIGHT_ONLY_GEMV};
use ferrokern_kernels::parts::weight::UNIT;
use ferrokern_simt::warp::LANES;

use crate::Result;
use crate::ops::Launcher;
use crate::ops::gemm::problem::Call;

/// One for each of an SM's schedulers. Blocks of three are a tenth slower on an H200.
const LEAST_WARPS: u32 = 4;

pub fn suits(
    Call { problem: Problem { a, b, k, batches, epilogue, format, weight, .. }, .. }: &Call,
) -> bool {
    format.has_weight()
        && a.rows <= ROWS
        && *batches == [1; 2]
        && b.rows.is_multiple_of(COLUMNS)
        && a.access == Access::KMajor
        && k.is_multiple_of(STEP_UNITS as usize * UNIT)
        && weight.is_regular(epilogue.gated)
}

pub fn launch(call: &Call, launcher: &mut Launcher) -> Result<()> {
    let Problem { a, b, epilogue, weight, .. } = call.problem;
    let (blocks, steps) = ((b.rows / COLUMNS) as u32, weight.units as u32 / STEP_UNITS);
    // As many warps as all run at once.
    let wanted = (launcher.properties().sm_count * BLOCKS_PER_SM * WARPS / blocks).clamp(LEAST_WARPS, WARPS);
    let warp_steps = steps.div_ceil(wanted);
    let launch = launcher.blocks_of(&WEIGHT_ONLY_GEMV, call.kind, 1).with_blocks(blocks);
    let params = Params {
        input: a.address,
        row_stride: a.row_stride,
        warp_units: warp_steps * STEP_UNITS,
        weight,
        epilogue,
    };
    // SAFETY: the problem describes the checked views.
    unsafe { launcher.launch(launch.with_threads(steps.div_ceil(warp_steps) * LANES), &params) }
}
