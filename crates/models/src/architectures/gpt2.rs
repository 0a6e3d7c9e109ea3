//! GPT-2, with the settings and tensor names of Hugging Face's `GPT2LMHeadModel`.

use ferrokern::{Activation, CacheAppend, Embedding, Float, LayerNorm, Linear, Op, Stream, Tensor, View};
use serde::Deserialize;

use crate::decoder::{Decoder, Dimensions, Loader, PagedCache, Pass, Projection, Quantization, Weights};
use crate::{Checkpoint, JsonFile, ModelFiles, Result};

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
        let file = files.json("config.json")?;
        let config = Config::parse(&file)?;
        let activation = match config.activation_function.as_str() {
            "gelu" => Activation::Gelu,
            "gelu_new" | "gelu_pytorch_tanh" => Activation::GeluTanh,
            "relu" => Activation::Relu,
            other => return Err(file.unsupported("activation_function", other, "gelu, gelu_new or relu")),
        };
        let dimensions @ Dimensions { hidden, expanded, vocabulary, context, .. } = config.dimensions();
        let checkpoint = Checkpoint::open(files)?;
        // OpenAI's checkpoints hold the bare transformer, and later ones the model around it.
        let root = if checkpoint.contains("wte.weight") { "" } else { "transformer." };
        let weights = &mut Loader::new(&checkpoint, stream, quantization);
        let epsilon = config.layer_norm_epsilon;

        let tokens = weights.matrix(&format!("{root}wte.weight"), [vocabulary, hidden])?;
        let positions = weights.matrix(&format!("{root}wpe.weight"), [context, hidden])?;
        let mut layers = Vec::new();
        for index in 0..dimensions.layers {
            let name = |part: &str| format!("{root}h.{index}.{part}");
            layers.push(Layer {
                attention_norm: Norm::load(weights, &name("ln_1"), hidden, epsilon)?,
                qkv: dense(weights, &name("attn.c_attn"), [hidden, 3 * hidden])?,
                attention_output: dense(weights, &name("attn.c_proj"), [hidden, hidden])?,
                feed_forward_norm: Norm::load(weights, &name("ln_2"), hidden, epsilon)?,
                up: dense(weights, &name("mlp.c_fc"), [hidden, expanded])?,
                down: dense(weights, &name("mlp.c_proj"), [expanded, hidden])?,
            });
        }
        let output_norm = Norm::load(weights, &format!("{root}ln_f"), hidden, epsilon)?;
        let is_untied = config.tie_word_embeddings == Some(false);
        let head = is_untied.then(|| weights.matrix("lm_head.weight", [vocabulary, hidden])).transpose()?;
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
        Pass { ids, places, hidden, normed, qkv, mixed, expanded, last, .. }: &mut Pass<T>,
        cache: &mut PagedCache<T>,
        logits: &mut Tensor<f32, 2>,
    ) -> ferrokern::Result<()> {
        let input = Embedding::new(&self.tokens, &*ids).plus(&self.positions, places.positions()?);
        input.launch(stream, &mut *hidden)?;
        for (index, layer) in self.layers.iter().enumerate() {
            normed.normalize(stream, layer.attention_norm.of(hidden.view()))?;
            layer.qkv.of(normed).launch(stream, &mut qkv.fused)?;
            let ([q, k, v], [keys, values]) = (qkv.split()?, &mut cache.layers[index]);
            CacheAppend::new(k, places.slots()?).values(v, values).launch(stream, keys)?;
            cache.attend(stream, index, q, places, mixed)?;
            layer.attention_output.of(mixed).add_to(stream, hidden)?;

            normed.normalize(stream, layer.feed_forward_norm.of(hidden.view()))?;
            let up = layer.up.of(normed).activation(self.activation);
            expanded.fill(stream, |rows| up.launch(stream, rows))?;
            layer.down.of(expanded).add_to(stream, hidden)?;
        }
        self.output_norm.of(hidden.view().slice(0, ids.shape()[0] - 1..)?).launch(stream, &mut *last)?;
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

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    n_positions: usize,
    n_embd: usize,
    n_inner: Option<usize>,
    n_layer: usize,
    n_head: usize,
    activation_function: String,
    layer_norm_epsilon: f32,
    tie_word_embeddings: Option<bool>,
    scale_attn_weights: Option<bool>,
    scale_attn_by_inverse_layer_idx: Option<bool>,
}

impl Config {
    fn parse(file: &JsonFile) -> Result<Self> {
        super::require_model_type(file, "gpt2")?;
        let config: Self = file.parse()?;
        let head_dim =
            config.n_embd.checked_div(config.n_head).filter(|dim| dim * config.n_head == config.n_embd);
        super::require_head_dim(file, "n_head", config.n_head, head_dim.unwrap_or(0))?;
        super::require_epsilon(file, "layer_norm_epsilon", config.layer_norm_epsilon)?;
        super::require_flag(file, "scale_attn_weights", config.scale_attn_weights, true)?;
        super::require_flag(
            file,
            "scale_attn_by_inverse_layer_idx",
            config.scale_attn_by_inverse_layer_idx,
            false,
        )?;
        Ok(config)
    }

    fn dimensions(&self) -> Dimensions {
        Dimensions {
            layers: self.n_layer,
            hidden: self.n_embd,
            heads: self.n_head,
            kv_heads: self.n_head,
            head_dim: self.n_embd / self.n_head,
            expanded: self.n_inner.unwrap_or(self.n_embd.saturating_mul(4)),
            vocabulary: self.vocab_size,
            context: self.n_positions,
        }
    }
}
