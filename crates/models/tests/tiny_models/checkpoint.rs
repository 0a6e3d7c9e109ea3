//! A BERT gives the same result however it was saved, and no stored tensor passes unnoticed.

use std::fs;

use ferrokern_models::Error;
use serde_json::json;

use crate::errors::assert_fails;
use crate::tiny::TinyModel;

fn embedding(model: &TinyModel) -> Vec<f32> {
    model.load().unwrap().embed("the river rose").unwrap()
}

#[test]
fn a_prefix_old_names_and_other_heads_change_nothing() {
    let mut model = TinyModel::new();
    let expected = embedding(&model);
    model.rename_weights(|name| {
        format!("bert.{name}").replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
    });
    model.add_weights(&["bert.pooler.dense.bias", "cls.predictions.bias"]);
    assert_eq!(embedding(&model), expected);
}

#[test]
fn a_missing_setting_has_the_default_of_transformers() {
    let model = TinyModel::new();
    model.set("config.json", "layer_norm_eps", 1e-12);
    let expected = embedding(&model);
    for setting in ["layer_norm_eps", "hidden_act", "type_vocab_size"] {
        model.unset("config.json", setting);
    }
    assert_eq!(embedding(&model), expected);
}

#[test]
fn harmless_and_null_settings_change_nothing() {
    let model = TinyModel::new();
    let expected = embedding(&model);
    let settings = json!({
        "_name_or_path": "tiny", "architectures": ["BertModel"], "hidden_dropout_prob": 0.1, "pad_token_id": 0,
        "pooler_type": "first_token_transform", "pruned_heads": {}, "top_k": 50, "quantization_config": null,
    });
    for (setting, value) in settings.as_object().unwrap() {
        model.set("config.json", setting, value.clone());
    }
    assert_eq!(embedding(&model), expected);
}

#[test]
fn json_files_may_start_with_a_byte_order_mark() {
    let model = TinyModel::new();
    let expected = embedding(&model);
    let marked = |file| format!("\u{feff}{}", fs::read_to_string(model.path(file)).unwrap());
    model.write("config.json", marked("config.json"));
    let utf16: Vec<u8> = marked("tokenizer.json").encode_utf16().flat_map(u16::to_le_bytes).collect();
    model.write("tokenizer.json", utf16);
    assert_eq!(embedding(&model), expected);

    model.write("config.json", b"{\"_name_or_path\": \"caf\xe9\"}");
    assert_fails!(model.load(), Malformed, "config.json", "UTF-8");
}

#[test]
fn a_tensor_that_is_unknown_or_stored_twice() {
    let (mut model, unknown) = (TinyModel::new(), "encoder.layer.0.attention.self.distance_embedding.weight");
    model.add_weights(&[unknown]);
    assert_fails!(model.load(), UnknownTensors, "model.safetensors", unknown);
    model.add_weights(&["embeddings.LayerNorm.gamma"]);
    assert_fails!(model.load(), Malformed, "`embeddings.LayerNorm.gamma`", "`embeddings.LayerNorm.weight`");
}

#[test]
fn more_layers_than_the_configuration_has() {
    let model = TinyModel::new();
    model.set("config.json", "num_hidden_layers", 1);
    assert_fails!(model.load(), UnknownTensors, "`encoder.layer.1.", "and 8 more");
}
