//! Chat templates.

use ferrokern_models::{ChatTemplate, Error, Message, ModelFiles, Result};
use serde_json::json;

use super::command::{command, spelled};
use super::reference::{self, greedy};
use super::requests::{lines, result, run_file};
use super::{llama, load};
use crate::command::assert_refuses;
use crate::errors::assert_fails;
use crate::tiny::TinyModel;

const TEMPLATE: &str = "{{ bos_token }}
{% for message in messages %}
    {% if message.role not in ['user', 'assistant'] %}{{ raise_exception('no role ' + message.role) }}{% endif %}
    {{ 'w2' if message['role'] == 'user' else 'w3' }} {{ message.content.strip('#') }}
{% endfor %}
{% if add_generation_prompt and tools is none and tools is not iterable and messages is iterable %}w3{% endif %}";

/// Its tokenizer starts a plain text with `w1` too, which a chat must not get twice.
fn chat_model() -> TinyModel {
    let model = llama();
    let (start, text) =
        (json!({"SpecialToken": {"id": "w1", "type_id": 0}}), json!({"Sequence": {"id": "A", "type_id": 0}}));
    let processor = json!({
        "type": "TemplateProcessing", "single": [start, text], "pair": [start, text],
        "special_tokens": {"w1": {"id": "w1", "ids": [1], "tokens": ["w1"]}},
    });
    model.set("tokenizer.json", "post_processor", processor);
    model.write("tokenizer_config.json", json!({"chat_template": TEMPLATE, "bos_token": "w1"}).to_string());
    model
}

fn tokenize(model: &TinyModel, content: &str) -> Result<Vec<u32>> {
    let template = ChatTemplate::load(&ModelFiles::open(model.folder())?)?;
    load::<f32>(model)?.tokenize_chat(&template, &[Message { role: "user".into(), content: content.into() }])
}

#[test]
fn the_template_is_found_where_transformers_finds_it() {
    let model = chat_model();
    assert_eq!(load::<f32>(&model).unwrap().tokenize("w7").unwrap(), [1, 7]);
    assert_eq!(tokenize(&model, "#w7#").unwrap(), [1, 2, 7, 3]);
    let named = json!([{"name": "tool_use", "template": "w4"}, {"name": "default", "template": "w5"}]);
    model.set("tokenizer_config.json", "chat_template", named);
    assert_eq!(tokenize(&model, "").unwrap(), [5]);
    // The parts are one word only if the blocks take their indents and line ends with them.
    model.write(
        "chat_template.jinja",
        "\u{feff}w{% if true %}\r\n  {% endif %}\r\n{{ strftime_now('%Y') | length }}\r\n",
    );
    assert_eq!(tokenize(&model, "").unwrap(), [4]);
}

#[test]
fn chat_prints_only_the_reply() {
    let model = chat_model();
    let outcome = command(&model, &["--dtype", "f32", "--chat", "w7"]);
    let reply = spelled(&greedy(reference::llama, &model, &[1, 2, 7, 3], 4));
    assert_eq!(outcome.stdout, reply + "\n", "{}", outcome.stderr);
}

#[test]
fn messages_that_the_template_refuses_fail_alone() {
    let model = chat_model();
    let message = |role, content| json!({"role": role, "content": content});
    let requests = [
        json!({"messages": [message("robot", "w7")]}),
        json!({"messages": [message("user", "w7"), message("assistant", "w8"), message("user", "w9")]}),
        json!({"prompt": "w7"}),
    ];
    let outcome = run_file(&model, requests.map(|line| line.to_string()).join("\n"), &[]);
    let [refused, chat, plain] = lines(&outcome).try_into().unwrap();
    assert!(refused["error"].as_str().unwrap().contains("no role robot"), "{refused}");
    assert_eq!(chat, result(&greedy(reference::llama, &model, &[1, 2, 7, 3, 8, 2, 9, 3], 4)));
    assert_eq!(plain, result(&greedy(reference::llama, &model, &[1, 7], 4)));
}

#[test]
fn a_missing_or_broken_template_is_refused() {
    let model = llama();
    assert_refuses(&command(&model, &["--chat", "w7"]), "no chat template");
    model.write("chat_template.jinja", "{% for %}");
    assert_fails!(tokenize(&model, ""), Malformed, "chat_template.jinja", "syntax");
}
