//! Matrices spread over a warp's registers, as the tensor cores hold them.
//!
//! A strip is 16 rows of [`Sums`] tiles side by side. `mma` and `wgmma` agree on its layout.

use ferrokern_simt::mma::{self, Sums};
use ferrokern_simt::{Float, Half, thread, warp};

use super::tile::{SharedTile, Window};

/// The row of a strip that this lane's sums 0 and 1 (`half` 0) or 2 and 3 (`half` 1) belong to.
pub fn row(half: usize) -> u32 {
    warp::lane() / 4 + 8 * half as u32
}

/// The column of this lane's even sums in tile `tile`; its odd sums are in the next.
pub fn column(tile: usize) -> u32 {
    warp::lane() % 4 * 2 + 8 * tile as u32
}

/// Rounds the strip's `step`th 16 columns into a left operand.
pub fn narrow<T: Half>(strip: &[Sums], step: usize) -> [u32; 4] {
    core::array::from_fn(|i| {
        let sums = strip[2 * step + i / 2];
        T::pack(sums[i % 2 * 2], sums[i % 2 * 2 + 1])
    })
}

/// The left operand at the 16 rows from `row`, and their `step`th 16 columns.
pub fn load_left<T: Half>(tile: impl SharedTile<T>, row: u32, step: u32) -> [u32; 4] {
    mma::load_matrices::<T, false>(tile.packet(row + warp::lane() % 16, 2 * step + warp::lane() / 16))
}

/// Two right operands: the 16 rows from `row`, at their `step`th 16 columns of depth.
pub fn load_right<T: Half>(tile: impl SharedTile<T>, row: u32, step: u32) -> [[u32; 2]; 2] {
    let lane = warp::lane();
    let m =
        mma::load_matrices::<T, false>(tile.packet(row + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
    [[m[0], m[1]], [m[2], m[3]]]
}

/// Two right operands: the 16 columns from `column`, at the `step`th 16 rows of depth.
pub fn load_right_transposed<T: Half>(tile: impl SharedTile<T>, column: u32, step: u32) -> [[u32; 2]; 2] {
    let m = mma::load_matrices::<T, true>(
        tile.packet(16 * step + warp::lane() % 16, column / 8 + warp::lane() / 16),
    );
    [[m[0], m[1]], [m[2], m[3]]]
}

/// Hopper: rounds a strip into the 16 rows of `tile` from `row`.
pub fn stage<T: Half>(strip: &[Sums], tile: impl SharedTile<T>, row: u32) {
    for step in 0..strip.len() / 2 {
        let place = tile.packet(row + warp::lane() % 16, 2 * step as u32 + warp::lane() / 16);
        mma::store_matrices(place, narrow::<T>(strip, step));
    }
}

/// Rounds a strip straight into global memory.
pub fn store<T: Float>(strip: &[Sums], window: Window<T>) {
    let is_whole = window.aligned && window.columns as usize >= 8 * strip.len();
    for half in 0..2 {
        let start = window.corner.at(row(half) as usize * window.row_stride + column(0) as usize);
        let columns = if row(half) < window.rows { window.columns } else { 0 };
        let pair = |tile: usize| [0, 1].map(|i| strip[tile][2 * half + i]);
        if is_whole && columns > 0 {
            for tile in 0..strip.len() {
                match size_of::<T>() {
                    2 => start.at(8 * tile).cast().store(T::to_word(|i| pair(tile)[i])),
                    _ => start.at(8 * tile).cast().store(pair(tile)),
                }
            }
        } else {
            for tile in 0..strip.len() {
                for i in 0..2 {
                    if column(tile) + (i as u32) < columns {
                        start.at(8 * tile + i).store(T::from_f32(pair(tile)[i]));
                    }
                }
            }
        }
    }
}

/// The `index`th 64 columns of `strip`, where `index` is known only at run time.
///
/// An epilogue that loops over these is compiled once, not once for each part, and stays in the cache.
pub fn select(strip: &[Sums], index: u32) -> [Sums; 8] {
    let mut chosen = [[0.0; 4]; 8];
    for part in 0..strip.len().div_ceil(8) {
        if part == 0 || index == part as u32 {
            for tile in 8 * part..strip.len().min(8 * part + 8) {
                chosen[tile % 8] = strip[tile].map(thread::opaque);
            }
        }
    }
    chosen
}
