//! BERT's encoder, with the settings and tensor names of Hugging Face's `BertModel`.

use ferrokern::{Activation, Attention, Float, LayerNorm, Linear, Op, Stream, Tensor};
use serde::Deserialize;

use crate::{Checkpoint, Error, JsonFile, ModelFiles, Result};

/// A BERT encoder whose weights and activations are `T`.
pub struct Bert<T> {
    config: Config,
    /// `[vocab_size, hidden]`, on the host.
    words: Vec<T>,
    /// `[max_tokens, hidden]`, with the embedding of the first segment added to every row.
    positions: Tensor<T, 2>,
    input_norm: Norm<T>,
    layers: Vec<Layer<T>>,
    activation: Activation,
}

struct Layer<T> {
    qkv: Dense<T>,
    attention_output: Dense<T>,
    attention_norm: Norm<T>,
    up: Dense<T>,
    down: Dense<T>,
    output_norm: Norm<T>,
}

impl<T: Float> Bert<T> {
    /// Reads the model's configuration and weights, and puts the weights on the device of `stream`.
    pub fn load(files: &ModelFiles, stream: &Stream) -> Result<Self> {
        let file = files.json("config.json")?;
        let config = Config::parse(&file)?;
        let activation = match config.hidden_act.as_str() {
            "gelu" => Activation::Gelu,
            "gelu_new" | "gelu_pytorch_tanh" => Activation::GeluTanh,
            "relu" => Activation::Relu,
            other => return Err(file.unsupported("hidden_act", other, "gelu, gelu_new or relu")),
        };
        let checkpoint = Checkpoint::open(files)?;
        let (hidden, intermediate) = (config.hidden_size, config.intermediate_size);
        let table = |name: &str| format!("embeddings.{name}_embeddings.weight");
        let norm = |name: &str| Norm::load(&checkpoint, stream, name, hidden, config.layer_norm_eps);

        let words = checkpoint.read(&table("word"), &[config.vocab_size, hidden])?;
        let shape = [config.max_position_embeddings, hidden];
        let positions = checkpoint.read::<f32>(&table("position"), &shape)?;
        let segments = checkpoint.read::<f32>(&table("token_type"), &[config.type_vocab_size, hidden])?;
        let first_segment = segments.iter().take(hidden).cycle();
        let positions: Vec<T> =
            positions.iter().zip(first_segment).map(|(a, b)| T::from_f32(a + b)).collect();
        let positions = stream.upload(&positions, shape)?;
        let input_norm = norm("embeddings.LayerNorm")?;

        let layer = |index| {
            let name = |part: &str| format!("encoder.layer.{index}.{part}");
            let dense = |parts: &[String], shape| Dense::load_stacked(&checkpoint, stream, parts, shape);
            let qkv = ["attention.self.query", "attention.self.key", "attention.self.value"];
            Ok(Layer {
                qkv: dense(&qkv.map(name), [hidden, hidden])?,
                attention_output: dense(&[name("attention.output.dense")], [hidden, hidden])?,
                attention_norm: norm(&name("attention.output.LayerNorm"))?,
                up: dense(&[name("intermediate.dense")], [intermediate, hidden])?,
                down: dense(&[name("output.dense")], [hidden, intermediate])?,
                output_norm: norm(&name("output.LayerNorm"))?,
            })
        };
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { config, words, positions, input_norm, layers, activation })
    }

    /// The longest sequence that it has positions for.
    pub fn max_tokens(&self) -> usize {
        self.config.max_position_embeddings
    }

    /// Queues the encoder on one sequence, and returns its last hidden states, `[tokens, hidden]`.
    pub fn forward(&self, stream: &Stream, ids: &[u32]) -> Result<Tensor<T, 2>> {
        let (tokens, hidden, heads) = (ids.len(), self.config.hidden_size, self.config.num_attention_heads);
        if !(1..=self.max_tokens()).contains(&tokens) {
            return Err(Error::TokenCount { count: tokens, limit: self.max_tokens() });
        }
        let words = stream.upload(&self.look_up(ids)?, [tokens, hidden])?;
        let buffer = |width| stream.zeros::<T, 2>([tokens, width]);
        let (mut x, mut attended) = (buffer(hidden)?, buffer(hidden)?);
        let (mut context, mut update) = (buffer(hidden)?, buffer(hidden)?);
        let (mut qkv, mut expanded) = (buffer(3 * hidden)?, buffer(self.config.intermediate_size)?);

        self.input_norm
            .of(&words)
            .residual(self.positions.view().slice(0, ..tokens)?)
            .launch(stream, &mut x)?;
        for layer in &self.layers {
            layer.qkv.of(&x).launch(stream, &mut qkv)?;
            let all_heads = qkv.view().reshape([1, tokens, 3 * heads, hidden / heads])?;
            let [query, key, value] = [0, 1, 2].map(|i| all_heads.slice(2, i * heads..(i + 1) * heads));
            let context_heads = context.view_mut().reshape([1, tokens, heads, hidden / heads])?;
            Attention::new(query?, key?, value?).launch(stream, context_heads)?;
            layer.attention_output.of(&context).launch(stream, &mut update)?;
            layer.attention_norm.of(&update).residual(&x).launch(stream, &mut attended)?;

            layer.up.of(&attended).activation(self.activation).launch(stream, &mut expanded)?;
            layer.down.of(&expanded).launch(stream, &mut update)?;
            layer.output_norm.of(&update).residual(&attended).launch(stream, &mut x)?;
        }
        Ok(x)
    }

    fn look_up(&self, ids: &[u32]) -> Result<Vec<T>> {
        let Config { hidden_size, vocab_size, .. } = self.config;
        let mut rows = Vec::with_capacity(ids.len() * hidden_size);
        for &id in ids {
            let row = self.words.chunks(hidden_size).nth(id as usize);
            rows.extend_from_slice(row.ok_or(Error::UnknownToken { id, vocab_size })?);
        }
        Ok(rows)
    }
}

struct Dense<T> {
    weight: Tensor<T, 2>,
    bias: Tensor<T, 1>,
}

impl<T: Float> Dense<T> {
    /// Stacks `layers` of one shape, so that a single product gives all their outputs side by side.
    fn load_stacked(
        checkpoint: &Checkpoint,
        stream: &Stream,
        layers: &[String],
        [outputs, inputs]: [usize; 2],
    ) -> Result<Self> {
        let (mut weight, mut bias) = (Vec::new(), Vec::new());
        for layer in layers {
            weight.extend(checkpoint.read::<T>(&format!("{layer}.weight"), &[outputs, inputs])?);
            bias.extend(checkpoint.read::<T>(&format!("{layer}.bias"), &[outputs])?);
        }
        let outputs = bias.len();
        Ok(Self {
            weight: stream.upload(&weight, [outputs, inputs])?,
            bias: stream.upload(&bias, [outputs])?,
        })
    }

    fn of<'a>(&'a self, input: &'a Tensor<T, 2>) -> Linear<'a, T, 2> {
        Linear::new(input, &self.weight).bias(&self.bias)
    }
}

struct Norm<T> {
    weight: Tensor<T, 1>,
    bias: Tensor<T, 1>,
    epsilon: f32,
}

impl<T: Float> Norm<T> {
    fn load(
        checkpoint: &Checkpoint,
        stream: &Stream,
        name: &str,
        width: usize,
        epsilon: f32,
    ) -> Result<Self> {
        let vector = |part| checkpoint.upload(stream, &format!("{name}.{part}"), [width]);
        Ok(Self { weight: vector("weight")?, bias: vector("bias")?, epsilon })
    }

    fn of<'a>(&'a self, input: &'a Tensor<T, 2>) -> LayerNorm<'a, T, 2> {
        LayerNorm::new(input, &self.weight).bias(&self.bias).epsilon(self.epsilon)
    }
}

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    type_vocab_size: usize,
    max_position_embeddings: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    hidden_act: String,
    layer_norm_eps: f32,
    position_embedding_type: Option<String>,
    #[serde(default)]
    is_decoder: bool,
}

impl Config {
    fn parse(file: &JsonFile) -> Result<Self> {
        super::require_model_type(file, "bert")?;
        let config: Self = file.parse()?;
        let (hidden, heads, epsilon) =
            (config.hidden_size, config.num_attention_heads, config.layer_norm_eps);
        if !matches!(hidden.checked_div(heads), Some(32 | 64 | 128)) || !hidden.is_multiple_of(heads) {
            let expected = format!("a number that splits the `hidden_size` of {hidden} into 32, 64 or 128");
            return Err(file.unsupported("num_attention_heads", heads, expected));
        }
        if let Some(kind) = config.position_embedding_type.as_deref().filter(|&kind| kind != "absolute") {
            return Err(file.unsupported("position_embedding_type", kind, "\"absolute\""));
        }
        if !(0.0..f32::INFINITY).contains(&epsilon) {
            return Err(file.unsupported("layer_norm_eps", epsilon, "a finite number that is not negative"));
        }
        if config.is_decoder {
            return Err(file.unsupported("is_decoder", true, false));
        }
        Ok(config)
    }
}
