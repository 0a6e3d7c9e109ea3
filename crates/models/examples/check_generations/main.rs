//! Checks the greedy tokens of SmolLM2 in bf16, or of GPT-2 in f16, against Hugging Face transformers.
//!
//! ```text
//! cargo run -p ferrokern-models --example check_generations -- openai-community/gpt2 --device sim
//! ```
//!
//! expected.jsonl is from transformers 5.17, on a CPU, in f32. A margin is the gap between a step's two best
//! logits.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use ferrokern::{Float, bf16, f16};
use ferrokern_models::decoder::Sampling;
use ferrokern_models::{DeviceKind, Generator, ModelFiles, Precision};
use serde::Deserialize;

const EXPECTED: &str = include_str!("expected.jsonl");
/// Rounding to 16 bits may decide a closer step either way, so the comparison ends before it.
const LEAST_MARGIN: f32 = 0.3;

/// Checks a model's greedy tokens against those of Hugging Face transformers
#[derive(Parser)]
struct Options {
    /// HuggingFaceTB/SmolLM2-135M-Instruct or openai-community/gpt2
    model: String,

    /// A folder that holds the model, in place of a download
    #[arg(long)]
    folder: Option<PathBuf>,

    /// Where to run
    #[arg(long, value_enum, default_value_t)]
    device: DeviceKind,

    /// Check only this many tokens, of the one prompt that has the most clear steps
    #[arg(long, value_name = "TOKENS")]
    quick: Option<usize>,
}

#[derive(Deserialize)]
struct Case {
    model: String,
    prompt: String,
    ids: Vec<u32>,
    tokens: Vec<u32>,
    margins: Vec<f32>,
    text: String,
}

impl Case {
    fn clear_steps(&self) -> usize {
        self.margins.iter().take_while(|&&margin| margin >= LEAST_MARGIN).count()
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let mut cases: Vec<Case> = EXPECTED.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    cases.retain(|case| case.model == options.model);
    ensure!(!cases.is_empty(), "expected.jsonl has no prompts for {}", options.model);
    ensure!(options.quick != Some(0), "no tokens would check nothing");
    if options.quick.is_some() {
        cases = cases.into_iter().max_by_key(Case::clear_steps).into_iter().collect();
    }
    let files = ModelFiles::open(options.folder.clone().unwrap_or_else(|| options.model.clone().into()))?;
    match Precision::usual_for(&files)? {
        Precision::Bf16 => check::<bf16>(&options, &files, &cases),
        _ => check::<f16>(&options, &files, &cases),
    }
}

fn check<T: Float>(options: &Options, files: &ModelFiles, cases: &[Case]) -> Result<()> {
    let device = options.device.open()?;
    let generator = Generator::<T>::load(files, &device.stream()?)?;
    println!("{} in {} on {}", options.model, T::NAME, device.properties());
    let mut failures = 0;
    for case in cases {
        let clear = case.clear_steps();
        let (count, started) = (clear.min(options.quick.unwrap_or(clear)), Instant::now());
        let prompt = generator.tokenize(&case.prompt)?;
        let tokens =
            generator.generate(&prompt, count, Sampling::default())?.collect::<Result<Vec<_>, _>>()?;
        let (ids, text): (Vec<u32>, String) = tokens.into_iter().map(|token| (token.id, token.text)).unzip();
        let verdict = if prompt != case.ids {
            format!("FAILED: the prompt's ids are {prompt:?}, not {:?}", case.ids)
        } else if ids != case.tokens[..count] || !case.text.starts_with(&text) || text.is_empty() {
            format!("FAILED: {ids:?}, not {:?} of {:?}", &case.tokens[..count], case.text)
        } else {
            "ok".to_owned()
        };
        failures += usize::from(verdict != "ok");
        println!("{:?} -> {text:?}: {count} tokens, {:.1?}  {verdict}", case.prompt, started.elapsed());
    }
    ensure!(failures == 0, "{failures} of {} prompts do not match", cases.len());
    Ok(())
}
