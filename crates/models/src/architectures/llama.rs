//! Llama and its kin, with the settings and tensor names of Hugging Face's `LlamaForCausalLM`.

use ferrokern::{Activation, Embedding, Float, Linear, Op, RmsNorm, Rope, Stream, Tensor, ViewMut};

use super::{config, rope};
use crate::decoder::{
    CacheScales, Decoder, Dimensions, Loader, PagedCache, Pass, Places, Projection, Quantization, Weights,
};
use crate::files::Settings;
use crate::{Checkpoint, ModelFiles, Result};

/// Settings that published Llamas carry, and that change nothing in transformers' own.
const HARMLESS_SETTINGS: &[&str] = &[
    "is_decoder",
    "is_llama_config",
    "max_sequence_length",
    "max_window_layers",
    "pretraining_tp",
    "use_sliding_window",
];
/// Old checkpoints store the rotary frequencies, which transformers computes anew too.
const HARMLESS_TENSORS: &[&str] = &["*.rotary_emb.inv_freq"];

/// A Llama whose weights and activations are `T`.
pub struct Llama<T> {
    settings: LlamaSettings,
    tokens: Tensor<T, 2>,
    layers: Vec<Layer<T>>,
    output_norm: Tensor<T, 1>,
    /// Without one, the table of tokens serves.
    head: Option<Tensor<T, 2>>,
    cache_scales: Option<CacheScales>,
}

/// What a [`Llama`] is, apart from its weights.
#[derive(Debug)]
pub struct LlamaSettings {
    dimensions: Dimensions,
    frequencies: Tensor<f32, 1>,
    rope_scale: f32,
    epsilon: f32,
    tied: bool,
}

impl LlamaSettings {
    /// `frequencies` are those of its rotary embeddings, and `epsilon` that of its norms.
    pub fn new(dimensions: Dimensions, frequencies: Tensor<f32, 1>, epsilon: f32) -> Self {
        Self { dimensions, frequencies, rope_scale: 1.0, epsilon, tied: false }
    }

    /// Sets the [`Rope::scale`] of its rotary embeddings, which YaRN needs.
    pub fn rope_scale(self, rope_scale: f32) -> Self {
        Self { rope_scale, ..self }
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
        let mut settings = load_settings(files, stream)?;
        let mut checkpoint = Checkpoint::open(files)?.renamed(tensor_name)?;
        settings.tied = settings.tied && checkpoint.tie("model.embed_tokens.weight", "lm_head.weight")?;
        let block = |index| format!("model.layers.{index}.self_attn");
        let cache_scales = CacheScales::read(&checkpoint, settings.dimensions, block)?;
        let model = Self::new(settings, &mut Loader::new(&checkpoint, stream, quantization))?;
        checkpoint.finish(HARMLESS_TENSORS).map(|()| Self { cache_scales, ..model })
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
        Ok(Self { settings, tokens, layers, output_norm, head, cache_scales: None })
    }
}

impl<T: Float> Decoder<T> for Llama<T> {
    fn dimensions(&self) -> Dimensions {
        self.settings.dimensions
    }

    fn quantization(&self) -> Option<Quantization> {
        self.layers.first()?.qkv.quantization()
    }

    fn cache_scales(&self) -> Option<&CacheScales> {
        self.cache_scales.as_ref()
    }

    fn forward(
        &self,
        stream: &Stream,
        places: &Places,
        Pass { hidden, normed, qkv, query, mixed, expanded, gathered, last }: &mut Pass<T>,
        cache: &mut PagedCache<T>,
        logits: ViewMut<f32, 2>,
    ) -> ferrokern::Result<()> {
        let LlamaSettings { ref frequencies, rope_scale, epsilon, .. } = self.settings;
        Embedding::new(&self.tokens, places.ids).launch(stream, &mut *hidden)?;
        for (index, layer) in self.layers.iter().enumerate() {
            normed.normalize(stream, RmsNorm::new(&*hidden, &layer.attention_norm).epsilon(epsilon))?;
            layer.qkv.of(normed).launch(stream, &mut qkv.fused)?;
            let [q, k, v] = qkv.split()?;
            let rope = Rope::new(q, frequencies, places.positions).scale(rope_scale);
            cache.rotate_and_append(stream, index, rope, [k, v], places, query)?;
            cache.attend(stream, index, query.view(), places, mixed)?;
            layer.attention_output.of(mixed).add_to(stream, hidden)?;

            normed.normalize(stream, RmsNorm::new(&*hidden, &layer.feed_forward_norm).epsilon(epsilon))?;
            let swiglu = layer.gate_and_up.of(normed).activation(Activation::Silu).gated();
            expanded.fill(stream, |rows| swiglu.launch(stream, rows))?;
            layer.down.of(expanded).add_to(stream, hidden)?;
        }
        let last_hidden = places.last_rows(stream, hidden, gathered)?;
        RmsNorm::new(last_hidden, &self.output_norm).epsilon(epsilon).launch(stream, &mut *last)?;
        Linear::new(&*last, self.head.as_ref().unwrap_or(&self.tokens)).f32_output().launch(stream, logits)
    }
}

/// A bare `LlamaModel` is saved without the prefix.
fn tensor_name(stored: &str) -> String {
    let is_whole = stored.starts_with("model.") || stored.starts_with("lm_head.");
    if is_whole { stored.to_owned() } else { format!("model.{stored}") }
}

/// The defaults are those of transformers' `LlamaConfig`.
fn load_settings(files: &ModelFiles, stream: &Stream) -> Result<LlamaSettings> {
    let mut file = config::open(files, "llama")?;
    let (hidden, heads) = (file.or("hidden_size", 4096)?, file.or("num_attention_heads", 32)?);
    let head_dim = match file.optional("head_dim")? {
        Some(dim) if config::is_head_dim(dim) => dim,
        Some(dim) => return Err(file.unsupported("head_dim", dim, "a multiple of 8, up to 256")),
        None => config::head_dim(&file, "num_attention_heads", hidden, heads)?,
    };
    let kv_heads = file.optional("num_key_value_heads")?.unwrap_or(heads);
    if kv_heads == 0 || !heads.is_multiple_of(kv_heads) {
        return Err(file.unsupported("num_key_value_heads", kv_heads, format!("a divisor of {heads}")));
    }
    let (layers, expanded) = (file.or("num_hidden_layers", 32)?, file.or("intermediate_size", 11008)?);
    let (vocabulary, context) = (file.or("vocab_size", 32000)?, file.or("max_position_embeddings", 2048)?);

    file.only("hidden_act", "silu")?;
    file.only("attention_bias", false)?;
    file.only("mlp_bias", false)?;
    file.only("rope_interleaved", false)?;
    require_full_attention(&mut file, context)?;

    let (frequencies, rope_scale) = rope::load(&mut file, stream, head_dim, context)?;
    let settings = LlamaSettings {
        dimensions: Dimensions { layers, hidden, heads, kv_heads, head_dim, expanded, vocabulary, context },
        frequencies,
        rope_scale,
        epsilon: config::epsilon(&mut file, "rms_norm_eps", 1e-6)?,
        tied: file.or("tie_word_embeddings", false)?,
    };
    config::finish(file, HARMLESS_SETTINGS).map(|()| settings)
}

/// Requires that each token attends to all those before it.
fn require_full_attention(file: &mut Settings, context: usize) -> Result<()> {
    if let Some(window) = file.optional::<usize>("sliding_window")?.filter(|&window| window < context) {
        return Err(file.unsupported(
            "sliding_window",
            window,
            format!("null, or the whole context of {context}"),
        ));
    }
    let layer_types: Vec<String> = file.optional("layer_types")?.unwrap_or_default();
    if let Some(other) = layer_types.into_iter().find(|kind| kind != "full_attention") {
        return Err(file.unsupported("layer_types", other, r#""full_attention""#));
    }
    file.only("is_causal", true)
}
