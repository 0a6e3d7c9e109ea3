//! Each fault of a language model or of its prompt gives an error that names the file or the limit.

use std::fs;

use ferrokern::f16;
use ferrokern_models::Error;
use ferrokern_models::decoder::Sampling;
use serde_json::json;

use super::{CONTEXT, SHARDS, VOCABULARY, generate, gpt2, llama, load, sharded, text};
use crate::errors::assert_fails;
use crate::tiny::TinyModel;

#[test]
fn a_setting_that_is_not_implemented() {
    assert_fails!(load::<f16>(&TinyModel::new()), Unsupported, "config.json", "bert", "llama");
    for (model, setting, value, word) in [
        (llama(), "hidden_act", json!("gelu"), "hidden_act"),
        (llama(), "attention_bias", json!(true), "attention_bias"),
        (llama(), "num_attention_heads", json!(0), "num_attention_heads"),
        (llama(), "num_key_value_heads", json!(3), "num_key_value_heads"),
        (llama(), "head_dim", json!(12), "head_dim"),
        (llama(), "rms_norm_eps", json!(-1), "rms_norm_eps"),
        (llama(), "rope_scaling", json!({"type": "dynamic"}), "dynamic"),
        (
            llama(),
            "rope_scaling",
            json!({"type": "yarn", "factor": 2, "attention_factor": -1}),
            "attention_factor",
        ),
        (llama(), "sliding_window", json!(2), "sliding_window"),
        (llama(), "layer_types", json!(["sliding_attention"]), "layer_types"),
        (
            llama(),
            "rope_parameters",
            json!({"partial_rotary_factor": 0.5}),
            "rope_parameters.partial_rotary_factor",
        ),
        (gpt2(), "quantization_config", json!({"quant_method": "awq"}), "quantization_config"),
        (gpt2(), "is_causal", json!(false), "is_causal"),
        (gpt2(), "n_head", json!(3), "n_head"),
        (gpt2(), "activation_function", json!("swish"), "swish"),
        (gpt2(), "scale_attn_weights", json!(false), "scale_attn_weights"),
    ] {
        model.set("config.json", setting, value);
        assert_fails!(load::<f16>(&model), Unsupported, "config.json", word);
    }
}

#[test]
fn an_unknown_setting() {
    for model in [llama(), gpt2()] {
        model.set("config.json", "logit_scale", 2);
        assert_fails!(load::<f16>(&model), UnknownSettings, "config.json", "`logit_scale`");
    }
    let model = llama();
    model.set("config.json", "rope_parameters", json!({"alpha": 2}));
    assert_fails!(load::<f16>(&model), UnknownSettings, "`rope_parameters.alpha`");
}

#[test]
fn an_unknown_tensor() {
    let (bias, norm) = ("model.layers.0.self_attn.q_proj.bias", "model.layers.1.self_attn.q_norm.weight");
    let mut model = llama();
    model.add_weights(&[bias, norm]);
    assert_fails!(load::<f16>(&model), UnknownTensors, "model.safetensors", bias, norm);
    let (mut model, query) = (gpt2(), "transformer.h.0.attn.q_attn.bias");
    model.add_weights(&[query]);
    assert_fails!(load::<f16>(&model), UnknownTensors, "model.safetensors", query);
}

#[test]
fn a_configuration_that_does_not_fit() {
    let edited = |setting, value: usize| {
        let model = llama();
        model.set("config.json", setting, value);
        load::<f16>(&model)
    };
    assert_fails!(edited("rope_theta", 0), Malformed, "config.json", "base");
    assert_fails!(edited("vocab_size", usize::MAX), TensorShape, "model.safetensors", "embed_tokens");
    assert_fails!(edited("num_hidden_layers", usize::MAX), MissingTensor, "model.layers.2");
}

#[test]
fn a_scaling_without_a_good_factor() {
    for rope in [json!({"type": "yarn"}), json!({"type": "yarn", "factor": 0}), json!({"type": "linear"})] {
        let model = llama();
        model.set("config.json", "rope_scaling", rope);
        assert_fails!(load::<f16>(&model), Malformed, "config.json", "factor`");
    }
}

#[test]
fn sizes_that_no_weight_bounds() {
    let mut model = llama();
    model.weights.retain(|name, _| !name.contains("layers"));
    model.save_weights();
    for (setting, value) in [("num_hidden_layers", 0), ("num_attention_heads", 1usize << 63), ("head_dim", 8)]
    {
        model.set("config.json", setting, value);
    }
    assert_fails!(generate(&model, &text(3), 1, Sampling::default()), Device, "shape");
}

#[test]
fn a_generation_can_move_to_another_thread() {
    let generator = load::<f16>(&llama()).unwrap();
    let generation = generator.generate(&text(3), 1, Sampling::default()).unwrap();
    let tokens = std::thread::scope(|scope| scope.spawn(|| generation.collect::<Result<Vec<_>, _>>()).join());
    assert_eq!(tokens.unwrap().unwrap().len(), 1);
}

#[test]
fn a_shard_that_is_truncated_missing_or_elsewhere() {
    let (model, index) = (sharded(llama()), "model.safetensors.index.json");
    let whole = fs::read(model.path(SHARDS[1])).unwrap();
    model.write(SHARDS[1], &whole[..whole.len() - 1]);
    assert_fails!(load::<f16>(&model), Malformed, SHARDS[1], "truncated");
    model.remove(SHARDS[1]);
    assert_fails!(load::<f16>(&model), MissingFile, SHARDS[1]);
    model.set(index, "weight_map", json!({"lm_head.weight": SHARDS[0]}));
    assert_fails!(load::<f16>(&model), MissingTensor, index, "input_layernorm");
    model.set(index, "weight_map", json!({"lm_head.weight": "../other.safetensors"}));
    assert_fails!(load::<f16>(&model), Unsupported, index, "../other.safetensors");
}

#[test]
fn a_prompt_that_the_model_cannot_take() {
    let (model, limit) = (gpt2(), &format!("1 to {CONTEXT}"));
    let after = |prompt: &[u32]| generate(&model, prompt, 1, Sampling::default());
    assert_fails!(after(&[]), TokenCount, "0 tokens", limit);
    assert_fails!(after(&text(CONTEXT + 1)), TokenCount, "25 tokens", limit);
    assert_fails!(after(&[1, VOCABULARY as u32]), UnknownToken, "id 43");
}

#[test]
fn activations_that_overflow() {
    let mut model = llama();
    model.edit_weight("model.layers.0.mlp.down_proj.weight", |weight| weight.values.fill(60_000.0));
    let generator = load::<f16>(&model).unwrap();
    let mut generation = generator.generate(&text(3), 2, Sampling::default()).unwrap();
    assert_fails!(generation.next().unwrap(), Overflow, "f16");
    assert!(generation.next().is_none());
}
