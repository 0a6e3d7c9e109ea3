//! The portable product of 8-bit operands.

use ferrokern_simt::{Float, Quantized, ScalarKind, e4m3};

use super::bytes::Bytes;
use super::engine::PANEL_ROWS;
use super::main_loop::{Params, Warps, for_each_tile, multiply};
use crate::gemm::scaling::Scaled;

pub fn run<Q: Quantized, T: Float, const WARP_TILES: usize, const PIECE: usize, const STAGES: u32>(
    params: &Scaled<Params>,
) {
    let (scaling, params, epilogue) = (&params.scaling, &params.plain, &params.plain.problem.epilogue);
    for_each_tile::<T, WARP_TILES, PIECE>(params, |tile| {
        let mut acc = multiply::<Bytes<Q>, WARP_TILES, PIECE, STAGES>(params, tile);
        if Q::KIND == ScalarKind::E4m3 {
            for sum in acc.as_flattened_mut().as_flattened_mut().as_flattened_mut() {
                *sum *= e4m3::HALF_FACTOR * e4m3::HALF_FACTOR;
            }
        }
        if !scaling.is_deferred {
            let (row, column) = Warps::<WARP_TILES, PIECE>::own_origin();
            let own = tile.moved(row, column);
            let second = if epilogue.gated { own.column } else { own.column + PANEL_ROWS as usize };
            let columns = [
                scaling.scale_and_bias::<T>(epilogue, own.column, false),
                scaling.scale_and_bias::<T>(epilogue, second, epilogue.gated),
            ];
            let rows: [_; WARP_TILES] =
                core::array::from_fn(|warp_tile| scaling.row_scales(epilogue, own.row + 16 * warp_tile));
            for (warp_tile, side) in (0..2 * WARP_TILES).map(|index| (index / 2, index % 2)) {
                scaling.apply::<T, _>(&mut acc[warp_tile][side], rows[warp_tile], columns[side]);
            }
        }
        acc
    });
}
