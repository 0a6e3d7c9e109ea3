//! The weights of one layer.

use ferrokern::{Float, Stream, Tensor};

use super::LlamaSettings;
use super::experts::Experts;
use super::latent::LatentAttention;
use crate::decoder::{Dimensions, Input, Product, Projection, Weights};

pub struct Layer<T> {
    pub attention_norm: Tensor<T, 1>,
    pub attention: Attention<T>,
    pub attention_output: Projection<T>,
    pub post_attention_norm: Option<Tensor<T, 1>>,
    pub feed_forward_norm: Tensor<T, 1>,
    pub feed_forward: FeedForward<T>,
    pub post_feed_forward_norm: Option<Tensor<T, 1>>,
}

pub enum Attention<T> {
    /// The norms are for each head of the queries, and of the keys.
    Heads {
        qkv: Projection<T>,
        qk_norms: Option<[Tensor<T, 1>; 2]>,
    },
    Latent(Box<LatentAttention<T>>),
}

pub enum FeedForward<T> {
    Dense(Box<Dense<T>>),
    Experts(Box<Experts<T>>),
}

impl<T: Float> Layer<T> {
    /// `experts` gives the layer's, if it has any.
    pub fn new<W: Weights<T>>(
        modules: &mut Modules<W>,
        experts: impl FnOnce(&mut Modules<W>) -> Result<Option<Experts<T>>, W::Error>,
    ) -> Result<Self, W::Error> {
        let settings @ &LlamaSettings { names, has_output_bias, has_post_norms, latent, .. } =
            modules.settings;
        let Dimensions { hidden, heads, head_dim, expanded, .. } = settings.dimensions;
        let mixed = heads.saturating_mul(latent.map_or(head_dim, |it| it.value_dim));
        let post_norm =
            |modules: &mut Modules<W>, name| has_post_norms.then(|| modules.norm(name, hidden)).transpose();
        Ok(Self {
            attention_norm: modules.norm(names.attention_norm, hidden)?,
            attention: Attention::new(modules)?,
            attention_output: modules.projection(
                &[(names.attention_output, hidden)],
                mixed,
                has_output_bias,
            )?,
            post_attention_norm: post_norm(modules, names.post_attention_norm)?,
            feed_forward_norm: modules.norm(names.feed_forward_norm, hidden)?,
            feed_forward: match experts(modules)? {
                Some(experts) => FeedForward::Experts(experts.into()),
                None => FeedForward::Dense(
                    Dense::new(modules, [names.gate, names.up, names.down], expanded)?.into(),
                ),
            },
            post_feed_forward_norm: post_norm(modules, names.post_feed_forward_norm)?,
        })
    }
}

impl<T: Float> Attention<T> {
    fn new<W: Weights<T>>(modules: &mut Modules<W>) -> Result<Self, W::Error> {
        let &LlamaSettings { dimensions, names, has_qkv_bias, has_qk_norms, latent, .. } = modules.settings;
        if let Some(sizes) = latent {
            return LatentAttention::new(modules, sizes).map(|it| Self::Latent(it.into()));
        }
        let (Dimensions { hidden, heads, kv_heads, head_dim, .. }, [q, k, v]) = (dimensions, names.qkv);
        let ([width, kv_width], [q_norm, k_norm]) =
            ([heads, kv_heads].map(|it| it.saturating_mul(head_dim)), names.qk_norms);
        Ok(Self::Heads {
            qkv: modules.projection(&[(q, width), (k, kv_width), (v, kv_width)], hidden, has_qkv_bias)?,
            qk_norms: match has_qk_norms {
                true => Some([modules.norm(q_norm, head_dim)?, modules.norm(k_norm, head_dim)?]),
                false => None,
            },
        })
    }

    /// The product that reads the block's input.
    pub fn first(&self) -> &Projection<T> {
        match self {
            Self::Heads { qkv, .. } => qkv,
            Self::Latent(latent) => &latent.down,
        }
    }
}

/// A gated feed-forward block.
pub struct Dense<T> {
    pub gate_and_up: Projection<T>,
    down: Projection<T>,
}

impl<T: Float> Dense<T> {
    pub fn new<W: Weights<T>>(
        modules: &mut Modules<W>,
        [gate, up, down]: [&str; 3],
        width: usize,
    ) -> Result<Self, W::Error> {
        let hidden = modules.settings.dimensions.hidden;
        Ok(Self {
            gate_and_up: modules.projection(&[(gate, width), (up, width)], hidden, false)?,
            down: modules.projection(&[(down, hidden)], width, false)?,
        })
    }

    /// Queues `first`, a product of its `gate_and_up`, and returns the product that gives the block's output.
    pub fn expand<'a>(
        &'a self,
        stream: &Stream,
        settings: &LlamaSettings,
        first: Product<T>,
        expanded: &'a mut Input<T>,
    ) -> ferrokern::Result<Product<'a, T>> {
        expanded.fill(stream, |rows| first.activation(settings.activation).gated().launch(stream, rows))?;
        Ok(self.down.of(expanded))
    }
}

/// Reads the modules of one layer by their names in it.
pub struct Modules<'a, W> {
    pub settings: &'a LlamaSettings,
    pub layer: usize,
    pub weights: &'a mut W,
}

impl<W> Modules<'_, W> {
    pub fn norm<T: Float>(&mut self, module: &str, len: usize) -> Result<Tensor<T, 1>, W::Error>
    where
        W: Weights<T>,
    {
        self.weights.vector(&self.settings.name(self.layer, module, "weight"), len)
    }

    /// One product of several `modules`, each with its outputs.
    pub fn projection<T: Float>(
        &mut self,
        modules: &[(&str, usize)],
        columns: usize,
        has_bias: bool,
    ) -> Result<Projection<T>, W::Error>
    where
        W: Weights<T>,
    {
        let [matrices, biases] = ["weight", "bias"].map(|tensor| {
            Vec::from_iter(modules.iter().map(|it| self.settings.name(self.layer, it.0, tensor)))
        });
        let projection = self.weights.projection(&parts(&matrices, modules), columns)?;
        Ok(if has_bias {
            projection.bias(self.weights.joined(&parts(&biases, modules))?)
        } else {
            projection
        })
    }
}

/// Each of `tensors`, with the outputs of its module.
fn parts<'a>(tensors: &'a [String], modules: &[(&str, usize)]) -> Vec<(&'a str, usize)> {
    tensors.iter().zip(modules).map(|(tensor, &(_, outputs))| (tensor.as_str(), outputs)).collect()
}
