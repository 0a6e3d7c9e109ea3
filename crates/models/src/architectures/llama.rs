//! Llama and its kin, with the settings and tensor names of Hugging Face's `LlamaForCausalLM`.

use ferrokern::{Activation, Embedding, Float, Linear, Op, RmsNorm, Rope, RopeFrequencies, Stream, Tensor};
use serde::Deserialize;

use crate::decoder::{Decoder, Dimensions, Loader, PagedCache, Pass, Projection, Quantization, Weights};
use crate::{Checkpoint, Error, JsonFile, ModelFiles, Result};

/// A Llama whose weights and activations are `T`.
pub struct Llama<T> {
    settings: LlamaSettings,
    tokens: Tensor<T, 2>,
    layers: Vec<Layer<T>>,
    output_norm: Tensor<T, 1>,
    /// Without one, the table of tokens serves.
    head: Option<Tensor<T, 2>>,
}

/// What a [`Llama`] is, apart from its weights.
#[derive(Debug)]
pub struct LlamaSettings {
    dimensions: Dimensions,
    frequencies: Tensor<f32, 1>,
    epsilon: f32,
    tied: bool,
}

impl LlamaSettings {
    /// `frequencies` are those of its rotary embeddings, and `epsilon` that of its norms.
    pub fn new(dimensions: Dimensions, frequencies: Tensor<f32, 1>, epsilon: f32) -> Self {
        Self { dimensions, frequencies, epsilon, tied: false }
    }

    /// Makes the table of tokens the head too.
    pub fn tied(self) -> Self {
        Self { tied: true, ..self }
    }
}

struct Layer<T> {
    attention_norm: Tensor<T, 1>,
    qkv: Projection<T>,
    attention_output: Projection<T>,
    feed_forward_norm: Tensor<T, 1>,
    gate_and_up: Projection<T>,
    down: Projection<T>,
}

impl<T: Float> Llama<T> {
    /// Reads the model's configuration and weights, and puts the weights on the device of `stream`.
    pub fn load(files: &ModelFiles, stream: &Stream, quantization: Option<Quantization>) -> Result<Self> {
        let settings = Config::settings(&files.json("config.json")?, stream)?;
        Self::new(settings, &mut Loader::new(&Checkpoint::open(files)?, stream, quantization))
    }

    /// A model with weights from any source.
    pub fn new<W: Weights<T>>(settings: LlamaSettings, weights: &mut W) -> Result<Self, W::Error> {
        let Dimensions { hidden, heads, kv_heads, head_dim, expanded, vocabulary, .. } = settings.dimensions;
        let [width, kv_width] = [heads, kv_heads].map(|heads| heads.saturating_mul(head_dim));
        let tokens = weights.matrix("model.embed_tokens.weight", [vocabulary, hidden])?;
        let mut layers = Vec::new();
        for index in 0..settings.dimensions.layers {
            let name = |part: &str| format!("model.layers.{index}.{part}.weight");
            let [q, k, v, o] = ["q", "k", "v", "o"].map(|part| name(&format!("self_attn.{part}_proj")));
            let [gate, up, down] = ["gate", "up", "down"].map(|part| name(&format!("mlp.{part}_proj")));
            layers.push(Layer {
                attention_norm: weights.vector(&name("input_layernorm"), hidden)?,
                qkv: weights.projection(&[(&q, width), (&k, kv_width), (&v, kv_width)], hidden)?,
                attention_output: weights.projection(&[(&o, hidden)], width)?,
                feed_forward_norm: weights.vector(&name("post_attention_layernorm"), hidden)?,
                gate_and_up: weights.projection(&[(&gate, expanded), (&up, expanded)], hidden)?,
                down: weights.projection(&[(&down, hidden)], expanded)?,
            });
        }
        let output_norm = weights.vector("model.norm.weight", hidden)?;
        let head =
            (!settings.tied).then(|| weights.matrix("lm_head.weight", [vocabulary, hidden])).transpose()?;
        Ok(Self { settings, tokens, layers, output_norm, head })
    }
}

impl<T: Float> Decoder<T> for Llama<T> {
    fn dimensions(&self) -> Dimensions {
        self.settings.dimensions
    }

    fn quantization(&self) -> Option<Quantization> {
        self.layers.first()?.qkv.quantization()
    }

    fn forward(
        &self,
        stream: &Stream,
        Pass { ids, places, hidden, normed, qkv, query, mixed, expanded, last }: &mut Pass<T>,
        cache: &mut PagedCache<T>,
        logits: &mut Tensor<f32, 2>,
    ) -> ferrokern::Result<()> {
        let LlamaSettings { ref frequencies, epsilon, .. } = self.settings;
        Embedding::new(&self.tokens, &*ids).launch(stream, &mut *hidden)?;
        for (index, layer) in self.layers.iter().enumerate() {
            normed.normalize(stream, RmsNorm::new(&*hidden, &layer.attention_norm).epsilon(epsilon))?;
            layer.qkv.of(normed).launch(stream, &mut qkv.fused)?;
            let ([q, k, v], [keys, values]) = (qkv.split()?, &mut cache.layers[index]);
            Rope::new(q, frequencies, places.positions()?)
                .append(k, v, places.slots()?, keys, values)
                .launch(stream, &mut *query)?;
            cache.attend(stream, index, query.view(), places, mixed)?;
            layer.attention_output.of(mixed).add_to(stream, hidden)?;

            normed.normalize(stream, RmsNorm::new(&*hidden, &layer.feed_forward_norm).epsilon(epsilon))?;
            let swiglu = layer.gate_and_up.of(normed).activation(Activation::Silu).gated();
            expanded.fill(stream, |rows| swiglu.launch(stream, rows))?;
            layer.down.of(expanded).add_to(stream, hidden)?;
        }
        let last_hidden = hidden.view().slice(0, ids.shape()[0] - 1..)?;
        RmsNorm::new(last_hidden, &self.output_norm).epsilon(epsilon).launch(stream, &mut *last)?;
        Linear::new(&*last, self.head.as_ref().unwrap_or(&self.tokens)).f32_output().launch(stream, logits)
    }
}

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    max_position_embeddings: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    hidden_act: String,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    /// Before version 5, transformers wrote these two in place of `rope_parameters`.
    rope_theta: Option<f64>,
    rope_scaling: Option<RopeConfig>,
    rope_parameters: Option<RopeConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RopeConfig {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: usize,
}

impl Config {
    fn settings(file: &JsonFile, stream: &Stream) -> Result<LlamaSettings> {
        super::require_model_type(file, "llama")?;
        let config: Self = file.parse()?;
        let (hidden, heads) = (config.hidden_size, config.num_attention_heads);
        let kv_heads = config.num_key_value_heads.unwrap_or(heads);
        let head_dim = config.head_dim.or(hidden.checked_div(heads)).unwrap_or(0);
        match config.head_dim {
            Some(_) => super::require_head_dim(file, "head_dim", head_dim, head_dim)?,
            None => super::require_head_dim(file, "num_attention_heads", heads, head_dim)?,
        }
        if kv_heads == 0 || !heads.is_multiple_of(kv_heads) {
            return Err(file.unsupported("num_key_value_heads", kv_heads, format!("a divisor of {heads}")));
        }
        if config.hidden_act != "silu" {
            return Err(file.unsupported("hidden_act", config.hidden_act, "silu"));
        }
        super::require_epsilon(file, "rms_norm_eps", config.rms_norm_eps)?;
        super::require_flag(file, "attention_bias", config.attention_bias, false)?;
        super::require_flag(file, "mlp_bias", config.mlp_bias, false)?;

        let rope = config.rope_scaling.or(config.rope_parameters).unwrap_or_default();
        let plain = RopeFrequencies::new(head_dim, rope.rope_theta.or(config.rope_theta).unwrap_or(10_000.0));
        let original = rope.original_max_position_embeddings;
        let frequencies = match rope.rope_type.or(rope.r#type).as_deref() {
            None | Some("default") => plain,
            Some("llama3") => {
                plain.llama3(rope.factor, rope.low_freq_factor, rope.high_freq_factor, original)
            }
            Some(other) => return Err(file.unsupported("rope_type", other, "default or llama3")),
        };
        let frequencies = frequencies.upload(stream).map_err(|error| match error {
            ferrokern::Error::Value(_) => {
                Error::Malformed { path: file.path().into(), cause: error.to_string() }
            }
            _ => Error::Device(error),
        })?;
        let (layers, expanded) = (config.num_hidden_layers, config.intermediate_size);
        let (vocabulary, context) = (config.vocab_size, config.max_position_embeddings);
        let dimensions =
            Dimensions { layers, hidden, heads, kv_heads, head_dim, expanded, vocabulary, context };
        Ok(LlamaSettings {
            dimensions,
            frequencies,
            epsilon: config.rms_norm_eps,
            tied: config.tie_word_embeddings,
        })
    }
}
