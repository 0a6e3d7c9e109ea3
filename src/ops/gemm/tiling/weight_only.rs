//! The tiling of a weight-only product. Reading the weight is its limit, so it needs no cost model.

use ferrokern_kernels::gemm::sm90::{decoding, transposed};
use ferrokern_kernels::gemm::{Format, portable, sm90};
use ferrokern_simt::Variant;

use super::cluster::Cluster;
use super::shape::{Family, Shape};
use super::tiles::{BRIEF_ROWS, HALF_AN_SM, Tiling};

/// A shorter split would spend more on its start and on the second kernel than it gains.
const LEAST_SPLIT_ATOMS: usize = 16;

pub fn tiling(shape: &Shape) -> Tiling {
    let rows_up_to = |tallest: usize| shape.rows.clamp(16, tallest).next_power_of_two() as u32;
    let (tile @ [rows, width], atoms, per_sm) = match (shape.family, shape.format) {
        (Family::Hopper, Format::Int4) => ([rows_up_to(64), transposed::COLUMNS], sm90::int4::ATOMS, 1),
        (Family::Hopper, _) => {
            ([if shape.rows <= 16 { 16 } else { 64 }, transposed::COLUMNS], decoding::ATOMS, 1)
        }
        _ => ([rows_up_to(32), portable::int4::COLUMNS], sm90::int4::ATOMS, 2),
    };
    // Prefetching eight steps, in place of the first alone, is 5 to 9% slower on an H200.
    let plain = Tiling {
        atoms: atoms as u32,
        buffers: 0,
        prefetched_bytes: 0,
        ..Tiling::plain(shape, tile, 1, Cluster::Single)
    };
    let ([down, across], steps, sms) = (plain.grid(shape), plain.steps(shape), shape.sm_count as usize);
    let wanted =
        (per_sm * sms / (down * across)).min(steps * atoms / LEAST_SPLIT_ATOMS).min(shape.most_splits());
    let splits = match shape.fixed_splits {
        Some(splits) => splits as usize,
        None if wanted > 1 => steps.div_ceil(steps.div_ceil(wanted)),
        None => 1,
    };
    // Half an SM leaves room for the next kernel to start, or for a second block to even out the waves.
    let is_brief = steps.div_ceil(splits) * (width as usize + 4 * shape.rows) <= BRIEF_ROWS;
    let shares_sm = shape.format == Format::Int4 && rows == 16 && (is_brief || down * across * splits > sms);
    let shared_bytes = if shares_sm { HALF_AN_SM } else { Variant::HOPPER_SHARED_BYTES };
    // The tiles of a column run together, and share its weights in L2.
    Tiling { splits: splits as u32, group_rows: down as u32, shared_bytes, ..plain }
}
