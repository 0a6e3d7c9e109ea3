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

#[test]
fn the_tokenizer_config_overrides_the_normalizer() {
    let model = TinyModel::new();
    model.set("tokenizer_config.json", "strip_accents", true);
    assert_eq!(tokenize(&model, "River rosé"), ids("[CLS] [UNK] rose [SEP]"));
    model.write("tokenizer_config.json", json!({"do_lower_case": true, "strip_accents": false}).to_string());
    assert_eq!(tokenize(&model, "River rosé"), ids("[CLS] river [UNK] [SEP]"));
    model.set("tokenizer_config.json", "tokenizer_class", "PreTrainedTokenizerFast");
    assert_eq!(tokenize(&model, "River"), ids("[CLS] [UNK] [SEP]"));
    model.remove("tokenizer_config.json");
    assert_eq!(tokenize(&model, "River rosé"), ids("[CLS] river rose [SEP]"));
}

#[test]
fn a_long_text_keeps_its_end_if_either_file_says_so() {
    let (model, kept) = (TinyModel::new(), format!("{}dawn", "river ".repeat(MAX_SEQ_LENGTH - 3)));
    let (text, expected) = (format!("the ferry leaves {kept}"), ids(&format!("[CLS] {kept} [SEP]")));
    model.edit_json("tokenizer.json", |tokenizer| tokenizer["truncation"]["direction"] = json!("Left"));
    assert_eq!(tokenize(&model, &text), expected);
    model.set("tokenizer_config.json", "truncation_side", "right");
    assert_eq!(tokenize(&model, &text)[..3], ids("[CLS] the ferry"));
    model.set("tokenizer.json", "truncation", json!(null));
    model.set("tokenizer_config.json", "truncation_side", "left");
    assert_eq!(tokenize(&model, &text), expected);
}

#[test]
fn special_tokens_stay_whole_unless_they_are_to_be_split() {
    let model = TinyModel::new();
    model.set("sentence_bert_config.json", "do_lower_case", true);
    assert_eq!(tokenize(&model, "The[SEP]"), ids("[CLS] the [SEP] [SEP]"));
    model.set("tokenizer_config.json", "split_special_tokens", true);
    assert_eq!(tokenize(&model, "The[SEP]"), ids("[CLS] the [UNK] [UNK] [UNK] [SEP]"));
}

#[test]
fn tokens_are_added_from_each_place_that_lists_them() {
    for (file, contents) in [
        ("tokenizer_config.json", json!({"added_tokens_decoder": {"9": {"content": "at"}}})),
        ("tokenizer_config.json", json!({"extra_special_tokens": ["at"]})),
        ("special_tokens_map.json", json!({"mask_token": {"content": "at"}})),
        ("added_tokens.json", json!({"at": 9})),
    ] {
        let model = TinyModel::new();
        assert_eq!(tokenize(&model, "atdawn"), ids("[CLS] [UNK] [SEP]"));
        model.write(file, contents.to_string());
        assert_eq!(tokenize(&model, "atdawn"), ids("[CLS] at dawn [SEP]"), "{contents}");
    }
}
