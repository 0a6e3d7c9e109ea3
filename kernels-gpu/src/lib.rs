//! The source of ferrokern's kernels. This is an implementation detail of `ferrokern`, with no stable API.
//!
//! `cargo xtask ptx` compiles this crate to PTX. The host compiles it too, for each kernel's parameters and launch
//! bounds, and for the simulator.
//!
//! On the GPU every function is inlined and every loop with a constant trip count is unrolled, so arrays that only
//! such loops index live in registers. Loop over ranges: iterating over an array by value, or through `filter`, puts
//! it on the stack.

#![no_std]
// Indices here are positions in a fragment or a tile, and usually address several arrays at once.
#![allow(clippy::needless_range_loop)]

pub mod adjust;
pub mod attention;
pub mod bias_activation;
pub mod calibration;
pub mod cast;
#[cfg(feature = "conformance")]
pub mod conformance;
pub mod conv;
pub mod drafts;
pub mod embedding;
pub mod experts;
pub mod gemm;
pub mod group_norm;
pub mod norm;
pub mod pages;
pub mod parts;
pub mod pool;
pub mod pool2d;
pub mod preprocess;
pub mod quantize;
pub mod resize;
pub mod rope;
pub mod sample;
pub mod softmax;
pub mod top_k;
pub mod transpose;

use ferrokern_simt::Variant;
use parts::faults::Checked;

/// The table of each `kernels!`, and the arguments that those kernels check.
static TABLES: &[(&[&[Variant]], &[Checked])] = &[
    (adjust::TABLE, adjust::CHECKED),
    (attention::TABLE, attention::CHECKED),
    (bias_activation::TABLE, &[]),
    (calibration::TABLE, &[]),
    (cast::TABLE, &[]),
    (conv::TABLE, &[]),
    (drafts::TABLE, drafts::CHECKED),
    (embedding::TABLE, embedding::CHECKED),
    (experts::TABLE, experts::CHECKED),
    (gemm::TABLE, &[]),
    (gemm::convolution::TABLE, &[]),
    (gemm::grouped::TABLE, gemm::grouped::CHECKED),
    (group_norm::TABLE, &[]),
    (norm::TABLE, &[]),
    (norm::block_scaled::TABLE, &[]),
    (norm::quantized::TABLE, &[]),
    (norm::LAYER_TABLE, &[]),
    (norm::RMS_TABLE, &[]),
    (pages::TABLE, pages::CHECKED),
    (parts::row_op::shift::TABLE, &[]),
    (pool::TABLE, pool::CHECKED),
    (pool2d::TABLE, &[]),
    (preprocess::TABLE, &[]),
    (quantize::TABLE, &[]),
    (quantize::blocks::TABLE, &[]),
    (quantize::from_blocks::TABLE, &[]),
    (quantize::held::TABLE, &[]),
    (resize::TABLE, &[]),
    (rope::TABLE, rope::CHECKED),
    (sample::TABLE, sample::CHECKED),
    (softmax::TABLE, &[]),
    (softmax::TUNED_TABLE, &[]),
    (top_k::TABLE, top_k::CHECKED),
    (transpose::TABLE, &[]),
    #[cfg(feature = "conformance")]
    (conformance::TABLE, &[]),
];

/// Every kernel of every op, and the probes if they are built.
pub fn variants() -> impl Iterator<Item = &'static Variant> {
    TABLES.iter().flat_map(|&(kernels, _)| kernels).copied().flatten()
}

/// Every argument in which a kernel can report a bad entry.
pub fn checked_arguments() -> impl Iterator<Item = &'static Checked> {
    TABLES.iter().flat_map(|&(_, checked)| checked)
}
