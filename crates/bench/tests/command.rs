//! The command as a user runs it, up to the point where it needs a GPU.

use std::fs;
use std::path::Path;
use std::process::Command;

/// Runs the command on `cases` with every GPU hidden. It must fail and write nothing; returns its message.
fn complaint(test: &str, cases: &str, filters: &[&str]) -> String {
    let list = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test).with_extension("txt");
    let out = list.with_extension("json");
    fs::write(&list, cases).unwrap();
    fs::write(&out, "earlier results").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrokern-bench"));
    let output =
        command.args([&list, &out]).args(filters).env("CUDA_VISIBLE_DEVICES", "-1").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(fs::read_to_string(out).unwrap(), "earlier results");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn without_a_gpu_it_says_so() {
    let message = complaint("no_gpu", "transpose/f32/8x8 1.00 0.95\n", &["fft", "f32/8"]);
    assert!(message.contains("no GPU, so nothing is timed"), "{message}");
}

#[test]
fn a_malformed_line_is_named_even_if_it_is_not_chosen() {
    let message = complaint("malformed", "transpose/f32/8x8\nlinear/f32/8x8\n", &["transpose"]);
    assert!(message.contains("malformed.txt: line 2: linear takes 3 sizes, not 2"), "{message}");
}

#[test]
fn choosing_no_case_is_an_error() {
    let message = complaint("none_chosen", "transpose/f32/8x8\n", &["linear"]);
    assert!(message.contains("no case of"), "{message}");
}
