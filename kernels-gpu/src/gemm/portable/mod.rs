//! The portable kernels. Four warps copy stages ahead with `cp.async`, and multiply them with an
//! [`Engine`](engine::Engine).
//!
//! A stage holds *panels* of up to 64 rows of an operand: one or two of A, then two of B. Each warp takes a
//! piece of both panels of B, so that in a gated product it has the gates and the values of the same columns.

mod bytes;
mod engine;
mod fma;
mod main_loop;
pub(super) mod scaled;
mod tensor_cores;

pub(super) use engine::THREADS;
pub(super) use fma::Fma;
pub(super) use main_loop::run;
pub use main_loop::{COLUMNS, Params};
pub(super) use tensor_cores::TensorCores;
