//! The usual epilogue of the widest warp tiles, through shared memory.
//!
//! From the registers, each store would write half a sector of eight rows. Here it writes whole vectors.

use ferrokern_simt::{Half, Shared, thread, warp};

use super::engine::{PANEL_ROWS, WarpAcc};
use crate::gemm::epilogue::{Epilogue, Fusion};
use crate::gemm::schedule::TileOrigin;
use crate::parts::activation::Activation;
use crate::parts::fragment;
use crate::parts::schedule::remaining;
use crate::parts::tile::{SharedTile, Tile};

/// Rows of a warp's accumulator.
const ROWS: u32 = 64;

/// Whether it only adds a bias, and stores rows of whole, aligned vectors of 16-bit elements.
pub fn suits(epilogue: &Epilogue) -> bool {
    epilogue.output.vectorized
        && !(epilogue.output.is_f32 || epilogue.gated || epilogue.has_addends)
        && epilogue.activation == Activation::IDENTITY
}

/// Stores a warp's accumulator, whose first element is at `own`. The whole block calls this, since it reuses the stages.
pub fn finish_warp<T: Half, F: Fusion>(acc: &WarpAcc<4, 4>, epilogue: &Epilogue, own: TileOrigin) {
    let biases = [0, PANEL_ROWS].map(|gap| epilogue.scale_and_bias::<F>(own.column + gap as usize, false));
    let (tile, lane) =
        (Shared::<Tile<T, { ROWS as usize }>>::base().at(warp::index()), fragment::opaque_lane());
    thread::sync_block();
    for (down, panel) in (0..8).map(|index| (index / 2, index % 2)) {
        let piece = acc[down][panel];
        let piece =
            if epilogue.is_affine { epilogue.affine::<F, 4>(piece, [1.0; 2], biases[panel]) } else { piece };
        for (across, half) in (0..8).map(|index| (index / 2, index % 2)) {
            let vector =
                tile.vector(16 * down as u32 + 8 * half as u32 + lane / 4, (4 * panel + across) as u32);
            vector.cast::<u32>().at(lane % 4).store(T::to_word(|i| piece[across][2 * half + i]));
        }
    }
    warp::sync();

    let (first_row, vector) = (lane / 8, lane % 8);
    let own = own.moved(first_row, vector / 4 * PANEL_ROWS + vector % 4 * 8);
    let window = epilogue.window::<T>(&epilogue.output, own, 1);
    let rows = if window.columns > 0 { remaining(own.row, epilogue.rows, ROWS) } else { 0 };
    let mut place = window.origin;
    for row in (0..ROWS / 4).map(|pass| 4 * pass) {
        let values = tile.vector(first_row + row, vector).load();
        if row < rows {
            place.cast().store(values);
        }
        place = place.at(4 * window.row_stride);
    }
}
