//! Checks batch invariance on a GPU, on a model with the sizes of Llama 3.2 1B and random weights.
//!
//! ```text
//! cargo run --release -p ferrokern-models --example check_invariance
//! ```

mod batches;

use std::sync::Arc;

use anyhow::{Result, ensure};
use batches::{Sizes, Tally};
use clap::Parser;
use ferrokern::{RopeFrequencies, Stream, Tensor, bf16};
use ferrokern_models::DeviceKind;
use ferrokern_models::architectures::{Llama, LlamaSettings};
use ferrokern_models::decoder::{CacheScales, Dimensions, Projection, Quantization, Weights};

const DIMENSIONS: Dimensions = Dimensions {
    layers: 16,
    hidden: 2048,
    heads: 32,
    kv_heads: 8,
    head_dim: 64,
    expanded: 8192,
    vocabulary: 128_256,
    context: 131_072,
};
/// The longest text is long enough for attention to split its keys.
const SIZES: Sizes = Sizes { texts: 48, longest: 5000, batches: 20, chunks: [61, 512, 2048] };

/// Checks that logits are the same bits alone, in 20 random batches and under three chunk sizes
#[derive(Parser)]
struct Options {
    /// Round the layers' weights to this
    #[arg(long, value_enum, value_name = "FORMAT")]
    quantize: Option<Quantization>,
}

/// Matrices keep the size of their inputs, and gains are one.
struct RandomWeights<'a> {
    stream: &'a Stream,
    quantization: Option<Quantization>,
    random: fastrand::Rng,
}

impl Weights<bf16> for RandomWeights<'_> {
    type Error = ferrokern::Error;

    fn vector(&mut self, _: &str, len: usize) -> ferrokern::Result<Tensor<bf16, 1>> {
        self.stream.upload(&vec![bf16::ONE; len], [len])
    }

    fn stacked(&mut self, parts: &[(&str, usize)], columns: usize) -> ferrokern::Result<Tensor<bf16, 2>> {
        let (rows, spread) = (parts.iter().map(|part| part.1).sum::<usize>(), (3.0 / columns as f32).sqrt());
        let values = (0..rows * columns).map(|_| bf16::from_f32(spread * (2.0 * self.random.f32() - 1.0)));
        self.stream.upload(&Vec::from_iter(values), [rows, columns])
    }

    fn projection(&mut self, parts: &[(&str, usize)], columns: usize) -> ferrokern::Result<Projection<bf16>> {
        let projection = Projection::new(self.stacked(parts, columns)?);
        match self.quantization {
            Some(quantization) => projection.quantize(self.stream, quantization),
            None => Ok(projection),
        }
    }
}

fn main() -> Result<()> {
    let (options, device) = (Options::parse(), DeviceKind::Gpu.open()?);
    let stream = &device.stream()?;
    let frequencies = RopeFrequencies::new(DIMENSIONS.head_dim, 500_000.0).upload(stream)?;
    let mut weights =
        RandomWeights { stream, quantization: options.quantize, random: fastrand::Rng::with_seed(0) };
    let model = Arc::new(Llama::new(LlamaSettings::new(DIMENSIONS, frequencies, 1e-5).tied(), &mut weights)?);
    let scales = CacheScales::calibrate(model.clone(), stream, &Vec::from_iter(0..256))?;

    println!("{}", device.properties());
    let mut failures = 0;
    // The run without the switch shows that the check can tell.
    for (is_on, cache, scales) in [(false, "bf16", None), (true, "bf16", None), (true, "FP8", Some(&scales))]
    {
        device.set_batch_invariant(is_on);
        let Tally { rows, different } = batches::compare(model.clone(), stream, scales, &SIZES)?;
        let switch = if is_on { "on" } else { "off" };
        println!(
            "invariance {switch}, {cache} cache: {different} of {rows} rows of logits differ from the text alone"
        );
        failures += if is_on { different } else { 0 };
    }
    ensure!(failures == 0, "the logits depend on the batch");
    Ok(())
}
