//! Checks the greedy tokens of SmolLM2 in bf16, or of GPT-2 in f16, against Hugging Face transformers.
//!
//! ```text
//! cargo run -p ferrokern-models --example check_generations -- openai-community/gpt2 --device sim
//! ```
//!
//! The prompts run together, in steps so small that one is cut into chunks and shares a step with a decode.
//!
//! expected.jsonl is from transformers 5.17, on a CPU, in f32. A margin is the gap between a step's two best
//! logits. quantized.jsonl is the same from transformers 5.27, for the files that quantize_smollm2.py has build 9222 of
//! llama.cpp write.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use ferrokern::{Float, bf16, f16};
use ferrokern_models::decoder::{Limits, Request};
use ferrokern_models::{DeviceKind, Generator, ModelFiles, Precision};
use serde::Deserialize;

const EXPECTED: &str = concat!(include_str!("expected.jsonl"), include_str!("quantized.jsonl"));
/// Rounding to 16 bits may decide a closer step either way, so the comparison ends before it.
const LEAST_MARGIN: f32 = 0.3;
const STEP_TOKENS: usize = 6;

/// Checks a model's greedy tokens against those of Hugging Face transformers
#[derive(Parser)]
struct Options {
    /// HuggingFaceTB/SmolLM2-135M-Instruct or openai-community/gpt2, or the path of a file from quantize_smollm2.py
    model: String,

    /// A folder that holds the model, in place of a download
    #[arg(long)]
    folder: Option<PathBuf>,

    /// Where to run
    #[arg(long, value_enum, default_value_t)]
    device: DeviceKind,

    /// Check at most this many tokens of each prompt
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
    cases.retain(|case| Path::new(&options.model).ends_with(&case.model));
    ensure!(!cases.is_empty(), "there are no prompts for {}", options.model);
    ensure!(options.quick != Some(0), "no tokens would check nothing");
    // The prompt with the most steps goes first, so that it decodes while the others prefill.
    cases.sort_by_key(|case| Reverse(case.clear_steps()));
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
    let count = |case: &Case| case.clear_steps().min(options.quick.unwrap_or(usize::MAX));
    let prompts = cases.iter().map(|case| generator.tokenize(&case.prompt)).collect::<Result<Vec<_>, _>>()?;
    let requests = cases.iter().zip(&prompts).map(|(case, prompt)| Request::new(&prompt[..], count(case)));
    let limits = Limits { step_tokens: STEP_TOKENS, ..Limits::default() };
    let (mut results, started) = (vec![(Vec::new(), String::new()); cases.len()], Instant::now());
    for update in generator.generate_batch(requests.collect(), limits)? {
        let update = update?;
        update.end.transpose()?;
        results[update.request].extend(update.token.map(|token| (token.id, token.text)));
    }
    println!("{} prompts together in {:.1?}", cases.len(), started.elapsed());

    let mut failures = 0;
    for ((case, prompt), (ids, text)) in cases.iter().zip(prompts).zip(results) {
        let count = count(case);
        let verdict = if prompt != case.ids {
            format!("FAILED: the prompt's ids are {prompt:?}, not {:?}", case.ids)
        } else if ids != case.tokens[..count] || !case.text.starts_with(&text) || text.is_empty() {
            format!("FAILED: {ids:?}, not {:?} of {:?}", &case.tokens[..count], case.text)
        } else {
            "ok".to_owned()
        };
        failures += usize::from(verdict != "ok");
        println!("{:?} -> {text:?}: {count} tokens  {verdict}", case.prompt);
    }
    ensure!(failures == 0, "{failures} of {} prompts do not match", cases.len());
    Ok(())
}
