//! GPT-2, with the settings and tensor names of Hugging Face's `GPT2LMHeadModel`.

use ferrokern::{Activation, Embedding, Float, LayerNorm, Linear, Op, Stream, Tensor, View, ViewMut};

use super::config;
use crate::decoder::{
    Decoder, Dimensions, Loader, PagedCache, Pass, Places, Projection, Quantization, Weights,
};
use crate::{Checkpoint, ModelFiles, Result};

/// Settings that only another head reads, that nothing in transformers reads, or that only affect rounding.
const HARMLESS_SETTINGS: &[&str] =
    &["is_decoder", "n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn", "summary_*"];
/// The causal mask, which old checkpoints store, and the heads for other tasks.
const HARMLESS_TENSORS: &[&str] =
    &["h.*.attn.bias", "h.*.attn.masked_bias", "multiple_choice_head.*", "v_head.*"];

/// A GPT-2 whose weights and activations are `T`.
pub struct Gpt2<T> {
    dimensions: Dimensions,
    activation: Activation,
    tokens: Tensor<T, 2>,
    positions: Tensor<T, 2>,
    layers: Vec<Layer<T>>,
    output_norm: Norm<T>,
    /// Without one, the table of tokens serves.
    head: Option<Tensor<T, 2>>,
}

struct Layer<T> {
    attention_norm: Norm<T>,
    qkv: Projection<T>,
    attention_output: Projection<T>,
    feed_forward_norm: Norm<T>,
    up: Projection<T>,
    down: Projection<T>,
}

impl<T: Float> Gpt2<T> {
    /// Reads the model's configuration and weights, and puts the weights on the device of `stream`.
    pub fn load(files: &ModelFiles, stream: &Stream, quantization: Option<Quantization>) -> Result<Self> {
        let Config { dimensions, activation, epsilon, ties_head } = Config::load(files)?;
        let Dimensions { hidden, expanded, vocabulary, context, .. } = dimensions;
        // OpenAI's checkpoints hold the bare transformer, and later ones the model around it.
        let mut checkpoint = Checkpoint::open(files)?
            .renamed(|name| name.strip_prefix("transformer.").unwrap_or(name).to_owned())?;
        let is_tied = ties_head && checkpoint.tie("wte.weight", "lm_head.weight")?;
        let weights = &mut Loader::new(&checkpoint, stream, quantization);

        let tokens = weights.matrix("wte.weight", [vocabulary, hidden])?;
        let positions = weights.matrix("wpe.weight", [context, hidden])?;
        let mut layers = Vec::new();
        for index in 0..dimensions.layers {
            let name = |part: &str| format!("h.{index}.{part}");
            layers.push(Layer {
                attention_norm: Norm::load(weights, &name("ln_1"), hidden, epsilon)?,
                qkv: dense(weights, &name("attn.c_attn"), [hidden, 3 * hidden])?,
                attention_output: dense(weights, &name("attn.c_proj"), [hidden, hidden])?,
                feed_forward_norm: Norm::load(weights, &name("ln_2"), hidden, epsilon)?,
                up: dense(weights, &name("mlp.c_fc"), [hidden, expanded])?,
                down: dense(weights, &name("mlp.c_proj"), [expanded, hidden])?,
            });
        }
        let output_norm = Norm::load(weights, "ln_f", hidden, epsilon)?;
        let head = (!is_tied).then(|| weights.matrix("lm_head.weight", [vocabulary, hidden])).transpose()?;
        checkpoint.finish(HARMLESS_TENSORS)?;
        Ok(Self { dimensions, activation, tokens, positions, layers, output_norm, head })
    }
}

impl<T: Float> Decoder<T> for Gpt2<T> {
    fn dimensions(&self) -> Dimensions {
        self.dimensions
    }

    fn quantization(&self) -> Option<Quantization> {
        self.layers.first()?.qkv.quantization()
    }

    fn forward(
        &self,
        stream: &Stream,
        places: &Places,
        Pass { hidden, normed, qkv, mixed, expanded, gathered, last, .. }: &mut Pass<T>,
        cache: &mut PagedCache<T>,
        logits: ViewMut<f32, 2>,
    ) -> ferrokern::Result<()> {
        let input = Embedding::new(&self.tokens, places.ids).plus(&self.positions, places.positions);
        input.launch(stream, &mut *hidden)?;
        for (index, layer) in self.layers.iter().enumerate() {
            normed.normalize(stream, layer.attention_norm.of(hidden.view()))?;
            layer.qkv.of(normed).launch(stream, &mut qkv.fused)?;
            let [q, k, v] = qkv.split()?;
            cache.append(stream, index, [k, v], places)?;
            cache.attend(stream, index, q, places, mixed)?;
            layer.attention_output.of(mixed).add_to(stream, hidden)?;

            normed.normalize(stream, layer.feed_forward_norm.of(hidden.view()))?;
            let up = layer.up.of(normed).activation(self.activation);
            expanded.fill(stream, |rows| up.launch(stream, rows))?;
            layer.down.of(expanded).add_to(stream, hidden)?;
        }
        self.output_norm.of(places.last_rows(stream, hidden, gathered)?).launch(stream, &mut *last)?;
        Linear::new(&*last, self.head.as_ref().unwrap_or(&self.tokens)).f32_output().launch(stream, logits)
    }
}

/// The `shape` is `[inputs, outputs]`, the other way round than in most checkpoints.
fn dense<T: Float>(weights: &mut Loader, name: &str, shape: [usize; 2]) -> Result<Projection<T>> {
    let projection = weights.transposed_projection(&format!("{name}.weight"), shape)?;
    Ok(projection.bias(weights.vector(&format!("{name}.bias"), shape[1])?))
}

struct Norm<T> {
    weight: Tensor<T, 1>,
    bias: Tensor<T, 1>,
    epsilon: f32,
}

impl<T: Float> Norm<T> {
    fn load(weights: &mut Loader, name: &str, width: usize, epsilon: f32) -> Result<Self> {
        let mut vector = |part| weights.vector(&format!("{name}.{part}"), width);
        Ok(Self { weight: vector("weight")?, bias: vector("bias")?, epsilon })
    }

    fn of<'a>(&'a self, input: View<'a, T, 2>) -> LayerNorm<'a, T, 2> {
        LayerNorm::new(input, &self.weight).bias(&self.bias).epsilon(self.epsilon)
    }
}

struct Config {
    dimensions: Dimensions,
    activation: Activation,
    epsilon: f32,
    ties_head: bool,
}

impl Config {
    /// The defaults are those of transformers' `GPT2Config`.
    fn load(files: &ModelFiles) -> Result<Self> {
        let mut file = config::open(files, "gpt2")?;
        // Four sizes may also have the name that other architectures use, which then wins.
        let mut size =
            |name, alias, default: usize| file.or(name, default).and_then(|size| file.or(alias, size));
        let (hidden, heads) =
            (size("n_embd", "hidden_size", 768)?, size("n_head", "num_attention_heads", 12)?);
        let dimensions = Dimensions {
            layers: size("n_layer", "num_hidden_layers", 12)?,
            context: size("n_positions", "max_position_embeddings", 1024)?,
            hidden,
            heads,
            kv_heads: heads,
            head_dim: config::head_dim(&file, "n_head", hidden, heads)?,
            expanded: file.optional("n_inner")?.unwrap_or(hidden.saturating_mul(4)),
            vocabulary: file.or("vocab_size", 50257)?,
        };
        let config = Self {
            dimensions,
            activation: config::activation(&mut file, "activation_function", Activation::GeluTanh)?,
            epsilon: config::epsilon(&mut file, "layer_norm_epsilon", 1e-5)?,
            ties_head: file.or("tie_word_embeddings", true)?,
        };
        file.only("scale_attn_weights", true)?;
        file.only("scale_attn_by_inverse_layer_idx", false)?;
        file.only("is_causal", true)?;
        config::finish(file, HARMLESS_SETTINGS).map(|()| config)
    }
}
