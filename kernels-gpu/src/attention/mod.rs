//! Attention with an online softmax: each tile of queries sweeps the keys, and never stores its scores.

mod naive;
pub mod portable;
mod products;
pub mod sm90;
mod softmax;

use ferrokern_simt::{Address, bf16, f16, kernels};

use crate::parts::divisor::Divisor;
use crate::parts::schedule::{NAIVE_THREADS, remaining};
use crate::parts::tile::Window;

/// A tensor of shape [batch, length, heads, head dim]. Strides are in elements.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Heads {
    pub address: Address,
    pub length: usize,
    pub batch_stride: usize,
    pub token_stride: usize,
    pub head_stride: usize,
    /// Whether every head starts at a multiple of 16 bytes.
    pub aligned: bool,
}

impl Heads {
    /// Up to `size[0]` tokens from `token`, of a head with `size[1]` elements.
    fn window<T>(&self, batch: usize, head: usize, token: usize, size: [u32; 2]) -> Window<T> {
        Window {
            corner: self
                .address
                .of()
                .at(batch * self.batch_stride + head * self.head_stride + token * self.token_stride),
            row_stride: self.token_stride,
            rows: remaining(token, self.length, size[0]),
            columns: size[1],
            aligned: self.aligned,
        }
    }
}

/// What to compute.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Problem {
    pub query: Heads,
    pub key: Heads,
    pub value: Heads,
    pub output: Heads,
    pub batches: usize,
    pub heads: Divisor<usize>,
    /// Query heads for each head of the keys and values.
    pub group: Divisor<usize>,
    pub head_dim: u32,
    /// The scale of the scores, times log2(e). It is positive.
    pub scale_log2: f32,
    pub causal: bool,
}

impl Problem {
    /// How many keys, from the first, `query` sees. The causal mask is aligned to the last key.
    fn visible_keys(&self, query: usize) -> usize {
        let later_queries = if self.causal { self.query.length.saturating_sub(query + 1) } else { 0 };
        self.key.length.saturating_sub(later_queries)
    }
}

/// The parameters of the naive kernels.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct NaiveParams {
    pub problem: Problem,
    /// `f32`, of shape [batch, heads, queries, keys].
    pub scores: Address,
    pub queries: Divisor<usize>,
    pub keys: Divisor<usize>,
}

kernels! {
    /// TMA and `wgmma`, for heads of 64.
    pub static SM90_64: sm90::Params = attention_sm90_d64<T in [f16, bf16]> {
        body: sm90::run::<T, 1, 8>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<sm90::Storage<T, 1>>(),
    }
    /// TMA and `wgmma`, for heads of 128.
    pub static SM90_128: sm90::Params = attention_sm90_d128<T in [f16, bf16]> {
        body: sm90::run::<T, 2, 16>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<sm90::Storage<T, 2>>(),
    }
    /// `mma`, for heads of 32.
    pub static SM80_32: portable::Params = attention_sm80_d32<T in [f16, bf16]> {
        body: portable::run::<T, 64, 8, 1, 4>, targets: Portable, threads: portable::THREADS, blocks_per_sm: 2,
        shared_bytes: size_of::<portable::Storage<T, 64, 1>>(),
    }
    /// `mma`, for heads of 64.
    pub static SM80_64: portable::Params = attention_sm80_d64<T in [f16, bf16]> {
        body: portable::run::<T, 64, 8, 1, 8>, targets: Portable, threads: portable::THREADS, blocks_per_sm: 2,
        shared_bytes: size_of::<portable::Storage<T, 64, 1>>(),
    }
    /// `mma`, for heads of 128.
    pub static SM80_128: portable::Params = attention_sm80_d128<T in [f16, bf16]> {
        body: portable::run::<T, 64, 8, 2, 16>, targets: Portable, threads: portable::THREADS, blocks_per_sm: 2,
        shared_bytes: size_of::<portable::Storage<T, 64, 2>>(),
    }
    /// Exact `f32`, for heads of 32.
    pub static FMA_32: portable::Params = attention_fma_d32<T in [f32]> {
        body: portable::run::<T, 32, 4, 1, 4>, targets: Portable, threads: portable::THREADS, blocks_per_sm: 2,
        shared_bytes: size_of::<portable::Storage<T, 32, 1>>(),
    }
    /// Exact `f32`, for heads of 64.
    pub static FMA_64: portable::Params = attention_fma_d64<T in [f32]> {
        body: portable::run::<T, 32, 4, 2, 8>, targets: Portable, threads: portable::THREADS, blocks_per_sm: 2,
        shared_bytes: size_of::<portable::Storage<T, 32, 2>>(),
    }
    /// Exact `f32`, for heads of 128.
    pub static FMA_128: portable::Params = attention_fma_d128<T in [f32]> {
        body: portable::run::<T, 32, 4, 4, 16>, targets: Portable, threads: portable::THREADS, blocks_per_sm: 2,
        shared_bytes: size_of::<portable::Storage<T, 32, 4>>(),
    }
    /// Stores every score, with a thread for each.
    pub static NAIVE_SCORES: NaiveParams = attention_naive_scores<T in [f16, bf16, f32]> {
        body: naive::scores::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Turns the stored scores into weights, with a thread for each query.
    pub static NAIVE_SOFTMAX: NaiveParams = attention_naive_softmax<T in [f32]> {
        body: naive::softmax, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Sums the weighted values, with a thread for each element of the output.
    pub static NAIVE_MIX: NaiveParams = attention_naive_mix<T in [f16, bf16, f32]> {
        body: naive::mix::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
