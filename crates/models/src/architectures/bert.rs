//! BERT's encoder, with the settings and tensor names of Hugging Face's `BertModel`.

use ferrokern::{Activation, Attention, Embedding, Float, Op, Stream, Tensor};

use super::config;
use super::layers::{Dense, Norm};
use crate::tokenizer::known_id;
use crate::{Checkpoint, Error, ModelFiles, Result};

/// Settings that only another head reads, or that nothing in transformers does.
const HARMLESS_SETTINGS: &[&str] = &["directionality", "pooler_*", "sbert_ce_*", "tie_word_embeddings"];
/// Buffers of constants, and the heads that follow the encoder.
const HARMLESS_TENSORS: &[&str] = &[
    "embeddings.position_ids",
    "embeddings.token_type_ids",
    "pooler.*",
    "cls.*",
    "classifier.*",
    "qa_outputs.*",
];

/// A BERT encoder whose weights and activations are `T`.
pub struct Bert<T> {
    config: Config,
    words: Tensor<T, 2>,
    positions: Tensor<T, 2>,
    segments: Tensor<T, 2>,
    input_norm: Norm<T>,
    layers: Vec<Layer<T>>,
}

/// The last hidden states of a packed batch.
#[non_exhaustive]
pub struct Encoded<T> {
    /// `[tokens, hidden]`.
    pub states: Tensor<T, 2>,
    /// The first token of each sequence, and the end of the last.
    pub starts: Tensor<i32, 1>,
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
        let config = Config::load(files)?;
        let checkpoint = Checkpoint::open(files)?.renamed(tensor_name)?;
        let (hidden, intermediate) = (config.hidden_size, config.intermediate_size);
        let table = |name: &str, rows: usize| {
            checkpoint.upload(stream, &format!("embeddings.{name}_embeddings.weight"), [rows, hidden])
        };
        let norm = |name: &str| Norm::load(&checkpoint, stream, name, hidden, config.layer_norm_eps);

        let words = table("word", config.vocab_size)?;
        let positions = table("position", config.max_position_embeddings)?;
        let segments = table("token_type", config.type_vocab_size)?;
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
        checkpoint.finish(HARMLESS_TENSORS)?;
        Ok(Self { config, words, positions, segments, input_norm, layers })
    }

    /// The longest sequence that it has positions for.
    pub fn max_tokens(&self) -> usize {
        self.config.max_position_embeddings
    }

    /// Queues the encoder on sequences of token ids, packed with no padding.
    pub fn forward(&self, stream: &Stream, sequences: &[Vec<u32>]) -> Result<Encoded<T>> {
        let [ids, positions, starts] =
            self.pack(sequences)?.map(|vector| stream.upload(&vector, [vector.len()]));
        let (ids, positions, starts) = (ids?, positions?, starts?);
        let ([tokens], hidden, heads) =
            (ids.shape(), self.config.hidden_size, self.config.num_attention_heads);
        let buffer = |width| stream.zeros::<T, 2>([tokens, width]);
        let (mut x, mut attended) = (buffer(hidden)?, buffer(hidden)?);
        let (mut context, mut update) = (buffer(hidden)?, buffer(hidden)?);
        let (mut qkv, mut expanded) = (buffer(3 * hidden)?, buffer(self.config.intermediate_size)?);

        Embedding::new(&self.words, &ids)
            .plus(&self.positions, &positions)
            .plus(&self.segments, &stream.zeros([tokens])?)
            .launch(stream, &mut update)?;
        self.input_norm.of(&update).launch(stream, &mut x)?;
        for layer in &self.layers {
            layer.qkv.of(&x).launch(stream, &mut qkv)?;
            let all_heads = qkv.view().reshape([1, tokens, 3 * heads, hidden / heads])?;
            let [query, key, value] = [0, 1, 2].map(|i| all_heads.slice(2, i * heads..(i + 1) * heads));
            let context_heads = context.view_mut().reshape([1, tokens, heads, hidden / heads])?;
            Attention::new(query?, key?, value?)
                .packed_queries(&starts)
                .packed_keys(&starts)
                .launch(stream, context_heads)?;
            layer.attention_output.of(&context).launch(stream, &mut update)?;
            layer.attention_norm.of(&update).residual(&x).launch(stream, &mut attended)?;

            layer.up.of(&attended).activation(self.config.activation).launch(stream, &mut expanded)?;
            layer.down.of(&expanded).launch(stream, &mut update)?;
            layer.output_norm.of(&update).residual(&attended).launch(stream, &mut x)?;
        }
        Ok(Encoded { states: x, starts })
    }

    /// Each token's id, each token's position, and where each sequence starts.
    fn pack(&self, sequences: &[Vec<u32>]) -> Result<[Vec<i32>; 3]> {
        let (vocab_size, limit) = (self.config.vocab_size, self.max_tokens());
        let [mut ids, mut positions, mut starts] = [vec![], vec![], vec![0]];
        for sequence in sequences {
            if !(1..=limit).contains(&sequence.len()) {
                return Err(Error::TokenCount { count: sequence.len(), limit });
            }
            for (position, &id) in (0..).zip(sequence) {
                ids.push(known_id(id, vocab_size)?);
                positions.push(position);
            }
            // Attention refuses a batch that is longer still.
            starts.push(i32::try_from(ids.len()).unwrap_or(i32::MAX));
        }
        Ok([ids, positions, starts])
    }
}

/// A model with a head keeps its encoder under `bert.`, and Google's checkpoints keep TensorFlow's names for norms.
fn tensor_name(stored: &str) -> String {
    let name = stored.strip_prefix("bert.").unwrap_or(stored);
    name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
}

struct Config {
    vocab_size: usize,
    type_vocab_size: usize,
    max_position_embeddings: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    activation: Activation,
    layer_norm_eps: f32,
}

impl Config {
    /// The defaults are those of transformers' `BertConfig`.
    fn load(files: &ModelFiles) -> Result<Self> {
        let mut file = config::open(files, "bert")?;
        let config = Self {
            vocab_size: file.or("vocab_size", 30522)?,
            type_vocab_size: file.or("type_vocab_size", 2)?,
            max_position_embeddings: file.or("max_position_embeddings", 512)?,
            hidden_size: file.or("hidden_size", 768)?,
            intermediate_size: file.or("intermediate_size", 3072)?,
            num_hidden_layers: file.or("num_hidden_layers", 12)?,
            num_attention_heads: file.or("num_attention_heads", 12)?,
            activation: config::activation(&mut file, "hidden_act", Activation::Gelu)?,
            layer_norm_eps: config::epsilon(&mut file, "layer_norm_eps", 1e-12)?,
        };
        config::head_dim(&file, "num_attention_heads", config.hidden_size, config.num_attention_heads)?;
        if config.type_vocab_size == 0 {
            return Err(file.unsupported("type_vocab_size", 0, "at least 1"));
        }
        file.only("embedding_size", config.hidden_size)?;
        file.only("position_embedding_type", "absolute")?;
        file.only("is_decoder", false)?;
        file.only("is_causal", false)?;
        config::finish(file, HARMLESS_SETTINGS).map(|()| config)
    }
}
