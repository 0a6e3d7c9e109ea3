//! The networks. Each is one file that holds its configuration, its weights and its forward pass.

mod bert;
mod gpt2;
mod llama;

use std::sync::Arc;

pub use bert::{Bert, Encoded};
use ferrokern::{Float, Stream};
pub use gpt2::Gpt2;
pub use llama::{Llama, LlamaSettings};
use serde::Deserialize;

use crate::decoder::{Decoder, Quantization};
use crate::{JsonFile, ModelFiles, Result};

/// Loads the language model that config.json names onto the device of `stream`.
pub fn load_decoder<T: Float>(
    files: &ModelFiles,
    stream: &Stream,
    quantization: Option<Quantization>,
) -> Result<Arc<dyn Decoder<T>>> {
    let config = files.json("config.json")?;
    match model_type(&config)?.as_str() {
        "gpt2" => Ok(Arc::new(Gpt2::load(files, stream, quantization)?)),
        "llama" => Ok(Arc::new(Llama::load(files, stream, quantization)?)),
        other => Err(config.unsupported("model_type", other, r#""llama" or "gpt2""#)),
    }
}

pub(crate) fn model_type(config: &JsonFile) -> Result<String> {
    #[derive(Deserialize)]
    struct Header {
        model_type: String,
    }
    Ok(config.parse::<Header>()?.model_type)
}

/// Comes before the rest of a config.json is parsed, so that another architecture is reported as that,
/// and not as a missing field.
fn require_model_type(config: &JsonFile, expected: &str) -> Result<()> {
    match model_type(config)? {
        found if found == expected => Ok(()),
        found => Err(config.unsupported("model_type", found, format!("{expected:?}"))),
    }
}

/// Requires a head dim that attention takes, which follows from `setting`.
fn require_head_dim(config: &JsonFile, setting: &str, value: usize, head_dim: usize) -> Result<()> {
    if (8..=256).contains(&head_dim) && head_dim.is_multiple_of(8) {
        return Ok(());
    }
    Err(config.unsupported(
        setting,
        value,
        "a number that gives heads of a multiple of 8 elements, up to 256",
    ))
}

fn require_epsilon(config: &JsonFile, setting: &str, epsilon: f32) -> Result<()> {
    if (0.0..f32::INFINITY).contains(&epsilon) {
        return Ok(());
    }
    Err(config.unsupported(setting, epsilon, "a finite number that is not negative"))
}

/// Requires that `setting`, if it is given, has the one value that is implemented.
fn require_flag(config: &JsonFile, setting: &str, found: Option<bool>, expected: bool) -> Result<()> {
    if found == Some(!expected) { Err(config.unsupported(setting, !expected, expected)) } else { Ok(()) }
}
