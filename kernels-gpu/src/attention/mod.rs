//! Attention with an online softmax: each tile of queries loops over the keys, and never stores its scores.

pub mod combine;
pub mod decode;
pub mod latent;
pub mod list;
mod loader;
pub mod merge;
pub mod naive;
pub mod ordered;
mod output;
pub mod portable;
mod problem;
mod products;
mod scoring;
mod sequences;
pub mod sm90;
mod softmax;
mod tree;
mod validation;
mod work;

use ferrokern_simt::{bf16, e4m3, f16, kernels};
pub use loader::RUN_KEYS;
pub use output::partial_len;
pub use problem::{Heads, Problem};
pub use scoring::Scoring;
pub use sequences::{MAX_TOKENS, Pages, Sequences};
pub use tree::Tree;
pub(crate) use validation::CHECKED;
pub use validation::Validation;
pub use work::{Params, Schedule, TileShape};

use crate::parts::schedule::NAIVE_THREADS;

/// [`kernels!`], with a line for each kernel that takes [`Params`] and knows its launch bounds.
macro_rules! tiled {
    ({ $($handle:ident = $name:ident<$($type:ident),+> on $targets:ident: $kernel:ty;)+ } $($others:tt)+) => {
        kernels! {
            $(#[doc = concat!("`", stringify!($kernel), "`")]
            pub static $handle: Params = $name<T in [$($type),+]> {
                body: <$kernel>::run, targets: $targets, threads: <$kernel>::THREADS,
                blocks_per_sm: <$kernel>::BLOCKS_PER_SM, shared_bytes: <$kernel>::SHARED_BYTES,
            })+
            $($others)+
        }
    };
}

tiled! {
    {
        SM80_32 = attention_sm80_d32<f16, bf16> on Portable: portable::Heads32<T>;
        SM80_64 = attention_sm80_d64<f16, bf16> on Portable: portable::Heads64<T>;
        SM80_128 = attention_sm80_d128<f16, bf16> on Portable: portable::Heads128<T>;
        SM80_192 = attention_sm80_d192<f16, bf16> on Portable: portable::Heads192<T>;
        SM80_256 = attention_sm80_d256<f16, bf16> on Portable: portable::Heads256<T>;
        SM80_FP8_64 = attention_sm80_fp8_d64<f16, bf16> on Portable: portable::Heads64<T, e4m3>;
        SM80_FP8_128 = attention_sm80_fp8_d128<f16, bf16> on Portable: portable::Heads128<T, e4m3>;
        SM80_FP8_256 = attention_sm80_fp8_d256<f16, bf16> on Portable: portable::Heads256<T, e4m3>;
        FMA_32 = attention_fma_d32<f32> on Portable: portable::ExactHeads32;
        FMA_64 = attention_fma_d64<f32> on Portable: portable::ExactHeads64;
        FMA_128 = attention_fma_d128<f32> on Portable: portable::ExactHeads128;
        FMA_256 = attention_fma_d256<f32> on Portable: portable::ExactHeads256;
        DECODE_64 = attention_decode_d64<f16, bf16> on Both: decode::Heads64<T>;
        DECODE_128 = attention_decode_d128<f16, bf16> on Both: decode::Heads128<T>;
        DECODE_256 = attention_decode_d256<f16, bf16> on Both: decode::Heads256<T>;
        DECODE_FP8_64 = attention_decode_fp8_d64<f16, bf16> on Both: decode::Fp8Heads64<T>;
        DECODE_FP8_128 = attention_decode_fp8_d128<f16, bf16> on Both: decode::Fp8Heads128<T>;
        DECODE_FP8_256 = attention_decode_fp8_d256<f16, bf16> on Both: decode::Fp8Heads256<T>;
        ORDERED_64 = attention_decode_ordered_d64<f16, bf16> on Hopper: ordered::Heads64<T>;
        ORDERED_128 = attention_decode_ordered_d128<f16, bf16> on Hopper: ordered::Heads128<T>;
        SM80_LATENT = attention_sm80_latent<f16, bf16> on Portable: latent::portable::Plain<T>;
        SM80_FP8_LATENT = attention_sm80_fp8_latent<f16, bf16> on Portable: latent::portable::Fp8<T>;
    }
    /// TMA and `wgmma`, for heads of up to 64.
    pub static SM90_64: sm90::Params = attention_sm90_d64<T in [f16, bf16]> {
        body: sm90::run::<T, 128, 16, 1, 1, 8, 2, 2, false>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<sm90::Storage<T, 128, 1, 2>>(),
    }
    /// TMA and `wgmma`, for heads of up to 128.
    pub static SM90_128: sm90::Params = attention_sm90_d128<T in [f16, bf16]> {
        body: sm90::run::<T, 128, 16, 2, 2, 16, 2, 2, false>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<sm90::Storage<T, 128, 2, 2>>(),
    }
    /// TMA and `wgmma`, for keys of up to 192 and values of up to 128.
    pub static SM90_192: sm90::Params = attention_sm90_d192<T in [f16, bf16]> {
        body: sm90::run::<T, 128, 16, 3, 2, 16, 2, 1, false>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<sm90::Storage<T, 128, 3, 2, 2, 1>>(),
    }
    /// TMA and `wgmma`, for heads of up to 256.
    pub static SM90_256: sm90::Params = attention_sm90_d256<T in [f16, bf16]> {
        body: sm90::run::<T, 64, 8, 4, 4, 32, 2, 2, false>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<sm90::Storage<T, 64, 4, 2>>(),
    }
    /// TMA and `wgmma`, for heads of up to 64, with every option. Decoding needs four stages to keep memory busy.
    pub static SM90_GENERAL_64: sm90::Params = attention_sm90_general_d64<T in [f16, bf16]> {
        body: sm90::run::<T, 128, 16, 1, 1, 8, 4, 2, true>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<sm90::Storage<T, 128, 1, 4>>(),
    }
    /// TMA and `wgmma`, for heads of up to 128, with every option.
    pub static SM90_GENERAL_128: sm90::Params = attention_sm90_general_d128<T in [f16, bf16]> {
        body: sm90::run::<T, 128, 16, 2, 2, 16, 2, 2, true>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<sm90::Storage<T, 128, 2, 2>>(),
    }
    /// TMA and `wgmma`, for keys of up to 192 and values of up to 128, with every option.
    pub static SM90_GENERAL_192: sm90::Params = attention_sm90_general_d192<T in [f16, bf16]> {
        body: sm90::run::<T, 128, 16, 3, 2, 16, 2, 1, true>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<sm90::Storage<T, 128, 3, 2, 2, 1>>(),
    }
    /// TMA and `wgmma`, for heads of up to 256, with every option.
    pub static SM90_GENERAL_256: sm90::Params = attention_sm90_general_d256<T in [f16, bf16]> {
        body: sm90::run::<T, 64, 8, 4, 4, 32, 2, 2, true>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<sm90::Storage<T, 64, 4, 2>>(),
    }
    /// TMA and `wgmma`, over a latent cache.
    pub static SM90_LATENT: latent::sm90::Params = attention_sm90_latent<T in [f16, bf16]> {
        body: latent::sm90::run::<T, false>, targets: Hopper, threads: latent::sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<latent::sm90::Storage<T>>(),
    }
    /// `wgmma`, over a latent cache in FP8.
    pub static SM90_FP8_LATENT: latent::sm90::Params = attention_sm90_fp8_latent<T in [f16, bf16]> {
        body: latent::sm90::run::<T, true>, targets: Hopper, threads: latent::sm90::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<latent::sm90::Storage<T>>(),
    }
    /// Writes a work list.
    pub static WORK_LIST: list::Params = attention_work_list<T in [f32]> {
        body: list::run, targets: Both, threads: list::THREADS, blocks_per_sm: 1, shared_bytes: list::SHARED_BYTES,
    }
    /// Combines the splits of each query's keys. Five blocks an SM limit it to 48 registers, so that on Hopper one fits
    /// beside two blocks of the decode kernel, which with heads of 128 have 208.
    pub static COMBINE: combine::Params = attention_combine<T in [f16, bf16]> {
        body: combine::run::<T>, targets: Both, threads: NAIVE_THREADS, blocks_per_sm: 5, shared_bytes: 0,
    }
    /// Merges two results, with a thread for each vector.
    pub static MERGE: merge::Params = attention_merge<T in [f16, bf16, f32]> {
        body: merge::by_vectors::<T>, targets: Both, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Merges two results, with a thread for each element.
    pub static NAIVE_MERGE: merge::Params = attention_naive_merge<T in [f16, bf16, f32]> {
        body: merge::by_elements::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Stores every score, with a thread for each.
    pub static NAIVE_SCORES: naive::Params = attention_naive_scores<T in [f16, bf16, f32]> {
        body: naive::scores::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Turns the stored scores into weights, with a thread for each query.
    pub static NAIVE_SOFTMAX: naive::Params = attention_naive_softmax<T in [f32]> {
        body: naive::softmax, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Sums the weighted values, with a thread for each element of the output.
    pub static NAIVE_PV: naive::Params = attention_naive_pv<T in [f16, bf16, f32]> {
        body: naive::pv_product::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
