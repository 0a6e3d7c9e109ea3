//! `ferrokern-models generate`, as a user runs it.

use std::process::Command;

use ferrokern_models::decoder::Sampling;
use serde_json::{Value, json};

use super::reference::{self, greedy};
use super::{CONTEXT, generate, gpt2, llama};
use crate::command::{Outcome, assert_refuses, run};
use crate::tiny::TinyModel;

const PROMPT: &str = "w5 w12 w19";
const IDS: [u32; 3] = [5, 12, 19];

/// Asks for four tokens.
fn command(model: &TinyModel, arguments: &[&str]) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrokern-models"));
    command.args(["generate", "--device", "sim", "--max-tokens", "4", "--model"]).arg(model.folder());
    run(command.args(arguments))
}

fn spelled(ids: &[u32]) -> String {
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
fn plain_output_continues_the_prompt_and_claims_no_speed_for_the_simulator() {
    let model = llama();
    let Outcome { stdout, stderr, .. } =
        command(&model, &["--dtype", "f32", "--top-k", "9", "--seed", "7", PROMPT]);
    let ids = generate(&model, &IDS, 4, Sampling::new(1.0, 7).top_k(9)).unwrap();
    assert_eq!(stdout, format!("{PROMPT}{}\n", spelled(&ids)), "{stderr}");
    assert!(stderr.contains("4 new") && !stderr.contains("a second"), "{stderr}");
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
