//! Plans the product of one row.

use ferrokern_kernels::gemm::gemv::{COLUMNS, Params, THREADS};
use ferrokern_kernels::gemm::{Access, GEMV, Problem};
use ferrokern_simt::warp::LANES;

use super::problem::Call;
use crate::ops::Launcher;
use crate::{Properties, Result};

/// With a shorter K, a block has too little to do beside its reduction across threads.
const LEAST_ROW_BYTES: usize = 1 << 10;
/// With a longer K, split-K is faster, unless the columns alone keep the SMs busy.
const UNSPLIT_ROW_BYTES: usize = 8 << 10;

/// The bytes of a row of the operands, and the blocks.
fn sizes(call: &Call, problem: &Problem) -> (usize, usize) {
    (problem.k * call.operand_bytes() as usize, problem.epilogue.columns.div_ceil(COLUMNS))
}

pub fn suits(call: &Call, problem @ Problem { a, b, .. }: &Problem, device: &Properties) -> bool {
    let (row_bytes, blocks) = sizes(call, problem);
    call.scaling.is_none()
        && [a.rows, problem.matrices()] == [1, 1]
        && [a.access, b.access] == [Access::KMajor; 2]
        && row_bytes >= LEAST_ROW_BYTES
        && row_bytes.is_multiple_of(16)
        && (row_bytes <= UNSPLIT_ROW_BYTES || blocks >= device.sm_count as usize)
        // The kernel counts these in 32 bits.
        && [row_bytes, blocks, b.row_stride].iter().all(|&count| count < 1 << 30)
}

pub fn launch(call: &Call, problem: Problem, launcher: &mut Launcher) -> Result<()> {
    let (row_bytes, blocks) = sizes(call, &problem);
    let warps =
        ((row_bytes as u32 / 16).div_ceil(LANES) << u32::from(problem.epilogue.gated)).min(THREADS / LANES);
    let launch =
        launcher.blocks_of(&GEMV, call.kind, 1).with_blocks(blocks as u32).with_threads(warps * LANES);
    // SAFETY: the problem describes the checked views, or weights in scratch memory.
    unsafe { launcher.launch(launch, &Params { problem, warps }) }
}
