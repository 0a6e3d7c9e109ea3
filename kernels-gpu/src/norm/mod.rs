//! LayerNorm and RMSNorm of each row, after an optional residual add.

pub mod block_scaled;
mod moments;
mod naive;
pub mod quantized;
mod tuned;

use ferrokern_simt::{bf16, f16, kernels};
pub use layer::KERNELS as LAYER;
pub(crate) use layer::TABLE as LAYER_TABLE;
pub use moments::Prescale;
pub use rms::KERNELS as RMS;
pub(crate) use rms::TABLE as RMS_TABLE;
pub use tuned::VECTORS;

use crate::parts::row_op::RowParams;
use crate::parts::rows::Rows;
use crate::parts::schedule::NAIVE_THREADS;

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// The addend is the residual.
    pub rows: RowParams,
    /// Gets the input plus the residual, unless it is null. May be the residual.
    pub sum: Rows,
    /// What RMSNorm adds to each weight.
    pub weight_offset: f32,
    pub inverse_columns: f32,
    pub epsilon: f32,
    /// Tells the naive kernel that this is LayerNorm.
    pub centred: bool,
    pub prescale: Prescale,
}

mod layer {
    use super::{
        Params,
        moments::Moments,
        tuned::{Norm, VECTORS},
    };

    crate::parts::row_op::row_kernels! {
        Params, Norm<Moments>, VECTORS,
        layer_norm, layer_norm_peeled, layer_norm_spread, layer_norm_flat,
        layer_norm_short, layer_norm_long, layer_norm_clustered, layer_norm_clustered_vectorized
    }
}

mod rms {
    use super::{
        Params,
        moments::Squares,
        tuned::{Norm, VECTORS},
    };

    crate::parts::row_op::row_kernels! {
        Params, Norm<Squares>, VECTORS,
        rms_norm, rms_norm_peeled, rms_norm_spread, rms_norm_flat,
        rms_norm_short, rms_norm_long, rms_norm_clustered, rms_norm_clustered_vectorized
    }
}

kernels! {
    /// A thread for each row.
    pub static NAIVE: Params = norm_naive<T in [f16, bf16, f32]> {
        body: naive::run::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
