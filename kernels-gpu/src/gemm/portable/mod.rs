//! The portable kernels. A block copies stages ahead with `cp.async`, and one block barrier for each step guards them.

pub mod block_scaled;
mod driver;
mod engine;
mod fma;
mod gathering;
pub mod im2col;
pub mod int4;
mod loader;
mod panels;
mod staged;
mod tensor_cores;
pub mod weight_only;
pub mod wide;

pub use driver::{Driver, Params};
pub use fma::Fma;
pub use gathering::Gathered;
pub use panels::{COLUMNS, Rows16, Rows64, Rows128};
pub use tensor_cores::TensorCores;
