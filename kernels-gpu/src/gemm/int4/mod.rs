//! Products of 16-bit inputs with 4-bit weights, which stand for `(q - zero) · scale`, rounded to the input's type.
//!
//! The kernels decode the weights in registers, once for each tile of the input's rows. Where there are many tiles,
//! [`EXPAND`] decodes the weights once for the 16-bit kernels.

pub mod expand;
pub mod portable;
pub mod sm90;
mod weight;

use ferrokern_simt::math::fma;
use ferrokern_simt::quantized::decode_nibbles;
use ferrokern_simt::{Half, bf16, f16, kernels};
pub use weight::{STEP_UNITS, UNIT, Weight, nibble_place};

use super::epilogue::TileOrigin;
use super::naive;
use super::problem::Problem;
use crate::parts::schedule::NAIVE_THREADS;

/// The parameters of [`NAIVE_PRODUCT`], which takes the weight in place of the problem's `b`.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct NaiveParams {
    pub plain: naive::Params,
    pub weight: Weight,
}

fn naive_product<T: Half>(NaiveParams { plain, weight }: &NaiveParams) {
    let Problem { a, k, .. } = &plain.problem;
    for element @ TileOrigin { row, column, .. } in plain.elements() {
        let add = |sum, k: usize| {
            let (word, bit) = nibble_place(k);
            let quantized: u32 = weight.quantized(column, k / UNIT).cast().at(word).load();
            let pair = decode_nibbles::<T>(quantized >> bit, weight.scale_zero(column, k / UNIT).load());
            fma(a.at::<T>([0; 2], row, k).load().to_f32(), T::from_word(pair, 0), sum)
        };
        plain.product.of().at(plain.product_index(element)).store((0..*k).fold(0.0, add));
    }
}

kernels! {
    /// TMA and `wgmma`, in tiles of 32 or 64 rows.
    pub static SM90_64: sm90::Params = int4_gemm_sm90_m64<T in [f16, bf16]> {
        body: sm90::run::<T, 8>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: ferrokern_simt::Variant::HOPPER_SHARED_BYTES,
    }
    /// The same in tiles of 16. With half the shared memory, it leaves room for the next kernel to start.
    pub static SM90_16: sm90::Params = int4_gemm_sm90_m16<T in [f16, bf16]> {
        body: sm90::run::<T, 2>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 2,
        shared_bytes: ferrokern_simt::Variant::HOPPER_SHARED_BYTES,
    }
    /// `cp.async` and `mma`, in tiles of 16 rows.
    pub static SM80_16: portable::Params = int4_gemm_sm80_m16<T in [f16, bf16]> {
        body: portable::run::<T, 16, 1, 4>, targets: Portable, threads: portable::THREADS, blocks_per_sm: 2,
        shared_bytes: 4 * size_of::<portable::Stage<T, 16>>(),
    }
    /// [`SM80_16`] in tiles of 32 rows.
    pub static SM80_32: portable::Params = int4_gemm_sm80_m32<T in [f16, bf16]> {
        body: portable::run::<T, 32, 2, 3>, targets: Portable, threads: portable::THREADS, blocks_per_sm: 2,
        shared_bytes: 3 * size_of::<portable::Stage<T, 32>>(),
    }
    /// Decodes some rows of a weight into a 16-bit matrix.
    pub static EXPAND: expand::Params = int4_expand<T in [f16, bf16]> {
        body: expand::run::<T>, targets: Both, threads: expand::THREADS, blocks_per_sm: 6, shared_bytes: 0,
    }
    /// Stores the product as `f32`, with a thread for each element.
    pub static NAIVE_PRODUCT: NaiveParams = int4_gemm_naive_product<T in [f16, bf16]> {
        body: naive_product::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
