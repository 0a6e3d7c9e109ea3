//! Matrix products. [`Linear`] and [`MatMul`] differ only in how they name and check their operands.
//! [`QuantizedLinear`] and [`WeightOnlyLinear`] share their options, their plans and their references.

pub(super) mod convolution;
mod expand;
mod gemv;
pub(super) mod grouped;
mod hopper;
mod invariant;
mod linear;
mod lookahead;
mod matmul;
mod naive;
mod normed;
mod options;
mod pack;
mod plan;
mod portable;
mod problem;
mod quantized;
pub(super) mod reference;
mod split_k;
#[cfg(test)]
mod tests;
pub(crate) mod tiling;
mod weight_only;

pub use grouped::{ExpertWeights, GroupedLinear};
pub use linear::Linear;
pub use matmul::MatMul;
pub use quantized::QuantizedLinear;
pub use weight_only::{
    GgufType, QuantizedExperts, QuantizedWeight, StoredScales, StoredWeight, WeightOnlyLinear,
};
