//! `ferrokern-models embed` on the lines of a file or of standard input.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::command::{Outcome, assert_embeds, assert_refuses, embed, run};
use crate::tiny::{MAX_SEQ_LENGTH, TinyModel};

const TEXTS: [&str; 3] = ["the river", "rose", "at dawn"];

fn command(model: &TinyModel) -> Command {
    let mut command = embed(model.folder());
    command.args(["--json", "--device", "sim"]);
    command
}

fn embed_file(model: &TinyModel, contents: impl AsRef<[u8]>) -> Outcome {
    model.write("texts.txt", contents);
    run(command(model).arg("--input").arg(model.path("texts.txt")))
}

#[test]
fn any_line_ends_and_byte_order_marks_give_the_same_texts() {
    let model = TinyModel::new();
    let marked = "\u{feff}the river\r\nrose\r\nat dawn\r\n";
    let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for contents in [b"the river\nrose\rat dawn", marked.as_bytes(), &utf16] {
        let outcome = embed_file(&model, contents);
        assert_embeds(&outcome, &model, &TEXTS);
        assert_eq!(outcome.stderr, "");
    }
}

#[test]
fn blank_lines_are_skipped_and_counted() {
    let model = TinyModel::new();
    let outcome = embed_file(&model, "the river\n  \nrose\nat dawn\n\n");
    assert_embeds(&outcome, &model, &TEXTS);
    assert!(outcome.stderr.ends_with("texts.txt has 2\n"), "{}", outcome.stderr);
}

#[test]
fn a_dash_is_standard_input() {
    let model = TinyModel::new();
    model.write("texts.txt", TEXTS.join("\n"));
    for arguments in [&["-"][..], &["--input", "-"]] {
        let outcome =
            run(command(&model).args(arguments).stdin(File::open(model.path("texts.txt")).unwrap()));
        assert_embeds(&outcome, &model, &TEXTS);
    }
    assert_refuses(&run(command(&model).args(["dawn", "-"])), "standard input");
}

#[test]
fn a_full_batch_is_printed_before_the_input_ends() {
    let model = TinyModel::new();
    let mut child = command(&model).arg("-").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut lines) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    input.write_all("dawn\n".repeat(128).as_bytes()).unwrap();
    assert_eq!(lines.by_ref().take(128).count(), 128);
    input.write_all(b"the river").unwrap();
    drop(input);
    let stdout = lines.map(|line| line.unwrap() + "\n").collect();
    let outcome = Outcome { stdout, code: child.wait().unwrap().code(), stderr: String::new() };
    assert_embeds(&outcome, &model, &["the river"]);
}

#[test]
fn input_that_is_not_lines_of_text_is_refused() {
    let model = TinyModel::new();
    for (contents, words) in [
        (&b"dawn\r\ncaf\xe9"[..], "line 2 of"),
        (b"d\0a\0w\0n\0", "not UTF-8"),
        (b"\n", "has no text"),
        (&vec![b'a'; (4 << 20) + 1], "longer than 4 MiB"),
    ] {
        let outcome = embed_file(&model, contents);
        assert_refuses(&outcome, words);
        assert_refuses(&outcome, "texts.txt");
    }
    assert_refuses(&run(command(&model).args(["--input", "absent.txt"])), "cannot read absent.txt");
}

#[test]
fn only_the_line_of_a_text_that_was_cut_says_so() {
    let (model, fits) = (TinyModel::new(), "river ".repeat(MAX_SEQ_LENGTH - 2));
    let outcome = embed_file(&model, format!("{fits}\n{fits}dawn\n{}", fits.repeat(9)));
    let lines: Vec<Value> = outcome.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let flags: Vec<_> = lines.iter().map(|line| line["truncated"].as_bool()).collect();
    assert_eq!(flags, [None, Some(true), Some(true)], "{}", outcome.stderr);
    assert!(lines.iter().all(|line| line["embedding"] == lines[0]["embedding"]));
}
