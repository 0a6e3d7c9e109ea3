//! Chooses the family of kernels and the tiling for a call.

use ferrokern_kernels::gemm::{Access, Problem};

use super::kernel_types::KernelTypes;
use super::problem::Call;
use super::split_k::in_splits;
use super::tiling::{self, FEW_ROWS, Family, Shape};
use super::{gemv, hopper, portable};
use crate::ops::{Launcher, slow_path};
use crate::{Arch, Properties, Result};

pub fn tuned(call: &Call, launcher: &mut Launcher) -> Result<()> {
    product(call, call.problem(), launcher.properties().scratch_bytes(), launcher)
}

/// The call's problem or a part of it, whose splits may take `scratch_bytes`.
pub fn product(call: &Call, problem: Problem, scratch_bytes: usize, launcher: &mut Launcher) -> Result<()> {
    if gemv::suits(call, &problem, launcher.properties()) {
        return gemv::launch(call, problem, launcher);
    }
    let shape = shape(call, &problem, scratch_bytes, launcher.properties());
    let (tiling, is_exact) = (tiling::choose(&shape), shape.family == Family::Exact);
    let is_gathered = [problem.a.access, problem.b.access].contains(&Access::Gathered);
    launcher.slow_if(is_exact && shape.rows > FEW_ROWS, &slow_path::EXACT_PRODUCT);
    launcher.slow_if(is_gathered && !is_exact, &slow_path::GATHERED_OPERAND);
    in_splits(call, problem, tiling.splits as usize, launcher, |problem, launcher| {
        let scaling =
            call.scaling.map(|scaling| if tiling.splits > 1 { scaling.deferred() } else { scaling });
        let types = KernelTypes { kind: call.kind, scaling };
        match shape.family {
            Family::Hopper => hopper::launch(types, &problem, &shape, &tiling, launcher),
            Family::Portable | Family::Exact => portable::launch(types, problem, &shape, &tiling, launcher),
        }
    })
}

fn shape(call: &Call, problem: &Problem, scratch_bytes: usize, device: &Properties) -> Shape {
    let (Problem { a, b, epilogue, .. }, element_bytes) = (problem, call.operand_bytes());
    let family = match device.arch {
        _ if element_bytes == 4 && !call.settings.tf32 => Family::Exact,
        Arch::Sm90 if hopper::can_address(problem, element_bytes) => Family::Hopper,
        _ => Family::Portable,
    };
    Shape {
        family,
        batches: problem.batches,
        rows: a.rows,
        columns: b.rows,
        k: problem.k,
        element_bytes,
        output_bytes: if epilogue.output.is_f32 { 4 } else { 2 },
        mn_major: [a, b].map(|operand| operand.access == Access::MnMajor),
        gated: epilogue.gated,
        format: call.scaling.map(|scaling| scaling.format),
        sm_count: device.sm_count,
        blocks_per_cluster: device.blocks_per_cluster,
        shared_bytes: device.shared_bytes_per_block,
        scratch_bytes,
    }
}
