//! `MistralForCausalLM`: a Llama with a sliding window.

use ferrokern::Stream;

use crate::Result;
use crate::architectures::config::finish;
use crate::architectures::llama::LlamaSettings;
use crate::architectures::llama::config::{self, Defaults};
use crate::architectures::llama::settings::SlidingLayers;
use crate::files::Settings;

pub const DEFAULTS: Defaults = Defaults {
    layers: 32,
    hidden: 4096,
    heads: 32,
    kv_heads: Some(8),
    head_dim: None,
    expanded: 14_336,
    vocabulary: 32_000,
    context: 131_072,
};

pub fn settings(mut file: Settings, stream: &Stream) -> Result<LlamaSettings> {
    let llama = config::read(&mut file, stream, &DEFAULTS)?;
    // Models that were converted from Llamas carry these.
    file.only("attention_bias", false)?;
    file.only("mlp_bias", false)?;
    // With `layer_types`, transformers takes it for a Ministral, which differs in nothing else.
    let window = config::window(&mut file)?;
    let sliding = config::sliding(&mut file, llama.dimensions.layers, window, SlidingLayers::From(0))?;
    finish(file, &["pretraining_tp"]).map(|()| LlamaSettings { sliding, ..llama })
}
