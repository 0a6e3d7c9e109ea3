//! `a · bᵀ` and an epilogue, for a batch of matrices.
//!
//! The kernels share one view of the operands: `a` is M × K and `b` is N × K, whichever way they are stored. A batch
//! has two axes, the outer one first. If it needs only one, the inner axis has size 1. Split-K runs as a batch of
//! shorter products into scratch memory, which [`SPLIT_K_REDUCE`] adds up.

mod epilogue;
pub mod gemv;
pub mod int4;
pub mod naive;
pub mod portable;
mod problem;
pub mod scaled;
mod scaling;
mod schedule;
pub mod sm90;
pub mod split_k;

pub use epilogue::{Addend, Epilogue, Matrix};
use ferrokern_simt::{bf16, f16, kernels};
use portable::{Fma, TensorCores};
pub use problem::{Access, Operand, Problem};
pub use scaling::{Format, Scaled, Scaling};
pub use schedule::{Counts, Schedule};

use crate::parts::schedule::NAIVE_THREADS;

kernels! {
    /// TMA and `wgmma`, in tiles of 128 rows. For `f32` the products are in TF32.
    pub static SM90_128: sm90::Params = gemm_sm90_m128<T in [f16, bf16, f32]> {
        body: sm90::run::<T, 2, 32>, targets: Hopper, threads: sm90::threads(2), blocks_per_sm: 1, cluster: 2,
        shared_bytes: ferrokern_simt::Variant::HOPPER_SHARED_BYTES,
    }
    /// TMA and `wgmma`, in tiles of 64 rows. It leaves room on its SM for the next kernel to start.
    pub static SM90_64: sm90::Params = gemm_sm90_m64<T in [f16, bf16, f32]> {
        body: sm90::run::<T, 1, 16>, targets: Hopper, threads: sm90::threads(1), blocks_per_sm: 2, cluster: 2,
        shared_bytes: ferrokern_simt::Variant::HOPPER_SHARED_BYTES,
    }
    /// `cp.async` and `mma`, in tiles of 128 rows. For `f32` the products are in TF32.
    pub static SM80_128: portable::Params = gemm_sm80_m128<T in [f16, bf16, f32]> {
        body: portable::run::<TensorCores<T>, 4, 4, 3>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 3 * TensorCores::<T>::stage_bytes(128),
    }
    /// [`SM80_128`] in tiles of 64 rows.
    pub static SM80_64: portable::Params = gemm_sm80_m64<T in [f16, bf16, f32]> {
        body: portable::run::<TensorCores<T>, 2, 4, 3>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 3 * TensorCores::<T>::stage_bytes(64),
    }
    /// [`SM80_128`] in tiles of 16 rows. It cannot take an MN-major `a`.
    pub static SM80_16: portable::Params = gemm_sm80_m16<T in [f16, bf16, f32]> {
        body: portable::run::<TensorCores<T>, 1, 2, 4>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 3, shared_bytes: 4 * TensorCores::<T>::stage_bytes(16),
    }
    /// Exact `f32`, in tiles of 128 rows.
    pub static FMA_128: portable::Params = gemm_fma_m128<T in [f32]> {
        body: portable::run::<Fma, 4, 4, 2>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 2 * Fma::stage_bytes(128),
    }
    /// Exact `f32`, in tiles of 64 rows.
    pub static FMA_64: portable::Params = gemm_fma_m64<T in [f32]> {
        body: portable::run::<Fma, 2, 4, 2>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 2 * Fma::stage_bytes(64),
    }
    /// Exact `f32`, in tiles of 16 rows.
    pub static FMA_16: portable::Params = gemm_fma_m16<T in [f32]> {
        body: portable::run::<Fma, 1, 2, 3>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 3 * Fma::stage_bytes(16),
    }
    /// One row, by FMA.
    pub static GEMV: gemv::Params = gemv<T in [f16, bf16, f32]> {
        body: gemv::run::<T>, targets: Both, threads: gemv::THREADS, blocks_per_sm: 4,
        shared_bytes: gemv::SHARED_BYTES,
    }
    /// Adds up the splits of a product, in order, and applies the epilogue.
    pub static SPLIT_K_REDUCE: split_k::Params = gemm_split_k_reduce<T in [f16, bf16, f32]> {
        body: split_k::run::<T>, targets: Both, threads: split_k::THREADS, blocks_per_sm: 5, shared_bytes: 0,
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
