//! Mistral, Qwen2, Qwen3 and Gemma 3, against transformers.

use ferrokern::{Arch, Float, bf16, f16};
use ferrokern_models::Error;
use ferrokern_models::decoder::Quantization::{Fp8, Int4, Int8};
use ferrokern_models::decoder::Sampling;
use serde_json::{Value, json};

use super::command::command;
use super::fixtures::{Case, saved};
use super::forward::{error_from, mixed_step_logits, quantized_logits, tolerance};
use super::{generate, invariance, load, text};
use crate::errors::assert_fails;

const MODELS: [&str; 5] = ["mistral", "qwen2", "qwen3", "qwen3-biased", "gemma3-multimodal"];

#[track_caller]
fn assert_matches<T: Float>(case: &Case, arch: Arch) {
    let error = error_from(&quantized_logits::<T>(&case.checkpoint(), None, arch, true), &case.logits);
    assert!(error < tolerance::<T>(), "{} is off by {error} in {} on {arch:?}", case.name(), T::NAME);
}

#[test]
fn every_case_gives_the_logits_of_transformers() {
    let cases = Case::all();
    assert!(cases.len() > MODELS.len());
    cases.iter().for_each(|case| assert_matches::<f32>(case, Arch::Sm80));
}

#[test]
fn so_do_16_bits_on_both_targets() {
    for case in MODELS.map(Case::of) {
        assert_matches::<bf16>(&case, Arch::Sm90);
        assert_matches::<f16>(&case, Arch::Sm80);
    }
}

/// The lower bounds show that the weights were rounded.
#[test]
fn quantized_weights_move_the_logits_as_far_as_their_rounding() {
    for case in ["qwen3-biased", "gemma3-multimodal"].map(Case::of) {
        for (format, expected) in [(Int8, 0.004..0.04), (Fp8, 0.02..0.2), (Int4, 0.02..0.3)] {
            let logits = quantized_logits::<f16>(&case.checkpoint(), Some(format), Arch::Sm90, true);
            let error = error_from(&logits, &case.logits);
            assert!(expected.contains(&error), "{} is off by {error} in {format}", case.model);
        }
    }
}

#[test]
fn a_mixed_step_over_either_cache_keeps_each_layer_s_window() {
    for (case, has_fp8_cache, expected) in ["mistral", "gemma3-multimodal"].into_iter().flat_map(|name| {
        [(Case::of(name), false, 0.0..tolerance::<f16>()), (Case::of(name), true, 0.004..0.1)]
    }) {
        let error =
            error_from(&mixed_step_logits(case.checkpoint().folder(), has_fp8_cache), &case.logits[3..]);
        assert!(expected.contains(&error), "{} is off by {error}", case.model);
    }
}

#[test]
fn windows_and_norms_keep_batch_invariance() {
    for (name, arch, has_fp8_cache) in
        [("gemma3-multimodal", Arch::Sm90, true), ("mistral", Arch::Sm80, false)]
    {
        let case = invariance::Case { has_fp8_cache, ..invariance::Case::new(arch, 40, 2) };
        assert_eq!(case.different::<bf16>(&saved(name)), 0, "{name}");
    }
}

#[test]
fn the_command_chats_with_each() {
    for model in MODELS.map(saved) {
        model.write("chat_template.jinja", "w5 {{ messages[0].content }} w19");
        let outcome = command(&model, &["--chat", "--json", "--dtype", "f32", "w12"]);
        let printed: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);
        assert_eq!(printed["tokens"], json!(generate(&model, &text(3), 4, Sampling::default()).unwrap()));
    }
}

#[test]
fn a_multimodal_checkpoint_may_nest_its_text_model_either_way() {
    let case = Case::of("gemma3-multimodal");
    let mut model = case.checkpoint();
    model
        .rename_weights(|name| format!("model.{}", name.replace("language_model.model.", "language_model.")));
    let error = error_from(&quantized_logits::<f32>(&model, None, Arch::Sm80, true), &case.logits);
    assert!(error < tolerance::<f32>(), "off by {error}");

    let tokens = || generate(&model, &text(3), 2, Sampling::default()).unwrap();
    let first = tokens()[0];
    model.edit_json("config.json", |config| config["text_config"]["eos_token_id"] = first.into());
    assert_eq!(tokens(), [first]);

    model.set("config.json", "tie_word_embeddings", false);
    assert_fails!(load::<f16>(&model), MissingTensor, "lm_head.weight");
}

#[test]
fn a_setting_that_is_not_implemented() {
    for (name, setting, value, word) in [
        ("mistral", "hidden_act", json!("relu"), "relu"),
        ("mistral", "layer_types", json!(["sliding_attention"]), "2 layers"),
        ("mistral", "layer_types", json!(["full_attention", "chunked_attention"]), "chunked_attention"),
        ("qwen2", "layer_types", json!(["full_attention", "sliding_attention"]), "no window"),
        ("qwen2", "use_mrope", json!(true), "true"),
        ("qwen3", "head_dim", json!(512), "256"),
        ("gemma3", "final_logit_softcapping", json!(30.0), "30"),
        ("gemma3", "attn_logit_softcapping", json!(50.0), "50"),
        ("gemma3", "use_bidirectional_attention", json!(true), "true"),
        ("gemma3", "query_pre_attn_scalar", json!(0), "positive"),
        ("gemma3", "rope_scaling", json!({"rope_type": "dynamic"}), "dynamic"),
        ("gemma3-multimodal", "text_config", json!({"model_type": "llama"}), "text_config.model_type"),
        ("gemma3-multimodal", "quantization_config", json!({"quant_method": "hqq"}), "hqq"),
    ] {
        let model = saved(name);
        model.set("config.json", setting, value);
        assert_fails!(load::<f16>(&model), Unsupported, "config.json", setting, word);
    }
    for (name, setting) in [("mistral", "sliding_window"), ("gemma3", "sliding_window_pattern")] {
        let model = saved(name);
        model.set("config.json", setting, 0);
        assert_fails!(load::<f16>(&model), Malformed, "config.json", setting);
    }
}

#[test]
fn an_unknown_setting_or_tensor() {
    for mut model in MODELS.map(saved) {
        model.add_weights(&["model.layers.0.mlp.up_proj.bias"]);
        assert_fails!(load::<f16>(&model), UnknownTensors, "up_proj.bias");
        model.set("config.json", "logit_scale", 2);
        assert_fails!(load::<f16>(&model), UnknownSettings, "`logit_scale`");
    }
    let model = saved("gemma3-multimodal");
    model.edit_json("config.json", |config| config["text_config"]["logit_scale"] = 2.into());
    assert_fails!(load::<f16>(&model), UnknownSettings, "`text_config.logit_scale`");
    let model = saved("qwen3-biased");
    model.set("config.json", "attention_bias", false);
    assert_fails!(load::<f16>(&model), UnknownTensors, "k_proj.bias");
}
