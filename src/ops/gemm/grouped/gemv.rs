//! Plans the kernels for a few rows a group, with quantized weights.

use ferrokern_kernels::gemm::Problem;
use ferrokern_kernels::gemm::grouped::{Groups, PANELS_GEMV, WEIGHT_ONLY_GEMV};
use ferrokern_kernels::gemm::weight_only_gemv::{
    BLOCKS_PER_SM, COLUMNS, GROUPED_WARPS, GroupedParams, MOST_PANELS, Params, STEP_UNITS, TILE_ROWS,
    shared_bytes,
};
use ferrokern_kernels::parts::weight::Weight;
use ferrokern_simt::warp::LANES;

use crate::Result;
use crate::ops::Launcher;
use crate::ops::gemm::problem::Call;
use crate::ops::gemm::weight_only::gemv::{self, LEAST_WARPS};

/// With fewer steps, a warp spends too long on finding its tile: on an H200, one warp in place of three gains 30% where
/// K is 768. With twice as many, memory idles while the last blocks end, which costs an H100 a tenth.
const WARP_STEPS: u32 = 8;

fn steps(weight: &Weight) -> u32 {
    (weight.units as u32).div_ceil(STEP_UNITS)
}

fn has_whole_steps(weight: &Weight) -> bool {
    (weight.units as u32).is_multiple_of(STEP_UNITS)
}

/// The warps of a block with several panels, if a short K suits that. Each row is then read in longer runs, and the
/// input from L1, which gains 3% on an H100.
fn panel_warps(weight: &Weight) -> Option<u32> {
    let steps = steps(weight);
    let suits = |warps: &u32| steps.is_multiple_of(*warps) && MOST_PANELS * steps / warps <= WARP_STEPS;
    (MOST_PANELS..=LEAST_WARPS).find(suits).filter(|_| has_whole_steps(weight))
}

/// The rows and the width of a tile, where no group has more than the `most` rows.
pub fn tile(Problem { a, b, batches, weight, .. }: &Problem, most: usize, on: &Launcher) -> [usize; 2] {
    if most <= TILE_ROWS / 2 && steps(weight).is_multiple_of(2) {
        return [TILE_ROWS / 2, COLUMNS];
    }
    let width = MOST_PANELS as usize * COLUMNS;
    let blocks = a.rows.min(batches[0]) * (b.rows / width);
    let fills_sms =
        |warps: u32| blocks >= (on.properties().sm_count * BLOCKS_PER_SM * GROUPED_WARPS / warps) as usize;
    [
        TILE_ROWS,
        if b.rows.is_multiple_of(width) && panel_warps(weight).is_some_and(fills_sms) {
            width
        } else {
            COLUMNS
        },
    ]
}

/// # Safety
/// As for [`Product::launch`](super::plan::Product::launch).
pub unsafe fn launch(call: &Call, groups: Groups, launcher: &mut Launcher) -> Result<()> {
    let Problem { a, weight, epilogue, .. } = call.problem;
    let (blocks, steps) = (groups.list.len * groups.across.value(), steps(&weight));
    let swaps_halves = usize::from(groups.list.height) < TILE_ROWS;
    let panels = (groups.tile_columns << u32::from(epilogue.gated)) / COLUMNS as u32;
    let warps = panel_warps(&weight).filter(|_| panels > 1).unwrap_or_else(|| {
        let range = [(steps / WARP_STEPS).clamp(1, LEAST_WARPS), GROUPED_WARPS];
        gemv::warps([blocks, steps], range, swaps_halves, launcher)
    });
    let params = Params { input: a.address, row_stride: a.row_stride, swaps_halves, weight, epilogue };
    let kernel = if has_whole_steps(&weight) { &PANELS_GEMV } else { &WEIGHT_ONLY_GEMV };
    let launch = launcher.blocks_of(kernel, call.kind, 1).with_blocks(blocks).with_threads(warps * LANES);
    let launch = launch.with_shared_bytes(shared_bytes(warps, panels));
    // SAFETY: the caller vouches for the memory, and the kernel checks each entry of the list and each source.
    unsafe { launcher.launch(launch, &GroupedParams { groups, params, panels }) }
}
