//! What the encoder is given for a text.

use serde_json::json;

use crate::tiny::{MAX_SEQ_LENGTH, POSITIONS, TinyModel, ids};

fn tokenize(model: &TinyModel, text: &str) -> Vec<u32> {
    model.load().unwrap().tokenize(text).unwrap()
}

fn limit(model: &TinyModel) -> usize {
    tokenize(model, &"river ".repeat(100)).len()
}

#[test]
fn the_tokenizers_own_padding_and_truncation_are_ignored() {
    let model = TinyModel::new();
    assert_eq!(tokenize(&model, "rivers"), ids("[CLS] river ##s [SEP]"));
    assert_eq!(tokenize(&model, "the ferry leaves at dawn"), ids("[CLS] the ferry leaves at dawn [SEP]"));
}

#[test]
fn a_long_text_keeps_its_start_and_its_special_tokens() {
    let model = TinyModel::new();
    let fits = format!("the {}rose", "river ".repeat(MAX_SEQ_LENGTH - 4));
    let expected = ids(&format!("[CLS] {fits} [SEP]"));
    assert_eq!(expected.len(), MAX_SEQ_LENGTH);
    assert_eq!(tokenize(&model, &fits), expected);
    assert_eq!(tokenize(&model, &format!("{fits} dawn")), expected);
}

#[test]
fn the_limit_never_passes_the_positions() {
    let model = TinyModel::new();
    model.set("sentence_bert_config.json", "max_seq_length", 1000);
    assert_eq!(limit(&model), POSITIONS);
}

#[test]
fn without_a_sentence_limit_the_tokenizer_config_then_the_positions_apply() {
    let model = TinyModel::new();
    model.write("tokenizer_config.json", json!({"model_max_length": 17}).to_string());
    assert_eq!(limit(&model), MAX_SEQ_LENGTH);
    model.remove("sentence_bert_config.json");
    assert_eq!(limit(&model), 17);
    model.write("tokenizer_config.json", r#"{"model_max_length": 1000000000000000019884624838656}"#);
    assert_eq!(limit(&model), POSITIONS);
    model.remove("tokenizer_config.json");
    assert_eq!(limit(&model), POSITIONS);
}

#[test]
fn text_is_lowered_only_if_the_model_says_so() {
    let model = TinyModel::new();
    assert_eq!(tokenize(&model, "River"), ids("[CLS] [UNK] [SEP]"));
    model.set("sentence_bert_config.json", "do_lower_case", true);
    assert_eq!(tokenize(&model, "River"), ids("[CLS] river [SEP]"));
}
