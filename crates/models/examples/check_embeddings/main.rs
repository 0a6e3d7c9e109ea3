//! Checks all-MiniLM-L6-v2, run in f16 on ferrokern, against Hugging Face transformers.
//!
//! ```text
//! cargo run -p ferrokern-models --example check_embeddings -- \
//!     --model sentence-transformers/all-MiniLM-L6-v2 --device sim
//! ```
//!
//! The token ids and embeddings in expected.jsonl are from transformers 5.17, on a CPU, in f32.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use ferrokern::f16;
use ferrokern_models::{DeviceKind, Embedder, ModelFiles};
use serde::Deserialize;

const EXPECTED: &str = include_str!("expected.jsonl");
const MIN_COSINE: f64 = 0.9999;

/// Checks the embeddings of all-MiniLM-L6-v2 against those of Hugging Face transformers
#[derive(Parser)]
struct Options {
    /// sentence-transformers/all-MiniLM-L6-v2, or a folder that holds it
    #[arg(long)]
    model: PathBuf,

    /// Where to run
    #[arg(long, value_enum, default_value_t)]
    device: DeviceKind,
}

#[derive(Deserialize)]
struct Case {
    text: String,
    ids: Vec<u32>,
    embedding: Vec<f32>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let cases: Vec<Case> = EXPECTED.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    ensure!(!cases.is_empty(), "expected.jsonl has no texts");
    let device = options.device.open()?;
    let embedder = Embedder::<f16>::load(&ModelFiles::open(&options.model)?, &device.stream()?)?;

    println!("{} on {}", options.model.display(), device.properties());
    let mut failures = 0;
    let embeddings = embedder.embed_all(&cases.iter().map(|case| &case.text).collect::<Vec<_>>())?;
    ensure!(embeddings.len() == cases.len(), "{} embeddings for {} texts", embeddings.len(), cases.len());
    for ((number, case), embedding) in (1..).zip(&cases).zip(embeddings) {
        let (ids, cosine) = (embedder.tokenize(&case.text)?, cosine(&embedding, &case.embedding));
        let fault = if ids != case.ids {
            let same = ids.iter().zip(&case.ids).take_while(|(a, b)| a == b).count();
            Some(format!("expected {} tokens, and the ids differ from index {same}", case.ids.len()))
        } else if embedding.len() != case.embedding.len() {
            Some(format!("{} values, expected {}", embedding.len(), case.embedding.len()))
        } else if cosine.is_nan() || cosine < MIN_COSINE {
            Some(format!("expected at least {MIN_COSINE}"))
        } else {
            None
        };
        failures += usize::from(fault.is_some());
        let verdict = fault.map_or("ok".to_owned(), |fault| format!("FAILED: {fault}"));
        println!("text {number}: {:3} tokens, cosine {cosine:.7}  {verdict}", ids.len());
    }
    ensure!(failures == 0, "{failures} of {} texts do not match", cases.len());
    Ok(())
}

fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}
