//! `a · bᵀ` and an epilogue, for a batch of matrices.
//!
//! The kernels share one view of the operands: `a` is M × K and `b` is N × K, whichever way they are stored. A batch
//! has two axes, the outer one first. If it needs only one, the inner axis has size 1. Split-K runs as a batch of
//! shorter products into scratch memory, which [`SPLIT_K_REDUCE`] adds up.
//!
//! Each target has one driver, [`sm90::Driver`] and [`portable::Driver`]. A kernel is a driver with a main loop and a
//! [`Fusion`]. Its type is that of the bias, the addends and the output, and of the operands unless they are quantized.

mod block_scales;
pub mod convolution;
pub mod custom;
mod epilogue;
pub mod expand;
pub mod few_channels;
pub mod gemv;
pub mod grouped;
pub mod naive;
pub mod pack;
pub mod portable;
mod problem;
mod schedule;
pub mod sm90;
pub mod split_k;
pub mod weight_only_gemv;

pub use block_scales::BlockScaling;
pub use epilogue::{Addend, Epilogue, Function, FunctionParams, Fusion, Matrix};
use epilogue::{Prescaled, Scaled};
use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Variant, bf16, e4m3, f16, kernels};
use portable::{Fma, Rows16, Rows64, Rows128, TensorCores, block_scaled, weight_only};
pub use problem::{Access, Format, Operand, Problem};
pub use schedule::{Partition, STEP_UNITS, Schedule};
use sm90::decoding::{self, DecodingParams};
use sm90::{BlockScaled, Plain, Promoting, deferred};

use crate::parts::schedule::NAIVE_THREADS;
use crate::parts::weight::runs;

/// [`kernels!`], with a line for each kernel whose driver knows its launch bounds.
macro_rules! drivers {
    (sm90 { $($hopper:ident = $hopper_name:ident<$($hopper_type:ident),+>: $hopper_driver:ty;)+ }
     portable { $($handle:ident = $name:ident<$($type:ident),+> on $targets:ident: $driver:ty;)+ } $($others:tt)+) => {
        kernels! {
            $(#[doc = concat!("`", stringify!($hopper_driver), "`")]
            pub static $hopper: sm90::Params = $hopper_name<T in [$($hopper_type),+]> {
                body: <$hopper_driver>::run, targets: Hopper, threads: <$hopper_driver>::THREADS,
                blocks_per_sm: <$hopper_driver>::BLOCKS_PER_SM, cluster: 2, shared_bytes: Variant::HOPPER_SHARED_BYTES,
            })+
            $(#[doc = concat!("`", stringify!($driver), "`")]
            pub static $handle: portable::Params = $name<T in [$($type),+]> {
                body: <$driver>::run, targets: $targets, threads: <$driver>::THREADS,
                blocks_per_sm: <$driver>::BLOCKS_PER_SM, shared_bytes: <$driver>::SHARED_BYTES,
            })+
            $($others)+
        }
    };
}

drivers! {
    sm90 {
        SM90_128 = gemm_sm90_m128<f16, bf16, f32>: sm90::Rows128<Plain<T>, T>;
        SM90_64 = gemm_sm90_m64<f16, bf16, f32>: sm90::Rows64<Plain<T>, T>;
        SCALED_SM90_128 = scaled_gemm_sm90_m128<f16, bf16>: sm90::Rows128<Plain<i8>, Scaled<T>>;
        SCALED_SM90_64 = scaled_gemm_sm90_m64<f16, bf16>: sm90::Rows64<Plain<i8>, Scaled<T>>;
        PROMOTING_SM90_128 = promoting_gemm_sm90_m128<f16, bf16>: sm90::Rows128<Promoting, Scaled<T>>;
        PROMOTING_SM90_64 = promoting_gemm_sm90_m64<f16, bf16>: sm90::Rows64<Promoting, Scaled<T>>;
        BLOCK_SCALED_SM90_128 = block_scaled_gemm_sm90_m128<f16, bf16>: sm90::Rows128<Promoting<BlockScaled>, Prescaled<T>>;
        BLOCK_SCALED_SM90_64 = block_scaled_gemm_sm90_m64<f16, bf16>: sm90::Rows64<Promoting<BlockScaled>, Prescaled<T>>;
        INT4_SM90_64 = int4_gemm_sm90_m64<f16, bf16>: sm90::int4::Rows64<T>;
        INT4_SM90_16 = int4_gemm_sm90_m16<f16, bf16>: sm90::int4::Rows16<T>;
    }
    portable {
        SM80_WIDE = gemm_sm80_wide<f16, bf16> on Portable: portable::wide::Rows128<T, 2>;
        SM80_SQUARE = gemm_sm80_square<f16, bf16> on Portable: portable::wide::Rows128<T, 1>;
        SM80_128 = gemm_sm80_m128<f16, bf16, f32> on Portable: Rows128<TensorCores<T>, T>;
        SM80_64 = gemm_sm80_m64<f16, bf16, f32> on Portable: Rows64<TensorCores<T>, T>;
        SM80_16 = gemm_sm80_m16<f16, bf16, f32> on Portable: Rows16<TensorCores<T>, T>;
        FMA_128 = gemm_fma_m128<f32> on Portable: Rows128<Fma, T>;
        FMA_64 = gemm_fma_m64<f32> on Portable: Rows64<Fma, T>;
        FMA_16 = gemm_fma_m16<f32> on Portable: Rows16<Fma, T>;
        I8_SM80_128 = i8_gemm_sm80_m128<f16, bf16> on Portable: Rows128<TensorCores<i8>, Scaled<T>>;
        I8_SM80_64 = i8_gemm_sm80_m64<f16, bf16> on Portable: Rows64<TensorCores<i8>, Scaled<T>>;
        I8_SM80_16 = i8_gemm_sm80_m16<f16, bf16> on Portable: Rows16<TensorCores<i8>, Scaled<T>>;
        // Widening FP8 to `f16` leaves too few registers for a tile of 128 rows.
        E4M3_SM80_64 = e4m3_gemm_sm80_m64<f16, bf16> on Portable: Rows64<TensorCores<e4m3>, Scaled<T>>;
        E4M3_SM80_16 = e4m3_gemm_sm80_m16<f16, bf16> on Portable: Rows16<TensorCores<e4m3>, Scaled<T>>;
        BLOCK_SCALED_SM80_64 = block_scaled_gemm_sm80_m64<f16, bf16> on Portable: block_scaled::Rows64<Prescaled<T>>;
        BLOCK_SCALED_SM80_16 = block_scaled_gemm_sm80_m16<f16, bf16> on Portable: block_scaled::Rows16<Prescaled<T>>;
        INT4_SM80_32 = int4_gemm_sm80_m32<f16, bf16> on Portable: portable::int4::Rows32<T>;
        INT4_SM80_16 = int4_gemm_sm80_m16<f16, bf16> on Portable: portable::int4::Rows16<T>;
        WEIGHT_ONLY_32 = weight_only_gemm_m32<f16, bf16> on Both: weight_only::Rows32<T>;
        WEIGHT_ONLY_16 = weight_only_gemm_m16<f16, bf16> on Both: weight_only::Rows16<T>;
    }
    /// Hopper's product with one tile for each block.
    pub static SINGLE_WAVE_SM90: sm90::Params = single_wave_gemm_sm90<T in [f16, bf16]> {
        body: sm90::single_wave::run::<T>, targets: Hopper, threads: sm90::single_wave::THREADS,
        blocks_per_sm: 1, cluster: 2, shared_bytes: Variant::HOPPER_SHARED_BYTES,
    }
    /// Hopper's product whose stores overlap the next tile.
    pub static DEFERRED_SM90: sm90::Params = deferred_gemm_sm90<T in [f16, bf16]> {
        body: deferred::run::<T, deferred::Rounded, _>, targets: Hopper, threads: deferred::THREADS,
        blocks_per_sm: 1, cluster: 2, shared_bytes: Variant::HOPPER_SHARED_BYTES,
    }
    /// The same with GELU, which overlaps it too.
    pub static DEFERRED_GELU_SM90: sm90::Params = deferred_gelu_gemm_sm90<T in [f16, bf16]> {
        body: deferred::run::<T, deferred::Gelu, _>, targets: Hopper, threads: deferred::THREADS,
        blocks_per_sm: 1, cluster: 2, shared_bytes: Variant::HOPPER_SHARED_BYTES,
    }
    /// Hopper's product in tiles of any height up to 200.
    pub static SWAPPED_SM90: sm90::Params = swapped_gemm_sm90<T in [f16, bf16]> {
        body: sm90::swapped::run::<T>, targets: Hopper, threads: sm90::swapped::THREADS,
        blocks_per_sm: 1, cluster: Variant::MAX_CLUSTER, shared_bytes: Variant::HOPPER_SHARED_BYTES,
    }
    /// The same with 64, 128 or 192 columns.
    pub static NARROW_SWAPPED_SM90: sm90::Params = narrow_swapped_gemm_sm90<T in [f16, bf16]> {
        body: sm90::swapped::run_narrow::<T>, targets: Hopper, threads: sm90::swapped::NARROW_THREADS,
        blocks_per_sm: 1, cluster: Variant::MAX_CLUSTER, shared_bytes: Variant::HOPPER_SHARED_BYTES,
    }
    /// One row, by FMA.
    pub static GEMV: gemv::Params = gemv<T in [f16, bf16, f32]> {
        body: gemv::run::<T, T>, targets: Both, threads: gemv::THREADS, blocks_per_sm: gemv::BLOCKS_PER_SM,
        shared_bytes: gemv::SHARED_BYTES,
    }
    /// The same, with the row's RMSNorm.
    pub static NORM_GEMV: gemv::NormParams = gemv_rms_norm<T in [f16, bf16, f32]> {
        body: gemv::run_with_norm::<T>, targets: Both, threads: gemv::THREADS, blocks_per_sm: gemv::BLOCKS_PER_SM,
        shared_bytes: gemv::SHARED_BYTES,
    }
    /// Hopper's product with a quantized weight, in tiles of 16 rows.
    pub static WEIGHT_ONLY_SM90_16: DecodingParams = weight_only_gemm_sm90_m16<T in [f16, bf16]> {
        body: decoding::run::<T, 2>, targets: Hopper, threads: decoding::Kernel::<T, 2>::THREADS, blocks_per_sm: 1,
        shared_bytes: Variant::HOPPER_SHARED_BYTES,
    }
    /// The same in tiles of 64.
    pub static WEIGHT_ONLY_SM90_64: DecodingParams = weight_only_gemm_sm90_m64<T in [f16, bf16]> {
        body: decoding::run::<T, 8>, targets: Hopper, threads: decoding::Kernel::<T, 8>::THREADS, blocks_per_sm: 1,
        shared_bytes: Variant::HOPPER_SHARED_BYTES,
    }
    /// Up to 8 rows with a quantized weight.
    pub static WEIGHT_ONLY_GEMV_8: weight_only_gemv::Params = weight_only_gemv_m8<T in [f16, bf16]> {
        body: weight_only_gemv::run::<T, 1>, targets: Both, threads: weight_only_gemv::WARPS * LANES,
        blocks_per_sm: weight_only_gemv::BLOCKS_PER_SM,
        shared_bytes: weight_only_gemv::shared_bytes(weight_only_gemv::WARPS, 1),
    }
    /// The same for up to 16, once they are arranged.
    pub static WEIGHT_ONLY_GEMV_16: weight_only_gemv::Params = weight_only_gemv_m16<T in [f16, bf16]> {
        body: weight_only_gemv::run::<T, 2>, targets: Both, threads: weight_only_gemv::WARPS * LANES,
        blocks_per_sm: weight_only_gemv::BLOCKS_PER_SM,
        shared_bytes: weight_only_gemv::shared_bytes(weight_only_gemv::WARPS, 2),
    }
    /// Arranges them.
    pub static ARRANGE: weight_only_gemv::Arrangement = weight_only_arrange<T in [u16]> {
        body: weight_only_gemv::arrange, targets: Both, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Adds up the splits of a product, in order, and applies the epilogue.
    pub static SPLIT_K_REDUCE: split_k::Params = gemm_split_k_reduce<T in [f16, bf16, f32]> {
        body: split_k::run::<T>, targets: Both, threads: split_k::THREADS, blocks_per_sm: 5, shared_bytes: 0,
    }
    /// The same for 8-bit operands with a scale for each row.
    pub static SCALED_SPLIT_K_REDUCE: split_k::Params = scaled_gemm_split_k_reduce<T in [f16, bf16]> {
        body: split_k::run::<Scaled<T>>, targets: Both, threads: split_k::THREADS, blocks_per_sm: 5, shared_bytes: 0,
    }
    /// Decodes some rows of a quantized weight into a 16-bit matrix. It waits for loads, so an SM holds five blocks.
    pub static EXPAND: expand::Params = weight_expand<T in [f16, bf16]> {
        body: expand::run::<T>, targets: Both, threads: runs::THREADS, blocks_per_sm: 5,
        shared_bytes: runs::SHARED_BYTES,
    }
    /// Copies an operand into packed, aligned rows.
    pub static PACK: pack::Params = gemm_pack<T in [u8, u16, u32]> {
        body: pack::run::<T>, targets: Hopper, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Stores the product as `f32`, with a thread for each element.
    pub static NAIVE_PRODUCT: naive::Params = gemm_naive_product<T in [f16, bf16, f32]> {
        body: naive::product::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Applies the epilogue to a stored product, with a thread for each element of the output.
    pub static NAIVE_EPILOGUE: naive::Params = gemm_naive_epilogue<T in [f16, bf16, f32]> {
        body: naive::epilogue::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
