//! The building blocks that kernels share.

pub mod activation;
pub mod divisor;
pub mod elementwise;
pub mod faults;
pub(crate) mod fragment;
pub(crate) mod functions;
pub mod image;
pub(crate) mod pipeline;
pub(crate) mod reduce;
pub mod row_op;
pub mod rows;
pub mod schedule;
pub mod segments;
pub(crate) mod shortlist;
pub(crate) mod tile;
pub(crate) mod vectors;
pub mod weight;
