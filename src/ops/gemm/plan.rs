//! Launches a call's kernels.

use ferrokern_kernels::gemm::{self, Access, Epilogue, Matrix, Problem, Schedule, finish, naive, portable};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::schedule::BandOrder;
use ferrokern_simt::ScalarKind;

use super::hopper;
use super::problem::Call;
use super::tiling::{self, Family, Shape, Tiling};
use crate::ops::Launcher;
use crate::{Arch, Float, Properties, Result};

pub fn tuned(call: &Call, launcher: &mut Launcher) -> Result<()> {
    call.problems().try_for_each(|problem| {
        let shape = shape(call, &problem, launcher.properties());
        let tiling = tiling::choose(&shape);
        if tiling.splits == 1 {
            multiply(call.kind, problem, &shape, &tiling, launcher)
        } else {
            split(call.kind, problem, &shape, &tiling, launcher)
        }
    })
}

fn shape(call: &Call, problem: &Problem, device: &Properties) -> Shape {
    let (Problem { a, b, epilogue, .. }, is_f32) = (problem, call.kind == ScalarKind::F32);
    let element_bytes = if is_f32 { 4 } else { 2 };
    let family = match device.arch {
        _ if is_f32 && !call.settings.tf32 => Family::Exact,
        Arch::Sm90 if hopper::can_address(problem, element_bytes) => Family::Hopper,
        _ => Family::Portable,
    };
    Shape {
        family,
        batches: problem.batches,
        rows: a.rows,
        columns: b.rows,
        depth: problem.depth,
        element_bytes,
        output_bytes: if epilogue.output.is_f32 { 4 } else { 2 },
        across: [a, b].map(|factor| factor.access == Access::AcrossDepth),
        gated: epilogue.gated,
        sm_count: device.sm_count,
        shared_bytes: device.shared_bytes_per_block,
        scratch_bytes: device.scratch_bytes(),
    }
}

/// The parts of the depth are a batch of plain products into scratch memory, which a second kernel adds up.
fn split(
    kind: ScalarKind,
    problem: Problem,
    shape: &Shape,
    tiling: &Tiling,
    launcher: &mut Launcher,
) -> Result<()> {
    let (epilogue, row_stride) = (problem.epilogue, shape.scratch_row());
    let sums = Matrix {
        address: launcher.scratch(),
        row_stride,
        batch_stride: shape.rows * row_stride,
        paired: true,
        is_f32: true,
    };
    let partial =
        Problem { epilogue: Epilogue::plain(sums, shape.rows, shape.columns.next_multiple_of(2)), ..problem };
    multiply(kind, partial, shape, tiling, launcher)?;

    let params = finish::Params {
        sums,
        splits: tiling.splits as usize,
        strips: BandOrder::<u32>::new(
            problem.batches as u32,
            epilogue.rows.div_ceil(16) as u32,
            epilogue.columns.div_ceil(finish::COLUMNS) as u32,
            1,
        ),
        epilogue,
    };
    let launch =
        launcher.blocks_of(&gemm::FINISH, kind, (params.strips.count as usize).div_ceil(finish::WARPS));
    // SAFETY: the epilogue describes the checked views, and the tiling's sums fit the scratch memory.
    unsafe { launcher.launch(launch, &params) }
}

fn multiply(
    kind: ScalarKind,
    mut problem: Problem,
    shape: &Shape,
    tiling: &Tiling,
    launcher: &mut Launcher,
) -> Result<()> {
    if shape.family == Family::Hopper {
        return hopper::launch(kind, &problem, shape, tiling, launcher);
    }
    let kernel = tiling.portable_kernel(shape);
    if tiling.rows < 64 && problem.a.access == Access::AcrossDepth {
        problem.a.access = Access::Gathered;
    }
    let params = portable::Params { problem, schedule: Schedule::<usize>::new(tiling.counts(shape)) };
    // SAFETY: the problem describes the checked views, or scratch memory that its sums fit.
    unsafe { launcher.launch(launcher.blocks_of(kernel, kind, params.schedule.tiles.count), &params) }
}

/// One kernel stores the sums, and another applies the epilogue.
pub fn naive<T: Float>(call: &Call, launcher: &mut Launcher) -> Result<()> {
    call.problems().try_for_each(|problem| {
        let (rows, divisor) = (problem.batches * problem.a.rows, Divisor::<usize>::new);
        let sums = launcher.temporary(&[rows, problem.b.rows])?;
        let steps = [(&gemm::NAIVE_SUMS, problem.b.rows), (&gemm::NAIVE_EPILOGUE, problem.epilogue.columns)];
        steps.into_iter().try_for_each(|(kernel, columns)| {
            let params =
                naive::Params { problem, sums, rows: divisor(problem.a.rows), columns: divisor(columns) };
            // SAFETY: the problem describes the checked views, and the temporary holds every sum.
            unsafe { launcher.launch(launcher.threads::<T, _>(kernel, rows * columns), &params) }
        })
    })
}
