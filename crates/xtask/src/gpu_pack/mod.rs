//! Packs binaries, and a script that runs them, for a GPU machine with no Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::Value;

use crate::run;

const FOLDER: &str = ".gpu";
const SCRIPT: &str = "crates/xtask/src/gpu_pack/run";

#[derive(clap::Args)]
pub struct Options {
    /// What to pack. The default is everything but with-cust.
    parts: Vec<Part>,
    /// Also packs an f16 copy of this embedding model (a Hugging Face name or a folder), for `run embeddings`.
    #[arg(long)]
    model: Option<String>,
    /// The cargo profile to build with.
    #[arg(long, default_value = "release")]
    profile: String,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// The test suite, for `run tests`, `run soak`, `run alone`, `run nccl` and the sanitizers.
    Suite,
    /// The example, for `run tour`.
    Tour,
    /// The example on cudarc, for `run with_cudarc`.
    WithCudarc,
    /// The example on cust, for `run with_cust`; a suite beside it gets cust's tests. Set CUDA_LIBRARY_PATH.
    WithCust,
    /// The example on raw handles, for `run with_raw_handles`.
    WithRawHandles,
    /// The criterion benches, for `run benches`. They are in the suite's binary.
    Benches,
    /// ferrokern-bench and the yardstick, for `run cases`, `run report` and `run yardstick`.
    Bench,
    /// The check of a model's embeddings, for `run embeddings`.
    Embeddings,
    /// The check of language models against transformers, for `run logits`.
    Logits,
    /// The check of a real language model's tokens, for `run generations`.
    Generations,
    /// The check of a real classifier's labels, for `run labels`.
    Labels,
    /// A language model's perplexity with an FP8 cache, for `run perplexity`.
    Perplexity,
    /// The check of a language model's batch invariance, for `run invariance`.
    Invariance,
    /// The ferrokern-models command.
    Models,
}

/// An executable, as cargo knows it.
#[derive(Clone, Copy)]
struct Target {
    kind: &'static str,
    name: &'static str,
}

impl Part {
    fn target(self) -> Target {
        let (kind, name) = match self {
            Self::Suite | Self::Benches => ("test", "suite"),
            Self::Tour => ("example", "tour"),
            Self::WithCudarc => ("example", "with_cudarc"),
            Self::WithCust => ("example", "with_cust"),
            Self::WithRawHandles => ("example", "with_raw_handles"),
            Self::Bench => ("bin", "ferrokern-bench"),
            Self::Embeddings => ("example", "check_embeddings"),
            Self::Logits => ("example", "check_decoding"),
            Self::Generations => ("example", "check_generations"),
            Self::Labels => ("example", "check_labels"),
            Self::Perplexity => ("example", "perplexity"),
            Self::Invariance => ("example", "check_invariance"),
            Self::Models => ("bin", "ferrokern-models"),
        };
        Target { kind, name }
    }

    /// The files of yardstick/ that go with it.
    fn yardstick(self) -> &'static [&'static str] {
        match self {
            Self::Bench => &[
                "cases.txt",
                "attention-sweep.txt",
                "gemm-sweep.txt",
                "generation.txt",
                "portable.txt",
                "quantized.txt",
                "width-sweep.txt",
                "peers.py",
                "workloads.py",
                "compare.py",
            ],
            Self::Logits => &["logits.py", "packers.py"],
            _ => &[],
        }
    }
}

pub fn pack(Options { parts, model, profile }: &Options) -> Result<()> {
    let without_a_toolkit = || Part::value_variants().iter().copied().filter(|&part| part != Part::WithCust);
    let parts: Vec<Part> = if parts.is_empty() { without_a_toolkit().collect() } else { parts.clone() };
    let messages = build(&parts, profile)?;

    let folder = Path::new(FOLDER);
    if folder.exists() {
        fs::remove_dir_all(folder).with_context(|| format!("cannot clear {FOLDER}"))?;
    }
    copy(SCRIPT, &folder.join("run"))?;
    for target in parts.iter().map(|part| part.target()) {
        let built = executable(&messages, target)?;
        run(Command::new("strip").arg("-o").arg(folder.join(target.name)).arg(built))?;
    }
    for file in parts.iter().flat_map(|part| part.yardstick()).map(|name| format!("yardstick/{name}")) {
        copy(&file, &folder.join(&file))?;
    }
    if let Some(model) = model {
        let convert = ["run", "--package", "ferrokern-models", "--example", "to_f16", "--", model];
        run(Command::new("cargo").args(convert).arg(folder.join("model")))?;
    }
    let mebibytes = size(folder)? as f64 / f64::from(1 << 20);
    println!("{FOLDER} holds {mebibytes:.1} MiB; `{FOLDER}/run --help` lists its steps");
    Ok(())
}

/// Returns cargo's messages, a line of JSON each.
fn build(parts: &[Part], profile: &str) -> Result<String> {
    let mut cargo = Command::new("cargo");
    // The Hub client would add 15 MB, for a machine that may have no network.
    cargo.args(["build", "--workspace", "--no-default-features"]);
    cargo.args(["--message-format=json-render-diagnostics", "--profile", profile]);
    if parts.contains(&Part::WithCust) {
        cargo.arg("--features=ferrokern/cust");
    }
    // Cargo unifies the features of dev-dependencies only if some target needs them. With an example in
    // every build, no choice of parts but cust changes the features, and no library is built twice.
    for Target { kind, name } in parts.iter().chain(&[Part::Tour]).map(|part| part.target()) {
        cargo.arg(format!("--{kind}={name}"));
    }
    run(&mut cargo)
}

fn executable(messages: &str, Target { kind, name }: Target) -> Result<PathBuf> {
    (messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()))
        .filter(|message| message["target"]["name"] == name && message["target"]["kind"][0] == kind)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo built no {kind} called {name}"))
}

fn copy(source: &str, destination: &Path) -> Result<()> {
    fs::create_dir_all(destination.parent().expect("a packed file lies in a folder"))?;
    fs::copy(source, destination).with_context(|| format!("cannot copy {source}"))?;
    Ok(())
}

fn size(path: &Path) -> Result<u64> {
    if path.is_dir() {
        fs::read_dir(path)?.map(|entry| size(&entry?.path())).sum()
    } else {
        Ok(path.metadata()?.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_executable_is_found_by_kind_and_name() {
        let messages = r#"{"target":{"kind":["test"],"name":"tour"},"executable":"/deps/tour-1f"}
            {"target":{"kind":["example"],"name":"to_f16"},"executable":"/examples/to_f16"}
            {"target":{"kind":["example"],"name":"tour"},"executable":"/examples/tour"}
            {"reason":"build-finished","success":true}"#;
        assert_eq!(executable(messages, Part::Tour.target()).unwrap(), Path::new("/examples/tour"));
        assert!(executable(messages, Part::Suite.target()).is_err());
    }
}
