//! The parameters of Hopper's grouped kernels.

use ferrokern_kernels::gemm::grouped::{self, Groups};
use ferrokern_kernels::gemm::sm90::grouped::{GroupedParams, Input, LEAST_STAGES};
use ferrokern_kernels::gemm::sm90::{self, BoxLayout, CONSUMER_ROWS, decoding, transposed};
use ferrokern_kernels::gemm::{Access, Format, FunctionParams, Operand, Problem, Schedule};
use ferrokern_kernels::parts::rows::Gather;
use ferrokern_simt::tma::{ROW_BYTES, TensorMap};
use ferrokern_simt::{Address, Variant};

use super::plan::MOST_ROWS;
use crate::ops::Launcher;
use crate::ops::gemm::hopper::{can_address, cut, output_boxes, spec};
use crate::ops::gemm::plan::shape_of;
use crate::ops::gemm::problem::Call;
use crate::ops::gemm::tiling::{Cluster, HALF_AN_SM, Memory, Shape, TALLEST_TILE, Tiling};
use crate::{Arch, Result};

/// Whether these kernels take the weights. They take any input, so its place changes no bit of a result.
pub fn takes(call @ &Call { problem, .. }: &Call, on: &Launcher) -> bool {
    let a = Operand { address: Address::NULL, rows: 1, row_stride: 0, access: Access::KMajor, ..problem.a };
    on.properties().arch == Arch::Sm90 && can_address(&Call { problem: Problem { a, ..problem }, ..*call })
}

/// The rows and the width of a tile, where `rows` are wanted.
pub fn tile(format: Format, rows: usize) -> [usize; 2] {
    match format {
        Format::WeightOnly => [CONSUMER_ROWS as usize, transposed::COLUMNS as usize],
        Format::E4m3Blocks => [rows, 2 * rows.max(CONSUMER_ROWS as usize)],
        _ => [rows.min(CONSUMER_ROWS as usize), 2 * CONSUMER_ROWS as usize],
    }
}

/// The product of all the rows with one group's weight.
fn unbatched(call: &Call) -> Call {
    Call { problem: Problem { batches: [1; 2], ..call.problem }, ..*call }
}

/// Whether TMA can load the input in boxes of neighbouring rows.
pub fn has_boxes(call: &Call, gather: Gather) -> bool {
    !gather.sources.is_some() && can_address(&unbatched(call))
}

/// A group is expected to have `mean` rows.
///
/// # Safety
/// As for [`Product::launch`](super::plan::Product::launch).
pub unsafe fn launch(
    call @ &Call { problem, kind, .. }: &Call,
    (groups, mean): (Groups, usize),
    launcher: &mut Launcher,
) -> Result<()> {
    let (Problem { a, b, k, mut epilogue, format, weight, .. }, device) = (problem, launcher.properties());
    let (tile_rows, has_weight) = (u32::from(groups.list.height), format.has_weight());
    let is_tall = tile_rows > CONSUMER_ROWS;
    let shares_sm = !is_tall && !has_weight;
    let tiling = Tiling {
        rows: tile_rows.max(CONSUMER_ROWS),
        width: groups.tile_columns << u32::from(epilogue.gated),
        splits: 1,
        group_rows: 1,
        cluster: Cluster::Single,
        atoms: if has_weight { decoding::ATOMS as u32 } else { 1 },
        buffers: if has_weight { 0 } else { 1 + u32::from(is_tall) },
        shared_bytes: if shares_sm { HALF_AN_SM } else { Variant::HOPPER_SHARED_BYTES },
        prefetched_bytes: 0,
        is_swapped: false,
    };
    let (Tiling { atoms, width, buffers, .. }, shape) =
        (tiling, Shape { rows: tile_rows as usize, ..shape_of(call, 0, device) });
    let Memory { a_rows, stages, stage_bytes, bytes } = Memory::new(&shape, &tiling);
    assert!(stages >= LEAST_STAGES + u32::from(has_weight), "the gathering would deadlock");

    // A tile starts at any row, so its box is always whole, and may hang over the input's edge.
    let whole =
        BoxLayout { rows: MOST_ROWS as u32, box_rows: a_rows, box_atoms: atoms, ..Default::default() };
    let (unbatched, has_boxes) = (unbatched(call), has_boxes(call, groups.gather));
    let tokens = groups.gather.last as usize + 1;
    let row_boxes = spec(a.address.0, call.element_bytes, [k, tokens, 1, 1], [a.row_stride, 0, 0], 1);
    let has_row_boxes = shares_sm
        && groups.gather.sources.is_some()
        && a.access == Access::KMajor
        && row_boxes.is_addressable();
    let (a_layout, a_maps) = if has_boxes {
        cut(&unbatched, &a, whole, [a_rows, atoms], launcher)?
    } else if has_row_boxes {
        (whole, [launcher.tensor_map(&row_boxes)?; 2])
    } else {
        (whole, Default::default())
    };
    let b_layout = BoxLayout {
        offset: atoms * a_rows * ROW_BYTES,
        rows: b.rows as u32,
        paired: epilogue.gated.into(),
        // Short tiles are chosen when most groups have just one.
        streamed: (!is_tall).into(),
        ..Default::default()
    };
    let (b_layout, b_maps) = if has_weight {
        (b_layout, Default::default())
    } else {
        cut(call, &b, b_layout, [width, atoms], launcher)?
    };
    let output = output_boxes(&unbatched.problem).filter(|_| !has_weight);
    epilogue.function_params = FunctionParams::new(problem.block_scaling);
    let params = sm90::Params {
        a_maps,
        b_maps,
        output_map: output.map_or(Ok(TensorMap::default()), |output| launcher.tensor_map(&output))?,
        a: a_layout,
        b: b_layout,
        stages,
        stage_bytes,
        atoms,
        width,
        buffers,
        stores_boxes: output.is_some(),
        ..sm90::Params::new(Schedule::new([1; 2], [1; 2], tiling.partition(&shape)), epilogue)
    };
    let (groups, input) = (
        Groups { steps: tiling.steps(&shape) as u32, ..groups },
        Input { operand: a, k, has_boxes, has_row_boxes },
    );
    let keeps_pace = mean > TALLEST_TILE;
    let blocks =
        (groups.list.len * groups.across.value()).min(device.sm_count << u32::from(shares_sm)) as usize;
    let kernel = match format {
        Format::WeightOnly => {
            let launch =
                launcher.blocks_of(&grouped::WEIGHT_ONLY_SM90_64, kind, blocks).with_shared_bytes(bytes);
            // SAFETY: the caller vouches for the memory, which the maps describe too.
            return unsafe {
                launcher.launch(launch, &GroupedParams { params, keeps_pace, groups, input, b: weight })
            };
        }
        Format::E4m3Blocks if is_tall => &grouped::BLOCK_SCALED_SM90_128,
        Format::E4m3Blocks => &grouped::BLOCK_SCALED_SM90_64,
        _ => &grouped::SM90_64,
    };
    let launch = launcher.blocks_of(kernel, kind, blocks).with_shared_bytes(bytes);
    // SAFETY: as above.
    unsafe { launcher.launch(launch, &GroupedParams { params, keeps_pace, groups, input, b: () }) }
}
