//! The settings that language models' tokenizers take from tokenizer_config.json.

use serde_json::{Value, json};

use super::fixtures::saved;
use super::{gpt2, llama, load};
use crate::tiny::TinyModel;

fn tokenize(model: &TinyModel, config: Value, text: &str) -> Vec<u32> {
    model.write("tokenizer_config.json", config.to_string());
    load::<f32>(model).unwrap().tokenize(text).unwrap()
}

#[test]
fn gpt2_may_add_a_space_before_the_text() {
    let model = gpt2();
    let tokenizer = json!({
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
        "model": {"type": "BPE", "vocab": {"a": 0, "Ġ": 1}, "merges": []},
    });
    model.write("tokenizer.json", tokenizer.to_string());
    assert_eq!(tokenize(&model, json!({}), "a a"), [0, 1, 0]);
    assert_eq!(tokenize(&model, json!({"add_prefix_space": true}), "a a"), [1, 0, 1, 0]);
}

#[test]
fn llama_adds_a_space_where_its_settings_say() {
    let model = llama();
    let tokenizer = json!({
        "normalizer": {"type": "Prepend", "prepend": "▁"},
        "model": {"type": "BPE", "vocab": {"a": 0, "▁": 1, "</s>": 2}, "merges": [], "byte_fallback": true},
    });
    model.write("tokenizer.json", tokenizer.to_string());
    for (setting, value, expected) in [
        ("legacy", true, &[1, 0, 2, 1, 0][..]),
        ("legacy", false, &[1, 0, 2, 0]),
        ("add_prefix_space", false, &[0, 2, 0]),
    ] {
        let config = json!({"tokenizer_class": "LlamaTokenizerFast", setting: value});
        assert_eq!(tokenize(&model, config, "a</s>a"), expected, "{setting} is {value}");
    }
}

#[test]
fn gemma_adds_no_space_and_mistral_keeps_its_file_whatever_class_it_names() {
    let tokenizer = json!({
        "normalizer": {"type": "Prepend", "prepend": "▁"},
        "model": {"type": "BPE", "vocab": {"a": 0, "▁": 1, "</s>": 2}, "merges": [], "byte_fallback": true},
    });
    let (gemma, mistral) = (saved("gemma3"), saved("mistral"));
    for model in [&gemma, &mistral] {
        model.write("tokenizer.json", tokenizer.to_string());
    }
    assert_eq!(tokenize(&gemma, json!({"tokenizer_class": "GemmaTokenizer"}), "a a"), [0, 1, 0]);
    let config = json!({"tokenizer_class": "LlamaTokenizer", "legacy": false, "eos_token": "</s>"});
    assert_eq!(tokenize(&mistral, config, "a</s>a"), [1, 0, 2, 1, 0]);
}
