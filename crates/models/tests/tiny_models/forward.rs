//! Embeddings against the f64 reference.

use ferrokern::{Arch, bf16, f16};
use safetensors::Dtype;

use crate::reference::{self, F16_TOLERANCE, distance, gelu, gelu_tanh};
use crate::tiny::{TinyModel, ids};

const TEXT: &str = "the ferry leaves at dawn";
const TOKENS: &str = "[CLS] the ferry leaves at dawn [SEP]";
const F32_TOLERANCE: f64 = 5e-6;

#[test]
fn checkpoints_of_every_type_match_in_f16_on_both_targets() {
    for (stored, model) in [
        ("f32", TinyModel::stored_as::<f32>(Dtype::F32)),
        ("f16", TinyModel::stored_as::<f16>(Dtype::F16)),
        ("bf16", TinyModel::stored_as::<bf16>(Dtype::BF16)),
    ] {
        let expected = reference::embedding(&model, &ids(TOKENS), gelu);
        for arch in [Arch::Sm80, Arch::Sm90] {
            let error = distance(&model.load_as::<f16>(arch).unwrap().embed(TEXT).unwrap(), &expected);
            assert!(error < F16_TOLERANCE, "{stored} on {arch} is off by {error}");
        }
    }
}

/// In f32, which is fine enough to tell GELU from its approximation.
#[test]
fn the_configured_activation_runs_and_no_other() {
    let activations = [("gelu", gelu as fn(f64) -> f64), ("gelu_new", gelu_tanh), ("relu", |x| x.max(0.0))];
    let model = TinyModel::new();
    for (configured, _) in activations {
        model.set("config.json", "hidden_act", configured);
        let actual = model.load_as::<f32>(Arch::Sm80).unwrap().embed(TEXT).unwrap();
        for (name, activation) in activations {
            let error = distance(&actual, &reference::embedding(&model, &ids(TOKENS), activation));
            assert_eq!(error < F32_TOLERANCE, name == configured, "{configured} is {error} from {name}");
        }
    }
}

#[test]
fn the_f16_tolerance_catches_a_dropped_bias() {
    let mut model = TinyModel::new();
    let expected = reference::embedding(&model, &ids(TOKENS), gelu);
    model.edit_weight("encoder.layer.0.attention.self.query.bias", |bias| bias.values.fill(0.0));
    let error = distance(&model.load().unwrap().embed(TEXT).unwrap(), &expected);
    assert!(error > F16_TOLERANCE, "off by only {error}");
}

#[test]
fn one_embedder_takes_empty_and_overlong_texts() {
    let model = TinyModel::new();
    let embedder = model.load().unwrap();
    let cut = format!("[CLS] {}[SEP]", "river rose ".repeat(5));
    for (text, tokens) in [("river rose ".repeat(40), cut.as_str()), (String::new(), "[CLS] [SEP]")] {
        let error =
            distance(&embedder.embed(&text).unwrap(), &reference::embedding(&model, &ids(tokens), gelu));
        assert!(error < F16_TOLERANCE, "{tokens} is off by {error}");
    }
}

#[test]
fn each_text_of_a_packed_batch_sees_only_itself() {
    let model = TinyModel::new();
    // More than one batch holds.
    let texts: Vec<_> = [TEXT, "", "river rose", "the river"].into_iter().cycle().take(131).collect();
    for arch in [Arch::Sm80, Arch::Sm90] {
        let embedder = model.load_as::<f16>(arch).unwrap();
        let embeddings = embedder.embed_all(&texts).unwrap();
        assert_eq!(embeddings.len(), texts.len());
        for (text, embedding) in texts.iter().zip(embeddings) {
            let expected = reference::embedding(&model, &ids(&format!("[CLS] {text} [SEP]")), gelu);
            assert!(distance(&embedding, &expected) < F16_TOLERANCE, "`{text}` on {arch}");
        }
        assert!(embedder.embed_all(&texts[..0]).unwrap().is_empty());
    }
}
