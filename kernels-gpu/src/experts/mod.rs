//! The kernels around the two grouped products of a mixture of experts.
//!
//! A *pair* is a token with one of its k experts. The router chooses them, and the sort gives each pair a row, so that
//! an expert's rows are neighbours. After the products, the combination adds up each token's rows.

pub mod combine;
pub mod dispatch;
pub mod naive;
pub mod route;
pub mod sort;

use ferrokern_simt::{Address, Float, bf16, f16, kernels};

use crate::parts::elementwise::THREADS;
use crate::parts::faults::culprits;
use crate::parts::rows::{Gather, RowIndex};
use crate::parts::schedule::NAIVE_THREADS;
use crate::quantize::blocks;

culprits! {
    op: "MixtureOfExperts";
    Ids: i32 = "ids", "an expert's index, or -1 for none";
}

/// The parameters of [`QUANTIZE`].
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct QuantizeParams {
    pub blocks: blocks::Params,
    pub gather: Gather,
    /// A `u32`, the number of rows that have a pair.
    pub used_rows: Address,
}

fn quantize<T: Float>(QuantizeParams { blocks, gather, used_rows }: &QuantizeParams) {
    blocks::run_from::<T, false>(blocks, |row, _| {
        let rows = blocks.space.count.min(used_rows.of::<u32>().load() as usize);
        (row < rows).then(|| RowIndex::flat(gather.source(row)))
    });
}

kernels! {
    /// Routes each token, with a warp.
    pub static ROUTE: route::Params = experts_route<T in [f16, bf16, f32]> {
        body: route::run::<T>, targets: Both, threads: route::THREADS, blocks_per_sm: 4,
        shared_bytes: route::THREADS / 32 * route::key_bytes(route::MAX_EXPERTS),
    }
    /// Sorts the pairs. A single block may first route the tokens, from logits of this type.
    pub static SORT: sort::Params = experts_sort<T in [f16, bf16, f32]> {
        body: sort::run::<T>, targets: Both, threads: route::MAX_EXPERTS, blocks_per_sm: 1,
        shared_bytes: sort::SHARED_BYTES,
    }
    /// Gathers the rows of a block-scaled product, and quantizes them.
    pub static QUANTIZE: QuantizeParams = experts_quantize<T in [f16, bf16]> {
        body: quantize::<T>, targets: Both, threads: THREADS, blocks_per_sm: 6, shared_bytes: 0,
    }
    /// Copies each token to its rows.
    pub static DISPATCH: dispatch::Params = experts_dispatch<T in [u16]> {
        body: dispatch::run, targets: Hopper, threads: NAIVE_THREADS, blocks_per_sm: 4, shared_bytes: 0,
    }
    /// The weighted sum of each token's rows.
    pub static COMBINE: combine::Params = experts_combine<T in [f16, bf16]> {
        body: combine::run::<T>, targets: Both, threads: NAIVE_THREADS, blocks_per_sm: 2, shared_bytes: 0,
    }
    /// Routes each token, with a thread.
    pub static NAIVE_ROUTE: route::Params = experts_naive_route<T in [f16, bf16, f32]> {
        body: naive::route::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Sorts nothing: each pair gets the row and the tile of its own index.
    pub static NAIVE_LIST: sort::Params = experts_naive_list<T in [u32]> {
        body: naive::list, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
