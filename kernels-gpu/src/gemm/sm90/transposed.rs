//! The tiles of the main loops that decode a weight in registers.
//!
//! `wgmma` takes only its A operand from registers. So the weight is that operand, and the accumulator holds the
//! transpose of the output: its width is the tile's rows of input.
//!
//! A warp has 16 rows of the weight: neighbours, or eight gates and their values. Rows `g` and `g + 8` of its operand
//! are rows `2 * g` and `2 * g + 1` of those, so that a lane gets both rows' scales in one load.

use core::array;

use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::{thread, warp};

use super::consumer::Consumer;
use crate::gemm::epilogue::{Epilogue, Fusion};
use crate::gemm::schedule::TileOrigin;
use crate::parts::fragment;
use crate::parts::schedule::remaining;

/// Rows of the weight in a tile.
pub const COLUMNS: u32 = 128;

/// Whether a `warp`'s `own` row is one of a gated product's values, and how far it is from the tile's first such row.
pub fn weight_row(epilogue: &Epilogue, warp: u32, own: u32) -> (bool, u32) {
    if epilogue.gated { (own >= 8, 8 * warp + own % 8) } else { (false, 16 * warp + own) }
}

/// Takes the accumulator of the tile at `origin` through the epilogue.
pub fn finish<F: Fusion, const TILES: usize>(consumer: &mut Consumer<TILES>, origin: TileOrigin) {
    let (params, epilogue) = (consumer.params, &consumer.params.epilogue);
    let origin = origin.moved(0, warp::index() * (16 >> u32::from(epilogue.gated)));
    let terms = epilogue.terms::<F>(origin);
    let warp_tiles = remaining(origin.row, epilogue.rows, params.width).div_ceil(16);
    let (pieces, _) = consumer.accumulator.fragments().as_chunks::<2>();
    for index in 0..if TILES == 2 { 1 } else { thread::opaque(warp_tiles) } {
        let (warp_tile, origin) = (transposed(fragment::select(pieces, index)), origin.moved(16 * index, 0));
        if epilogue.gated {
            epilogue.finish::<F, 1>(|second| [warp_tile[usize::from(second)]], terms, origin);
        } else {
            epilogue.finish::<F, 2>(|_| warp_tile, terms, origin);
        }
    }
}

/// Transposes two fragments of the accumulator into a 16 × 16 tile of the output.
fn transposed(acc: [AccFragment; 2]) -> [AccFragment; 2] {
    let lane = fragment::opaque_lane();
    array::from_fn(|tile| {
        let source = 16 * tile as u32 + lane % 4 * 4 + lane / 8;
        array::from_fn(|i| {
            let [even, odd] =
                [0, 1].map(|row| warp::broadcast(acc[i / 2][i % 2 * 2 + row].to_bits(), source));
            f32::from_bits(if lane & 4 == 0 { even } else { odd })
        })
    })
}
