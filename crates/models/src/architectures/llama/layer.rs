//! The weights of one layer.

use ferrokern::{Float, Tensor};

use super::LlamaSettings;
use crate::decoder::{Dimensions, Projection, Weights};

pub struct Layer<T> {
    pub attention_norm: Tensor<T, 1>,
    pub qkv: Projection<T>,
    /// For each head of the queries, and of the keys.
    pub qk_norms: Option<[Tensor<T, 1>; 2]>,
    pub attention_output: Projection<T>,
    pub post_attention_norm: Option<Tensor<T, 1>>,
    pub feed_forward_norm: Tensor<T, 1>,
    pub gate_and_up: Projection<T>,
    pub down: Projection<T>,
    pub post_feed_forward_norm: Option<Tensor<T, 1>>,
}

impl<T: Float> Layer<T> {
    pub fn new<W: Weights<T>>(
        settings: &LlamaSettings,
        index: usize,
        weights: &mut W,
    ) -> Result<Self, W::Error> {
        let &LlamaSettings { names, has_qkv_bias, has_output_bias, has_qk_norms, has_post_norms, .. } =
            settings;
        let Dimensions { hidden, heads, kv_heads, head_dim, expanded, .. } = settings.dimensions;
        let [width, kv_width] = [heads, kv_heads].map(|heads| heads.saturating_mul(head_dim));
        let name = |module: &str, tensor: &str| format!("{}.{index}.{module}.{tensor}", names.layers);

        let norm = |weights: &mut W, module, len| weights.vector(&name(module, "weight"), len);
        let post_norm =
            |weights: &mut W, module| has_post_norms.then(|| norm(weights, module, hidden)).transpose();
        let projection = |weights: &mut W, modules: &[(&str, usize)], columns, has_bias: bool| {
            let [matrices, biases] =
                ["weight", "bias"].map(|tensor| Vec::from_iter(modules.iter().map(|it| name(it.0, tensor))));
            let projection = weights.projection(&parts(&matrices, modules), columns)?;
            Ok(if has_bias { projection.bias(weights.joined(&parts(&biases, modules))?) } else { projection })
        };
        let ([q, k, v], [q_norm, k_norm]) = (names.qkv, names.qk_norms);
        Ok(Self {
            attention_norm: norm(weights, names.attention_norm, hidden)?,
            qkv: projection(weights, &[(q, width), (k, kv_width), (v, kv_width)], hidden, has_qkv_bias)?,
            qk_norms: match has_qk_norms {
                true => Some([norm(weights, q_norm, head_dim)?, norm(weights, k_norm, head_dim)?]),
                false => None,
            },
            attention_output: projection(
                weights,
                &[(names.attention_output, hidden)],
                width,
                has_output_bias,
            )?,
            post_attention_norm: post_norm(weights, names.post_attention_norm)?,
            feed_forward_norm: norm(weights, names.feed_forward_norm, hidden)?,
            gate_and_up: projection(weights, &[(names.gate, expanded), (names.up, expanded)], hidden, false)?,
            down: projection(weights, &[(names.down, hidden)], expanded, false)?,
            post_feed_forward_norm: post_norm(weights, names.post_feed_forward_norm)?,
        })
    }
}

/// Each of `tensors`, with the outputs of its module.
fn parts<'a>(tensors: &'a [String], modules: &[(&str, usize)]) -> Vec<(&'a str, usize)> {
    tensors.iter().zip(modules).map(|(tensor, &(_, outputs))| (tensor.as_str(), outputs)).collect()
}
