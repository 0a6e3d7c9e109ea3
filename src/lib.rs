//! GPU kernels for AI inference, written in Rust and shipped as PTX. All they need is an NVIDIA driver.
//!
//! Open a [`Device`], make a [`Stream`], put [`Tensor`]s on it, and launch ops. Each op is a builder that
//! takes its inputs; [`Op::launch`] takes the stream and the output.
//!
//! ```
//! use ferrokern::{Activation, Device, Linear, Op, bf16};
//!
//! # fn open(_: usize) -> ferrokern::Result<Device> { Ok(Device::simulated(ferrokern::Arch::Sm90)) }
//! # let device = open(0)?;
//! # #[cfg(any())]
//! let device = Device::open(0)?;
//! let stream = device.stream()?;
//! let x = stream.upload(&[bf16::ONE; 4 * 64], [4, 64])?;
//! let weight = stream.upload(&[bf16::ONE; 8 * 64], [8, 64])?;
//! let mut y = stream.zeros([4, 8])?;
//!
//! Linear::new(&x, &weight).activation(Activation::Relu).launch(&stream, &mut y)?;
//! assert_eq!(stream.download(&y)?, [bf16::from_f32(64.0); 32]);
//! # Ok::<(), ferrokern::Error>(())
//! ```
//!
//! | Op | Computes |
//! |---|---|
//! | [`BiasActivation`] | `activation(x + bias) + residual` |
//! | [`GatedActivation`] | `activation(gate) · up`: SwiGLU and GeGLU |
//! | [`Cast`] | a copy in another floating-point type |
//! | [`LayerNorm`], [`RmsNorm`] | the normalisation of each row, after an optional residual add |
//! | [`Softmax`] | the softmax of each row or its logarithm, with a scale and a mask |
//! | [`Transpose`], [`Permute`] | a copy with the last two axes swapped, or with all in a new order |
//! | [`Embedding`] | for each token, the sum of its rows in up to three tables |
//! | [`MeanPool`] | the mean of each packed sequence, optionally of length one |
//! | [`Linear`] | `activation(x · weightᵀ + bias) + residual`, gated or not |
//! | [`MatMul`] | the same for batches of `a · b` |
//! | [`QuantizedLinear`], [`WeightOnlyLinear`] | `Linear` on `i8` or FP8 operands, or on a checkpoint's quantized weights |
//! | [`GroupedLinear`] | `Linear` with a weight for each run of rows |
//! | [`MixtureOfExperts`], [`Route`] | a whole layer of experts, and its router alone |
//! | [`Quantize`], [`Dequantize`] | floats to `i8` or FP8, and back |
//! | [`Attention`] | `softmax(q · kᵀ · scale) · v`, with masks and biases, over packed batches and paged or latent caches |
//! | [`MergeAttention`] | attention over two sets of keys, from the result over each |
//! | [`Rope`] | rotary position embeddings, alone or fused with QK-norm and the append to a KV cache |
//! | [`CacheAppend`] | that append alone |
//! | [`CopyPages`] | copies between the pages of a KV cache |
//! | [`Sample`] | a token from each row of logits: argmax, temperature, top-k, top-p, min-p |
//! | [`AdjustLogits`], [`TopK`], [`VerifyDrafts`] | biases and penalties, the largest logits, draft tokens |
//! | [`Conv2d`] | `activation(conv(x, filters) + bias)` with a residual, in floats or INT8 |
//! | [`Pool2d`], [`Resize`], [`GroupNorm`] | pooling, resizing and normalisation of images |
//! | [`Preprocess`] | a network's input from a frame of bytes |
//! | [`Observe`] | a tensor's range over sample inputs, for INT8 |
//!
//! Ops also run on other libraries' streams and memory, with no copy: see [`Device::wrap_raw`], and with the
//! features `cudarc` and `cust`, `Device::wrap_cudarc` and `Device::wrap_cust`.
//!
//! [`Stream::custom`] puts your own kernels, and other libraries' calls, among the ops.
//!
//! A [`Communicator`] runs all-reduce, all-gather and reduce-scatter over several GPUs, with the feature `nccl`.
//!
//! With the feature `sim`, `Device::simulated` runs the same kernels on the CPU, for tests.
//!
//! Each launch writes its [`Plan`] to the [`log`] target `ferrokern` at the debug level, and the first to take
//! a slow path warns of it. With the feature `nvtx`, each op is a range in Nsight.

#[cfg(feature = "conformance")]
#[doc(hidden)]
pub mod conformance;
mod custom;
mod device;
mod error;
mod interop;
mod ops;
mod parallel;
mod reference;
mod tensor;

pub use custom::Custom;
#[cfg(feature = "sim")]
pub use device::Simulator;
pub use device::{
    Arch, BadRow, Communicator, Device, Event, Graph, Mapped, Pinned, Properties, Rendezvous, Resources,
    Stream,
};
pub use error::{BadArgument, Error, Result};
pub use half::{bf16, f16};
#[cfg(feature = "cust")]
pub use interop::CustElement;
pub use interop::{Borrowed, BorrowedMut};
pub use ops::*;
pub use reference::{Comparison, Reference};
pub use tensor::{Element, Float, Quantized, Tensor, View, ViewMut, e4m3};

/// The target of every line in the log, whichever module writes it.
const LOG_TARGET: &str = "ferrokern";
