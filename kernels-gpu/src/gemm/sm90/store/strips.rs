//! A warp's stores of results that are already rounded, a strip of a part at a time.

use ferrokern_simt::mma;

use super::{Output, PART_COLUMNS};
use crate::gemm::epilogue::Fusion;
use crate::gemm::schedule::TileOrigin;
use crate::parts::fragment;
use crate::parts::tile::SharedTile;

/// Columns of a [`Strip`].
const STRIP_COLUMNS: u32 = 16;
/// Strips in a part.
pub const PART_STRIPS: u32 = PART_COLUMNS / STRIP_COLUMNS;

/// The columns of a warp tile that one `stmatrix` stores, in the output's type.
pub type Strip = [u32; 4];

impl<F: Fusion> Output<'_, F> {
    /// Waits for the buffer of the next part.
    pub fn open_part(&mut self) {
        self.next_buffer();
    }

    /// Puts `strip` in place `index` of that part.
    pub fn stage_strip(&self, strip: Strip, index: u32) {
        let lane = fragment::opaque_lane();
        let place = self.buffer(self.filled - 1).vector(lane % 16, 2 * index + lane / 16);
        mma::store_matrices::<F::Output, false>(place, strip);
    }

    /// Stores up to `columns` of that part, as number `index` of the warp tile at `origin`.
    pub fn close_part(&self, index: u32, origin: TileOrigin, columns: u32) {
        self.store_buffer(self.buffer(self.filled - 1), origin.moved(0, index * PART_COLUMNS), columns);
    }
}
