//! A warp's two products in the portable kernel: by `mma` for 16-bit elements, by FMA for `f32`.

use ferrokern_simt::math::fma;
use ferrokern_simt::mma::{self, Sums};
use ferrokern_simt::{Float, Half, bf16, f16, thread, warp};

use crate::parts::fragment;
use crate::parts::tile::SharedTile;

pub trait Products: Float {
    /// `scores += q · kᵀ`, for the 16 queries from `row`.
    fn score(scores: &mut [Sums], q: impl SharedTile<Self>, row: u32, k: impl SharedTile<Self>, dim: u32);
    /// `output += weights · v`.
    fn mix<V: SharedTile<Self>>(output: &mut [Sums], weights: &[Sums], v: V);
}

trait OnTensorCores: Half {}
impl OnTensorCores for f16 {}
impl OnTensorCores for bf16 {}

impl<T: OnTensorCores> Products for T {
    fn score(scores: &mut [Sums], q: impl SharedTile<T>, row: u32, k: impl SharedTile<T>, dim: u32) {
        for step in 0..dim / 16 {
            let left = fragment::load_left(q, row, step);
            accumulate::<T>(scores, left, |key| fragment::load_right(k, key, step));
        }
    }

    fn mix<V: SharedTile<T>>(output: &mut [Sums], weights: &[Sums], v: V) {
        for step in 0..weights.len() / 2 {
            let left = fragment::narrow::<T>(weights, step);
            accumulate::<T>(output, left, |column| fragment::load_right_transposed(v, column, step as u32));
        }
    }
}

/// `right` loads the operands for the 16 columns of the strip from a given one.
pub fn accumulate<T: Half>(strip: &mut [Sums], left: [u32; 4], right: impl Fn(u32) -> [[u32; 2]; 2]) {
    for pair in 0..strip.len() / 2 {
        let right = right(16 * pair as u32);
        mma::multiply::<T>(&mut strip[2 * pair], left, right[0]);
        mma::multiply::<T>(&mut strip[2 * pair + 1], left, right[1]);
    }
}

impl Products for f32 {
    fn score(scores: &mut [Sums], q: impl SharedTile<f32>, row: u32, k: impl SharedTile<f32>, dim: u32) {
        for packet in 0..thread::opaque(dim / 4) {
            let queries = [0, 1].map(|half| q.packet(row + fragment::row(half), packet).load());
            for tile in 0..scores.len() {
                let keys = [0, 1].map(|i| k.packet(fragment::column(tile) + i, packet).load());
                for i in 0..4 {
                    // Summed apart first, which keeps the rounding errors of a long head down.
                    let terms =
                        (0..4).fold(0.0, |sum, j| fma(queries[i / 2].get(j), keys[i % 2].get(j), sum));
                    scores[tile][i] += terms;
                }
            }
        }
    }

    fn mix<V: SharedTile<f32>>(output: &mut [Sums], weights: &[Sums], v: V) {
        let column = fragment::column(0);
        for holder in 0..thread::opaque(4) {
            for (weight_tile, odd) in (0..2 * weights.len()).map(|index| (index / 2, index % 2)) {
                let key = (8 * weight_tile + odd) as u32 + 2 * holder;
                // Never taken. In one basic block, the assembler would start more loads than the widest heads
                // have registers for.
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
                    // Spelled so that the slabs share their swizzled offsets, which would each take a register.
                    let in_slab = v.packet(key, 2 * (tile as u32 % 4) + column / 4);
                    let pair: [f32; 2] =
                        in_slab.bytes_on(tile as u32 / 4 * V::SLAB_BYTES + column % 4 * 4).load();
                    for i in 0..4 {
                        output[tile][i] = fma(weight[i / 2], pair[i % 2], output[tile][i]);
                    }
                }
            }
        }
    }
}
