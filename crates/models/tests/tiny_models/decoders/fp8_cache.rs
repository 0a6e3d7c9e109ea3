//! An FP8 KV cache, with scales from calibration or from the checkpoint.

use ferrokern::{Arch, Device, Float, bf16, f16};
use ferrokern_models::decoder::{Chunk, Limits, Sampling};
use ferrokern_models::{Error, Generator, ModelFiles};
use safetensors::Dtype;
use serde_json::json;

use super::command::{command, spelled};
use super::reference::{self, Logits};
use super::{KV_HEADS, gpt2, llama, load, text};
use crate::command::assert_refuses;
use crate::errors::assert_fails;
use crate::reference::{distance, dot};
use crate::tiny::{LAYERS, TinyModel, Weight};

/// Rounding to three bits of fraction moves the logits this far, as a share of their length. 16 bits move them less.
const ROUNDING: std::ops::Range<f64> = 0.008..0.12;

/// The worse error of the logits after a prefill and after a decode step on a second page.
fn error<T: Float>(model: &TinyModel, arch: Arch, reference: Logits) -> f64 {
    let (stream, ids) = (Device::simulated(arch).stream().unwrap(), text(18));
    let generator = Generator::<T>::load(&ModelFiles::open(model.folder()).unwrap(), &stream).unwrap();
    let mut batch = generator.fp8_cache().unwrap().batch(Limits::one_sequence(ids.len())).unwrap();
    let expected = reference(model, &ids);
    let errors = [0..17, 17..18].map(|part| {
        let (expected, chunk) =
            (&expected[part.end - 1], Chunk::new(&ids[part.clone()], part.start, &[1, 0]));
        batch.load(&[chunk]).and_then(|step| batch.replay(step)).unwrap();
        distance(&stream.download(batch.logits()).unwrap(), expected) / dot(expected, expected).sqrt()
    });
    assert!(errors.iter().all(|error| error.is_finite()));
    errors[0].max(errors[1])
}

fn with_scales(names: [&str; 2], shape: &[usize], scale: f32) -> TinyModel {
    let mut model = llama();
    let weight =
        Weight { shape: shape.to_vec(), values: vec![scale; shape.iter().product()], dtype: Dtype::F32 };
    for (layer, name) in (0..LAYERS).flat_map(|layer| names.map(|name| (layer, name))) {
        model.weights.insert(format!("model.layers.{layer}.self_attn.{name}"), weight.clone());
    }
    model.save_weights();
    model
}

#[test]
fn calibrated_scales_move_the_logits_as_far_as_the_rounding() {
    for (model, reference) in [(llama(), reference::llama as Logits), (gpt2(), reference::gpt2)] {
        for error in
            [error::<f16>(&model, Arch::Sm80, reference), error::<bf16>(&model, Arch::Sm90, reference)]
        {
            assert!(ROUNDING.contains(&error), "off by {error}");
        }
    }
}

#[test]
fn calibration_follows_a_head_whose_values_are_far_past_448() {
    let mut model = llama();
    let scale = |values: &mut [f32], factor: f32| values.iter_mut().for_each(|value| *value *= factor);
    model.edit_weight("model.layers.0.self_attn.v_proj.weight", |it| {
        scale(&mut it.values[..16 * 64], 1048576.0)
    });
    // The first two query heads read that KV head.
    model.edit_weight("model.layers.0.self_attn.o_proj.weight", |it| {
        it.values.chunks_mut(64).for_each(|row| scale(&mut row[..32], 1.0 / 1048576.0));
    });
    let error = error::<bf16>(&model, Arch::Sm90, reference::llama);
    assert!(ROUNDING.contains(&error), "off by {error}");
}

#[test]
fn the_scales_of_a_checkpoint_are_used_under_each_name() {
    for (names, shape) in [
        (["k_scale", "v_scale"], &[KV_HEADS, 1, 1][..]),
        (["k_proj.k_scale", "v_proj.v_scale"], &[]),
        (["kv_scale", "kv_scale"], &[1]),
    ] {
        // The second scale is so small that nearly every value saturates.
        let [good, bad] =
            [0.03, 1e-5].map(|it| error::<f16>(&with_scales(names, shape, it), Arch::Sm80, reference::llama));
        assert!(ROUNDING.contains(&good) && bad > 0.3, "{names:?} are off by {good} and {bad}");
    }
}

#[test]
fn bad_scales_are_refused() {
    let names = ["k_scale", "v_scale"];
    assert_fails!(load::<f16>(&with_scales(names, &[], 0.0)), Unsupported, "k_scale", "above 0");
    assert_fails!(load::<f16>(&with_scales(names, &[3], 1.0)), TensorShape, "k_scale");
    assert_fails!(load::<f16>(&with_scales(["k_scale"; 2], &[], 1.0)), MissingTensor, "v_scale");
}

#[test]
fn a_quantization_config_may_name_only_the_cache() {
    let model = with_scales(["k_scale", "v_scale"], &[1], 0.03);
    let mut config = json!({
        "quant_method": "compressed-tensors", "config_groups": {}, "sparsity_config": {},
        "kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": true},
    });
    model.set("config.json", "quantization_config", config.clone());
    load::<f16>(&model).unwrap();
    config["config_groups"]["group_0"] = json!({"targets": ["Linear"], "weights": {"num_bits": 8}});
    model.set("config.json", "quantization_config", config);
    assert_fails!(load::<f16>(&model), Unsupported, "quantization_config");
}

#[test]
fn the_flag_turns_it_on() {
    let model = with_scales(["k_scale", "v_scale"], &[], 1e-5);
    let text = |generator: Generator<bf16>| {
        let tokens = generator.generate(&[5, 12], 4, Sampling::default()).unwrap();
        format!("w5 w12{}\n", spelled(&Vec::from_iter(tokens.map(|token| token.unwrap().id))))
    };
    let outcome = command(&model, &["--kv-cache", "fp8", "w5 w12"]);
    assert_eq!(outcome.stdout, text(load(&model).unwrap().fp8_cache().unwrap()), "{}", outcome.stderr);
    assert_ne!(outcome.stdout, text(load(&model).unwrap()));
    assert_refuses(&command(&model, &["--kv-cache", "fp8", "--dtype", "f32", "w5"]), "f16 or bf16");
}
