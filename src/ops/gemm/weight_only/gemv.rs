//! Plans the product of a few rows with a quantized weight.

use ferrokern_kernels::gemm::weight_only_gemv::{
    Arrangement, BLOCKS_PER_SM, COLUMNS, Params, STEP_UNITS, TILE_ROWS, WARPS, shared_bytes,
};
use ferrokern_kernels::gemm::{ARRANGE, Access, Format, Problem, WEIGHT_ONLY_GEMV_8, WEIGHT_ONLY_GEMV_16};
use ferrokern_kernels::parts::weight::UNIT;
use ferrokern_simt::Address;
use ferrokern_simt::warp::LANES;

use crate::Result;
use crate::ops::Launcher;
use crate::ops::gemm::problem::Call;
use crate::ops::gemm::tiling::Shape;

/// One for each of an SM's schedulers. Blocks of three are a tenth slower on an H200.
pub const LEAST_WARPS: u32 = 4;

/// The vectors of an input of `k` columns, once it is arranged.
fn arranged_vectors(k: usize) -> usize {
    2 * TILE_ROWS * k / 8
}

pub fn suits(Call { problem, .. }: &Call, shape: &Shape) -> bool {
    let Problem { a, b, k, batches, epilogue, format, weight, .. } = problem;
    // A 4-bit weight's own kernels need no arranged input.
    let takes_two_tiles = *format == Format::WeightOnly && 16 * arranged_vectors(*k) <= shape.scratch_bytes;
    format.has_weight()
        && a.rows <= TILE_ROWS << u32::from(takes_two_tiles)
        && *batches == [1; 2]
        && b.rows.is_multiple_of(COLUMNS)
        && a.access == Access::KMajor
        && k.is_multiple_of(STEP_UNITS as usize * UNIT)
        && weight.is_regular(COLUMNS, epilogue.gated)
}

/// The warps in each of so many `blocks`, which share `steps`, from about `least` up to `limit`.
pub fn warps(
    [blocks, steps]: [u32; 2],
    [least, limit]: [u32; 2],
    swaps_halves: bool,
    launcher: &Launcher,
) -> u32 {
    let team = 1 + u32::from(swaps_halves);
    // As many warps as all run at once.
    let wanted =
        (launcher.properties().sm_count * BLOCKS_PER_SM * limit / blocks).clamp(least.max(team), limit);
    // The fewest that need no more turns, and of those a number that shares the steps evenly if there is one.
    let most = steps.div_ceil(steps.div_ceil(wanted / team * team)).next_multiple_of(team);
    let is_even = |warps: &u32| steps.is_multiple_of(*warps) && warps.is_multiple_of(LEAST_WARPS);
    (most * 2 / 3..=most).rev().find(is_even).unwrap_or(most)
}

pub fn launch(call: &Call, launcher: &mut Launcher) -> Result<()> {
    let Problem { a, b, epilogue, weight, .. } = call.problem;
    let (blocks, steps) = ((b.rows / COLUMNS) as u32, weight.units as u32 / STEP_UNITS);
    let swaps_halves = a.rows <= TILE_ROWS / 2 && steps.is_multiple_of(2);
    let warps = warps([blocks, steps], [LEAST_WARPS, WARPS], swaps_halves, launcher);
    let (kernel, tiles, input) = match a.rows {
        ..=TILE_ROWS => (&WEIGHT_ONLY_GEMV_8, 1, a.address),
        _ => (&WEIGHT_ONLY_GEMV_16, 2, arrange(&call.problem, launcher)?),
    };
    let launch = launcher.blocks_of(kernel, call.kind, 1).with_blocks(blocks).with_threads(warps * LANES);
    let params = Params { input, row_stride: a.row_stride, swaps_halves, weight, epilogue };
    // SAFETY: the problem describes the checked views, and no warp is left without a step.
    unsafe { launcher.launch(launch.with_shared_bytes(shared_bytes(warps, tiles)), &params) }
}

/// Queues the copy of the input into scratch memory, and returns its address.
fn arrange(Problem { a, k, .. }: &Problem, launcher: &mut Launcher) -> Result<Address> {
    let (target, vectors) = (launcher.scratch(), arranged_vectors(*k));
    let params = Arrangement { input: a.address, row_stride: a.row_stride, rows: a.rows, target, vectors };
    // SAFETY: the source is a checked view, and the copy fits the scratch memory.
    unsafe { launcher.launch(launcher.threads::<u16, _>(&ARRANGE, vectors), &params) }.map(|()| target)
}
