//! Each `model_type` of the family, as its class in transformers reads config.json.

mod deepseek_v3;
pub mod gemma3;
mod gpt_oss;
mod llama;
mod mistral;
mod mixtral;
mod qwen2;
mod qwen3;
mod qwen3_moe;

use ferrokern::Stream;

use super::LlamaSettings;
use crate::architectures::config;
use crate::checkpoint::Scheme;
use crate::{Checkpoint, ModelFiles, Result};

pub const MODEL_TYPES: &[&str] = &[
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma3_text",
    "gemma3",
    "mixtral",
    "qwen3_moe",
    "gpt_oss",
    "deepseek_v3",
];

/// The model's settings, and its checkpoint under the names that those give.
pub fn open(files: &ModelFiles, stream: &Stream) -> Result<(LlamaSettings, Checkpoint)> {
    let model_type = config::model_type(files, MODEL_TYPES)?;
    let mut file = config::open_quantized(files, &model_type)?;
    let schemes = Scheme::read(&mut file)?;
    let settings = match model_type.as_str() {
        "mistral" => mistral::settings(file, stream),
        "qwen2" => qwen2::settings(file, stream),
        "qwen3" => qwen3::settings(file, stream),
        "gemma3_text" => gemma3::settings(file, stream),
        "gemma3" => gemma3::text_settings(file, stream),
        "mixtral" => mixtral::settings(file, stream),
        "qwen3_moe" => qwen3_moe::settings(file, stream),
        "gpt_oss" => gpt_oss::settings(file, stream),
        "deepseek_v3" => deepseek_v3::settings(file, stream),
        _ => llama::settings(file, stream),
    }?;
    let checkpoint = Checkpoint::open(files)?.with_schemes(schemes);
    let checkpoint = match model_type.as_str() {
        "gemma3" => gemma3::text_model(checkpoint),
        "mixtral" => checkpoint.renamed(|name| mixtral::usual_name(&with_prefix(name))),
        "gpt_oss" => checkpoint.renamed(|name| with_prefix(name).replace(".mlp.router.", ".mlp.gate.")),
        "deepseek_v3" => {
            checkpoint.renamed(with_prefix).map(|it| deepseek_v3::without_draft_layer(it, &settings))
        }
        _ => checkpoint.renamed(with_prefix),
    };
    Ok((settings, checkpoint?))
}

/// A bare model, such as a `LlamaModel`, is saved without the prefix.
fn with_prefix(stored: &str) -> String {
    let is_whole = stored.starts_with("model.") || stored.starts_with("lm_head.");
    if is_whole { stored.to_owned() } else { format!("model.{stored}") }
}
