//! Layer normalisation of each row, after an optional residual add.

mod naive;
mod tuned;

use ferrokern_simt::{Address, bf16, f16, kernels};
pub use tuned::THREAD_COLUMNS;

use crate::parts::rows::{RowSpace, Rows};
use crate::parts::schedule::NAIVE_THREADS;

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub input: Rows,
    /// May be null.
    pub residual: Rows,
    pub output: Rows,
    pub weight: Address,
    /// May be null.
    pub bias: Address,
    pub space: RowSpace,
    pub columns: usize,
    pub inverse_columns: f32,
    pub epsilon: f32,
    /// The base-2 logarithm of the threads that share a row.
    pub row_threads_log2: u32,
    /// Whether every row is whole, aligned packets.
    pub wide: bool,
}

kernels! {
    /// Wide rows that fit the registers of up to 128 threads, read once.
    pub static SHORT: Params = layer_norm_short<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, 128, true>(params, true), targets: Both, threads: 128,
        blocks_per_sm: 16 / size_of::<T>() as u32, shared_bytes: size_of::<tuned::Storage>(),
    }
    /// [`SHORT`] for rows that are not wide.
    pub static RAGGED: Params = layer_norm_ragged<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, 128, true>(params, false), targets: Both, threads: 128, blocks_per_sm: 4,
        shared_bytes: size_of::<tuned::Storage>(),
    }
    /// Rows that fit the registers of up to 512 threads, read once.
    pub static LONG: Params = layer_norm_long<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, 512, true>(params, params.wide), targets: Both, threads: 512,
        blocks_per_sm: 1, shared_bytes: size_of::<tuned::Storage>(),
    }
    /// Rows of any length, read again for each pass.
    pub static STREAMED: Params = layer_norm_streamed<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, 256, false>(params, params.wide), targets: Both, threads: 256,
        blocks_per_sm: 1, shared_bytes: size_of::<tuned::Storage>(),
    }
    /// A thread for each row.
    pub static NAIVE: Params = layer_norm_naive<T in [f16, bf16, f32]> {
        body: naive::run::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
