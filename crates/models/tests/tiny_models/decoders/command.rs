//! `ferrokern-models generate`, as a user runs it.

use std::fs;
use std::process::Command;

use ferrokern::{Arch, Device, f16};
use ferrokern_models::decoder::{Quantization, Sampling};
use ferrokern_models::{Generator, ModelFiles};
use serde_json::{Value, json};

use super::reference::{self, greedy};
use super::{CONTEXT, generate, gpt2, gpt2_of, llama, load};
use crate::command::{Outcome, assert_refuses, run};
use crate::tiny::TinyModel;

const PROMPT: &str = "w5 w12 w19";
const IDS: [u32; 3] = [5, 12, 19];

/// Asks for four tokens.
pub fn command(model: &TinyModel, arguments: &[&str]) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrokern-models"));
    command.args(["generate", "--device", "sim", "--max-tokens", "4", "--model"]).arg(model.folder());
    run(command.args(arguments))
}

pub fn spelled(ids: &[u32]) -> String {
    ids.iter().map(|id| format!(" w{id}")).collect()
}

#[test]
fn json_has_the_new_tokens_and_their_text() {
    let model = gpt2();
    let (outcome, ids) = (command(&model, &["--json", PROMPT]), greedy(reference::gpt2, &model, &IDS, 4));
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    let printed: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(printed, json!({"tokens": ids, "text": spelled(&ids)}));
}

#[test]
fn a_prompt_that_ends_in_a_replacement_character_is_not_repeated() {
    let model = gpt2();
    let tokenizer = fs::read_to_string(model.folder().join("tokenizer.json")).unwrap();
    model.write("tokenizer.json", tokenizer.replace("w42", "\u{fffd}"));
    let outcome = command(&model, &["--json", "w5 \u{fffd}"]);
    let printed: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);
    assert_eq!(printed["text"], spelled(&greedy(reference::gpt2, &model, &[5, 42], 4)));
}

#[test]
fn text_that_ends_inside_a_character_is_not_lost() {
    let model = gpt2();
    let ids = greedy(reference::gpt2, &model, &IDS, 4);
    let (tokenizer, last) = (fs::read_to_string(model.folder().join("tokenizer.json")).unwrap(), ids[3]);
    model.write("tokenizer.json", tokenizer.replace(&format!("\"w{last}\""), "\"\u{fffd}\""));
    let generator = load::<f32>(&model).unwrap();
    let tokens = generator.generate(&IDS, 4, Sampling::default()).unwrap();
    let spell = |&id| if id == last { " \u{fffd}".to_owned() } else { spelled(&[id]) };
    assert_eq!(
        tokens.map(|token| token.unwrap().text).collect::<String>(),
        ids.iter().map(spell).collect::<String>()
    );
}

#[test]
fn plain_output_continues_the_prompt_and_its_times_are_marked_as_simulated() {
    let model = llama();
    let Outcome { stdout, stderr, .. } =
        command(&model, &["--dtype", "f32", "--top-k", "9", "--seed", "7", PROMPT]);
    let ids = generate(&model, &IDS, 4, Sampling::new(1.0, 7).top_k(9)).unwrap();
    assert_eq!(stdout, format!("{PROMPT}{}\n", spelled(&ids)), "{stderr}");
    for words in
        ["3 tokens of prompt and 4 new", "tokens a second", "time to the first token", "on the simulator"]
    {
        assert!(stderr.contains(words), "no {words:?} in: {stderr}");
    }
}

#[test]
fn quantize_takes_each_format() {
    let (model, stream) = (gpt2_of(96), Device::simulated(Arch::Sm90).stream().unwrap());
    let files = ModelFiles::open(model.folder()).unwrap();
    for (name, format) in
        [("int8", Quantization::Int8), ("fp8", Quantization::Fp8), ("int4", Quantization::Int4)]
    {
        let generator = Generator::<f16>::load_quantized(&files, &stream, Some(format)).unwrap();
        let tokens = generator.generate(&IDS, 4, Sampling::default()).unwrap();
        let ids: Vec<_> = tokens.map(|token| token.unwrap().id).collect();
        let Outcome { stdout, stderr, .. } = command(&model, &["--quantize", name, PROMPT]);
        assert_eq!(stdout, format!("{PROMPT}{}\n", spelled(&ids)), "{stderr}");
    }
}

#[test]
fn int4_is_refused_for_f32_or_for_rows_that_no_group_divides() {
    let outcome = command(&gpt2_of(96), &["--quantize", "int4", "--dtype", "f32", PROMPT]);
    assert_refuses(&outcome, "f16 or bf16");
    let outcome = command(&llama(), &["--quantize", "int4", PROMPT]);
    assert_refuses(&outcome, "cannot quantize `model.layers.0.mlp.down_proj.weight` to int4");
    assert_refuses(&outcome, "divides K, which is 80");
}

#[test]
fn a_long_prompt_or_a_bad_setting_is_refused() {
    let model = llama();
    assert_refuses(&command(&model, &[&"w1 ".repeat(CONTEXT + 1)]), &format!("1 to {CONTEXT}"));
    for [flag, value] in [["--temperature", "-1"], ["--top-p", "1.5"], ["--min-p", "nan"]] {
        let Outcome { code, stderr, .. } = command(&model, &[flag, value, PROMPT]);
        assert!(code == Some(2) && stderr.contains(flag), "{stderr}");
    }
}

#[test]
fn a_model_that_asks_for_sampling_or_a_penalty_gets_a_notice() {
    let model = gpt2();
    let notes = |arguments: &[&str]| {
        let outcome = command(&model, arguments);
        assert_eq!(
            outcome.stdout,
            format!("{PROMPT}{}\n", spelled(&greedy(reference::gpt2, &model, &IDS, 4)))
        );
        outcome.stderr.lines().filter(|line| line.starts_with("note:")).collect::<Vec<_>>().join("\n")
    };
    model.set("config.json", "num_beams", 4);
    assert!(notes(&[PROMPT]).contains("config.json sets `num_beams`, which no flag gives"));

    let file = "generation_config.json";
    model.write(file, json!({"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.0}).to_string());
    assert_eq!(notes(&[PROMPT]), "");
    model.set(file, "do_sample", true);
    assert_eq!(notes(&["--temperature", "0", PROMPT]), "");
    model.set(file, "repetition_penalty", 1.1);
    model.set(file, "novelty", 2);
    let notes = notes(&[PROMPT]);
    for words in
        [file, "greedy", "--temperature 0.6 --top-k 50 --top-p 0.9", "`novelty`", "--repetition-penalty 1.1"]
    {
        assert!(notes.contains(words), "no {words:?} in: {notes}");
    }
}
