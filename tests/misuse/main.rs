//! Holds the compiler's errors for cases.rs against those that it names.
//!
//! A `compile_fail` doctest passes on any error, a typo too, and the text of a message changes with the compiler.
//! So this compares lines and error codes.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

const CASES: &str = include_str!("cases.rs");

#[test]
fn each_misuse_gets_its_error_and_no_other() {
    let (root, outside) = (Path::new(env!("CARGO_MANIFEST_DIR")), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let package = outside.join("misuse");
    let manifest = format!(
        "package = {{ name = 'misuse', edition = '2024' }}\nlib.path = 'cases.rs'\n\
         dependencies.ferrokern = {{ path = {root:?}, features = ['cudarc'] }}\n\
         dependencies.cudarc = {{ version = '*', default-features = false, features = ['cuda-11040'] }}\n[workspace]\n"
    );
    fs::create_dir_all(&package).unwrap();
    fs::write(package.join("Cargo.toml"), manifest).unwrap();
    fs::write(package.join("cases.rs"), CASES).unwrap();
    fs::copy(root.join("Cargo.lock"), package.join("Cargo.lock")).unwrap();

    let mut cargo = Command::new(env!("CARGO"));
    // As in .ci/check-packaging, which reuses these builds.
    cargo.env("CARGO_PROFILE_DEV_DEBUG", "false");
    cargo.args(["check", "--quiet", "--color=never", "--message-format=short", "--target-dir"]);
    let output = cargo.arg(outside.join("outside")).current_dir(&package).output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);

    let expected: BTreeSet<(usize, &str)> = (1..)
        .zip(CASES.lines())
        .filter_map(|(number, line)| Some((number, line.split_once(" // ")?.1)))
        .collect();
    let found: BTreeSet<_> = messages.lines().filter_map(line_and_code).collect();
    assert!(!expected.is_empty());
    assert_eq!(found, expected, "{messages}");
}

/// Of a message such as `cases.rs:11:49: error[E0502]: cannot borrow`. An error may have no code.
fn line_and_code(message: &str) -> Option<(usize, &str)> {
    let (line, rest) = message.strip_prefix("cases.rs:")?.split_once(':')?;
    let code = rest.split_once(": error")?.1.split(':').next()?;
    Some((line.parse().ok()?, code.trim_matches(['[', ']'])))
}
