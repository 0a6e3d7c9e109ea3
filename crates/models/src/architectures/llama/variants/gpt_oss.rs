//! `GptOssForCausalLM`: experts with biases and a clamped SwiGLU, attention sinks, and a window in every other layer.

use std::num::NonZeroUsize;

use ferrokern::Stream;
use serde_json::json;

use crate::Result;
use crate::architectures::config::finish;
use crate::architectures::llama::LlamaSettings;
use crate::architectures::llama::config::{self, Defaults};
use crate::architectures::llama::experts::SWIGLU_LIMIT;
use crate::architectures::llama::mixture::{Kind, Mixture};
use crate::architectures::llama::settings::SlidingLayers;
use crate::files::Settings;

const DEFAULTS: Defaults = Defaults {
    layers: 36,
    hidden: 2880,
    heads: 64,
    kv_heads: Some(8),
    head_dim: Some(64),
    expanded: 2880,
    vocabulary: 201_088,
    context: 131_072,
};
const PERIOD: NonZeroUsize = NonZeroUsize::new(2).unwrap();

pub fn settings(mut file: Settings, stream: &Stream) -> Result<LlamaSettings> {
    let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    file.or_insert("rope_parameters", yarn);
    file.or_insert("rope_theta", 150_000);
    file.or_insert("rms_norm_eps", 1e-5);
    let mixture = Mixture::read(
        &mut file,
        ["num_local_experts", "intermediate_size"],
        [128, 4, DEFAULTS.expanded],
        Kind::GptOss,
    )?;
    file.only("experts_per_token", mixture.k)?;
    file.only("swiglu_limit", SWIGLU_LIMIT)?;
    let llama = config::read(&mut file, stream, &DEFAULTS)?.with_mixture(mixture);
    let (has_bias, window) =
        (file.or("attention_bias", true)?, file.or("sliding_window", NonZeroUsize::new(128))?);
    let sliding = config::sliding(&mut file, llama.dimensions.layers, window, SlidingLayers::Period(PERIOD))?;
    let settings = LlamaSettings {
        has_qkv_bias: has_bias,
        has_output_bias: has_bias,
        has_sinks: true,
        sliding,
        ..llama
    };
    finish(file, &["initial_context_length"]).map(|()| settings)
}
