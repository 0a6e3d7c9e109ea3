//! `LlamaForCausalLM`.

use ferrokern::Stream;

use crate::Result;
use crate::architectures::config::finish;
use crate::architectures::llama::LlamaSettings;
use crate::architectures::llama::config::{self, Defaults};
use crate::files::Settings;

const DEFAULTS: Defaults = Defaults {
    layers: 32,
    hidden: 4096,
    heads: 32,
    kv_heads: None,
    head_dim: None,
    expanded: 11_008,
    vocabulary: 32_000,
    context: 2048,
};

/// Settings that published Llamas carry, and that change nothing in transformers' own.
const HARMLESS: &[&str] = &[
    "is_decoder",
    "is_llama_config",
    "max_sequence_length",
    "max_window_layers",
    "pretraining_tp",
    "use_sliding_window",
];

pub fn settings(mut file: Settings, stream: &Stream) -> Result<LlamaSettings> {
    let settings = config::read(&mut file, stream, &DEFAULTS)?;
    file.only("attention_bias", false)?;
    file.only("mlp_bias", false)?;
    file.only("rope_interleaved", false)?;
    config::require_no_window(&mut file, "sliding_window", settings.dimensions.context)?;
    let layer_types: Vec<String> = file.optional("layer_types")?.unwrap_or_default();
    if let Some(other) = layer_types.into_iter().find(|kind| kind != "full_attention") {
        return Err(file.unsupported("layer_types", other, r#""full_attention""#));
    }
    finish(file, HARMLESS).map(|()| settings)
}
