//! Logits and tokens, against the reference.

use std::f64::consts::TAU;
use std::path::Path;
use std::sync::Arc;

use ferrokern::{Arch, Device, Float, Stream, bf16, f16};
use ferrokern_models::architectures::load_decoder;
use ferrokern_models::decoder::{Chunk, Decoder, Limits, Quantization, Sampling, Sequence};
use ferrokern_models::{Generator, ModelFiles};
use serde_json::json;

use super::reference::{self, Logits, greedy};
use super::{CONTEXT, generate, gpt2, llama, sharded, text};
use crate::reference::{Rows, distance, dot};
use crate::tiny::TinyModel;

/// The steps cross into the cache's second page.
const PROMPT: usize = 14;
const STEPS: usize = 4;

/// The logits after a prefill in two parts, and after each step.
fn logits<T: Float>(model: &TinyModel, arch: Arch, replays: bool) -> Vec<Vec<f32>> {
    quantized_logits::<T>(model, None, arch, replays)
}

pub fn quantized_logits<T: Float>(
    model: &TinyModel,
    quantization: Option<Quantization>,
    arch: Arch,
    replays: bool,
) -> Vec<Vec<f32>> {
    logits_at::<T>(model.folder(), quantization, arch, replays)
}

pub fn logits_at<T: Float>(
    model: &Path,
    quantization: Option<Quantization>,
    arch: Arch,
    replays: bool,
) -> Vec<Vec<f32>> {
    let stream = Device::simulated(arch).stream().unwrap();
    let model = load_decoder::<T>(&ModelFiles::open(model).unwrap(), &stream, quantization).unwrap();
    logits_of(model, &stream, replays)
}

pub fn logits_of<T: Float>(model: Arc<dyn Decoder<T>>, stream: &Stream, replays: bool) -> Vec<Vec<f32>> {
    let ids = text(PROMPT + STEPS);
    let mut sequence = Sequence::new(model, stream, ids.len(), Sampling::default()).unwrap();
    let graph = stream.capture(|_| sequence.launch_step()).unwrap();
    sequence.prefill(&ids[..3]).unwrap();
    sequence.prefill(&ids[3..PROMPT]).unwrap();
    let mut rows = vec![stream.download(sequence.logits()).unwrap()];
    for &id in &ids[PROMPT..] {
        sequence.force(id).and_then(|()| sequence.advance()).unwrap();
        if replays { graph.replay() } else { sequence.launch_step() }.unwrap();
        rows.push(stream.download(sequence.logits()).unwrap());
    }
    rows
}

/// The distance of the worst of the `logits` of a model from those of its `reference`, as a share of their length.
pub fn largest_error(logits: &[Vec<f32>], model: &TinyModel, reference: Logits) -> f64 {
    error_from(logits, &reference(model, &text(PROMPT + STEPS))[PROMPT - 1..])
}

/// The same from rows that are given.
pub fn error_from(logits: &[Vec<f32>], expected: &[Vec<f64>]) -> f64 {
    assert_eq!(logits.len(), expected.len());
    let errors = logits
        .iter()
        .zip(expected)
        .map(|(row, expected)| distance(row, expected) / dot(expected, expected).sqrt());
    // In this order a NaN without a sign is the largest.
    errors.map(f64::abs).max_by(f64::total_cmp).unwrap()
}

/// Each row may be off by eight roundings to `T`, as a share of its length; `f32` has its sums' errors too.
pub fn tolerance<T: Float>() -> f64 {
    match T::NAME {
        "bf16" => 8.0 / 256.0,
        "f16" => 8.0 / 2048.0,
        _ => 1e-5,
    }
}

#[track_caller]
fn assert_matches<T: Float>(model: &TinyModel, arch: Arch, reference: Logits) {
    let error = largest_error(&logits::<T>(model, arch, true), model, reference);
    assert!(error < tolerance::<T>(), "a step in {} on {arch:?} is off by {error}", T::NAME);
}

fn both() -> [(TinyModel, Logits); 2] {
    [(llama(), reference::llama), (gpt2(), reference::gpt2)]
}

#[test]
fn logits_match_in_every_type_on_both_targets() {
    for (model, reference) in both() {
        for arch in [Arch::Sm80, Arch::Sm90] {
            assert_matches::<f16>(&model, arch, reference);
            assert_matches::<bf16>(&model, arch, reference);
            assert_matches::<f32>(&model, arch, reference);
        }
    }
}

#[test]
fn replays_give_the_bits_of_plain_launches() {
    for (model, _) in both() {
        assert_eq!(logits::<f16>(&model, Arch::Sm90, true), logits::<f16>(&model, Arch::Sm90, false));
    }
}

#[test]
fn a_sharded_llama_with_a_tied_head() {
    let mut model = llama();
    model.weights.remove("lm_head.weight");
    model.set("config.json", "tie_word_embeddings", true);
    assert_matches::<f32>(&sharded(model), Arch::Sm80, reference::llama);
}

#[test]
fn llama3_scaling_in_the_old_and_the_new_spelling() {
    let scaled: Logits = |model, ids| {
        let scale = |frequency: f64| {
            let kept = ((32.0 * frequency / TAU - 1.0) / 3.0).clamp(0.0, 1.0);
            frequency * (kept + (1.0 - kept) / 8.0)
        };
        reference::scaled_llama(model, ids, scale, 1.0)
    };
    let mut rope = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    });
    let (old, new) = (llama(), llama());
    old.set("config.json", "rope_scaling", rope.clone());
    new.edit_json("config.json", |config| {
        rope["rope_theta"] = config["rope_theta"].take();
        config["rope_parameters"] = rope;
    });
    for model in [old, new] {
        assert_matches::<f32>(&model, Arch::Sm80, scaled);
    }
}

#[test]
fn linear_scaling() {
    let model = llama();
    model.set("config.json", "rope_scaling", json!({"type": "linear", "factor": 4}));
    assert_matches::<f32>(&model, Arch::Sm80, |model, ids| {
        reference::scaled_llama(model, ids, |it| it / 4.0, 1.0)
    });
}

#[test]
fn yarn_with_each_way_to_give_its_attention_factor() {
    /// The ramp runs from two turns in 16 tokens to half a turn, and is not rounded.
    fn yarn(model: &TinyModel, ids: &[u32], magnitude: f64) -> Rows {
        let scale = |frequency: f64| {
            let kept = (16.0 * frequency / TAU / 0.5).log(4.0).clamp(0.0, 1.0);
            frequency * (kept + (1.0 - kept) / 1.5)
        };
        reference::scaled_llama(model, ids, scale, magnitude)
    }
    let usual: Logits = |model, ids| yarn(model, ids, 1.0 + 0.1 * 1.5f64.ln());
    let cases: [(_, Logits); 5] = [
        (json!({}), usual),
        // The context is 1.5 times the original one.
        (json!({"factor": null}), usual),
        (json!({"mscale": 3, "mscale_all_dim": 0}), usual),
        (json!({"attention_factor": 1.25, "mscale": 3, "mscale_all_dim": 1}), |model, ids| {
            yarn(model, ids, 1.25)
        }),
        (json!({"mscale": 3, "mscale_all_dim": 1}), |model, ids| {
            yarn(model, ids, (1.0 + 0.3 * 1.5f64.ln()) / (1.0 + 0.1 * 1.5f64.ln()))
        }),
    ];
    for (settings, reference) in cases {
        let mut rope = json!({
            "rope_type": "yarn", "factor": 1.5, "original_max_position_embeddings": 16,
            "beta_fast": 2, "beta_slow": 0.5, "truncate": false,
        });
        rope.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        let model = llama();
        model.set("config.json", "rope_scaling", rope);
        assert_matches::<f32>(&model, Arch::Sm80, reference);
    }
}

#[test]
fn an_empty_rope_scaling_yields_to_rope_parameters() {
    let model = llama();
    model.edit_json("config.json", |config| {
        config["rope_parameters"] =
            json!({"rope_type": "default", "rope_theta": config["rope_theta"].take()});
        config["rope_scaling"] = json!({});
    });
    assert_matches::<f32>(&model, Arch::Sm80, reference::llama);
}

#[test]
fn a_stored_head_is_used_though_the_configuration_ties_it() {
    for ((mut model, reference), table) in both().into_iter().zip(["model.embed_tokens.weight", "wte.weight"])
    {
        model.set("config.json", "tie_word_embeddings", true);
        model.weights.insert("lm_head.weight".into(), model.weights[table].clone());
        model.save_weights();
        assert_matches::<f32>(&model, Arch::Sm80, reference);

        model.save_shard("model.safetensors", |name| name != table);
        assert_matches::<f32>(&model, Arch::Sm80, reference);

        model.edit_weight("lm_head.weight", |head| head.values.reverse());
        assert_matches::<f32>(&model, Arch::Sm80, reference);
    }
}

#[test]
fn prefixes_buffers_and_other_spellings_change_nothing() {
    let mut model = gpt2();
    let expected = logits::<f32>(&model, Arch::Sm80, true);
    model.add_weights(&["h.0.attn.bias", "h.1.attn.masked_bias"]);
    model.rename_weights(|name| format!("transformer.{name}"));
    model.edit_json("config.json", |config| config["num_attention_heads"] = config["n_head"].clone());
    model.unset("config.json", "n_head");
    assert_eq!(logits::<f32>(&model, Arch::Sm80, true), expected);

    let mut model = llama();
    let expected = logits::<f32>(&model, Arch::Sm80, true);
    model.add_weights(&["model.layers.0.self_attn.rotary_emb.inv_freq"]);
    model.rename_weights(|name| name.trim_start_matches("model.").into());
    model.set("config.json", "sliding_window", CONTEXT);
    assert_eq!(logits::<f32>(&model, Arch::Sm80, true), expected);
}

#[test]
fn a_missing_setting_has_the_default_of_transformers() {
    for (model, defaults) in [
        (
            llama(),
            json!({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}),
        ),
        (gpt2(), json!({"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5})),
    ] {
        let defaults = defaults.as_object().unwrap();
        defaults.iter().for_each(|(setting, value)| model.set("config.json", setting, value.clone()));
        let expected = logits::<f32>(&model, Arch::Sm80, true);
        defaults.keys().for_each(|setting| model.unset("config.json", setting));
        assert_eq!(logits::<f32>(&model, Arch::Sm80, true), expected);
    }
}

#[test]
fn greedy_tokens_run_to_the_limit_or_to_a_full_context() {
    for (model, reference) in both() {
        // The token after a full context can still be picked.
        for (prompt, max_tokens, count) in
            [(1, 5, 5), (3, 1, 1), (3, 0, 0), (CONTEXT - 2, usize::MAX, 3), (CONTEXT, 9, 1)]
        {
            let tokens = generate(&model, &text(prompt), max_tokens, Sampling::default()).unwrap();
            assert_eq!(tokens, greedy(reference, &model, &text(prompt), count));
        }
    }
}

#[test]
fn the_end_of_text_token_is_the_last() {
    let (model, prompt) = (llama(), text(3));
    let all = greedy(reference::llama, &model, &prompt, 5);
    let tokens = || generate(&model, &prompt, 5, Sampling::default()).unwrap();
    model.set("config.json", "eos_token_id", all[1]);
    assert_eq!(tokens(), all[..2]);
    model.write("generation_config.json", json!({"eos_token_id": [999, all[0]]}).to_string());
    assert_eq!(tokens(), all[..1]);
    model.write("generation_config.json", "{}");
    assert_eq!(tokens(), all);
}

#[test]
fn sampling_follows_its_seed_and_its_filters() {
    let (model, prompt) = (llama(), text(3));
    let tokens = |sampling| generate(&model, &prompt, 5, sampling).unwrap();
    let (hot, likeliest) = (Sampling::new(3.0, 1), greedy(reference::llama, &model, &prompt, 5));
    let drawn = tokens(hot);
    assert!(drawn == tokens(hot) && drawn != tokens(Sampling::new(3.0, 2)) && drawn != likeliest);
    for narrow in [hot.top_k(1), hot.top_p(0.0), hot.min_p(1.0)] {
        assert_eq!(tokens(narrow), likeliest);
    }
}

/// The logits of a step in which the text is there twice: one copy decodes while the other prefills.
pub fn mixed_step_logits(folder: &Path, has_fp8_cache: bool) -> Vec<Vec<f32>> {
    let (stream, ids) = (Device::simulated(Arch::Sm90).stream().unwrap(), text(18));
    let generator = Generator::<f16>::load(&ModelFiles::open(folder).unwrap(), &stream).unwrap();
    let generator = if has_fp8_cache { generator.fp8_cache().unwrap() } else { generator };
    let mut batch =
        generator.batch(Limits { sequences: 2, step_tokens: 32, context: 18, cache_tokens: 64 }).unwrap();
    let mixed = [Chunk::new(&ids[..17], 0, &[2, 1]), Chunk::new(&ids[17..], 17, &[3, 0])];
    for chunks in [&[Chunk::new(&ids[..17], 0, &[3, 0])][..], &mixed] {
        batch.load(chunks).and_then(|step| batch.replay(step)).unwrap();
    }
    let logits = stream.download(batch.logits()).unwrap();
    Vec::from_iter(logits.chunks(logits.len() / 2).map(Vec::from))
}
