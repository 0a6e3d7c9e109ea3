//! `Qwen2ForCausalLM`, which Qwen2.5 is too: a Llama with biases on its queries, keys and values.

use ferrokern::Stream;

use crate::Result;
use crate::architectures::config::finish;
use crate::architectures::llama::LlamaSettings;
use crate::architectures::llama::config::{self, Defaults};
use crate::architectures::llama::settings::{Sliding, SlidingLayers};
use crate::files::Settings;

pub const DEFAULTS: Defaults = Defaults {
    layers: 32,
    hidden: 4096,
    heads: 32,
    kv_heads: Some(32),
    head_dim: None,
    expanded: 22_016,
    vocabulary: 151_936,
    context: 32_768,
};

pub fn settings(mut file: Settings, stream: &Stream) -> Result<LlamaSettings> {
    let llama = config::read(&mut file, stream, &DEFAULTS)?;
    let sliding = sliding(&mut file, llama.dimensions.layers)?;
    file.only("use_mrope", false)?;
    finish(file, &[]).map(|()| LlamaSettings { has_qkv_bias: true, sliding, ..llama })
}

/// The window is off unless a switch says otherwise, and then the first layers still lack it.
pub fn sliding(file: &mut Settings, layers: usize) -> Result<Option<Sliding>> {
    let is_on = file.or("use_sliding_window", false)?;
    let window = config::window(file)?.filter(|_| is_on);
    let usual = SlidingLayers::From(file.or("max_window_layers", 28)?);
    config::sliding(file, layers, window, usual)
}
