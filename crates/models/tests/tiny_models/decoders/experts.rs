//! Mixtral, Qwen3-MoE, gpt-oss and DeepSeek-V3, against transformers, on what `make_experts.py` wrote.

use std::fs;

use ferrokern::{Arch, Device, bf16, f16};
use ferrokern_models::architectures::load_decoder;
use ferrokern_models::{Error, ModelFiles};
use serde_json::json;

use super::command::command;
use super::fixtures::{Case, path, read_weights};
use super::forward::{error_from, logits_at, mixed_step_logits, tolerance};
use super::parallel::parallel_logits;
use super::{invariance, load, with_tokenizer};
use crate::command::assert_refuses;
use crate::errors::assert_fails;
use crate::tiny::TinyModel;

const ARCHITECTURES: [&str; 4] = ["mixtral", "qwen3-moe", "gpt-oss", "deepseek-v3"];
/// Its experts' inputs are rounded to FP8, which transformers did not do. Doing so there moves a row by up to 0.05.
const FP8: &str = "deepseek-v3-fp8";

fn cases() -> Vec<Case> {
    Case::listed("experts/logits.jsonl")
}

/// That of the checkpoint `name` as it was saved.
fn case(name: &str) -> Case {
    cases().into_iter().find(|case| case.model == name).unwrap()
}

/// A copy of the checkpoint `name`, whose weights cannot be edited.
fn copy(name: &str) -> TinyModel {
    let model = with_tokenizer(TinyModel::of(Default::default()));
    for file in ["config.json", "model.safetensors"] {
        model.write(file, fs::read(path(&format!("experts/{name}/{file}"))).unwrap());
    }
    model
}

/// A copy of one that has only floats.
fn editable(name: &str) -> TinyModel {
    let mut model = copy(name);
    model.weights = read_weights(&format!("experts/{name}"));
    model
}

#[test]
fn every_case_gives_the_logits_of_transformers_on_both_targets() {
    for (case, arch) in cases().iter().flat_map(|case| [(case, Arch::Sm80), (case, Arch::Sm90)]) {
        let logits = logits_at::<f16>(case.applied_to(copy(&case.model)).folder(), None, arch, true);
        let (error, expected) = (
            error_from(&logits, &case.logits),
            if case.model == FP8 { 0.004..0.075 } else { 0.0..tolerance::<f16>() },
        );
        assert!(expected.contains(&error), "{} is off by {error} on {arch:?}", case.name());
    }
}

#[test]
fn so_does_bf16() {
    for name in ARCHITECTURES.into_iter().chain(["gpt-oss-mxfp4", "deepseek-v3-wide"]) {
        let error =
            error_from(&logits_at::<bf16>(copy(name).folder(), None, Arch::Sm90, true), &case(name).logits);
        assert!(error < tolerance::<bf16>(), "{name} is off by {error}");
    }
}

/// The Qwen's weights are rounded to Q8_0, and the lower bound shows that.
#[test]
fn so_do_gguf_files() {
    for (name, expected) in [("mixtral", 0.0..tolerance::<f16>()), ("qwen3-moe", 0.003..0.02)] {
        let logits = logits_at::<f16>(&path(&format!("converted/{name}.gguf")), None, Arch::Sm90, true);
        let error = error_from(&logits, &case(name).logits);
        assert!(expected.contains(&error), "{name} is off by {error}");
    }
}

#[test]
fn two_and_four_ranks_give_the_logits_and_the_tokens_of_one() {
    for (name, ranks) in ARCHITECTURES.into_iter().flat_map(|name| [(name, 2), (name, 4)]) {
        let model = copy(name);
        let error =
            error_from(&parallel_logits::<f16>(model.folder(), None, ranks).unwrap(), &case(name).logits);
        assert!(error < tolerance::<f16>(), "{name} is off by {error} on {ranks} ranks");
        let printed = |ranks: usize| {
            let outcome = command(
                &model,
                &["--dtype", "f16", "--json", "--tensor-parallel", &ranks.to_string(), "w5 w12 w19", "w7"],
            );
            assert_eq!((outcome.code, outcome.stdout.lines().count()), (Some(0), 2), "{}", outcome.stderr);
            outcome.stdout
        };
        assert_eq!(printed(ranks), printed(1), "{name} on {ranks} ranks");
    }
    for name in ["gpt-oss-mxfp4", "qwen3-moe-fused", "deepseek-v3-wide"] {
        let error =
            error_from(&parallel_logits::<f16>(copy(name).folder(), None, 2).unwrap(), &case(name).logits);
        assert!(error < tolerance::<f16>(), "{name} is off by {error}");
    }
}

#[test]
fn a_mixed_step_over_either_latent_cache() {
    for (has_fp8_cache, expected) in [(false, 0.0..tolerance::<f16>()), (true, 0.004..0.1)] {
        let rows = mixed_step_logits(copy("deepseek-v3-wide").folder(), has_fp8_cache);
        let error = error_from(&rows, &case("deepseek-v3-wide").logits[3..]);
        assert!(expected.contains(&error), "off by {error}");
    }
}

#[test]
fn experts_sinks_and_latent_caches_keep_batch_invariance() {
    for (name, arch) in [("gpt-oss-mxfp4", Arch::Sm90), ("deepseek-v3-wide", Arch::Sm90), (FP8, Arch::Sm80)] {
        assert_eq!(invariance::Case::new(arch, 40, 2).different::<bf16>(&copy(name)), 0, "{name}");
    }
}

#[test]
fn the_published_settings_and_the_draft_layer_change_nothing() {
    let mut model = editable("deepseek-v3");
    let logits = |model: &TinyModel| logits_at::<f16>(model.folder(), None, Arch::Sm80, true);
    let before = logits(&model);
    let published = json!({"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1, "seq_aux": true});
    published
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(name, value)| model.set("config.json", name, value.clone()));
    model.add_weights(&["model.layers.2.input_layernorm.weight"]);
    assert_fails!(load::<f16>(&model), UnknownTensors, "layers.2");
    model.add_weights(&["model.layers.2.eh_proj.weight"]);
    assert_eq!(logits(&model), before);
}

#[test]
fn so_do_those_of_qwen3_coder_and_of_quantized_mixtrals() {
    let coder = json!({"qkv_bias": false, "use_qk_norm": true, "shared_expert_intermediate_size": 0});
    for (name, settings) in
        [("qwen3-moe", coder), ("mixtral", json!({"pretraining_tp": 1, "mlp_bias": false}))]
    {
        let model = copy(name);
        settings
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(key, value)| model.set("config.json", key, value.clone()));
        assert!(load::<f16>(&model).is_ok(), "{name}");
    }
}

#[test]
fn what_is_not_implemented_is_refused() {
    for (name, setting, value, word) in [
        ("mixtral", "num_local_experts", json!(2000), "1 to 1024"),
        ("mixtral", "num_experts_per_tok", json!(5), "1 to 4"),
        ("qwen3-moe", "moe_intermediate_size", json!(0), "1 to"),
        ("gpt-oss", "swiglu_limit", json!(10), "7"),
        ("gpt-oss", "experts_per_token", json!(3), "2"),
        ("deepseek-v3", "scoring_func", json!("softmax"), "sigmoid"),
        ("deepseek-v3", "n_group", json!(3), "divisor of 8"),
        ("deepseek-v3", "topk_group", json!(5), "1 to 4"),
        ("deepseek-v3", "kv_lora_rank", json!(1024), "512"),
        ("deepseek-v3", "attention_bias", json!(true), "false"),
    ] {
        let model = copy(name);
        model.set("config.json", setting, value);
        assert_fails!(load::<f16>(&model), Unsupported, "config.json", setting, word);
    }
    let (model, stream) = (copy("mixtral"), Device::simulated(Arch::Sm80).stream().unwrap());
    assert_fails!(
        load_decoder::<f32>(&ModelFiles::open(model.folder()).unwrap(), &stream, None),
        Experts,
        "in f32"
    );
    assert_refuses(&command(&model, &["--quantize", "int4", "w5"]), "rounded to int4");
}

#[test]
fn experts_that_disagree_with_the_configuration() {
    let with_experts = |name, count: usize| {
        let model = copy(name);
        model.set("config.json", "num_local_experts", count);
        model
    };
    assert_fails!(load::<f16>(&with_experts("gpt-oss-mxfp4", 3)), TensorShape, "gate_up_proj", "[4, 64");
    assert_fails!(load::<f16>(&with_experts("mixtral", 8)), TensorShape, "block_sparse_moe.gate", "[8, 32]");
    let mut model = editable("qwen3-moe");
    model.add_weights(&["model.layers.0.mlp.experts.4.up_proj.weight"]);
    assert_fails!(load::<f16>(&model), UnknownTensors, "experts.4");
    assert_fails!(parallel_logits::<f16>(model.folder(), None, 2), UnknownTensors, "experts.4");
    let mut model = editable("qwen3-moe-fused");
    model.add_weights(&["model.layers.1.mlp.experts.0.up_proj.weight"]);
    assert_fails!(load::<f16>(&model), Malformed, "an expert twice");
}
