//! A warp's two products in the portable kernel: by `mma` for 16-bit elements, by FMA for `f32`.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::mma::{self, AccFragment};
use ferrokern_simt::{Float, Half, bf16, f16, thread, warp};

use crate::parts::fragment;
use crate::parts::tile::SharedTile;

/// `S` warp tiles of 16 queries, each of `N` fragments of 8 columns.
pub type WarpTiles<const S: usize, const N: usize> = [[AccFragment; N]; S];

pub trait Products: Float {
    /// `scores += q · kᵀ`, for the queries from `row`.
    fn qk_product<const S: usize, const N: usize>(
        scores: &mut WarpTiles<S, N>,
        q: impl SharedTile<Self>,
        row: u32,
        k: impl SharedTile<Self>,
        dim: u32,
    );
    /// `output += weights · v`.
    fn pv_product<const S: usize, const N: usize, const K: usize>(
        output: &mut WarpTiles<S, N>,
        weights: &WarpTiles<S, K>,
        v: impl SharedTile<Self>,
    );
}

trait OnTensorCores: Half {}
impl OnTensorCores for f16 {}
impl OnTensorCores for bf16 {}

impl<T: OnTensorCores> Products for T {
    fn qk_product<const S: usize, const N: usize>(
        scores: &mut WarpTiles<S, N>,
        q: impl SharedTile<T>,
        row: u32,
        k: impl SharedTile<T>,
        dim: u32,
    ) {
        for step in 0..dim / 16 {
            let left = array::from_fn(|warp_tile| fragment::load_left(q, row + 16 * warp_tile as u32, step));
            accumulate::<T, S, N>(scores, left, |key| fragment::load_right(k, key, step));
        }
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

/// `right` loads the operands for the 16 columns from a given one, which all the warp tiles share.
pub fn accumulate<T: Half, const S: usize, const N: usize>(
    warp_tiles: &mut WarpTiles<S, N>,
    left: [[u32; 4]; S],
    right: impl Fn(u32) -> [[u32; 2]; 2],
) {
    for pair in 0..N / 2 {
        let right = right(16 * pair as u32);
        for warp_tile in 0..S {
            mma::multiply::<T>(&mut warp_tiles[warp_tile][2 * pair], left[warp_tile], right[0]);
            mma::multiply::<T>(&mut warp_tiles[warp_tile][2 * pair + 1], left[warp_tile], right[1]);
        }
    }
}

impl Products for f32 {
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
