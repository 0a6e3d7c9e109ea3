//! Runs a language model on given tokens, for `yardstick/logits.py` to hold against transformers.
//!
//! It prints the logits after a prefill and after each decode step, as a JSON array of rows. It fails unless
//! a graph's replays give the bits of plain launches, and unless a long run of steps leaves memory flat.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cudarc::driver::CudaContext;
use ferrokern::{Float, Stream, bf16, f16};
use ferrokern_models::architectures::load_decoder;
use ferrokern_models::decoder::{Decoder, Sampling, Sequence};
use ferrokern_models::{DeviceKind, ModelFiles, Precision};

/// Steps before memory is first measured, in which the driver's queues and pools reach their size.
const WARM_UP_STEPS: usize = 500;
/// What the host's allocator may move by: 52 bytes a step over 10,000 steps.
const HOST_SLACK_BYTES: usize = 512 << 10;

/// Prints a language model's logits on given tokens, and checks its graph and its use of memory
#[derive(Parser)]
struct Options {
    /// A Hugging Face name or a folder. It needs no tokenizer
    #[arg(long)]
    model: PathBuf,

    /// Where to run
    #[arg(long, value_enum, default_value_t)]
    device: DeviceKind,

    /// The type to run in
    #[arg(long, value_enum)]
    dtype: Precision,

    /// The ids to prefill, separated by commas
    #[arg(long, required = true, value_delimiter = ',')]
    prompt: Vec<u32>,

    /// The id for each decode step, separated by commas
    #[arg(long, required = true, value_delimiter = ',')]
    steps: Vec<u32>,

    /// Then samples this many more tokens, and watches the memory of the host and the GPU
    #[arg(long, value_name = "STEPS")]
    soak: Option<usize>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    match options.dtype {
        Precision::F16 => check::<f16>(&options),
        Precision::Bf16 => check::<bf16>(&options),
        Precision::F32 => check::<f32>(&options),
    }
}

fn check<T: Float>(options: &Options) -> Result<()> {
    let stream = options.device.open()?.stream()?;
    let model = load_decoder::<T>(&ModelFiles::open(&options.model)?, &stream, None)?;
    let (replayed, plain) =
        (logits(options, &model, &stream, true)?, logits(options, &model, &stream, false)?);
    let bits = |rows: &[Vec<f32>]| rows.iter().flatten().map(|logit| logit.to_bits()).collect::<Vec<_>>();
    ensure!(bits(&replayed) == bits(&plain), "a graph's replays differ from plain launches");
    eprintln!("{} replays give the bits of plain launches", options.steps.len());
    println!("{}", serde_json::to_string(&replayed)?);
    options.soak.map_or(Ok(()), |steps| soak(options, model, &stream, steps))
}

fn logits<T: Float>(
    Options { prompt, steps, .. }: &Options,
    model: &Arc<dyn Decoder<T>>,
    stream: &Stream,
    replays: bool,
) -> Result<Vec<Vec<f32>>> {
    let mut sequence = Sequence::new(model.clone(), stream, prompt.len() + steps.len(), Sampling::default())?;
    let graph = stream.capture(|_| sequence.launch_step())?;
    sequence.prefill(prompt)?;
    let mut rows = vec![stream.download(sequence.logits())?];
    for &id in steps {
        sequence.force(id)?;
        sequence.advance()?;
        if replays {
            graph.replay()?
        } else {
            sequence.launch_step()?
        }
        rows.push(stream.download(sequence.logits())?);
    }
    Ok(rows)
}

/// Steps as `generate` does, and goes back to the prompt whenever the context is full.
fn soak<T: Float>(
    options: &Options,
    model: Arc<dyn Decoder<T>>,
    stream: &Stream,
    steps: usize,
) -> Result<()> {
    let sampling = Sampling::new(1.0, 0).top_k(50).top_p(0.9);
    let mut sequence = Sequence::new(model, stream, options.prompt.len() + steps, sampling)?;
    let (graph, mut token) = (stream.capture(|_| sequence.launch_step())?, stream.device().pinned(1)?);
    let gpu = (options.device == DeviceKind::Gpu).then(|| CudaContext::new(0)).transpose()?;
    sequence.prefill(&options.prompt)?;
    let mut memory_after = |steps: usize| -> Result<[usize; 2]> {
        for _ in 0..steps {
            if sequence.room() == 0 {
                sequence.truncate(options.prompt.len());
            }
            sequence.advance()?;
            graph.replay()?;
            stream.download_async(sequence.token(), &mut token)?;
            token.as_slice()?;
        }
        stream.synchronize()?;
        let (free, total) = gpu.as_ref().map_or(Ok((0, 0)), |gpu| gpu.mem_get_info())?;
        Ok([resident_bytes()?, total - free])
    };
    let (before, after) = (memory_after(WARM_UP_STEPS.min(steps))?, memory_after(steps)?);
    eprintln!("over {steps} steps, the host's and the GPU's bytes in use went from {before:?} to {after:?}");
    ensure!(after[0] <= before[0] + HOST_SLACK_BYTES && after[1] <= before[1], "memory grew");
    Ok(())
}

fn resident_bytes() -> Result<usize> {
    let status = fs::read_to_string("/proc/self/status").context("cannot read this process's memory use")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("there is no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse::<usize>()? << 10)
}
