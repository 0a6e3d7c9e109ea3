//! Plans a product whose rows get the same bits in any batch.
//!
//! Tiles of any size add up K in the same order. What changes that order is the family of kernels and the split of K,
//! so both are chosen from the weight alone. There is no GEMV, and a quantized weight is never expanded.

use ferrokern_simt::Address;

use super::plan::{shape_of, tiled};
use super::problem::Call;
use super::tiling::{self, Family, Shape};
use super::{hopper, pack};
use crate::Result;
use crate::ops::Launcher;

pub fn launch(call: &Call, launcher: &mut Launcher) -> Result<()> {
    let (mut call, device) = (*call, launcher.properties());
    // Otherwise only some ways to store would add a bias of zero, which turns -0 into 0.
    call.problem.epilogue.is_affine = true;

    let mut one_row = call;
    (one_row.problem.a.rows, one_row.problem.batches) = (1, [1; 2]);
    let mut shape = shape_of(&pack::reading_copy(&one_row, Address::NULL), device.scratch_bytes(), device);
    // The other half of the scratch memory is for the row's partial sums.
    if shape.family == Family::Hopper && pack::row_bytes(&call) > device.scratch_bytes() / 2 {
        shape.family = Family::Portable;
    }
    in_parts(&call, shape.family, tiling::invariant_splits(&shape), launcher)
}

/// Halves the call until its partial sums, and the copy of an input that TMA cannot address, fit the scratch memory.
fn in_parts(call: &Call, family: Family, splits: u32, launcher: &mut Launcher) -> Result<()> {
    let device = launcher.properties();
    let shape_of = |call: &Call| Shape {
        family,
        fixed_splits: Some(splits),
        ..shape_of(call, device.scratch_bytes(), device)
    };
    let (shape, is_copied) = (shape_of(call), family == Family::Hopper && !hopper::can_address(call));
    let partial_bytes = if splits > 1 { shape.partial_bytes().saturating_mul(splits as usize) } else { 0 };
    let copied_rows = if is_copied { shape.matrices() * shape.rows } else { 0 };
    if partial_bytes.saturating_add(copied_rows.saturating_mul(pack::row_bytes(call))) > shape.scratch_bytes {
        return call.halves().iter().try_for_each(|half| in_parts(half, family, splits, launcher));
    }
    let call = if is_copied { pack::launch(call, partial_bytes, launcher)? } else { *call };
    tiled(&call, &shape_of(&call), launcher)
}
