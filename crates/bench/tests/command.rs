//! The command as a user runs it, up to the point where it needs a GPU.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::json;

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

/// Runs `ferrokern-bench report` in a folder of its own with every GPU hidden. Returns its output and its picture.
fn report(saved: &str, arguments: &[&str]) -> (Output, Option<String>) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("saved.json"), saved).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrokern-bench"));
    command.arg("report").args(arguments).current_dir(&folder);
    let output = command.env("CUDA_VISIBLE_DEVICES", "-1").env("FERROKERN_JOBS", "2").output().unwrap();
    (output, fs::read_to_string(folder.path().join("roofline.svg")).ok())
}

/// Made-up times, in round numbers.
fn saved_report() -> String {
    let product = |name, microseconds| {
        let arithmetic = json!({ "unit": "Half", "operations": 1e9 });
        json!({ "name": name, "microseconds": microseconds, "bytes": 1_000_000, "arithmetic": arithmetic })
    };
    let mut slow = product("linear/f16/1x2x3", 12.5);
    slow["kernels"] = json!({
        "launched": [
            { "name": "first", "blocks": 8, "usage": { "registers": 168, "shared_bytes": 2048, "occupancy": 0.25 } },
            { "name": "second", "blocks": 2 },
        ],
        "warnings": ["slow: some advice"],
    });
    let probes = [
        json!({ "name": "copy/f32/8192x8192", "microseconds": 1000, "bytes": 1_000_000_000 }),
        json!({ "name": "copy/f32/1x4", "microseconds": 2, "bytes": 32 }),
        product("linear/bf16/4096x4096x4096", 10.0),
    ];
    let sustained = json!({ "microseconds": 10, "drift": 0, "reading": { "sm_mhz": 600, "throttling": 32 } });
    let hot =
        json!({ "name": "softmax/f32/4x5", "microseconds": 8, "bytes": 9_000_000, "sustained": sustained });
    json!({ "device": "Some GPU", "probes": probes, "rows": [slow, hot] }).to_string()
}

#[test]
fn a_saved_report_is_printed_and_drawn_without_a_gpu() {
    let (output, svg) = report(&saved_report(), &["--load", "saved.json"]);
    let text = String::from_utf8(output.stdout).unwrap();
    let lines: Vec<_> =
        text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for expected in [
        "copy 1000 GB/s",
        "16-bit 100.0 TFLOP/s",
        "linear/f16/1x2x3 12.50 80 80.0 80% compute 168 2 KiB 25% 8 first",
        "- - - 2 second",
        "slow: some advice",
        "softmax/f32/4x5 10.00 900 - 90% memory - - - - (many)",
        "burst 8.00 µs, sustained 10.00 µs, SMs at 600 MHz, THROTTLED by heat",
    ] {
        assert!(lines.iter().any(|line| line == expected), "no `{expected}` in\n{text}");
    }
    let svg = svg.unwrap();
    assert!(["Some GPU", "16-bit: 100 TFLOP/s", "softmax"].iter().all(|words| svg.contains(words)), "{svg}");

    let svg = report(&saved_report(), &["--load", "saved.json", "linear/"]).1.unwrap();
    assert!(!svg.contains("softmax") && svg.matches("<circle").count() == 1, "{svg}");
}

#[test]
fn a_report_that_cannot_be_made_says_why_and_draws_nothing() {
    let (whole, load) = (saved_report(), ["--load", "saved.json"]);
    for (saved, arguments, words) in [
        ("", &[][..], "no GPU, so nothing is timed"),
        ("", &["fft/"], "no case of the yardstick is chosen"),
        ("", &["--cases", "absent.txt"], "cannot read absent.txt"),
        ("", &["--sustained", "0"], "a positive number of seconds"),
        ("", &["--sustained", "nan"], "a positive number of seconds"),
        ("{}", &load, "saved.json is not a report from --save"),
        (&whole, &["--load", "saved.json", "fft/"], "no case of saved.json is chosen"),
        (&whole.replace("8192x8192", "8x8"), &load, "no roof: copy/f32/8192x8192 was not timed"),
        (&whole.replace("12.5", "0"), &load, "cannot draw"),
    ] {
        let (output, svg) = report(saved, arguments);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && svg.is_none() && message.contains(words),
            "{arguments:?}: {message}"
        );
    }
}
