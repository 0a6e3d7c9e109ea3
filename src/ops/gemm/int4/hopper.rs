//! The parameters of the Hopper kernel: tensor maps, and the size of its pipeline.

use ferrokern_kernels::gemm::int4::sm90::{self, COLUMNS, HALF_COLUMNS, TILE_ROWS};
use ferrokern_kernels::gemm::int4::{SM90_16, SM90_64, STEP_UNITS, Weight};
use ferrokern_kernels::gemm::sm90::BARRIER_BYTES;
use ferrokern_kernels::gemm::{Access, Problem, Schedule};
use ferrokern_simt::tma::TensorSpec;
use ferrokern_simt::{Address, Variant};

use super::tiling::counts;
use crate::Result;
use crate::ops::Launcher;
use crate::ops::gemm::problem::Call;
use crate::ops::gemm::split_k::in_splits;
use crate::ops::gemm::tiling::{BRIEF_ROWS, HALF_AN_SM};

/// A matrix of `[rows, columns]` for TMA.
fn boxes(
    address: Address,
    [rows, columns]: [usize; 2],
    row_stride: usize,
    element_bytes: u32,
    box_rows: u32,
) -> TensorSpec {
    TensorSpec {
        address: address.0,
        sizes: [columns, rows, 1, 1].map(|size| size as u64),
        strides: [row_stride as u64 * u64::from(element_bytes), 0, 0],
        element_bytes,
        box_rows,
        box_atoms: 1,
        tf32: false,
    }
}

fn input_boxes(Problem { a, k, .. }: &Problem, box_rows: u32) -> TensorSpec {
    boxes(a.address, [a.rows, *k], a.row_stride, 2, box_rows)
}

/// The tensors of the 4-bit values, and of their scales and zero points.
fn weight_boxes(weight: &Weight) -> [TensorSpec; 2] {
    let (words, shift) = (4 * weight.units, weight.group_shift);
    [
        boxes(weight.quantized, [weight.rows, words], words, 4, HALF_COLUMNS),
        boxes(
            weight.scale_zero,
            [weight.units >> shift, weight.scale_zero_stride],
            weight.scale_zero_stride,
            4,
            STEP_UNITS >> shift,
        ),
    ]
}

pub fn can_address(problem: &Problem, weight: &Weight) -> bool {
    // A box of scales and zero points must start at a multiple of 16 bytes, in a gated product's second half too.
    (!problem.epilogue.gated || problem.epilogue.columns.is_multiple_of(4))
        && problem.a.access == Access::KMajor
        && input_boxes(problem, 1).is_addressable()
        && weight_boxes(weight).iter().all(TensorSpec::is_addressable)
}

pub fn launch(call: &Call, problem: &Problem, weight: &Weight, launcher: &mut Launcher) -> Result<()> {
    let (device, rows) = (launcher.properties(), problem.a.rows);
    let [shortest, .., tallest] = TILE_ROWS;
    let tile_rows = TILE_ROWS.into_iter().find(|&tile_rows| rows <= tile_rows as usize).unwrap_or(tallest);
    let counts = counts(problem, [tile_rows, COLUMNS], 1, device);
    let schedule = Schedule::<u32>::new(counts);

    // Half an SM leaves room for the next kernel to start, or for a second block to even out the waves.
    let loaded_rows = counts.steps.div_ceil(counts.splits) * (COLUMNS as usize + 4 * rows);
    let shares_sm =
        tile_rows == shortest && (loaded_rows <= BRIEF_ROWS || schedule.tiles.count > device.sm_count);
    let (shared_bytes, stage_bytes) =
        (if shares_sm { HALF_AN_SM } else { Variant::HOPPER_SHARED_BYTES }, sm90::stage_bytes(tile_rows));
    let stages = (shared_bytes - BARRIER_BYTES) / stage_bytes;
    let blocks = schedule.tiles.count.min(device.sm_count << u32::from(shares_sm));

    let [quantized, scale_zero] = weight_boxes(weight).map(|spec| launcher.tensor_map(&spec));
    let edge_rows = (rows - 1) as u32 % tile_rows + 1;
    let edge = launcher.tensor_map(&input_boxes(problem, edge_rows))?;
    let whole =
        if counts.grid[0] > 1 { launcher.tensor_map(&input_boxes(problem, tile_rows))? } else { edge };
    in_splits(call, *problem, counts.splits, launcher, |Problem { epilogue, .. }, launcher| {
        let params = sm90::Params {
            quantized: quantized?,
            scale_zero: scale_zero?,
            input: [whole, edge],
            epilogue,
            schedule,
            weight_rows: weight.rows as u32,
            group_shift: weight.group_shift,
            tile_rows,
            stages,
            streamed: counts.grid[0] == 1,
        };
        let kernel = if tile_rows == shortest { &SM90_16 } else { &SM90_64 };
        let launch = launcher.blocks_of(kernel, call.kind, blocks as usize);
        // SAFETY: the epilogue and the maps describe the checked views, or scratch memory that the sums fit.
        unsafe { launcher.launch(launch.with_shared_bytes(BARRIER_BYTES + stages * stage_bytes), &params) }
    })
}
