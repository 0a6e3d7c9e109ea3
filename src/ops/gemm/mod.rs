//! Matrix products. [`Linear`] and [`MatMul`] differ only in how they name and check their operands.
//! [`QuantizedLinear`] and [`Int4Linear`] share their options, their plans and their references.

mod gemv;
mod hopper;
mod int4;
mod kernel_types;
mod linear;
mod matmul;
mod naive;
mod options;
mod plan;
mod portable;
mod problem;
mod quantized;
mod reference;
mod split_k;
pub(crate) mod tiling;

pub use int4::{Int4Linear, Int4Weight};
pub use linear::Linear;
pub use matmul::MatMul;
pub use quantized::QuantizedLinear;
