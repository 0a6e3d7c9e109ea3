//! `output = activation(input + bias)`.

mod naive;
mod tuned;

use ferrokern_simt::{Address, bf16, f16, kernels};
pub use tuned::BLOCK_PACKETS;

use crate::parts::activation::Activation;
use crate::parts::divisor::Divisor;
use crate::parts::rows::{RowSpace, Rows};
use crate::parts::schedule::NAIVE_THREADS;

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub input: Rows,
    /// May be the input.
    pub output: Rows,
    /// One for each column, or null.
    pub bias: Address,
    pub space: RowSpace,
    pub columns: usize,
    /// What a thread takes at a time, in a row: packets for the tuned kernel, elements for the naive.
    pub items_per_row: Divisor<usize>,
    pub activation: Activation,
    /// Whether every row is whole, aligned packets.
    pub wide: bool,
}

kernels! {
    /// One pass, in packets.
    pub static TUNED: Params = bias_activation<T in [f16, bf16, f32]> {
        body: tuned::run::<T>, targets: Both, threads: tuned::THREADS, blocks_per_sm: 7, shared_bytes: 0,
    }
    /// A thread for each element.
    pub static NAIVE: Params = bias_activation_naive<T in [f16, bf16, f32]> {
        body: naive::run::<T, T, T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// [`NAIVE`] with an `f32` output.
    pub static NAIVE_TO_F32: Params = bias_activation_naive_to_f32<T in [f16, bf16, f32]> {
        body: naive::run::<T, T, f32>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// [`NAIVE`] with an `f32` input.
    pub static NAIVE_FROM_F32: Params = bias_activation_naive_from_f32<T in [f16, bf16, f32]> {
        body: naive::run::<f32, T, T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
