//! The binary, as a user runs it.

use std::ffi::OsStr;
use std::process::Command;

use serde::Deserialize;

use crate::reference::{self, F16_TOLERANCE, distance, gelu};
use crate::tiny::{TinyModel, ids};

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn embed(model: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrokern-models"));
    command.args(["embed", "--model"]).arg(model);
    command
}

pub fn run(command: &mut Command) -> Outcome {
    let (output, text) = (command.output().unwrap(), |bytes| String::from_utf8(bytes).unwrap());
    Outcome { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

/// Requires a line of JSON for each of `texts`, which are words of the vocabulary.
#[track_caller]
pub fn assert_embeds(outcome: &Outcome, model: &TinyModel, texts: &[&str]) {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Line {
        embedding: Vec<f32>,
    }
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    assert_eq!(outcome.stdout.lines().count(), texts.len());
    for (line, text) in outcome.stdout.lines().zip(texts) {
        let expected = reference::embedding(model, &ids(&format!("[CLS] {text} [SEP]")), gelu);
        let error = distance(&serde_json::from_str::<Line>(line).unwrap().embedding, &expected);
        assert!(error < F16_TOLERANCE, "{text:?} is off by {error}");
    }
}

#[track_caller]
pub fn assert_refuses(outcome: &Outcome, words: &str) {
    assert_eq!((outcome.code, outcome.stdout.as_str()), (Some(1), ""), "{}", outcome.stderr);
    assert!(outcome.stderr.contains(words), "no {words:?} in: {}", outcome.stderr);
}

#[test]
fn json_is_a_line_for_each_text() {
    let (model, texts) = (TinyModel::new(), ["the river rose", "dawn"]);
    let outcome = run(embed(model.folder()).args(["--json", "--device", "sim"]).args(texts));
    assert_embeds(&outcome, &model, &texts);
}

#[test]
fn plain_output_compares_each_text_with_the_first() {
    let model = TinyModel::new();
    let Outcome { stdout, .. } =
        run(embed(model.folder()).args(["--device", "sim", "dawn", "ferry", "dawn"]));
    assert!(stdout.starts_with("\"dawn\" (3 tokens)\n  64 values:"), "{stdout}");
    let cosines: Vec<_> =
        stdout.lines().filter_map(|line| line.strip_prefix("  cosine with the first text: ")).collect();
    assert!(matches!(cosines[..], [other, "1.0000"] if other != "1.0000"), "{stdout}");
}

#[test]
fn without_a_gpu_it_points_to_the_simulator_and_does_not_fall_back() {
    let model = TinyModel::new();
    assert_refuses(&run(embed(model.folder()).arg("dawn").env("CUDA_VISIBLE_DEVICES", "")), "--device sim");
}

#[test]
fn a_broken_model_is_reported_on_stderr() {
    let model = TinyModel::new();
    model.write("model.safetensors", "");
    assert_refuses(&run(embed(model.folder()).args(["--device", "sim", "dawn"])), "model.safetensors");
}
