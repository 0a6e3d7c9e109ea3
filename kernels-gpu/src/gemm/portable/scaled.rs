//! The portable product of 8-bit codes.

use ferrokern_simt::{Code, Float, ScalarKind, e4m3};

use super::bytes::Bytes;
use super::{PANEL_ROWS, Warps, for_each_tile, multiply};
use crate::gemm::scaled;

pub fn run<Q: Code, T: Float, const STRIPS: usize, const PIECE: usize, const STAGES: u32>(
    params: &scaled::Params<super::Params>,
) {
    let (scaling, params, epilogue) = (&params.scaling, &params.plain, &params.plain.problem.epilogue);
    for_each_tile::<T, STRIPS, PIECE>(params, |tile| {
        let mut sums = multiply::<Bytes<Q>, STRIPS, PIECE, STAGES>(params, tile);
        if Q::KIND == ScalarKind::E4m3 {
            for sum in sums.as_flattened_mut().as_flattened_mut().as_flattened_mut() {
                *sum *= e4m3::HALF_FACTOR * e4m3::HALF_FACTOR;
            }
        }
        if !scaling.is_deferred {
            let (row, column) = Warps::<STRIPS, PIECE>::own_corner();
            let own = tile.moved(row, column);
            let second = if epilogue.gated { own.column } else { own.column + PANEL_ROWS as usize };
            let columns = [
                scaling.column_terms::<T>(epilogue, own.column, false),
                scaling.column_terms::<T>(epilogue, second, epilogue.gated),
            ];
            let rows: [_; STRIPS] =
                core::array::from_fn(|strip| scaling.row_scales(epilogue, own.row + 16 * strip));
            for (strip, side) in (0..2 * STRIPS).map(|index| (index / 2, index % 2)) {
                scaling.apply::<T, _>(&mut sums[strip][side], rows[strip], columns[side]);
            }
        }
        sums
    });
}
