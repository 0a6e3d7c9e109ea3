//! Measures what an FP8 KV cache does to a language model's perplexity on a page of text.
//!
//! ```text
//! cargo run --release -p ferrokern-models --example perplexity -- --device sim
//! ```

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use ferrokern::{Stream, bf16};
use ferrokern_models::decoder::{Chunk, Limits, PAGE_TOKENS};
use ferrokern_models::{DeviceKind, Generator, ModelFiles};

/// It shares no sentence with the text of the calibration.
const PAGE: &str = include_str!("page.txt");
const STEP_TOKENS: usize = 128;
const LARGEST_RISE: f64 = 0.02;

/// Compares a model's perplexity with a bf16 KV cache and with an FP8 one
#[derive(Parser)]
struct Options {
    /// A Hugging Face name, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,

    /// Where to run
    #[arg(long, value_enum, default_value_t)]
    device: DeviceKind,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let stream = options.device.open()?.stream()?;
    let generator = Generator::<bf16>::load(&ModelFiles::open(&options.model)?, &stream)?;
    let ids = generator.tokenize(PAGE)?;
    println!("{} tokens on {}", ids.len(), stream.device().properties());

    let plain = perplexity(&generator, &stream, &ids)?;
    println!("bf16 cache: {plain:.3}");
    let quantized = perplexity(&generator.fp8_cache()?, &stream, &ids)?;
    let rise = quantized / plain - 1.0;
    println!("FP8 cache: {quantized:.3} ({:+.2}%)", 100.0 * rise);
    ensure!(rise < LARGEST_RISE, "the perplexity rose by {}% or more", 100.0 * LARGEST_RISE);
    Ok(())
}

fn perplexity(generator: &Generator<bf16>, stream: &Stream, ids: &[u32]) -> Result<f64> {
    let limits =
        Limits { sequences: STEP_TOKENS, step_tokens: STEP_TOKENS, ..Limits::one_sequence(ids.len()) };
    let mut batch = generator.batch(limits)?;
    ensure!(batch.limits().context == ids.len(), "the page does not fit the model's context");
    let pages = Vec::from_iter(0..ids.len().div_ceil(PAGE_TOKENS) as i32);
    let ([_, vocabulary], mut loss) = (batch.logits().shape(), 0.0);
    // A step gives logits only after each chunk, so each token is a chunk. They share their pages.
    for positions in Vec::from_iter(0..ids.len() - 1).chunks(STEP_TOKENS) {
        let step =
            batch.load(&Vec::from_iter(positions.iter().map(|&at| Chunk::new(&ids[at..=at], at, &pages))))?;
        batch.replay(step)?;
        for (&at, logits) in positions.iter().zip(stream.download(batch.logits())?.chunks(vocabulary)) {
            let next = logits[ids[at + 1] as usize];
            loss += logits.iter().map(|logit| f64::from(logit - next).exp()).sum::<f64>().ln();
        }
    }
    Ok((loss / (ids.len() - 1) as f64).exp())
}
