//! The parameters of Hopper's 16-bit kernel for many rows a group.

use ferrokern_kernels::gemm::grouped::{Groups, SM90_160};
use ferrokern_kernels::gemm::sm90::grouped::{GroupedParams, Input};
use ferrokern_kernels::gemm::sm90::swapped::{BOX_ROWS, GROUPED_ROWS, WIDTH};
use ferrokern_kernels::gemm::sm90::{self, BARRIER_BYTES, BUFFER_BYTES, BoxLayout};
use ferrokern_kernels::gemm::{Partition, Problem, Schedule};
use ferrokern_simt::Variant;
use ferrokern_simt::tma::ROW_BYTES;

use crate::Result;
use crate::ops::gemm::hopper::{cut, spec};
use crate::ops::gemm::problem::Call;
use crate::ops::{Launcher, axes};

const STAGE_BYTES: u32 = (GROUPED_ROWS + WIDTH) * ROW_BYTES;
/// The barriers, and a buffer for each of the eight consumer warps.
const FIXED_BYTES: u32 = BARRIER_BYTES + 8 * BUFFER_BYTES;
const STAGES: u32 = (Variant::HOPPER_SHARED_BYTES - FIXED_BYTES) / STAGE_BYTES;

/// # Safety
/// As for [`Product::launch`](super::plan::Product::launch).
pub unsafe fn launch(call: &Call, groups: Groups, launcher: &mut Launcher) -> Result<()> {
    let Problem { a, b, k, mut epilogue, .. } = call.problem;
    let a_map =
        |rows| launcher.tensor_map(&spec(a.address.0, 2, [k, a.rows, 1, 1], [a.row_stride, 0, 0], rows));
    let (offset, paired) = (GROUPED_ROWS * ROW_BYTES, epilogue.gated.into());
    let b_layout = BoxLayout { offset, rows: b.rows as u32, paired, ..Default::default() };
    let (b_layout, b_maps) = cut(call, &b, b_layout, [WIDTH, 1], launcher)?;
    let output = &mut epilogue.output;
    output.vectorized = axes::is_aligned::<u16>(output.address, [output.row_stride, epilogue.columns, 0]);
    // The list takes the schedule's place.
    let partition = Partition { tile: [1; 2], cluster: [1; 2], group_rows: 1, steps: 1, splits: 1 };
    let params = sm90::Params {
        a_maps: [a_map(BOX_ROWS[0])?, a_map(BOX_ROWS[1])?],
        b_maps,
        b: b_layout,
        stages: STAGES,
        stage_bytes: STAGE_BYTES,
        atoms: 1,
        width: GROUPED_ROWS,
        buffers: 1,
        ..sm90::Params::new(Schedule::new([1; 2], [1; 2], partition), epilogue)
    };
    let input = Input { operand: a, k, has_boxes: true, has_row_boxes: false };
    let blocks = (groups.list.len * groups.across.value()).min(launcher.properties().sm_count);
    let launch = launcher.blocks_of(&SM90_160, call.kind, blocks as usize);
    let launch = launch.with_shared_bytes(FIXED_BYTES + STAGES * STAGE_BYTES);
    // SAFETY: the caller vouches for the memory, which the maps describe too.
    unsafe { launcher.launch(launch, &GroupedParams { params, keeps_pace: false, groups, input, b: () }) }
}
