//! The settings of sentence-transformers, against the f64 reference.

use std::fs;

use ferrokern::Arch;
use ferrokern_models::{Embedder, Error};
use serde_json::{Value, json};

use crate::command::{assert_embeds, embed, run};
use crate::errors::assert_fails;
use crate::reference::{self, Rows, distance, dot, gelu, mean, unit};
use crate::tiny::{HIDDEN, TinyModel, ids};

const MODEL: &str = "config_sentence_transformers.json";
const POOLING: &str = "1_Pooling/config.json";
const TEXTS: [&str; 2] = ["leaves at dawn", "rose"];

fn load(model: &TinyModel) -> Embedder<f32> {
    model.load_as(Arch::Sm80).unwrap()
}

/// `pool` makes the expected embedding from the states of a text that follows `prompt`.
#[track_caller]
fn assert_pools(model: &TinyModel, embedder: Embedder<f32>, prompt: &str, pool: impl Fn(Rows) -> Vec<f64>) {
    let embeddings = embedder.embed_all(&TEXTS).unwrap();
    assert_eq!(embeddings.len(), TEXTS.len());
    for (text, actual) in TEXTS.iter().zip(embeddings) {
        let expected = pool(reference::states(model, &ids(&format!("[CLS] {prompt} {text} [SEP]")), gelu));
        let error = distance(&actual, &expected) / dot(&expected, &expected).sqrt();
        assert!(error < 1e-5, "{text:?} is off by {error}");
    }
}

fn prompted() -> TinyModel {
    let model = TinyModel::new();
    model.write(
        MODEL,
        json!({"prompts": {"a": "river ", "b": "the ferry "}, "default_prompt_name": "b"}).to_string(),
    );
    model
}

fn without_normalize() -> TinyModel {
    let model = TinyModel::new();
    model.edit_json("modules.json", |modules| modules.as_array_mut().unwrap().truncate(2));
    model
}

#[test]
fn the_default_prompt_comes_before_each_text() {
    let model = prompted();
    assert_pools(&model, load(&model), "the ferry", |states| unit(&mean(&states)));
    assert_pools(&model, load(&model).prompt(""), "", |states| unit(&mean(&states)));
    model.set(MODEL, "default_prompt_name", Value::Null);
    assert_pools(&model, load(&model), "", |states| unit(&mean(&states)));
    model.set(MODEL, "default_prompt_name", "c");
    assert_fails!(model.load(), Unsupported, MODEL, "default_prompt_name");
}

#[test]
fn pooling_can_leave_out_the_prompt() {
    let model = prompted();
    model.set(POOLING, "include_prompt", false);
    assert_pools(&model, load(&model), "the ferry", |states| unit(&mean(&states[3..])));
    assert_pools(&model, load(&model).prompt(""), "", |states| unit(&mean(&states)));
    model.set(POOLING, "pooling_mode", "cls");
    assert_pools(&model, load(&model), "the ferry", |states| unit(&states[3]));
}

#[test]
fn truncate_dim_follows_the_models_normalization_and_precedes_the_callers() {
    let model = TinyModel::new();
    model.write(MODEL, json!({"truncate_dim": 13}).to_string());
    assert_pools(&model, load(&model), "", |states| unit(&mean(&states))[..13].to_vec());
    assert_pools(&model, load(&model).normalize(), "", |states| unit(&mean(&states)[..13]));
    model.set(MODEL, "truncate_dim", HIDDEN + 1);
    assert_pools(&model, load(&model), "", |states| unit(&mean(&states)));
    model.set(MODEL, "truncate_dim", 0);
    assert_fails!(model.load(), Malformed, MODEL, "truncate_dim");
}

#[test]
fn only_a_normalize_module_or_the_caller_normalizes() {
    let model = without_normalize();
    assert_pools(&model, load(&model), "", |states| mean(&states));
    assert_pools(&model, load(&model).normalize(), "", |states| unit(&mean(&states)));
    model.remove("modules.json");
    assert_pools(&model, load(&model), "", |states| mean(&states));
}

#[test]
fn the_command_takes_a_prompt_and_normalizes_on_request() {
    let model = without_normalize();
    let outcome =
        run(embed(model.folder()).args(["--device=sim", "--json", "--normalize", "--prompt=at ", "dawn"]));
    assert_embeds(&outcome, &model, &["at dawn"]);
    let outcome = run(embed(model.folder()).args(["--device=sim", "dawn", "dawn"]));
    assert!(outcome.stdout.ends_with("cosine with the first text: 1.0000\n"), "{}", outcome.stdout);
}

#[test]
fn cls_pooling_in_each_spelling() {
    let model = TinyModel::new();
    for config in [
        json!({"pooling_mode": "cls"}),
        json!({"pooling_mode": ["cls"]}),
        json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false, "pooling_mode_lasttoken": false}),
    ] {
        model.write(POOLING, config.to_string());
        assert_pools(&model, load(&model), "", |states| unit(&states[0]));
    }
}

#[test]
fn the_pooling_is_in_the_folder_that_modules_json_names() {
    let model = TinyModel::new();
    model.edit_json("modules.json", |modules| modules[1]["path"] = json!("pool"));
    assert_fails!(model.load(), MissingFile, "pool/config.json");
    fs::create_dir(model.path("pool")).unwrap();
    model.write("pool/config.json", json!({"pooling_mode": "cls"}).to_string());
    assert_pools(&model, load(&model), "", |states| unit(&states[0]));
}

#[test]
fn a_model_without_pooling_is_refused() {
    let model = TinyModel::new();
    model.edit_json("modules.json", |modules| modules.as_array_mut().unwrap().truncate(1));
    assert_fails!(model.load(), Unsupported, "modules.json", "Pooling");
}
