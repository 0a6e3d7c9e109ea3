//! All that the models of the family differ in.

use std::num::NonZeroUsize;

use ferrokern::{Activation, Float, RmsNorm, Rope, Tensor, View};

use super::mixture::Mixture;
use super::names::{self, Names};
use crate::architectures::rope::Rotary;
use crate::decoder::{Dimensions, Latent, Shard};

/// What a [`Llama`](super::Llama) is, apart from its weights.
#[derive(Debug)]
pub struct LlamaSettings {
    /// The heads and the feed-forward width are those of `shard`.
    pub(super) dimensions: Dimensions,
    pub(super) shard: Shard,
    pub(super) names: &'static Names,
    pub(super) tied: bool,
    /// The factor on the embeddings.
    pub(super) token_scale: Option<f32>,
    pub(super) activation: Activation,

    pub(super) epsilon: f32,
    /// Every norm multiplies by `1 + weight`.
    pub(super) one_plus_weight: bool,
    pub(super) has_qk_norms: bool,
    /// Each block's output has a norm too.
    pub(super) has_post_norms: bool,

    pub(super) has_qkv_bias: bool,
    pub(super) has_output_bias: bool,
    pub(super) attention_scale: Option<f32>,
    pub(super) rotary: Rotary,
    /// Neighbours rotate together, and not the two halves of a head.
    pub(super) is_interleaved: bool,
    pub(super) sliding: Option<Sliding>,
    pub(super) has_sinks: bool,
    pub(super) latent: Option<Latent>,

    pub(super) mixture: Option<Mixture>,
}

/// Sliding-window attention.
#[derive(Debug)]
pub(super) struct Sliding {
    pub window: NonZeroUsize,
    pub layers: SlidingLayers,
    /// Those layers' own rotary embeddings.
    pub rotary: Option<Rotary>,
}

impl Sliding {
    pub fn everywhere(window: NonZeroUsize) -> Self {
        Self { window, layers: SlidingLayers::From(0), rotary: None }
    }
}

/// The layers that have the window.
#[derive(Debug)]
pub(super) enum SlidingLayers {
    From(usize),
    /// All but the last of each run of this many.
    Period(NonZeroUsize),
    Listed(Vec<bool>),
}

impl LlamaSettings {
    /// Those of Llama itself. `frequencies` are those of its rotary embeddings, and `epsilon` that of its norms.
    pub fn new(dimensions: Dimensions, frequencies: Tensor<f32, 1>, epsilon: f32) -> Self {
        Self {
            dimensions,
            shard: Shard::default(),
            names: &names::PRE_NORMS,
            tied: false,
            token_scale: None,
            activation: Activation::Silu,
            epsilon,
            one_plus_weight: false,
            has_qk_norms: false,
            has_post_norms: false,
            has_qkv_bias: false,
            has_output_bias: false,
            attention_scale: None,
            rotary: Rotary { frequencies, scale: 1.0, score_factor: 1.0 },
            is_interleaved: false,
            sliding: None,
            has_sinks: false,
            latent: None,
            mixture: None,
        }
    }

    /// Sets the [`Rope::scale`] of its rotary embeddings, which YaRN needs.
    pub fn rope_scale(mut self, rope_scale: f32) -> Self {
        self.rotary.scale = rope_scale;
        self
    }

    /// Makes the table of tokens the head too.
    pub fn tied(self) -> Self {
        Self { tied: true, ..self }
    }

    /// Gives some layers experts. If that is all of them, the width of the others' blocks means nothing.
    pub(super) fn with_mixture(mut self, mixture: Mixture) -> Self {
        if mixture.layers.is_all() {
            self.dimensions.expanded = 0;
        }
        Self { mixture: Some(mixture), ..self }
    }

    /// The name of a `tensor` of a `module` in `layer`.
    pub(super) fn name(&self, layer: usize, module: &str, tensor: &str) -> String {
        format!("{}.{layer}.{module}.{tensor}", self.names.layers)
    }

    /// A window of the whole context hides nothing, and attention is faster without one.
    pub(super) fn window(&self, layer: usize) -> Option<usize> {
        self.sliding(layer).map(|it| it.window.get()).filter(|&window| window < self.dimensions.context)
    }

    /// Gives `norm` the options that all of the model's have.
    pub(super) fn norm<'a, T: Float>(&self, norm: RmsNorm<'a, T, 2>) -> RmsNorm<'a, T, 2> {
        if self.one_plus_weight { norm.one_plus_weight() } else { norm }.epsilon(self.epsilon)
    }

    /// The rotation of the `query` of `layer`, after its `qk_norms`.
    pub(super) fn rope<'a, T: Float>(
        &'a self,
        layer: usize,
        query: View<'a, T, 3>,
        positions: View<'a, i32, 1>,
        qk_norms: Option<&'a [Tensor<T, 1>; 2]>,
    ) -> Rope<'a, T> {
        let rotary = self.sliding(layer).and_then(|it| it.rotary.as_ref()).unwrap_or(&self.rotary);
        let rope = Rope::new(query, &rotary.frequencies, positions).scale(rotary.scale);
        let rope = if self.is_interleaved { rope.interleaved() } else { rope };
        let Some([query_norm, key_norm]) = qk_norms else { return rope };
        let rope = rope.norm(query_norm).key_norm(key_norm).epsilon(self.epsilon);
        if self.one_plus_weight { rope.one_plus_weight() } else { rope }
    }

    fn sliding(&self, layer: usize) -> Option<&Sliding> {
        self.sliding.as_ref().filter(|sliding| match &sliding.layers {
            SlidingLayers::From(first) => layer >= *first,
            SlidingLayers::Period(period) => layer % *period != period.get() - 1,
            SlidingLayers::Listed(is_sliding) => is_sliding.get(layer) == Some(&true),
        })
    }
}
