//! `output = activation(input + bias)`, and then a residual added or a factor applied.

mod naive;
mod tuned;

use ferrokern_simt::{Address, bf16, f16, kernels};
pub use tuned::{PLAIN_PIECES, RAGGED_PIECES};

use crate::parts::activation::Activation;
use crate::parts::divisor::Divisor;
use crate::parts::elementwise::{Elementwise, THREADS};
use crate::parts::rows::Rows;
use crate::parts::schedule::NAIVE_THREADS;

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// Its output may be the input.
    pub elementwise: Elementwise,
    pub input: Rows,
    /// The residual or the factor, or null.
    pub other: Rows,
    /// One for each column, or null.
    pub bias: Address,
    /// A plain launch may have joined the rows into one, along which the bias repeats with this period.
    pub bias_len: Divisor<u32>,
    /// Whether the bias is whole, aligned vectors.
    pub vectorized_bias: bool,
    pub activation: Activation,
    /// Whether `other` is a factor, and not a residual.
    pub gated: bool,
}

kernels! {
    /// One pass over rows that are [plain](Elementwise::plain).
    pub static PLAIN: Params = bias_activation<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, PLAIN_PIECES>(params, true), targets: Both, threads: THREADS,
        blocks_per_sm: 10, shared_bytes: 0,
    }
    /// One pass over any rows.
    pub static RAGGED: Params = bias_activation_ragged<T in [f16, bf16, f32]> {
        body: |params| tuned::run::<T, RAGGED_PIECES>(params, false), targets: Both, threads: THREADS,
        blocks_per_sm: 8, shared_bytes: 0,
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
