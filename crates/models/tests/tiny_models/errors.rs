//! Each fault of a model gives its own error, which names what is at fault.

use std::fs;

use ferrokern::{Arch, Device, f16};
use ferrokern_models::architectures::Bert;
use ferrokern_models::{Error, ModelFiles};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::tiny::{POSITIONS, TinyModel};

const UP: &str = "encoder.layer.1.intermediate.dense.weight";

macro_rules! assert_fails {
    ($result:expr, $variant:ident, $($words:expr),+) => {{
        let Err(error) = $result else { panic!("expected {}", stringify!($variant)) };
        assert!(matches!(error, Error::$variant { .. }), "{error:?}");
        $(assert!(error.to_string().contains($words), "no {:?} in: {error}", $words);)+
    }};
}
pub(crate) use assert_fails;

#[test]
fn a_path_that_is_no_folder() {
    let model = TinyModel::new();
    for path in [model.path("absent"), model.path("config.json"), "./absent".into(), "a/b/c".into()] {
        assert_fails!(ModelFiles::open(&path), NoModel, path.to_str().unwrap());
    }
}

#[test]
fn a_missing_file() {
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        let model = TinyModel::new();
        model.remove(file);
        assert_fails!(model.load(), MissingFile, file, model.folder().to_str().unwrap());
    }
}

#[test]
fn an_unreadable_file() {
    let model = TinyModel::new();
    model.remove("sentence_bert_config.json");
    fs::create_dir(model.path("sentence_bert_config.json")).unwrap();
    assert_fails!(model.load(), Unreadable, "sentence_bert_config.json");
}

#[test]
fn a_truncated_checkpoint() {
    let model = TinyModel::new();
    let whole = fs::read(model.path("model.safetensors")).unwrap();
    for length in [0, 5, 100, whole.len() / 2, whole.len() - 1] {
        model.write("model.safetensors", &whole[..length]);
        assert_fails!(model.load(), Malformed, "model.safetensors", "truncated");
    }
    let (header_bytes, header) = safetensors::SafeTensors::read_metadata(&whole).unwrap();
    for (name, info) in header.tensors() {
        model.write("model.safetensors", &whole[..8 + header_bytes + info.data_offsets.1 - 1]);
        assert_fails!(model.load(), Malformed, "model.safetensors", &format!("tensor {name} "));
    }
    model.write("model.safetensors", [&whole[..], &[0]].concat());
    assert_fails!(model.load(), Malformed, "model.safetensors", "padded");
}

#[test]
fn a_checkpoint_in_another_format() {
    let model = TinyModel::new();
    model.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    assert_fails!(model.load(), Malformed, "model.safetensors", "Git LFS");
}

#[test]
fn a_json_file_truncated_anywhere() {
    for file in [
        "config.json",
        "tokenizer.json",
        "sentence_bert_config.json",
        "modules.json",
        "1_Pooling/config.json",
    ] {
        let model = TinyModel::new();
        let whole = fs::read(model.path(file)).unwrap();
        for length in (0..whole.len()).step_by(13) {
            model.write(file, &whole[..length]);
            assert_fails!(model.load(), Malformed, file);
        }
    }
}

#[test]
fn a_syntax_error_is_quoted() {
    let model = TinyModel::new();
    model.write("config.json", "{\n  // a comment\n}");
    assert_fails!(model.load(), Malformed, "config.json", "not valid JSON", "line 2", "// a comment");
}

#[test]
fn a_file_given_for_its_folder() {
    let model = TinyModel::new();
    assert_fails!(ModelFiles::open(model.path("model.safetensors")), NoModel, "give the folder");
}

#[test]
fn a_setting_that_is_missing_or_of_another_type() {
    let model = TinyModel::new();
    model.set("config.json", "hidden_size", "64");
    assert_fails!(model.load(), Malformed, "config.json", "`hidden_size` is invalid");
    model.unset("config.json", "model_type");
    assert_fails!(model.load(), Malformed, "config.json", "`model_type` is missing");
}

#[test]
fn an_unknown_setting_in_any_file() {
    for file in [
        "config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
        "1_Pooling/config.json",
        "2_Normalize/config.json",
    ] {
        let model = TinyModel::new();
        fs::create_dir(model.path("2_Normalize")).unwrap();
        if !model.path(file).exists() {
            model.write(file, "{}");
        }
        model.set(file, "novelty", 2);
        assert_fails!(model.load(), UnknownSettings, file, "`novelty`");
    }
    let model = TinyModel::new();
    model.set("tokenizer.json", "novelty", 2);
    assert_fails!(model.load(), Malformed, "tokenizer.json", "`novelty`");
    model.set("sentence_bert_config.json", "model_args", json!({"novelty": 2}));
    assert_fails!(model.load(), UnknownSettings, "sentence_bert_config.json", "`model_args.novelty`");
    model.edit_json("modules.json", |modules| modules[1]["novelty"] = json!(2));
    assert_fails!(model.load(), UnknownSettings, "modules.json", "`novelty`");
}

#[test]
fn a_quantized_checkpoint_or_an_adapter() {
    let model = TinyModel::new();
    model.write("adapter_config.json", "{}");
    assert_fails!(model.load(), Adapter, "adapter_config.json", "merge");
    model.set("config.json", "quantization_config", json!({"quant_method": "gptq"}));
    assert_fails!(model.load(), Unsupported, "config.json", "`quantization_config`", "gptq");
}

#[test]
fn faults_that_the_tokenizers_crate_panics_on() {
    let (model, broken) = (TinyModel::new(), json!({"type": "Precompiled", "precompiled_charsmap": null}));
    for normalizer in [json!({"type": "Sequence", "normalizers": [broken]}), broken] {
        model.set("tokenizer.json", "normalizer", normalizer);
        assert_fails!(model.load(), Malformed, "tokenizer.json", "`precompiled_charsmap`");
    }
    // This map is well-formed, but has no root to start a search from.
    model.set(
        "tokenizer.json",
        "normalizer",
        json!({"type": "Precompiled", "precompiled_charsmap": "AAAAAA=="}),
    );
    model.set("tokenizer_config.json", "tokenizer_class", "TokenizersBackend");
    assert_fails!(model.load().unwrap().embed("dawn"), Tokenize, "tokenizer.json");
}

#[test]
fn another_architecture() {
    let model = TinyModel::new();
    model.write("config.json", json!({"model_type": "gpt2", "n_embd": 768}).to_string());
    assert_fails!(model.load(), Unsupported, "config.json", "model_type", "gpt2");
}

#[test]
fn an_unsupported_setting() {
    for (file, setting, value) in [
        ("config.json", "hidden_act", json!("mish")),
        ("config.json", "position_embedding_type", json!("relative_key")),
        ("config.json", "is_decoder", json!(true)),
        ("config.json", "layer_norm_eps", json!(-1.0)),
        ("config.json", "num_attention_heads", json!(0)),
        ("config.json", "num_attention_heads", json!(16)),
        ("config.json", "type_vocab_size", json!(0)),
        ("1_Pooling/config.json", "pooling_mode_cls_token", json!(true)),
        ("1_Pooling/config.json", "pooling_mode_max_tokens", json!(true)),
        ("1_Pooling/config.json", "pooling_mode", json!(["cls", "mean"])),
        ("sentence_bert_config.json", "transformer_task", json!("fill-mask")),
        ("tokenizer_config.json", "tokenizer_class", json!("BertJapaneseTokenizer")),
        ("tokenizer_config.json", "truncation_side", json!("middle")),
    ] {
        let model = TinyModel::new();
        model.set(file, setting, value.clone());
        assert_fails!(model.load(), Unsupported, file, &format!("`{setting}` is {value}"));
    }
}

#[test]
fn an_unsupported_module() {
    for (setting, value) in
        [("type", "sentence_transformers.models.Dense"), ("type", "custom.Pooling"), ("path", "../elsewhere")]
    {
        let model = TinyModel::new();
        model.edit_json("modules.json", |modules| modules[1][setting] = value.into());
        assert_fails!(model.load(), Unsupported, "modules.json", value);
    }
}

#[test]
fn a_limit_that_leaves_no_room_for_text() {
    let model = TinyModel::new();
    for limit in 0..=2 {
        model.set("sentence_bert_config.json", "max_seq_length", limit);
        assert_fails!(model.load(), Tokenize, "max_seq_length");
    }
}

#[test]
fn a_missing_tensor() {
    let mut model = TinyModel::new();
    model.weights.remove(UP);
    model.save_weights();
    assert_fails!(model.load(), MissingTensor, "model.safetensors", UP);
}

#[test]
fn a_transposed_tensor() {
    let mut model = TinyModel::new();
    model.edit_weight(UP, |weight| weight.shape.reverse());
    assert_fails!(model.load(), TensorShape, "model.safetensors", UP, "[64, 80]", "[80, 64]");
}

#[test]
fn absurd_sizes_in_the_configuration() {
    for setting in ["vocab_size", "type_vocab_size", "max_position_embeddings", "intermediate_size"] {
        let model = TinyModel::new();
        model.set("config.json", setting, usize::MAX);
        assert_fails!(model.load(), TensorShape, &usize::MAX.to_string());
    }
    let model = TinyModel::new();
    model.set("config.json", "num_hidden_layers", usize::MAX);
    assert_fails!(model.load(), MissingTensor, "encoder.layer.2.");
}

#[test]
fn a_tensor_of_integers() {
    let mut model = TinyModel::new();
    model.edit_weight(UP, |weight| weight.dtype = Dtype::I64);
    assert_fails!(model.load(), Unsupported, "model.safetensors", UP, "I64");
}

#[test]
fn a_weight_that_f16_cannot_hold() {
    let mut model = TinyModel::new();
    for value in [1e5, f32::NAN] {
        model.edit_weight(UP, |weight| weight.values[7] = value);
        assert_fails!(model.load(), NonFiniteWeight, UP, &value.to_string(), "f16");
    }
}

#[test]
fn activations_that_f16_cannot_hold() {
    let mut model = TinyModel::new();
    model.edit_weight(UP, |weight| weight.values.iter_mut().for_each(|value| *value *= 2e5));
    assert_fails!(model.load().unwrap().embed("the river"), Overflow, "f16");
}

#[test]
fn a_tokenizer_from_a_larger_model() {
    let model = TinyModel::new();
    model.edit_json("tokenizer.json", |tokenizer| tokenizer["model"]["vocab"]["harbour"] = json!(12));
    assert_fails!(model.load().unwrap().embed("the harbour"), UnknownToken, "id 12");
}

#[test]
fn a_tokenizer_without_its_unknown_token() {
    let model = TinyModel::new();
    model.edit_json("tokenizer.json", |tokenizer| tokenizer["model"]["unk_token"] = json!("[ABSENT]"));
    assert_fails!(model.load().unwrap().embed("harbour"), Tokenize, "tokenizer.json");
}

#[test]
fn a_text_without_tokens() {
    let model = TinyModel::new();
    model.set("tokenizer_config.json", "tokenizer_class", "TokenizersBackend");
    model.set("tokenizer.json", "post_processor", Value::Null);
    assert_fails!(model.load().unwrap().embed(""), TokenCount, "0 tokens");
}

#[test]
fn more_tokens_than_positions() {
    let (model, stream) = (TinyModel::new(), Device::simulated(Arch::Sm80).stream().unwrap());
    let bert = Bert::<f16>::load(&ModelFiles::open(model.folder()).unwrap(), &stream).unwrap();
    assert_eq!(bert.forward(&stream, &[vec![4; POSITIONS]]).unwrap().states.shape()[0], POSITIONS);
    assert_fails!(
        bert.forward(&stream, &[vec![4], vec![4; POSITIONS + 1]]),
        TokenCount,
        "25 tokens",
        "1 to 24"
    );
}
