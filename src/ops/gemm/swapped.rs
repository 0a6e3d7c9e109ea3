//! The parameters of Hopper's kernels that swap their operands.

use ferrokern_kernels::gemm::sm90::swapped::BOX_ROWS;
use ferrokern_kernels::gemm::sm90::{self, BoxLayout};
use ferrokern_kernels::gemm::{Problem, SWAPPED_SM90, Schedule};
use ferrokern_simt::tma::{ROW_BYTES, TensorMap};

use super::hopper::{cut, spec};
use super::problem::Call;
use super::tiling::{Memory, Shape, Tiling};
use crate::Result;
use crate::ops::{Launcher, axes, slow_path};

/// The parameters for these tiles, and their shared memory. `schedule` gives the tiles of a dense product.
pub fn params(
    call: &Call,
    (shape, tiling): (&Shape, &Tiling),
    schedule: Schedule,
    on: &Launcher,
) -> Result<(sm90::Params, u32)> {
    let (Problem { a, b, k, mut epilogue, .. }, Memory { a_rows, stages, stage_bytes, bytes }) =
        (call.problem, Memory::new(shape, tiling));
    let a_map = |rows| on.tensor_map(&spec(a.address.0, 2, [k, a.rows, 1, 1], [a.row_stride, 0, 0], rows));
    let b_layout = BoxLayout {
        offset: a_rows * ROW_BYTES,
        rows: b.rows as u32,
        paired: epilogue.gated.into(),
        streamed: tiling.reads_b_once(shape).into(),
        ..Default::default()
    };
    let (b_layout, b_maps) = cut(call, &b, b_layout, [tiling.width, 1], on)?;
    let output = &mut epilogue.output;
    output.vectorized = axes::is_aligned::<u16>(output.address, [output.row_stride, epilogue.columns, 0]);
    let params = sm90::Params {
        a_maps: [a_map(BOX_ROWS[0])?, a_map(BOX_ROWS[1])?],
        b_maps,
        output_map: TensorMap::default(),
        schedule,
        a: BoxLayout::default(),
        b: b_layout,
        stages,
        stage_bytes,
        atoms: 1,
        width: tiling.rows,
        buffers: tiling.buffers,
        prefetched_steps: tiling.prefetched_bytes / stage_bytes,
        stores_boxes: false,
        group_shift: 0,
        epilogue,
    };
    Ok((params, bytes))
}

pub fn launch(call: &Call, shape: &Shape, tiling: &Tiling, launcher: &mut Launcher) -> Result<()> {
    let schedule =
        Schedule::new(shape.batches, [shape.rows, call.problem.epilogue.columns], tiling.partition(shape));
    let (params, bytes) = params(call, (shape, tiling), schedule, launcher)?;
    let launch = launcher.blocks_of(
        &SWAPPED_SM90,
        call.kind,
        tiling.clusters(schedule.tiles.count, shape.sm_count) as usize,
    );
    let output = params.epilogue.output;
    launcher.slow_if(!output.vectorized && !output.is_f32, &slow_path::UNALIGNED_PRODUCT);
    // SAFETY: the epilogue and the maps describe the checked views, or scratch memory that the sums fit.
    unsafe { launcher.launch(launch.with_shared_bytes(bytes), &params) }
}
