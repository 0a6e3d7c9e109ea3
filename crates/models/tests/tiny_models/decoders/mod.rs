//! A tiny Llama and a tiny GPT-2 with random weights, laid out as transformers saves them.

mod batching;
mod chat;
mod command;
mod errors;
mod experts;
mod family;
pub mod fixtures;
mod forward;
mod fp8_cache;
mod gguf;
mod invariance;
mod parallel;
mod quantized;
mod reference;
mod requests;
mod stored;
mod streaming;
mod tokens;

use std::collections::BTreeMap;

use ferrokern::{Arch, Device, Float, bf16};
use ferrokern_models::decoder::Sampling;
use ferrokern_models::{Generator, ModelFiles, Result};
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::tiny::{EPSILON, HIDDEN, LAYERS, TinyModel, Weight};

const HEADS: usize = 4;
const HEAD_DIM: usize = HIDDEN / HEADS;
/// Those of the Llama.
const KV_HEADS: usize = 2;
const EXPANDED: usize = 80;
/// Token `n` is spelled `wn`.
const VOCABULARY: usize = 43;
const CONTEXT: usize = 24;
const THETA: f64 = 100.0;

/// Each value fits both 16-bit types, so that loading rounds nothing.
struct RandomWeights(BTreeMap<String, Weight>, fastrand::Rng);

impl RandomWeights {
    fn new() -> Self {
        Self(BTreeMap::new(), fastrand::Rng::with_seed(2))
    }

    fn add(&mut self, name: String, shape: &[usize], centre: f32, spread: f32) {
        let value = |_| bf16::from_f32(centre + spread * (2.0 * self.1.f32() - 1.0)).to_f32();
        let values = (0..shape.iter().product()).map(value).collect();
        self.0.insert(name, Weight { shape: shape.to_vec(), values, dtype: Dtype::BF16 });
    }

    /// Outputs as large as inputs, so that every layer moves the result.
    fn add_matrix(&mut self, name: &str, shape: [usize; 2], inputs: usize) {
        self.add(format!("{name}.weight"), &shape, 0.0, (3.0 / inputs as f32).sqrt());
    }

    fn save(self, config: Value) -> TinyModel {
        let model = with_tokenizer(TinyModel::of(self.0));
        model.write("config.json", config.to_string());
        model
    }
}

fn with_tokenizer(model: TinyModel) -> TinyModel {
    let vocabulary: Map<_, _> = (0..VOCABULARY).map(|id| (format!("w{id}"), json!(id))).collect();
    let tokenizer = json!({
        "version": "1.0",
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "unk_token": "w0", "vocab": vocabulary},
    });
    model.write("tokenizer.json", tokenizer.to_string());
    model
}

fn llama() -> TinyModel {
    llama_of(EXPANDED)
}

fn gpt2() -> TinyModel {
    gpt2_of(EXPANDED)
}

fn llama_of(expanded: usize) -> TinyModel {
    llama_with(HIDDEN, [HEADS, KV_HEADS], HEAD_DIM, expanded)
}

/// Its head is its own.
fn llama_with(hidden: usize, [heads, kv_heads]: [usize; 2], head_dim: usize, expanded: usize) -> TinyModel {
    let mut weights = RandomWeights::new();
    weights.add_matrix("model.embed_tokens", [VOCABULARY, hidden], hidden);
    weights.add_matrix("lm_head", [VOCABULARY, hidden], hidden);
    weights.add("model.norm.weight".into(), &[hidden], 1.0, 0.3);
    for layer in (0..LAYERS).map(|index| format!("model.layers.{index}")) {
        for (part, shape) in [
            ("self_attn.q", [heads * head_dim, hidden]),
            ("self_attn.k", [kv_heads * head_dim, hidden]),
            ("self_attn.v", [kv_heads * head_dim, hidden]),
            ("self_attn.o", [hidden, heads * head_dim]),
            ("mlp.gate", [expanded, hidden]),
            ("mlp.up", [expanded, hidden]),
            ("mlp.down", [hidden, expanded]),
        ] {
            weights.add_matrix(&format!("{layer}.{part}_proj"), shape, shape[1]);
        }
        for norm in ["input", "post_attention"] {
            weights.add(format!("{layer}.{norm}_layernorm.weight"), &[hidden], 1.0, 0.3);
        }
    }
    weights.save(json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT,
        "hidden_size": hidden, "intermediate_size": expanded, "num_hidden_layers": LAYERS,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_act": "silu",
        "rms_norm_eps": EPSILON, "rope_theta": THETA, "rope_scaling": null,
    }))
}

/// Its head is its table of tokens.
fn gpt2_of(expanded: usize) -> TinyModel {
    let (mut weights, mut norms) = (RandomWeights::new(), vec!["ln_f".to_owned()]);
    weights.add_matrix("wte", [VOCABULARY, HIDDEN], HIDDEN);
    weights.add_matrix("wpe", [CONTEXT, HIDDEN], HIDDEN);
    for layer in (0..LAYERS).map(|index| format!("h.{index}")) {
        for (part, shape) in [
            ("attn.c_attn", [HIDDEN, 3 * HIDDEN]),
            ("attn.c_proj", [HIDDEN, HIDDEN]),
            ("mlp.c_fc", [HIDDEN, expanded]),
            ("mlp.c_proj", [expanded, HIDDEN]),
        ] {
            weights.add_matrix(&format!("{layer}.{part}"), shape, shape[0]);
            weights.add(format!("{layer}.{part}.bias"), &shape[1..], 0.0, 0.1);
        }
        norms.extend([1, 2].map(|index| format!("{layer}.ln_{index}")));
    }
    for norm in norms {
        weights.add(format!("{norm}.weight"), &[HIDDEN], 1.0, 0.3);
        weights.add(format!("{norm}.bias"), &[HIDDEN], 0.0, 0.1);
    }
    weights.save(json!({
        "model_type": "gpt2", "vocab_size": VOCABULARY, "n_positions": CONTEXT, "n_embd": HIDDEN,
        "n_inner": expanded, "n_layer": LAYERS, "n_head": HEADS, "activation_function": "gelu_new",
        "layer_norm_epsilon": EPSILON,
    }))
}

/// The file of each half of a sharded model.
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

fn sharded(model: TinyModel) -> TinyModel {
    // The parts of one stacked matrix end up in different files.
    let shard_of = |name: &str| SHARDS[usize::from(name.contains("k_proj") || name.contains("norm"))];
    for shard in SHARDS {
        model.save_shard(shard, |name| shard_of(name) == shard);
    }
    let map: BTreeMap<_, _> = model.weights.keys().map(|name| (name, shard_of(name))).collect();
    model.write("model.safetensors.index.json", json!({"weight_map": map}).to_string());
    model.remove("model.safetensors");
    model
}

fn load<T: Float>(model: &TinyModel) -> Result<Generator<T>> {
    Generator::load(&ModelFiles::open(model.folder())?, &Device::simulated(Arch::Sm80).stream()?)
}

fn generate(model: &TinyModel, prompt: &[u32], max_tokens: usize, sampling: Sampling) -> Result<Vec<u32>> {
    load::<f32>(model)?.generate(prompt, max_tokens, sampling)?.map(|token| Ok(token?.id)).collect()
}

/// Some tokens of the vocabulary, all different.
fn text(len: usize) -> Vec<u32> {
    (0..len).map(|index| ((5 + 7 * index) % VOCABULARY) as u32).collect()
}
