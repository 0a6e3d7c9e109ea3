//! Matrix products. [`Linear`] and [`MatMul`] differ only in how they name and check their operands.
//! [`QuantizedLinear`] and [`WeightOnlyLinear`] share their options, their plans and their references.

mod expand;
mod gemv;
mod hopper;
mod invariant;
mod linear;
mod matmul;
mod naive;
mod options;
mod pack;
mod plan;
mod portable;
mod problem;
mod quantized;
mod reference;
mod split_k;
#[cfg(test)]
mod tests;
pub(crate) mod tiling;
mod weight_only;

pub use linear::Linear;
pub use matmul::MatMul;
pub use quantized::QuantizedLinear;
pub use weight_only::{GgufType, QuantizedWeight, StoredScales, StoredWeight, WeightOnlyLinear};
