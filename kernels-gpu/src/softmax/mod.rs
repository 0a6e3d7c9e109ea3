//! The softmax of each row of `scale · input + mask`, or its logarithm.

mod naive;
mod tuned;

use ferrokern_simt::{bf16, f16, kernels};
pub(crate) use tuned::TABLE as TUNED_TABLE;
pub use tuned::{KERNELS, vectors};

use crate::parts::row_op::RowParams;
use crate::parts::schedule::NAIVE_THREADS;

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// The addend is the mask.
    pub rows: RowParams,
    pub scale: f32,
    pub logarithm: bool,
}

kernels! {
    /// A thread for each row.
    pub static NAIVE: Params = softmax_naive<T in [f16, bf16, f32]> {
        body: naive::run::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
