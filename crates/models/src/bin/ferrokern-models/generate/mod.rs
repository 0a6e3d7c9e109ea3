//! `ferrokern-models generate`.

mod jobs;
mod printer;
mod ranks;
mod settings;
mod timing;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ferrokern::{Float, bf16, f16};
use ferrokern_models::decoder::{Limits, Quantization, Update};
use ferrokern_models::{ChatTemplate, Generator, ModelFiles, Precision};
use jobs::{Job, Prompt};
use printer::Printer;
use ranks::Rank;
use settings::Settings;
use timing::Timing;

use crate::ModelOptions;

/// Continues texts with a Llama, Mistral, Qwen2, Qwen3, Gemma 3 or GPT-2, many at a time. Greedy, unless a
/// temperature or a filter is given
#[derive(clap::Args)]
pub struct Generate {
    #[command(flatten)]
    options: ModelOptions,

    /// Read a request from each line of this JSON Lines file: {"prompt": ...} or {"messages": [...]}, with any
    /// settings of its own, such as "max_tokens". `-` is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "prompts")]
    input: Option<PathBuf>,

    /// Take each prompt as a user's message, and apply the model's chat template
    #[arg(long)]
    chat: bool,

    /// Print a line of JSON for each request, in order: {"tokens": [...], "text": ...} or {"error": ...}
    #[arg(long)]
    json: bool,

    /// The type to run in [default: f16 for a GPT-2, else bf16]
    #[arg(long, value_enum)]
    dtype: Option<Precision>,

    /// Round the layers' weights to this at load
    #[arg(long, value_enum, value_name = "FORMAT")]
    quantize: Option<Quantization>,

    /// The type of the KV cache
    #[arg(long, value_enum, value_name = "TYPE", default_value = "auto")]
    kv_cache: KvCache,

    /// Split the model's heads and feed-forward columns over the first N GPUs, by NCCL, or over N simulated ones
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    tensor_parallel: u16,

    /// The start of each text
    #[arg(required_unless_present = "input", value_name = "PROMPT")]
    prompts: Vec<String>,

    #[command(flatten, next_help_heading = "Settings, for each request that lacks its own")]
    settings: Settings,

    #[command(flatten, next_help_heading = "Batching")]
    batching: Batching,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum KvCache {
    /// The type that the model runs in
    Auto,
    /// 8-bit floats (e4m3), with the checkpoint's scales, or else calibrated ones
    Fp8,
}

#[derive(clap::Args)]
struct Batching {
    /// Give a request the same tokens whatever runs beside it, and under any of these limits. It costs some speed
    #[arg(long)]
    batch_invariant: bool,

    /// The most requests that run at once [default: 128]
    #[arg(long, value_name = "N")]
    max_sequences: Option<NonZeroUsize>,

    /// The most tokens of a step. Longer prompts are cut into chunks [default: 2048]
    #[arg(long, value_name = "N")]
    step_tokens: Option<NonZeroUsize>,

    /// The most tokens in the KV cache [default: what the requests need, if the GPU has room]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<NonZeroUsize>,
}

impl Batching {
    fn limits(&self) -> Limits {
        let usual = Limits::default();
        Limits {
            sequences: self.max_sequences.map_or(usual.sequences, usize::from),
            step_tokens: self.step_tokens.map_or(usual.step_tokens, usize::from),
            cache_tokens: self.cache_tokens.map_or(usual.cache_tokens, usize::from),
            ..usual
        }
    }
}

impl Generate {
    /// Whether it runs on several devices.
    pub fn is_parallel(&self) -> bool {
        self.tensor_parallel > 1
    }

    pub fn run(&self, output: &mut impl Write) -> Result<()> {
        let is_f32_over_fp8 = matches!((self.dtype, self.kv_cache), (Some(Precision::F32), KvCache::Fp8));
        ensure!(!is_f32_over_fp8, "`--kv-cache fp8` needs a `--dtype` of f16 or bf16");
        ensure!(
            self.tensor_parallel <= 2 || !self.batching.batch_invariant,
            "`--batch-invariant` needs a `--tensor-parallel` of 1 or 2: the order of a longer sum depends on the batch"
        );
        let mut jobs = match &self.input {
            Some(path) => jobs::from_file(path, &self.settings)?,
            None => jobs::from_arguments(&self.prompts, &self.settings),
        };
        if self.chat {
            jobs = jobs.into_iter().map(|job| Job { prompt: job.prompt.into_chat(), ..job }).collect();
        }
        // This downloads nothing yet, so that a missing GPU is reported at once.
        let files = ModelFiles::open(&self.options.model)?;
        let ranks = ranks::open(self.options.device, self.tensor_parallel.into())?;
        let run_in = match self.dtype.map_or_else(|| Precision::usual_for(&files), Ok)? {
            Precision::F16 => Self::run_in::<f16>,
            Precision::Bf16 => Self::run_in::<bf16>,
            Precision::F32 => Self::run_in::<f32>,
        };
        let mut printer = Printer::new(output, &jobs, self.json);
        ranks::run(
            ranks,
            |rank| run_in(self, &files, rank, &jobs, Some(&mut printer)),
            |rank| run_in(self, &files, rank, &jobs, None),
        )?;
        ensure!(printer.failures == 0, "{} of {} requests failed", printer.failures, jobs.len());
        Ok(())
    }

    /// All ranks get the same results, so only one has a `printer`.
    fn run_in<T: Float>(
        &self,
        files: &ModelFiles,
        Rank { stream, communicator }: Rank,
        jobs: &[Job],
        mut printer: Option<&mut Printer>,
    ) -> Result<()> {
        let is_printing = printer.is_some();
        let mut print = |job, token, end| printer.as_mut().map_or(Ok(()), |it| it.add(job, token, end));
        stream.device().set_batch_invariant(self.batching.batch_invariant);
        // The template comes first, so that a model without one costs no download of weights.
        let has_chat = jobs.iter().any(|job| matches!(job.prompt, Prompt::Chat(_)));
        let template = has_chat.then(|| ChatTemplate::load(files)).transpose()?;
        let generator = match &communicator {
            Some(communicator) => Generator::<T>::load_parallel(files, &stream, self.quantize, communicator),
            None => Generator::load_quantized(files, &stream, self.quantize),
        }?;
        let generator = match self.kv_cache {
            KvCache::Auto => generator,
            KvCache::Fp8 => generator.fp8_cache()?,
        };
        if is_printing {
            settings::give_notice(generator.config(), &Vec::from_iter(jobs.iter().map(|job| &job.settings)));
        }

        // A job whose prompt cannot be tokenized gives no request, so each request keeps the index of its job.
        let (mut requests, mut indices, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
        for (index, job) in jobs.iter().enumerate() {
            let ids = match &job.prompt {
                Prompt::Text(text) => generator.tokenize(text),
                Prompt::Chat(messages) => {
                    generator.tokenize_chat(template.as_ref().expect("it has a chat"), messages)
                }
            };
            match ids {
                Ok(ids) => {
                    indices.push(index);
                    lengths.push(ids.len());
                    requests.push(job.settings.request(ids));
                }
                Err(error) => print(index, None, Some(Err(error)))?,
            }
        }

        let mut timing = Timing::start(requests.len());
        let mut completions = generator.generate_batch(requests, self.batching.limits())?;
        for (request, &index) in indices.iter().enumerate() {
            jobs[index].settings.stop.iter().for_each(|string| completions.stop_at(request, string));
        }
        for update in completions {
            let Update { request, token, end, .. } = update?;
            if token.is_some() {
                timing.count_token(request);
            }
            print(indices[request], token, end.map(|end| end.map(drop)))?;
        }
        if is_printing {
            eprintln!("{}", timing.summary(&lengths, stream.device().properties().simulated));
        }
        Ok(())
    }
}
