//! Matrices spread over a warp's registers, as the tensor cores hold them.
//!
//! A *warp tile* is 16 rows: a row of [`AccFragment`]s, each of 8 columns. `mma` and `wgmma` agree on its layout.

use core::array;

use ferrokern_simt::mma::{self, AccFragment};
use ferrokern_simt::{Float, Global, thread, warp};

use super::tile::{SharedTile, Window};
use super::vectors;

/// A warp tile of `N` fragments.
pub type WarpTile<const N: usize> = [AccFragment; N];

/// This lane's index, hidden from LLVM, which would hoist everything derived from it out of loops at any cost in
/// registers. ptxas may still hoist it, but counts the registers.
pub fn opaque_lane() -> u32 {
    thread::opaque(thread::index()) % warp::LANES
}

/// The row of a warp tile that holds elements 0 and 1 (`half` 0) or 2 and 3 (`half` 1) of this lane's fragments.
pub fn row(half: usize) -> u32 {
    opaque_lane() / 4 + 8 * half as u32
}

/// The column of elements 0 and 2 of this lane's fragment `tile`. Elements 1 and 3 are in the next column.
pub fn column(tile: usize) -> u32 {
    opaque_lane() % 4 * 2 + 8 * tile as u32
}

/// Rounds the warp tile's `step`th 16 columns into a left operand, of a 16-bit type.
pub fn narrow<T: Float>(warp_tile: &[AccFragment], step: usize) -> [u32; 4] {
    array::from_fn(|i| {
        let acc = warp_tile[2 * step + i / 2];
        T::to_word(|j| acc[i % 2 * 2 + j])
    })
}

/// The left operand at the 16 rows from `row`, and their `step`th 32 bytes of K.
pub fn load_left<T: Float>(tile: impl SharedTile<T>, row: u32, step: u32) -> [u32; 4] {
    let lane = opaque_lane();
    mma::load_matrices::<T, false>(tile.vector(row + lane % 16, 2 * step + lane / 16))
}

/// The left operand at the 16 columns from `column`, and the `step`th 16 rows of K.
pub fn load_left_transposed<T: Float>(tile: impl SharedTile<T>, column: u32, step: u32) -> [u32; 4] {
    let lane = opaque_lane();
    mma::load_matrices::<T, true>(
        tile.vector(16 * step + lane / 16 * 8 + lane % 8, column / 8 + lane / 8 % 2),
    )
}

/// Two right operands: the 16 rows from `row`, at their `step`th 32 bytes of K.
pub fn load_right<T: Float>(tile: impl SharedTile<T>, row: u32, step: u32) -> [[u32; 2]; 2] {
    let lane = opaque_lane();
    let m =
        mma::load_matrices::<T, false>(tile.vector(row + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
    [[m[0], m[1]], [m[2], m[3]]]
}

/// Two right operands: the 16 columns from `column`, at the `step`th 16 rows of K.
pub fn load_right_transposed<T: Float>(tile: impl SharedTile<T>, column: u32, step: u32) -> [[u32; 2]; 2] {
    let lane = opaque_lane();
    let m = mma::load_matrices::<T, true>(tile.vector(16 * step + lane % 16, column / 8 + lane / 16));
    [[m[0], m[1]], [m[2], m[3]]]
}

/// Hopper: rounds a warp tile into the 16 rows of a 16-bit `tile` from `row`.
pub fn stage<T: Float>(warp_tile: &[AccFragment], tile: impl SharedTile<T>, row: u32) {
    let lane = opaque_lane();
    for step in 0..warp_tile.len() / 2 {
        let place = tile.vector(row + lane % 16, 2 * step as u32 + lane / 16);
        mma::store_matrices::<T, false>(place, narrow::<T>(warp_tile, step));
    }
}

/// This lane's first element in the upper or lower `half` of a warp tile, and the window's columns from there on.
fn own_row<T>(window: Window<T>, half: usize) -> (Global<T>, u32) {
    let start = window.origin.at(row(half) as usize * window.row_stride + column(0) as usize);
    (start, if row(half) < window.rows { window.columns.saturating_sub(column(0)) } else { 0 })
}

/// Whether each lane's pairs of elements can move as one.
fn is_paired<T>(window: Window<T>) -> bool {
    window.aligned && window.columns.is_multiple_of(2)
}

/// Rounds a warp tile straight into global memory. An aligned window need only have its pairs aligned.
pub fn store<T: Float>(warp_tile: &[AccFragment], window: Window<T>) {
    let for_each_pair = |visit: &dyn Fn(Global<T>, u32, [f32; 2])| {
        for half in 0..2 {
            let (start, columns) = own_row(window, half);
            for tile in 0..warp_tile.len() {
                let pair = [0, 1].map(|i| warp_tile[tile][2 * half + i]);
                visit(start.at(8 * tile), columns.saturating_sub(8 * tile as u32), pair);
            }
        }
    };
    if is_paired(window) {
        for_each_pair(&|place, columns, pair| match size_of::<T>() {
            _ if columns == 0 => {}
            1 => place.cast().store(T::to_word(|i| pair[i % 2]) as u16),
            2 => place.cast().store(T::to_word(|i| pair[i])),
            _ => place.cast().store(pair),
        });
    } else {
        for_each_pair(&|place, columns, pair| {
            for i in 0..2 {
                if (i as u32) < columns {
                    place.at(i).store(T::from_f32(pair[i]));
                }
            }
        });
    }
}

/// A warp tile from global memory, with zeros where the window ends. See [`store`].
pub fn load<T: Float, const TILES: usize>(window: Window<T>) -> [AccFragment; TILES] {
    let rows = [0, 1].map(|half| own_row(window, half));
    let read = |tile: usize, i: usize| {
        (rows[i / 2].0.at(8 * tile + i % 2), ((8 * tile + i % 2) as u32) < rows[i / 2].1)
    };
    // Conversions wait until every load is in flight.
    if is_paired(window) && size_of::<T>() <= 2 {
        let word = |(place, exists): (Global<T>, bool)| match size_of::<T>() {
            1 => vectors::load_bits::<u16>(place.cast(), exists),
            _ => vectors::load_bits::<u32>(place.cast(), exists),
        };
        let [upper, lower]: [[u32; TILES]; 2] = [0, 2].map(|i| array::from_fn(|tile| word(read(tile, i))));
        return array::from_fn(|tile| {
            array::from_fn(|i| T::from_word(if i < 2 { upper[tile] } else { lower[tile] }, i % 2))
        });
    }
    if is_paired(window) {
        let pair = |(place, exists): (Global<T>, bool)| if exists { place.cast().load() } else { [0.0; 2] };
        let pairs: [_; TILES] = array::from_fn(|tile| [0, 2].map(|i| pair(read(tile, i))));
        return pairs.map(|pairs| array::from_fn(|i| pairs[i / 2][i % 2]));
    }
    let words: [[u32; 4]; TILES] = array::from_fn(|tile| {
        array::from_fn(|i| read(tile, i)).map(|(place, exists)| vectors::load_bits(place, exists))
    });
    words.map(|words| words.map(|word| T::from_word(word, 0)))
}

/// `parts[index]`, where `index` is known only at run time.
///
/// This lets an epilogue loop over the parts without being unrolled, so that it fits the instruction cache.
pub fn select<const TILES: usize>(parts: &[[AccFragment; TILES]], index: u32) -> [AccFragment; TILES] {
    let copy = |part: [AccFragment; TILES]| part.map(|acc| acc.map(thread::opaque));
    // The test is on an opaque bit. From `index == part`, the compiler would index at run time, through the stack.
    let (mut chosen, bit) = (copy(parts[0]), thread::opaque(1u32 << index));
    for part in 1..parts.len() {
        if bit & 1 << part != 0 {
            thread::keep_branch();
            chosen = copy(parts[part]);
        }
    }
    chosen
}
