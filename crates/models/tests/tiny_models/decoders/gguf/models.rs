//! A converted model runs as transformers runs the one that it was made from.

use std::path::Path;
use std::process::Command;

use ferrokern::{Arch, Device, Float, bf16};
use ferrokern_models::architectures::load_decoder;
use ferrokern_models::decoder::Sampling;
use ferrokern_models::{ChatTemplate, Message, ModelFiles};
use gguf_rs_lib::format::MetadataValue::{Bool, F32, I32, U32};
use serde_json::{Value, json};

use super::{Edited, MISTRAL, fixture, list, load, string};
use crate::command::run;
use crate::decoders::fixtures::Case;
use crate::decoders::forward::{error_from, logits_at, tolerance};

fn logits<T: Float>(path: &Path) -> Vec<Vec<f32>> {
    logits_at::<T>(path, None, Arch::Sm80, true)
}

#[test]
fn each_architecture_gives_the_logits_of_transformers() {
    for (file, case) in [
        ("llama.gguf", Case::of("llama")),
        (MISTRAL[0], Case::setting("mistral", "sliding_window")),
        (MISTRAL[1], Case::setting("mistral", "sliding_window")),
        ("qwen2.gguf", Case::setting("qwen2", "rope_scaling")),
        ("qwen3.gguf", Case::of("qwen3")),
        ("gemma3.gguf", Case::of("gemma3")),
    ] {
        let error = error_from(&logits::<f32>(&fixture(file)), &case.logits);
        assert!(error < tolerance::<f32>(), "{file} is off by {error}");
    }
}

/// The sum of one and this gain is no `bf16`.
#[test]
fn a_small_gain_of_gemma_keeps_its_bits() {
    let (gain, mut model) = (3.0 / 1024.0, Case::of("gemma3").checkpoint());
    model.edit_weight("model.norm.weight", |weight| weight.values.fill(gain));
    let mut file = Edited::new("gemma3.gguf");
    let start = file.tensors.iter().find(|it| it.name == "output_norm.weight").unwrap().offset as usize;
    file.data[start..].as_chunks_mut().0[..32].fill((1.0 + gain).to_le_bytes());
    assert_eq!(logits::<bf16>(&file.save()), logits::<bf16>(model.folder()));
}

#[test]
fn gemma_may_say_which_layers_have_the_window() {
    let case = Case::setting("gemma3", "sliding_window_pattern");
    for pattern in [U32(2), list([true, false].repeat(3).into_iter().map(Bool))] {
        let file = Edited::new("gemma3.gguf")
            .set("gemma3.attention.sliding_window_pattern", pattern)
            .set("gemma3.rope.freq_base", F32(50.0))
            .set("gemma3.rope.freq_base_swa", F32(20.0));
        let error = error_from(&logits::<f32>(&file.save()), &case.logits);
        assert!(error < tolerance::<f32>(), "off by {error}");
    }
}

/// With two heads of 8, the hidden size gives another scale than the head dim does.
#[test]
fn only_a_gemma_of_62_layers_scales_attention_by_its_hidden_size() {
    let scale = |layers: u32| {
        let mut file = Edited::new("gemma3.gguf")
            .set("gemma3.block_count", U32(layers))
            .set("gemma3.attention.head_count", U32(2))
            .tensor("blk.0.attn_q.weight", |it| it.dimensions[1] = 16)
            .tensor("blk.0.attn_output.weight", |it| it.dimensions[0] = 16);
        let first = Vec::from_iter(file.tensors.extract_if(.., |it| it.name.starts_with("blk.0.")));
        file.tensors.retain(|it| !it.name.starts_with("blk."));
        for (layer, mut tensor) in
            (0..layers).flat_map(|layer| first.iter().map(move |it| (layer, it.clone())))
        {
            tensor.name = tensor.name.replace("blk.0.", &format!("blk.{layer}."));
            tensor.offset += u64::from(layer) * file.data.len() as u64;
            file.tensors.push(tensor);
        }
        file.data = file.data.repeat(layers as usize);
        let (files, stream) =
            (ModelFiles::open(file.save()).unwrap(), Device::simulated(Arch::Sm80).stream());
        load_decoder::<f32>(&files, &stream.unwrap(), None).unwrap().attention_scale()
    };
    assert_eq!([61, 62].map(scale), [None, Some(0.25)]);
}

#[test]
fn version_2_missing_defaults_and_harmless_keys_change_nothing() {
    let file = Edited::new("llama.gguf")
        .unset("llama.attention.key_length")
        .unset("llama.vocab_size")
        .set("llama.expert_count", U32(0))
        .set("quantize.imatrix.file", string("imatrix.dat"))
        .set("split.count", U32(0));
    let mut bytes = file.bytes();
    bytes[4] = 2;
    assert_eq!(logits::<f32>(&file.write("old.gguf", &bytes)), logits::<f32>(&fixture("llama.gguf")));
}

#[test]
fn the_template_and_the_settings_for_sampling_come_from_the_file_and_not_from_its_folder() {
    let file = Edited::new("llama.gguf")
        .set("general.sampling.temp", F32(0.5))
        .set("general.sampling.top_k", I32(7));
    file.write("chat_template.jinja", b"dawn");
    let (generator, files) = (file.load().unwrap(), ModelFiles::open(file.save()).unwrap());
    let messages = [Message { role: "user".into(), content: "the river".into() }];
    let chat = generator.tokenize_chat(&ChatTemplate::load(&files).unwrap(), &messages).unwrap();
    assert_eq!(chat, [generator.tokenize("the river").unwrap(), vec![2]].concat());
    let config = generator.config();
    assert_eq!((config.do_sample, config.temperature, config.top_k), (true, 0.5, 7));
}

#[test]
fn a_text_ends_at_each_token_that_the_file_names_or_spells_as_an_end() {
    let tokens = |file: Edited| {
        let generator = file.load().unwrap();
        let tokens = generator.generate(&[5, 12], 3, Sampling::default()).unwrap();
        Vec::from_iter(tokens.map(|token| token.map(|it| (it.id, it.text)).unwrap()))
    };
    let file = || Edited::new("qwen3.gguf");
    let all = tokens(file());
    let (first, ended) = (all[0].0, [(all[0].0, String::new())]);
    assert!(all.len() == 3 && !all[0].1.is_empty(), "{all:?}");
    assert_eq!(tokens(file().set("tokenizer.ggml.eos_token_id", U32(first))), ended);
    assert_eq!(tokens(file().set("tokenizer.ggml.eot_token_id", U32(first))), ended);
    let texts =
        (0..43).map(|id| if id == first { string("<end_of_turn>") } else { string(&format!("w{id}")) });
    assert_eq!(tokens(file().set("tokenizer.ggml.tokens", list(texts))), ended);
}

#[test]
fn the_command_takes_a_file_in_the_current_folder() {
    let generator = load::<bf16>(&fixture(MISTRAL[0])).unwrap();
    let tokens =
        generator.generate(&generator.tokenize("the ferry").unwrap(), 3, Sampling::default()).unwrap();
    let (ids, text): (Vec<_>, String) = tokens.map(|token| token.map(|it| (it.id, it.text)).unwrap()).unzip();

    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrokern-models"));
    command.args([
        "generate",
        "--device",
        "sim",
        "--json",
        "--max-tokens",
        "3",
        "--model",
        MISTRAL[0],
        "the ferry",
    ]);
    let outcome = run(command.current_dir(fixture("")));
    let printed: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);
    assert_eq!(printed, json!({"tokens": ids, "text": text}));
}
