//! `ferrokern-models generate`.

use std::io::Write;
use std::time::Instant;

use ferrokern::{Float, Stream, bf16, f16};
use ferrokern_models::decoder::{Quantization, Sampling};
use ferrokern_models::{GenerationConfig, Generator, ModelFiles, Precision};

use crate::ModelOptions;

/// Continues a text with a Llama or a GPT-2. Greedy, unless a temperature or a filter is given
#[derive(clap::Args)]
pub struct Generate {
    #[command(flatten)]
    options: ModelOptions,

    /// The most new tokens. The model's end-of-text token, or a full context, ends the text sooner
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_tokens: usize,

    /// The type to run in [default: bf16 for a Llama, f16 for a GPT-2]
    #[arg(long, value_enum)]
    dtype: Option<Precision>,

    /// Round the layers' weights to this at load
    #[arg(long, value_enum, value_name = "FORMAT")]
    quantize: Option<Quantization>,

    /// Sample at this temperature [default: 1 with a filter, else 0, which is greedy]
    #[arg(long, value_name = "T", value_parser = temperature, allow_negative_numbers = true)]
    temperature: Option<f32>,

    /// Keep the K likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,

    /// Keep the likeliest tokens that together hold this share of the probability
    #[arg(long, value_name = "P", value_parser = share, allow_negative_numbers = true)]
    top_p: Option<f32>,

    /// Keep the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", value_parser = share, allow_negative_numbers = true)]
    min_p: Option<f32>,

    /// The same seed gives the same text
    #[arg(long, default_value_t = 0)]
    seed: u64,

    /// Print the new tokens at the end, as a line of JSON: {"tokens": [...], "text": ...}
    #[arg(long)]
    json: bool,

    /// The start of the text. No chat template is applied
    prompt: String,
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|t| (0.0..f32::INFINITY).contains(t))
        .ok_or("expected a finite number that is not negative")
}

fn share(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|p| (0.0..=1.0).contains(p)).ok_or("expected a number from 0 to 1")
}

impl Generate {
    pub fn run(&self, output: &mut impl Write) -> anyhow::Result<()> {
        let (files, stream) = self.options.open()?;
        match self.dtype.map_or_else(|| Precision::usual_for(&files), Ok)? {
            Precision::F16 => self.run_in::<f16>(&files, &stream, output),
            Precision::Bf16 => self.run_in::<bf16>(&files, &stream, output),
            Precision::F32 => self.run_in::<f32>(&files, &stream, output),
        }
    }

    fn sampling(&self) -> Sampling {
        let has_filter = self.top_k.is_some() || self.top_p.or(self.min_p).is_some();
        Sampling::new(self.temperature.unwrap_or(if has_filter { 1.0 } else { 0.0 }), self.seed)
            .top_k(self.top_k.unwrap_or(0))
            .top_p(self.top_p.unwrap_or(1.0))
            .min_p(self.min_p.unwrap_or(0.0))
    }

    /// Says where the text will not be picked as the model's authors ask.
    fn give_notice(&self, config: &GenerationConfig) {
        let GenerationConfig { path, do_sample, temperature, top_k, top_p, min_p, unsupported, .. } = config;
        let has_flags = self.top_k.is_some() || self.temperature.or(self.top_p).or(self.min_p).is_some();
        if *do_sample && !has_flags {
            eprintln!(
                "note: {} asks for sampling, but greedy decoding is used. For its settings, pass \
                 --temperature {temperature} --top-k {top_k} --top-p {top_p} --min-p {min_p}",
                path.display()
            );
        }
        if !unsupported.is_empty() {
            let decoding =
                if has_flags { "only the given flags apply" } else { "plain greedy decoding is used" };
            let names = unsupported.join("`, `");
            eprintln!("note: {} sets `{names}`, which no flag gives: {decoding}", path.display());
        }
    }

    fn run_in<T: Float>(
        &self,
        files: &ModelFiles,
        stream: &Stream,
        output: &mut dyn Write,
    ) -> anyhow::Result<()> {
        let generator = Generator::<T>::load_quantized(files, stream, self.quantize)?;
        self.give_notice(generator.config());
        let (prompt, started) = (generator.tokenize(&self.prompt)?, Instant::now());
        let generation = generator.generate(&prompt, self.max_tokens, self.sampling())?;
        let (prefill, started) = (started.elapsed(), Instant::now());

        let (mut ids, mut text) = (Vec::new(), String::new());
        for token in generation {
            let token = token?;
            if !self.json {
                write!(output, "{}{}", if ids.is_empty() { &self.prompt } else { "" }, token.text)?;
                output.flush()?;
            }
            ids.push(token.id);
            text += &token.text;
        }
        let seconds = started.elapsed().as_secs_f64();
        if self.json {
            let (ids, text) = (serde_json::to_string(&ids)?, serde_json::to_string(&text)?);
            write!(output, r#"{{"tokens": {ids}, "text": {text}}}"#)?;
        }
        writeln!(output)?;

        eprint!("{} tokens of prompt in {prefill:.1?}, then {} new", prompt.len(), ids.len());
        // The first token comes with the prompt, and the simulator's time says nothing about a GPU.
        match ids.len().saturating_sub(1) {
            0 => eprintln!(),
            _ if stream.device().properties().simulated => eprintln!(" in {seconds:.1} s on the simulator"),
            steps => eprintln!(" at {:.1} tokens a second", steps as f64 / seconds),
        }
        Ok(())
    }
}
