//! How a model's authors would have it generate.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::files::Settings;
use crate::tokenizer::Tokenizer;
use crate::{ModelFiles, Result};

/// The settings that a [`Request`](crate::decoder::Request) can give.
const SAMPLING: [&str; 6] = ["do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"];

/// Settings that change no token, or only beside one of [`not_implemented`]. The caller sets the length.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "_*", "*_version", "assistant_*", "bos_token_id", "cache_config", "cache_implementation", "compile_config",
    "decoder_start_token_id", "disable_compile", "diversity_penalty", "early_stopping", "length_penalty",
    "low_memory", "max_length", "max_new_tokens", "num_assistant_*", "num_beam_groups", "output_attentions",
    "output_hidden_states", "output_logits", "output_scores", "pad_token_id", "prefill_chunk_size",
    "remove_invalid_values", "renormalize_logits", "return_dict_in_generate", "target_lookbehind", "use_cache",
];

/// Settings that change the tokens, each with the value that turns it off.
fn not_implemented() -> [(&'static str, Value); 23] {
    [
        ("bad_words_ids", json!([])),
        ("begin_suppress_tokens", json!([])),
        ("encoder_no_repeat_ngram_size", json!(0)),
        ("encoder_repetition_penalty", json!(1)),
        ("epsilon_cutoff", json!(0)),
        ("eta_cutoff", json!(0)),
        ("exponential_decay_length_penalty", Value::Null),
        ("force_words_ids", json!([])),
        ("forced_bos_token_id", Value::Null),
        ("forced_eos_token_id", Value::Null),
        ("guidance_scale", json!(1)),
        ("is_assistant", json!(false)),
        ("min_length", json!(0)),
        ("min_new_tokens", json!(0)),
        ("no_repeat_ngram_size", json!(0)),
        ("num_beams", json!(1)),
        ("num_return_sequences", json!(1)),
        ("penalty_alpha", json!(0)),
        ("sequence_bias", json!([])),
        ("stop_strings", json!([])),
        ("suppress_tokens", json!([])),
        ("token_healing", json!(false)),
        ("typical_p", json!(1)),
    ]
}

/// Patterns for all the known settings of generation.
pub(crate) fn setting_names() -> impl Iterator<Item = &'static str> {
    SAMPLING.into_iter().chain(HARMLESS.iter().copied()).chain(not_implemented().map(|(name, _)| name))
}

/// What a model's generation_config.json asks for, or without that file its config.json, or its GGUF file.
///
/// A [`Generator`](crate::Generator) applies only its end-of-text tokens. The caller chooses how to sample.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerationConfig {
    /// The file.
    pub path: PathBuf,
    /// Whether it asks for sampling, with the next four settings.
    pub do_sample: bool,
    /// 1 unless it is set.
    pub temperature: f32,
    /// 50 unless it is set, as in transformers. 0 keeps every token.
    pub top_k: usize,
    /// 1 unless it is set.
    pub top_p: f32,
    /// 0 unless it is set.
    pub min_p: f32,
    /// 1 unless it is set. It applies with or without sampling.
    pub repetition_penalty: f32,
    /// The names of its settings that are not implemented, such as `num_beams`.
    pub unsupported: Vec<String>,
    pub(super) stop_ids: Vec<u32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum Ids {
    One(u32),
    Several(Vec<u32>),
}

impl GenerationConfig {
    pub(super) fn load(files: &ModelFiles, tokenizer: &Tokenizer) -> Result<Self> {
        if let Some(gguf) = files.gguf()? {
            return Self::parse_gguf(gguf.settings("general.sampling."), tokenizer.end_ids());
        }
        match files.optional_settings("generation_config.json")? {
            Some(file) => Self::parse(file),
            None => {
                // The architecture answers for the other settings of this file.
                let mut file = files.settings("config.json")?;
                // A multimodal model may leave its end-of-text token to its text model.
                if let Some(ids) = file.section("text_config")?.optional::<Value>("eos_token_id")? {
                    file.or_insert("eos_token_id", ids);
                }
                let mut config = Self::parse(file)?;
                config.unsupported.retain(|name| not_implemented().iter().any(|(known, _)| known == name));
                Ok(config)
            }
        }
    }

    /// The converter keeps the settings for sampling, but not the switch.
    fn parse_gguf(mut file: Settings, stop_ids: &[u32]) -> Result<Self> {
        let (temperature, top_k) = (file.optional("temp")?, file.optional::<isize>("top_k")?);
        let (top_p, min_p) = (file.optional("top_p")?, file.optional("min_p")?);
        Ok(Self {
            path: file.path().to_owned(),
            do_sample: temperature.or(top_p).or(min_p).is_some() || top_k.is_some(),
            temperature: temperature.unwrap_or(1.0),
            top_k: top_k.unwrap_or(50).try_into().unwrap_or(0),
            top_p: top_p.unwrap_or(1.0),
            min_p: min_p.unwrap_or(0.0),
            repetition_penalty: file.or("penalty_repeat", 1.0)?,
            stop_ids: stop_ids.to_vec(),
            unsupported: file.unknown(&[]),
        })
    }

    fn parse(mut file: Settings) -> Result<Self> {
        for (name, off) in not_implemented() {
            file.accept(name, &off);
        }
        Ok(Self {
            path: file.path().to_owned(),
            do_sample: file.optional("do_sample")?.unwrap_or(false),
            temperature: file.optional("temperature")?.unwrap_or(1.0),
            // Files written for vLLM turn it off with -1.
            top_k: file.optional::<isize>("top_k")?.unwrap_or(50).try_into().unwrap_or(0),
            top_p: file.optional("top_p")?.unwrap_or(1.0),
            min_p: file.optional("min_p")?.unwrap_or(0.0),
            repetition_penalty: file.optional("repetition_penalty")?.unwrap_or(1.0),
            stop_ids: match file.optional("eos_token_id")? {
                Some(Ids::One(id)) => vec![id],
                Some(Ids::Several(ids)) => ids,
                None => Vec::new(),
            },
            unsupported: file.unknown(HARMLESS),
        })
    }
}
