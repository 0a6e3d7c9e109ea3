//! Products of 8-bit operands. They use the 16-bit kernels' main loops, and scale the accumulator before the
//! epilogue. On Hopper, [`Format::E4m3`] has a main loop of its own.
//!
//! A kernel's type is that of the bias, the addends and the output. If those are `f32`, either variant will do.

mod split_k;

use ferrokern_simt::math::fma;
use ferrokern_simt::{Float, Variant, bf16, e4m3, f16, kernels};

use super::epilogue::TileOrigin;
use super::portable::TensorCores;
use super::problem::Problem;
use super::scaling::{Format, Scaled};
use super::{naive, portable, sm90};
use crate::parts::schedule::NAIVE_THREADS;

fn naive_product(Scaled { plain, scaling }: &Scaled<naive::Params>) {
    let Problem { a, b, k, .. } = &plain.problem;
    for element @ TileOrigin { row, column, .. } in plain.elements() {
        let quantized =
            (0..*k).map(|k| [a.at::<u8>([0; 2], row, k).load(), b.at::<u8>([0; 2], column, k).load()]);
        let sum = if scaling.format == Format::I8 {
            quantized.map(|[a, b]| i32::from(a as i8) * i32::from(b as i8)).sum::<i32>() as f32
        } else {
            quantized.fold(0.0, |sum, [a, b]| fma(e4m3(a).to_f32(), e4m3(b).to_f32(), sum))
        };
        let scaled = sum * scaling.rows.at(row).load() * scaling.columns.at(column).load();
        plain.product.of().at(plain.product_index(element)).store(scaled);
    }
}

kernels! {
    /// As [`super::SM90_128`], for all but [`Format::E4m3`].
    pub static SM90_128: Scaled<sm90::Params> = scaled_gemm_sm90_m128<T in [f16, bf16]> {
        body: sm90::run_scaled::<T, 2, 32, false>, targets: Hopper, threads: sm90::threads(2), blocks_per_sm: 1,
        cluster: 2, shared_bytes: Variant::HOPPER_SHARED_BYTES,
    }
    /// As [`super::SM90_64`], for all but [`Format::E4m3`].
    pub static SM90_64: Scaled<sm90::Params> = scaled_gemm_sm90_m64<T in [f16, bf16]> {
        body: sm90::run_scaled::<T, 1, 16, false>, targets: Hopper, threads: sm90::threads(1), blocks_per_sm: 2,
        cluster: 2, shared_bytes: Variant::HOPPER_SHARED_BYTES,
    }
    /// As [`super::SM90_128`], for [`Format::E4m3`], in widths that are multiples of 64.
    pub static PROMOTING_128: Scaled<sm90::Params> = promoting_gemm_sm90_m128<T in [f16, bf16]> {
        body: sm90::run_scaled::<T, 2, 32, true>, targets: Hopper, threads: sm90::threads(2), blocks_per_sm: 1,
        cluster: 2, shared_bytes: Variant::HOPPER_SHARED_BYTES,
    }
    /// As [`super::SM90_64`], for [`Format::E4m3`], in widths that are multiples of 32.
    pub static PROMOTING_64: Scaled<sm90::Params> = promoting_gemm_sm90_m64<T in [f16, bf16]> {
        body: sm90::run_scaled::<T, 1, 16, true>, targets: Hopper, threads: sm90::threads(1), blocks_per_sm: 2,
        cluster: 2, shared_bytes: Variant::HOPPER_SHARED_BYTES,
    }
    /// As [`super::SM80_128`], for `i8`.
    pub static I8_SM80_128: Scaled<portable::Params> = i8_gemm_sm80_m128<T in [f16, bf16]> {
        body: portable::scaled::run::<i8, T, 4, 4, 3>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 3 * TensorCores::<i8>::stage_bytes(128),
    }
    /// [`I8_SM80_128`] in tiles of 64 rows.
    pub static I8_SM80_64: Scaled<portable::Params> = i8_gemm_sm80_m64<T in [f16, bf16]> {
        body: portable::scaled::run::<i8, T, 2, 4, 3>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 3 * TensorCores::<i8>::stage_bytes(64),
    }
    /// [`I8_SM80_128`] in tiles of 16 rows.
    pub static I8_SM80_16: Scaled<portable::Params> = i8_gemm_sm80_m16<T in [f16, bf16]> {
        body: portable::scaled::run::<i8, T, 1, 2, 4>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 3, shared_bytes: 4 * TensorCores::<i8>::stage_bytes(16),
    }
    /// As [`super::SM80_64`], for FP8. Widening it to `f16` leaves too few registers for a tile of 128 rows.
    pub static E4M3_SM80_64: Scaled<portable::Params> = e4m3_gemm_sm80_m64<T in [f16, bf16]> {
        body: portable::scaled::run::<e4m3, T, 2, 4, 3>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 3 * TensorCores::<i8>::stage_bytes(64),
    }
    /// [`E4M3_SM80_64`] in tiles of 16 rows.
    pub static E4M3_SM80_16: Scaled<portable::Params> = e4m3_gemm_sm80_m16<T in [f16, bf16]> {
        body: portable::scaled::run::<e4m3, T, 1, 2, 4>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 3, shared_bytes: 4 * TensorCores::<i8>::stage_bytes(16),
    }
    /// Adds up the splits of a product, scales the total, and applies the epilogue.
    pub static SPLIT_K_REDUCE: Scaled<super::split_k::Params> = scaled_gemm_split_k_reduce<T in [f16, bf16]> {
        body: split_k::run::<T>, targets: Both, threads: super::split_k::THREADS, blocks_per_sm: 5,
        shared_bytes: 0,
    }
    /// Stores the product times both scales, with a thread for each element. Alpha and the bias are left to the
    /// epilogue.
    pub static NAIVE_PRODUCT: Scaled<naive::Params> = scaled_gemm_naive_product<T in [f32]> {
        body: naive_product, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
