//! ferrokern's kernels on candle's CUDA tensors: on candle's stream, and with no copy.
//!
//! ```no_run
//! use candle_core::{DType, Device, Tensor};
//! use ferrokern_candle::{Activation, linear, rms_norm};
//!
//! let device = Device::new_cuda(0)?;
//! let x = Tensor::ones((4, 64), DType::BF16, &device)?;
//! let gain = Tensor::ones(64, DType::BF16, &device)?;
//! let weight = Tensor::ones((8, 64), DType::BF16, &device)?;
//! let y = linear(&rms_norm(&x, &gain, 1e-5)?, &weight, None, Activation::Gelu)?;
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! A call's tensors share one device and one of `f16`, `bf16` and `f32`, and have up to four axes. They may be
//! narrowed, transposed or broadcast, as far as the op takes their strides. The result is a new contiguous tensor,
//! without a gradient. What ferrokern refuses is a [`ferrokern::Error`] inside [`candle_core::Error::Cuda`].
//!
//! As with candle's own ops, `Device::new_cuda` gives each thread its own stream, so synchronise the device
//! before another thread uses or drops a tensor. Each thread keeps scratch memory for each stream that it uses.
//! A graph could outlive that, so calls during a capture are refused.

mod call;
mod streams;

use call::{call, matrix, vector};
use candle_core::{Result, Tensor};
pub use ferrokern::Activation;
use ferrokern::{Attention, GatedActivation, LayerNorm, Linear, Op, RmsNorm};

/// `activation(input · weightᵀ + bias)`, for an input of `[..., K]`, a weight of `[N, K]` and a bias of `[N]`.
pub fn linear(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    activation: Activation,
) -> Result<Tensor> {
    let mut shape = input.dims().to_vec();
    shape.pop();
    shape.push(weight.dims2()?.0);
    bias.map(Tensor::dims1).transpose()?;
    let inputs: Vec<_> = [input, weight].into_iter().chain(bias).collect();
    call!("linear", &inputs, &shape, |stream, views, output| {
        let op = Linear::new(views[0], matrix(views[1])?).activation(activation);
        match views.get(2) {
            Some(&bias) => op.bias(vector(bias)?).launch(stream, output),
            None => op.launch(stream, output),
        }
    })
}

/// `(input - mean) / √(variance + epsilon) · weight + bias` along the last axis, which must be contiguous.
pub fn layer_norm(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>, epsilon: f32) -> Result<Tensor> {
    weight.dims1()?;
    bias.map(Tensor::dims1).transpose()?;
    let inputs: Vec<_> = [input, weight].into_iter().chain(bias).collect();
    call!("layer_norm", &inputs, input.dims(), |stream, views, output| {
        let op = LayerNorm::new(views[0], vector(views[1])?).epsilon(epsilon);
        match views.get(2) {
            Some(&bias) => op.bias(vector(bias)?).launch(stream, output),
            None => op.launch(stream, output),
        }
    })
}

/// `input / √(mean(input²) + epsilon) · weight` along the last axis, which must be contiguous.
pub fn rms_norm(input: &Tensor, weight: &Tensor, epsilon: f32) -> Result<Tensor> {
    weight.dims1()?;
    call!("rms_norm", &[input, weight], input.dims(), |stream, views, output| {
        RmsNorm::new(views[0], vector(views[1])?).epsilon(epsilon).launch(stream, output)
    })
}

/// `activation(gate) · up`: SwiGLU with [`Activation::Silu`], and GeGLU with either GELU.
///
/// The two have one shape and a contiguous last axis, so they can be the halves of a fused projection.
pub fn gated_activation(activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    call!("gated_activation", &[gate, up], gate.dims(), |stream, views, output| {
        GatedActivation::new(activation, views[0], views[1]).launch(stream, output)
    })
}

/// `softmax(query · keyᵀ · scale) · value` for each head. See [`ferrokern::Attention`].
///
/// The query and the result are `[batch, queries, heads, head_dim]`; the key and the value,
/// `[batch, keys, kv_heads, head_dim]`. For `[batch, heads, length, head_dim]`, pass `transpose(1, 2)`. If `causal`,
/// a query sees no later key, and the last query sees the last key.
pub fn attention(query: &Tensor, key: &Tensor, value: &Tensor, scale: f32, causal: bool) -> Result<Tensor> {
    let inputs = [query, key, value];
    inputs.iter().try_for_each(|input| input.dims4().map(drop))?;
    call!("attention", &inputs, query.dims(), |stream, views, output| {
        let op = Attention::new(views[0], views[1], views[2]).scale(scale);
        if causal { op.causal() } else { op }.launch(stream, output)
    })
}
