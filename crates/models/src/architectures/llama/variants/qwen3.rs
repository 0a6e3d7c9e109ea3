//! `Qwen3ForCausalLM`: a Qwen2 with QK-norm, and as a rule without biases.

use ferrokern::Stream;

use super::qwen2;
use crate::Result;
use crate::architectures::config::finish;
use crate::architectures::llama::LlamaSettings;
use crate::architectures::llama::config::{self, Defaults};
use crate::files::Settings;

const DEFAULTS: Defaults = Defaults { head_dim: Some(128), ..qwen2::DEFAULTS };

pub fn settings(mut file: Settings, stream: &Stream) -> Result<LlamaSettings> {
    let llama = config::read(&mut file, stream, &DEFAULTS)?;
    let has_bias = file.or("attention_bias", false)?;
    let settings = LlamaSettings {
        has_qk_norms: true,
        has_qkv_bias: has_bias,
        has_output_bias: has_bias,
        sliding: qwen2::sliding(&mut file, llama.dimensions.layers)?,
        ..llama
    };
    finish(file, &[]).map(|()| settings)
}
