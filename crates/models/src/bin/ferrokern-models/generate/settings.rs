//! What a request may set: as flags for all of them, or in its line of the input.

use clap::Args;
use ferrokern_models::GenerationConfig;
use ferrokern_models::decoder::{Penalties, Request, Sampling};

const MAX_TOKENS: usize = 64;

#[derive(Args, Clone)]
pub struct Settings {
    /// The most new tokens. The model's end-of-text token, or a full context, ends the text sooner [default: 64]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,

    /// End the text before this string. It may be given several times
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub stop: Vec<String>,

    /// Sample at this temperature [default: 1 with a filter, else 0, which is greedy]
    #[arg(long, value_name = "T", value_parser = flag(temperature), allow_negative_numbers = true)]
    pub temperature: Option<f32>,

    /// Keep the K likeliest tokens
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,

    /// Keep the likeliest tokens that together hold this share of the probability
    #[arg(long, value_name = "P", value_parser = flag(share), allow_negative_numbers = true)]
    pub top_p: Option<f32>,

    /// Keep the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", value_parser = flag(share), allow_negative_numbers = true)]
    pub min_p: Option<f32>,

    /// Divide the logits of the tokens so far by this, or multiply negative ones [default: 1]
    #[arg(long, value_name = "X", value_parser = flag(positive), allow_negative_numbers = true)]
    pub repetition_penalty: Option<f32>,

    /// Subtract this from a token's logit for each time that it was generated [default: 0]
    #[arg(long, value_name = "X", value_parser = flag(finite), allow_negative_numbers = true)]
    pub frequency_penalty: Option<f32>,

    /// Subtract this once from the logit of each token that was generated [default: 0]
    #[arg(long, value_name = "X", value_parser = flag(finite), allow_negative_numbers = true)]
    pub presence_penalty: Option<f32>,

    /// The same seed gives the same text [default: 0]
    #[arg(long)]
    pub seed: Option<u64>,
}

/// Passes a number, or says what was expected.
pub type Check = fn(f32) -> Result<f32, &'static str>;

pub fn temperature(x: f32) -> Result<f32, &'static str> {
    (x.is_finite() && x >= 0.0).then_some(x).ok_or("expected a finite number that is not negative")
}

pub fn share(x: f32) -> Result<f32, &'static str> {
    (0.0..=1.0).contains(&x).then_some(x).ok_or("expected a number from 0 to 1")
}

pub fn positive(x: f32) -> Result<f32, &'static str> {
    (x.is_finite() && x > 0.0).then_some(x).ok_or("expected a finite number above 0")
}

pub fn finite(x: f32) -> Result<f32, &'static str> {
    x.is_finite().then_some(x).ok_or("expected a finite number")
}

fn flag(check: Check) -> impl Fn(&str) -> Result<f32, &'static str> + Clone {
    move |text| check(text.parse().unwrap_or(f32::NAN))
}

impl Settings {
    pub fn request(&self, prompt: Vec<u32>) -> Request {
        let temperature = self.temperature.unwrap_or(if self.has_filter() { 1.0 } else { 0.0 });
        let sampling = Sampling::new(temperature, self.seed.unwrap_or(0))
            .top_k(self.top_k.unwrap_or(0))
            .top_p(self.top_p.unwrap_or(1.0))
            .min_p(self.min_p.unwrap_or(0.0));
        let penalties = Penalties::default()
            .repetition(self.repetition_penalty.unwrap_or(1.0))
            .frequency(self.frequency_penalty.unwrap_or(0.0))
            .presence(self.presence_penalty.unwrap_or(0.0));
        Request::new(prompt, self.max_tokens.unwrap_or(MAX_TOKENS)).sampling(sampling).penalties(penalties)
    }

    fn has_filter(&self) -> bool {
        self.top_k.is_some() || self.top_p.or(self.min_p).is_some()
    }
}

/// Says where the texts will not be picked as the model's authors ask, unless a request has made its own choice.
pub fn give_notice(config: &GenerationConfig, all: &[&Settings]) {
    let GenerationConfig {
        do_sample, temperature, top_k, top_p, min_p, repetition_penalty, unsupported, ..
    } = config;
    let path = config.path.display();
    let has_sampling = all.iter().any(|it| it.has_filter() || it.temperature.is_some());
    if *do_sample && !has_sampling {
        eprintln!(
            "note: {path} asks for sampling, but greedy decoding is used. For its settings, pass \
             --temperature {temperature} --top-k {top_k} --top-p {top_p} --min-p {min_p}"
        );
    }
    if *repetition_penalty != 1.0 && all.iter().all(|it| it.repetition_penalty.is_none()) {
        eprintln!(
            "note: {path} sets `repetition_penalty`, but none is applied. For it, pass \
             --repetition-penalty {repetition_penalty}"
        );
    }
    if !unsupported.is_empty() {
        let decoding = if has_sampling { "only the given settings apply" } else { "greedy decoding is used" };
        eprintln!("note: {path} sets `{}`, which no flag gives: {decoding}", unsupported.join("`, `"));
    }
}
