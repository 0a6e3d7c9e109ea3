//! `ferrokern-models generate` on many requests.

use ferrokern_models::decoder::Sampling;
use serde_json::{Value, json};

use super::command::{command, spelled};
use super::reference::{self, greedy};
use super::{generate, llama};
use crate::command::{Outcome, assert_refuses};
use crate::tiny::TinyModel;

pub fn run_file(model: &TinyModel, contents: impl AsRef<[u8]>, arguments: &[&str]) -> Outcome {
    model.write("requests.jsonl", contents);
    let path = model.path("requests.jsonl");
    command(model, &[&["--dtype", "f32", "--json", "--input", path.to_str().unwrap()], arguments].concat())
}

pub fn lines(outcome: &Outcome) -> Vec<Value> {
    outcome.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn result(ids: &[u32]) -> Value {
    json!({"tokens": ids, "text": spelled(ids)})
}

#[test]
fn several_prompts_are_printed_whole_and_in_order() {
    let model = llama();
    let outcome = command(&model, &["--dtype", "f32", "--step-tokens", "3", "w5 w12 w19 w2", "w7"]);
    let [first, second] =
        [&[5, 12, 19, 2][..], &[7]].map(|ids| spelled(&greedy(reference::llama, &model, ids, 4)));
    assert_eq!(outcome.stdout, format!("w5 w12 w19 w2{first}\nw7{second}\n"), "{}", outcome.stderr);
    assert!(outcome.stderr.contains("5 tokens of prompt and 8 new") && outcome.stderr.contains("median"));
}

#[test]
fn each_line_has_its_own_settings_and_the_flags_for_the_rest() {
    let model = llama();
    let likeliest = greedy(reference::llama, &model, &[5, 12], 6);
    let drawn = generate(&model, &[7], 4, Sampling::new(3.0, 5)).unwrap();
    let requests = [
        json!({"prompt": "w5 w12", "max_tokens": 6.0, "top_p": null}),
        json!({"prompt": "w5 w12", "max_tokens": 0}),
        json!({"prompt": "w7", "temperature": 3}),
        json!({"prompt": "w7", "top_k": 9, "seed": 8}),
        json!({"prompt": "w7", "temperature": 3, "stop": ["never", spelled(&drawn[1..3])]}),
    ];
    let outcome = run_file(&model, requests.map(|line| line.to_string()).join("\n"), &["--seed", "5"]);
    let expected = [
        result(&likeliest),
        result(&[]),
        result(&drawn),
        result(&generate(&model, &[7], 4, Sampling::new(1.0, 8).top_k(9)).unwrap()),
        json!({"tokens": drawn[..3], "text": spelled(&drawn[..1])}),
    ];
    assert_eq!((outcome.code, lines(&outcome)), (Some(0), expected.to_vec()), "{}", outcome.stderr);
}

#[test]
fn a_request_that_never_fits_gets_an_error_line_and_the_rest_finish() {
    let model = llama();
    let contents = "{\"prompt\": \"w1\"}\n\n{\"prompt\": \"w2\", \"max_tokens\": 20}\n{\"prompt\": \"w3\"}\n";
    let outcome = run_file(&model, contents, &["--cache-tokens", "16"]);
    let [first, failed, last] = lines(&outcome).try_into().unwrap();
    assert_eq!([first, last], [1, 3].map(|id| result(&greedy(reference::llama, &model, &[id], 4))));
    assert!(failed["error"].as_str().unwrap().contains("room for 20 tokens"), "{failed}");
    assert!(outcome.code == Some(1) && outcome.stderr.contains("error: line 3 of"), "{}", outcome.stderr);
}

#[test]
fn a_file_as_windows_saves_it_gives_the_same_lines() {
    let model = llama();
    let saved = "\u{feff}{\"prompt\": \"w1\"}\r\n \r\n\u{feff}{\"prompt\": \"w3\"} \r\n\r\n";
    let utf16: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for contents in [saved.as_bytes(), &utf16] {
        let expected = [1, 3].map(|id| result(&greedy(reference::llama, &model, &[id], 4)));
        assert_eq!(lines(&run_file(&model, contents, &[])), expected);
    }
}

#[test]
fn a_malformed_line_is_named_before_the_model_is_read() {
    let model = llama();
    model.remove("config.json");
    for (line, words) in [
        ("w1 w2", "expected a JSON object"),
        (r#"["w1"]"#, "expected a JSON object"),
        (r#"{"prompt": "w1",}"#, "at column 17"),
        (r#"{"prompt": 1}"#, "`prompt` is invalid"),
        (r#"{"seed": 1}"#, "neither `prompt` nor `messages`"),
        (r#"{"prompt": "w1", "messages": []}"#, "both"),
        (r#"{"messages": []}"#, "`messages` is empty"),
        (r#"{"messages": [{"role": "user"}]}"#, "`content`"),
        (r#"{"prompt": "w1", "max_new_tokens": 1}"#, "`max_new_tokens` is unknown"),
        (r#"{"prompt": "w1", "max_tokens": -1}"#, "`max_tokens` is invalid"),
        (r#"{"prompt": "w1", "seed": 1.5}"#, "`seed` is invalid"),
        (r#"{"prompt": "w1", "top_p": 1.5}"#, "`top_p` is 1.5"),
        (r#"{"prompt": "w1", "temperature": 1e99}"#, "`temperature` is inf"),
        (r#"{"prompt": "w1", "stop": ""}"#, "`stop` has an empty string"),
    ] {
        let outcome = run_file(&model, format!("{{\"prompt\": \"w1\"}}\r\n\r\n{line}\r\n"), &[]);
        assert_refuses(&outcome, "line 3 of");
        assert_refuses(&outcome, words);
    }
    assert_refuses(&run_file(&model, "\n", &[]), "has no request");
}
