//! GPT-2, with the settings and tensor names of Hugging Face's `GPT2LMHeadModel`.

use ferrokern::{Activation, CacheAppend, Embedding, Float, LayerNorm, Linear, Op, Stream, Tensor, View};
use serde::Deserialize;

use crate::decoder::{Decoder, Dimensions, Loader, PagedCache, Pass, Weights};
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
    qkv: Dense<T>,
    attention_output: Dense<T>,
    feed_forward_norm: Norm<T>,
    up: Dense<T>,
    down: Dense<T>,
}

impl<T: Float> Gpt2<T> {
    /// Reads the model's configuration and weights, and puts the weights on the device of `stream`.
    pub fn load(files: &ModelFiles, stream: &Stream) -> Result<Self> {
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
        let (weights, epsilon) = (&mut Loader::new(&checkpoint, stream), config.layer_norm_epsilon);

        let tokens = weights.matrix(&format!("{root}wte.weight"), [vocabulary, hidden])?;
        let positions = weights.matrix(&format!("{root}wpe.weight"), [context, hidden])?;
        let mut layers = Vec::new();
        for index in 0..dimensions.layers {
            let name = |part: &str| format!("{root}h.{index}.{part}");
            layers.push(Layer {
                attention_norm: Norm::load(weights, &name("ln_1"), hidden, epsilon)?,
                qkv: Dense::load(weights, &name("attn.c_attn"), [hidden, 3 * hidden])?,
                attention_output: Dense::load(weights, &name("attn.c_proj"), [hidden, hidden])?,
                feed_forward_norm: Norm::load(weights, &name("ln_2"), hidden, epsilon)?,
                up: Dense::load(weights, &name("mlp.c_fc"), [hidden, expanded])?,
                down: Dense::load(weights, &name("mlp.c_proj"), [expanded, hidden])?,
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

    fn forward(
        &self,
        stream: &Stream,
        Pass { ids, places, hidden, normed, qkv, mixed, expanded, .. }: &mut Pass<T>,
        cache: &mut PagedCache<T>,
        logits: &mut Tensor<f32, 2>,
    ) -> ferrokern::Result<()> {
        let input = Embedding::new(&self.tokens, &*ids).plus(&self.positions, places.positions()?);
        input.launch(stream, &mut *hidden)?;
        for (index, layer) in self.layers.iter().enumerate() {
            layer.attention_norm.of(hidden.view()).launch(stream, &mut *normed)?;
            layer.qkv.of(normed).launch(stream, &mut qkv.fused)?;
            let ([q, k, v], [keys, values]) = (qkv.split()?, &mut cache.layers[index]);
            CacheAppend::new(k, places.slots()?).values(v, values).launch(stream, keys)?;
            cache.attend(stream, index, q, places, mixed)?;
            layer.attention_output.of(mixed).beta(1.0).launch(stream, &mut *hidden)?;

            layer.feed_forward_norm.of(hidden.view()).launch(stream, &mut *normed)?;
            layer.up.of(normed).activation(self.activation).launch(stream, &mut *expanded)?;
            layer.down.of(expanded).beta(1.0).launch(stream, &mut *hidden)?;
        }
        let last = hidden.view().slice(0, ids.shape()[0] - 1..)?;
        let mut normed = normed.view_mut().slice(0, ..1)?;
        self.output_norm.of(last).launch(stream, &mut normed)?;
        Linear::new(&normed, self.head.as_ref().unwrap_or(&self.tokens)).f32_output().launch(stream, logits)
    }
}

struct Dense<T> {
    /// `[inputs, outputs]`, the other way round than in most checkpoints.
    weight: Tensor<T, 2>,
    bias: Tensor<T, 1>,
}

impl<T: Float> Dense<T> {
    fn load(weights: &mut Loader, name: &str, shape: [usize; 2]) -> Result<Self> {
        let weight = weights.matrix(&format!("{name}.weight"), shape)?;
        Ok(Self { weight, bias: weights.vector(&format!("{name}.bias"), shape[1])? })
    }

    fn of<'a>(&'a self, input: &'a Tensor<T, 2>) -> Linear<'a, T, 2> {
        Linear::new(input, self.weight.view().transpose()).bias(&self.bias)
    }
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
