//! Matrix products. [`Linear`] and [`MatMul`] differ only in how they name and check their operands.

mod cost;
mod hopper;
mod linear;
mod matmul;
mod options;
mod plan;
mod problem;
mod reference;
pub(crate) mod tiling;

pub use linear::Linear;
pub use matmul::MatMul;
