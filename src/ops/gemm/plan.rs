//! Chooses the family of kernels and the tiling for a call.

use ferrokern_kernels::gemm::{Access, Format, Problem};
use ferrokern_simt::tma::ROW_BYTES;

use super::problem::Call;
use super::split_k::in_splits;
use super::tiling::{self, Deferral, FEW_ROWS, Family, Shape};
use super::{expand, gemv, hopper, invariant, portable, weight_only};
use crate::error::Argument;
use crate::ops::{Launcher, slow_path};
use crate::{Arch, Properties, Result};

pub fn tuned(call: &Call, launcher: &mut Launcher) -> Result<()> {
    within(call, launcher.properties().scratch_bytes(), launcher)
}

/// [`tuned`], in only the first `scratch_bytes` of the scratch memory.
pub fn within(call: &Call, scratch_bytes: usize, launcher: &mut Launcher) -> Result<()> {
    let (Problem { a, b, .. }, device) = (&call.problem, launcher.properties());
    // The kernels count their tiles in 32 bits, so a batch with more is halved. No kernel has a smaller tile,
    // and splits add only as many as fit the scratch memory.
    let tiles = a.rows.div_ceil(16).saturating_mul(b.rows.div_ceil(16));
    if tiles >= 1 << 31 {
        return Err(
            Argument("a product", "output").bad_shape(&[a.rows, b.rows], "under 2³¹ tiles of 16 × 16")
        );
    }
    let fits = |part: &Call| part.problem.batches[0] * part.problem.batches[1] * tiles < 1 << 31;
    call.in_parts(&fits, &mut |part| match launcher.is_batch_invariant {
        true => invariant::launch(part, scratch_bytes, launcher),
        false => launch(part, shape_of(part, scratch_bytes, device), launcher),
    })
}

fn launch(call: &Call, shape: Shape, launcher: &mut Launcher) -> Result<()> {
    let device = launcher.properties();
    if gemv::suits(call, &shape) {
        return gemv::launch(call, launcher);
    }
    if weight_only::gemv::suits(call, &shape) {
        return weight_only::gemv::launch(call, launcher);
    }
    if let Some(width) = expand::part_columns(&shape) {
        // The expanded weights take the scratch memory, so there is none for split-K.
        let multiply =
            |part: &Call, launcher: &mut Launcher| launch(part, shape_of(part, 0, device), launcher);
        return expand::in_parts(call, width, launcher, multiply);
    }
    tiled(call, &shape, launcher)
}

/// Launches the call in the tiles and splits that suit `shape`.
pub fn tiled(call: &Call, shape: &Shape, launcher: &mut Launcher) -> Result<()> {
    let is_exact = shape.family == Family::Exact;
    let is_gathered = [call.problem.a.access, call.problem.b.access].contains(&Access::Gathered);
    launcher.slow_if(is_exact && shape.rows > FEW_ROWS, &slow_path::EXACT_PRODUCT);
    launcher.slow_if(is_gathered && !is_exact, &slow_path::GATHERED_OPERAND);
    let tiling = tiling::choose(shape);
    let multiply = if shape.family == Family::Hopper { hopper::launch } else { portable::launch };
    in_splits(call, tiling.splits as usize, launcher, |call, launcher| {
        multiply(call, shape, &tiling, launcher)
    })
}

pub fn shape_of(call: &Call, scratch_bytes: usize, device: &Properties) -> Shape {
    let Problem { a, b, k, batches, epilogue, format, .. } = &call.problem;
    let family = match device.arch {
        _ if call.element_bytes == 4 && !call.tf32 => Family::Exact,
        Arch::Sm90 if hopper::can_address(call) => Family::Hopper,
        _ => Family::Portable,
    };
    let is_plain = (*format, call.element_bytes) == (Format::Float, 2)
        && a.access == Access::KMajor
        && *k > 0
        && call.custom.is_none()
        && !call.is_convolution;
    let stores_boxes = is_plain && family == Family::Hopper && hopper::output_boxes(&call.problem).is_some();
    Shape {
        family,
        batches: *batches,
        rows: a.rows,
        columns: b.rows,
        k: *k,
        element_bytes: call.element_bytes,
        output_bytes: if epilogue.output.is_f32 { 4 } else { 2 },
        mn_major: [a, b].map(|operand| operand.access == Access::MnMajor),
        gated: epilogue.gated,
        format: *format,
        sm_count: device.sm_count,
        clustered_sm_count: device.clustered_sm_count,
        blocks_per_cluster: device.blocks_per_cluster,
        shared_bytes: device.shared_bytes_per_block,
        memory_bytes_per_second: device.memory_bytes_per_second,
        scratch_bytes,
        fixed_splits: None,
        is_convolution: call.is_convolution,
        can_load_ahead: is_plain && b.access == Access::KMajor && (2 * k).is_multiple_of(ROW_BYTES as usize),
        deferral: if stores_boxes { hopper::deferral(&call.problem) } else { Deferral::None },
        has_plain_boxes: stores_boxes && b.access == Access::KMajor,
        has_addends: epilogue.has_addends,
        stages_residual: epilogue.addends[0].matrix.vectorized,
    }
}
