//! Times what a program waits for when the driver has compiled none of the kernels yet.
//!
//! Run it with `CUDA_CACHE_DISABLE=1`. With a single core, as under `taskset 1`, kernels are compiled one by one.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use ferrokern::{Device, RopeFrequencies, Stream, Tensor, bf16};
use ferrokern_models::architectures::{Llama, LlamaSettings};
use ferrokern_models::decoder::{Dimensions, Sampling, Sequence, Weights};

/// The sizes of Llama 3.2 1B, as in the first `step/` case.
const DIMENSIONS: Dimensions = Dimensions {
    layers: 16,
    hidden: 2048,
    heads: 32,
    kv_heads: 8,
    head_dim: 64,
    expanded: 8192,
    vocabulary: 128_256,
    context: 1024,
};

#[derive(Parser)]
enum Wait {
    /// `Device::preload`
    Preload,
    /// A prompt of 1000 tokens and one step, from the loaded weights on
    Tokens,
}

/// Compiling takes as long for any weights.
struct Zeros<'a>(&'a Stream);

impl Weights<bf16> for Zeros<'_> {
    type Error = ferrokern::Error;

    fn vector(&mut self, _: &str, len: usize) -> ferrokern::Result<Tensor<bf16, 1>> {
        self.0.zeros([len])
    }

    fn stacked(&mut self, parts: &[(&str, usize)], columns: usize) -> ferrokern::Result<Tensor<bf16, 2>> {
        self.0.zeros([parts.iter().map(|part| part.1).sum(), columns])
    }
}

fn main() -> Result<()> {
    let (wait, device) = (Wait::parse(), Device::open(0)?);
    if let Wait::Preload = wait {
        let start = Instant::now();
        device.preload()?;
        println!("every kernel is loaded after {:.2?}", start.elapsed());
        return Ok(());
    }
    let stream = device.stream()?;
    let frequencies = RopeFrequencies::new(DIMENSIONS.head_dim, 500_000.0).upload(&stream)?;
    let model = Llama::new(LlamaSettings::new(DIMENSIONS, frequencies, 1e-5).tied(), &mut Zeros(&stream))?;
    let mut sequence = Sequence::new(Arc::new(model), &stream, DIMENSIONS.context, Sampling::default())?;
    stream.synchronize()?;

    let start = Instant::now();
    sequence.prefill(&[0; 1000])?;
    stream.download(sequence.token())?;
    let first = start.elapsed();
    sequence.advance()?;
    sequence.launch_step()?;
    stream.download(sequence.token())?;
    println!("the first token comes after {first:.2?}, and the second after {:.2?}", start.elapsed());
    Ok(())
}
