//! Matrix products. [`Linear`] and [`MatMul`] differ only in how they name and check their operands.
//! [`QuantizedLinear`] and [`Int4Linear`] share their options, their plans and their references.

mod expand;
mod gemv;
mod hopper;
mod int4;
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

pub use int4::{Int4Linear, Int4Weight};
pub use linear::Linear;
pub use matmul::MatMul;
pub use quantized::QuantizedLinear;
