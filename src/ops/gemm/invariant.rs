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

pub fn launch(call: &Call, scratch_bytes: usize, launcher: &mut Launcher) -> Result<()> {
    let (mut call, device) = (*call, launcher.properties());
    // Otherwise only some ways to store would add a bias of zero, which turns -0 into 0.
    call.problem.epilogue.is_affine = true;

    let mut one_row = call;
    (one_row.problem.a.rows, one_row.problem.batches) = (1, [1; 2]);
    let mut shape = shape_of(&pack::reading_copy(&one_row, Address::NULL), scratch_bytes, device);
    // The other half of the scratch memory is for the row's partial sums.
    if shape.family == Family::Hopper && pack::row_bytes(&call) > scratch_bytes / 2 {
        shape.family = Family::Portable;
    }
    in_parts(&call, &Shape { fixed_splits: Some(tiling::invariant_splits(&shape)), ..shape }, launcher)
}

/// Halves the call until its partial sums, and the copy of an input that TMA cannot address, fit the scratch memory.
/// Every part has the family and the splits of `one_row`.
fn in_parts(call: &Call, one_row: &Shape, launcher: &mut Launcher) -> Result<()> {
    let (&Shape { family, fixed_splits, scratch_bytes, .. }, device) = (one_row, launcher.properties());
    let is_copied = |call: &Call| family == Family::Hopper && !hopper::can_address(call);
    let splits = fixed_splits.filter(|&splits| splits > 1).unwrap_or(0) as usize;
    let rows = |call: &Call| call.problem.batches[0] * call.problem.batches[1] * call.problem.a.rows;
    let partial_bytes = |call: &Call| rows(call).saturating_mul(one_row.partial_bytes() * splits);
    let fits = |call: &Call| {
        let copy_bytes = if is_copied(call) { rows(call).saturating_mul(pack::row_bytes(call)) } else { 0 };
        partial_bytes(call).saturating_add(copy_bytes) <= scratch_bytes
    };
    call.in_parts(&fits, &mut |part| {
        let part = if is_copied(part) { pack::launch(part, partial_bytes(part), launcher)? } else { *part };
        tiled(&part, &Shape { family, fixed_splits, ..shape_of(&part, scratch_bytes, device) }, launcher)
    })
}
