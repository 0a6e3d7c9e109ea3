//! `Qwen3MoeForCausalLM`: a Qwen3 with experts.

use ferrokern::Stream;

use crate::Result;
use crate::architectures::config::finish;
use crate::architectures::llama::LlamaSettings;
use crate::architectures::llama::config::{self, Defaults};
use crate::architectures::llama::mixture::{Kind, Mixture, SparseLayers};
use crate::architectures::llama::settings::Sliding;
use crate::files::Settings;

const DEFAULTS: Defaults = Defaults {
    layers: 24,
    hidden: 2048,
    heads: 32,
    kv_heads: Some(4),
    head_dim: None,
    expanded: 6144,
    vocabulary: 151_936,
    context: 32_768,
};

pub fn settings(mut file: Settings, stream: &Stream) -> Result<LlamaSettings> {
    let kind = Kind::Softmax { renormalizes: file.or("norm_topk_prob", false)? };
    let layers = SparseLayers {
        period: file.or("decoder_sparse_step", SparseLayers::ALL.period)?,
        dense: file.optional("mlp_only_layers")?.unwrap_or_default(),
        ..SparseLayers::ALL
    };
    let mixture = Mixture::read(&mut file, ["num_experts", "moe_intermediate_size"], [128, 8, 768], kind)?;
    let llama = config::read(&mut file, stream, &DEFAULTS)?.with_mixture(Mixture { layers, ..mixture });
    let (has_bias, has_window) = (file.or("attention_bias", false)?, file.or("use_sliding_window", false)?);
    let settings = LlamaSettings {
        has_qk_norms: true,
        has_qkv_bias: has_bias,
        has_output_bias: has_bias,
        sliding: config::window(&mut file)?.filter(|_| has_window).map(Sliding::everywhere),
        ..llama
    };
    // Qwen3-Coder spells these out.
    file.only("qkv_bias", has_bias)?;
    file.only("use_qk_norm", true)?;
    file.only("shared_expert_intermediate_size", 0)?;
    // Unlike a Qwen3's, its window is in all layers or in none.
    finish(file, &["max_window_layers"]).map(|()| settings)
}
