//! A warp's two products: by `mma` for 16-bit queries, over keys and values of the same type or FP8, and by FMA for
//! `f32`.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::mma::{self, AccFragment};
use ferrokern_simt::{Float, Half, bf16, e4m3, f16, thread, warp};

use crate::parts::fragment;
use crate::parts::tile::SharedTile;

/// `S` warp tiles of 16 queries, each of `N` fragments of 8 columns.
pub type WarpTiles<const S: usize, const N: usize> = [[AccFragment; N]; S];

/// The products of queries of type `T` with keys and values of this type.
pub trait Products<T: Float>: Float {
    /// `scores += q · kᵀ`, for the queries from `row`.
    fn qk_product<const S: usize, const N: usize>(
        scores: &mut WarpTiles<S, N>,
        q: impl SharedTile<T>,
        row: u32,
        k: impl SharedTile<Self>,
        dim: u32,
    );
    /// `output += weights · v`. FP8 leaves the columns in an order of its own, for [`sort_columns`].
    fn pv_product<const S: usize, const N: usize, const K: usize>(
        output: &mut WarpTiles<S, N>,
        weights: &WarpTiles<S, K>,
        v: impl SharedTile<Self>,
    );
}

pub trait OnTensorCores: Half {}
impl OnTensorCores for f16 {}
impl OnTensorCores for bf16 {}

/// The first of the two columns that this lane holds in fragment `tile` of Q or of the output, over a cache of `C`.
///
/// `ldmatrix` gives a lane four FP8 columns in a row, where `mma` expects two pairs that lie 8 apart. Any order of K's
/// columns will do if Q has the same, so no data changes lanes.
pub fn column<C>(tile: usize) -> u32 {
    fragment::column(0) * if size_of::<C>() == 1 { 2 } else { 1 } + column_offset::<C>(tile)
}

/// The part of [`column`] that is the same in every lane.
pub fn column_offset<C>(tile: usize) -> u32 {
    (if size_of::<C>() == 1 { tile / 2 * 16 + tile % 2 * 2 } else { 8 * tile }) as u32
}

/// The `step`th left operand of QKᵀ. `pair` gives the upper or lower row's word at a fragment's [`column`].
pub fn query_operand<C>(step: usize, pair: impl Fn(usize, usize) -> u32) -> [u32; 4] {
    let [a, b, c, d] = array::from_fn(|i| pair(i % 2, 2 * step + i / 2));
    let (even, odd) = (|x: u32, y: u32| x & 0xffff | y << 16, |x: u32, y: u32| x >> 16 | y & 0xffff_0000);
    if size_of::<C>() == 1 { [even(a, c), even(b, d), odd(a, c), odd(b, d)] } else { [a, b, c, d] }
}

/// Puts a finished PV product over a cache of `C` in the order of [`column`].
pub fn sort_columns<C>(output: &mut [AccFragment]) {
    for pair in 0..if size_of::<C>() == 1 { output.len() / 2 } else { 0 } {
        let (even, odd) = (output[2 * pair], output[2 * pair + 1]);
        output[2 * pair] = [even[0], odd[0], even[2], odd[2]];
        output[2 * pair + 1] = [even[1], odd[1], even[3], odd[3]];
    }
}

/// `scores += q · kᵀ` by `mma`. `left` gives each warp tile's [`query_operand`] for a step.
pub fn qk_by_mma<T: Half, C: Float, const S: usize, const N: usize>(
    scores: &mut WarpTiles<S, N>,
    left: impl Fn(usize) -> [[u32; 4]; S],
    k: impl SharedTile<C>,
    dim: u32,
) {
    for step in 0..dim / 2 / C::PER_VECTOR as u32 {
        if size_of::<C>() == 2 {
            accumulate::<T, S, N>(scores, left(step as usize), |key| fragment::load_right(k, key, step));
            continue;
        }
        thread::keep_rolled();
        // 32 bytes of FP8 are two steps of `mma`.
        let lefts = [left(2 * step as usize), left(2 * step as usize + 1)];
        for pair in 0..N / 2 {
            let words = fragment::load_right(k, 16 * pair as u32, step);
            for i in 0..4 {
                let right = e4m3::widen::<T>(words[i % 2][i / 2]);
                (0..S).for_each(|own| {
                    mma::multiply::<T>(&mut scores[own][2 * pair + i % 2], lefts[i / 2][own], right)
                });
            }
        }
    }
}

/// `right` loads the operands for the 16 columns from a given one, which all the warp tiles share.
fn accumulate<T: Half, const S: usize, const N: usize>(
    warp_tiles: &mut WarpTiles<S, N>,
    left: [[u32; 4]; S],
    mut right: impl FnMut(u32) -> [[u32; 2]; 2],
) {
    for pair in 0..N / 2 {
        let right = right(16 * pair as u32);
        for warp_tile in 0..S {
            mma::multiply::<T>(&mut warp_tiles[warp_tile][2 * pair], left[warp_tile], right[0]);
            mma::multiply::<T>(&mut warp_tiles[warp_tile][2 * pair + 1], left[warp_tile], right[1]);
        }
    }
}

impl<T: OnTensorCores> Products<T> for T {
    fn qk_product<const S: usize, const N: usize>(
        scores: &mut WarpTiles<S, N>,
        q: impl SharedTile<T>,
        row: u32,
        k: impl SharedTile<T>,
        dim: u32,
    ) {
        let left = |step| array::from_fn(|own| fragment::load_left(q, row + 16 * own as u32, step as u32));
        qk_by_mma::<T, T, S, N>(scores, left, k, dim);
    }

    fn pv_product<const S: usize, const N: usize, const K: usize>(
        output: &mut WarpTiles<S, N>,
        weights: &WarpTiles<S, K>,
        v: impl SharedTile<T>,
    ) {
        for step in 0..K / 2 {
            let left = array::from_fn(|warp_tile| fragment::narrow::<T>(&weights[warp_tile], step));
            accumulate::<T, S, N>(output, left, |column| {
                fragment::load_right_transposed(v, column, step as u32)
            });
        }
    }
}

/// FP8 is widened in registers, so sums keep the accuracy of `f32`.
impl<T: OnTensorCores> Products<T> for e4m3 {
    fn qk_product<const S: usize, const N: usize>(
        scores: &mut WarpTiles<S, N>,
        q: impl SharedTile<T>,
        row: u32,
        k: impl SharedTile<e4m3>,
        dim: u32,
    ) {
        let operand = |own: usize, step: usize| {
            let quads: [[u32; 2]; 2] = array::from_fn(|half| {
                let (row, first) = (row + 16 * own as u32 + fragment::row(half), column::<e4m3>(0));
                q.vector(row, 2 * step as u32 + first / 8).bytes_on(first % 8 * 2).load()
            });
            query_operand::<e4m3>(step, |half, tile| quads[half][tile % 2])
        };
        // With two warp tiles, the unrolled loop would have more operands in flight than there are registers for.
        let dim = if S > 1 { thread::opaque(dim) } else { dim };
        qk_by_mma::<T, e4m3, S, N>(scores, |step| array::from_fn(|own| operand(own, step)), k, dim);
    }

    fn pv_product<const S: usize, const N: usize, const K: usize>(
        output: &mut WarpTiles<S, N>,
        weights: &WarpTiles<S, K>,
        v: impl SharedTile<e4m3>,
    ) {
        for step in 0..K / 2 {
            let left = array::from_fn(|warp_tile| fragment::narrow::<T>(&weights[warp_tile], step));
            // One load moves pairs of bytes as if they were elements, and so brings 32 columns. A word then has two
            // keys of an even column, and two of the odd one beside it.
            let mut words = [[0; 2]; 2];
            accumulate::<T, S, N>(output, left, |column| {
                if column % 32 == 0 {
                    words = fragment::load_right_transposed(v, column / 2, step as u32);
                }
                let [early, late] = words[column as usize / 16 % 2];
                let (early, late) = (e4m3::widen::<T>(early), e4m3::widen::<T>(late));
                [[early[0], late[0]], [early[1], late[1]]]
            });
        }
    }
}

impl Products<f32> for f32 {
    fn qk_product<const S: usize, const N: usize>(
        scores: &mut WarpTiles<S, N>,
        q: impl SharedTile<f32>,
        row: u32,
        k: impl SharedTile<f32>,
        dim: u32,
    ) {
        (0..S)
            .for_each(|warp_tile| qk_by_fma(&mut scores[warp_tile], q, row + 16 * warp_tile as u32, k, dim));
    }

    fn pv_product<const S: usize, const N: usize, const K: usize>(
        output: &mut WarpTiles<S, N>,
        weights: &WarpTiles<S, K>,
        v: impl SharedTile<f32>,
    ) {
        (0..S).for_each(|warp_tile| pv_by_fma(&mut output[warp_tile], &weights[warp_tile], v));
    }
}

fn qk_by_fma(
    scores: &mut [AccFragment],
    q: impl SharedTile<f32>,
    row: u32,
    k: impl SharedTile<f32>,
    dim: u32,
) {
    for vector in 0..thread::opaque(dim / 4) {
        let queries = [0, 1].map(|half| q.vector(row + fragment::row(half), vector).load());
        for tile in 0..scores.len() {
            let keys = [0, 1].map(|i| k.vector(fragment::column(tile) + i, vector).load());
            for i in 0..4 {
                // Four terms are summed before they join the score, which keeps the rounding error of a long head
                // down.
                let terms = (0..4).fold(0.0, |sum, j| fma(queries[i / 2].get(j), keys[i % 2].get(j), sum));
                scores[tile][i] += terms;
            }
        }
    }
}

fn pv_by_fma<V: SharedTile<f32>>(output: &mut [AccFragment], weights: &[AccFragment], v: V) {
    let column = fragment::column(0);
    for holder in 0..thread::opaque(4) {
        for (weight_tile, odd) in (0..2 * weights.len()).map(|index| (index / 2, index % 2)) {
            let key = (8 * weight_tile + odd) as u32 + 2 * holder;
            // This branch is never taken, and only ends the basic block. In a single block, ptxas would start more
            // loads than the widest heads have registers for.
            if output.len() > 16 && thread::opaque(0) != 0 {
                continue;
            }
            let weight = [0, 2].map(|half| {
                f32::from_bits(warp::broadcast(
                    weights[weight_tile][half + odd].to_bits(),
                    warp::lane() & !3 | holder,
                ))
            });
            for tile in 0..output.len() {
                // The atom is added as a constant, so that all atoms share four swizzled offsets and their registers.
                let in_atom = v.vector(key, 2 * (tile as u32 % 4) + column / 4);
                let pair: [f32; 2] =
                    in_atom.bytes_on(tile as u32 / 4 * V::ATOM_BYTES + column % 4 * 4).load();
                for i in 0..4 {
                    output[tile][i] = fma(weight[i / 2], pair[i % 2], output[tile][i]);
                }
            }
        }
    }
}
