//! The family's settings in a GGUF file, as llama.cpp reads them.

use std::num::NonZeroUsize;

use ferrokern::{RopeFrequencies, Stream, Yarn};
use serde::Deserialize;

use super::mixture::{Kind, Mixture};
use super::settings::{Sliding, SlidingLayers};
use super::variants::gemma3;
use super::{LlamaSettings, config, names};
use crate::architectures::config::{check_epsilon, one_of};
use crate::architectures::rope::Rotary;
use crate::decoder::Dimensions;
use crate::files::Settings;
use crate::gguf::Gguf;
use crate::{Checkpoint, ModelFiles, Result};

/// A Mistral or a Mixtral is stored as a Llama.
const ARCHITECTURES: &[&str] = &["llama", "qwen2", "qwen3", "qwen3moe", "gemma3"];
const EPSILON: &str = "attention.layer_norm_rms_epsilon";
const WINDOW: &str = "attention.sliding_window";
/// Llama 3's scaling, as a divisor for each frequency.
const DIVISORS: &str = "rope_freqs.weight";
/// The file has no scale for attention. Only Gemma 3 27B has one of its own, and only it has this many layers.
const GEMMA_27B_LAYERS: usize = 62;

pub fn architecture(gguf: &Gguf) -> Result<String> {
    let mut general = gguf.settings("general.");
    general.only("type", "model")?;
    one_of(&mut general, "architecture", ARCHITECTURES)
}

/// The model's settings, and its checkpoint.
pub fn open(files: &ModelFiles, gguf: &Gguf, stream: &Stream) -> Result<(LlamaSettings, Checkpoint)> {
    let architecture = architecture(gguf)?;
    gguf.refuse_other_keys(&architecture)?;
    let (mut file, mut checkpoint) = (gguf.settings(&format!("{architecture}.")), Checkpoint::open(files)?);
    let dimensions = dimensions(&mut file, gguf.token_count())?;
    let theta = if architecture == "gemma3" { gemma3::GLOBAL_THETA } else { 10_000.0 };
    let mut rotary = rotary(&mut file, stream, dimensions, theta)?;
    if architecture == "llama" && checkpoint.contains(DIVISORS) {
        let divisors = checkpoint.read_positive(DIVISORS, &[dimensions.head_dim / 2])?;
        let plain = stream.download(&rotary.frequencies)?;
        stream.write(
            &mut rotary.frequencies,
            &Vec::from_iter(plain.iter().zip(divisors).map(|(a, b)| a / b)),
        )?;
    }

    let epsilon = file.required(EPSILON).and_then(|epsilon| check_epsilon(&file, EPSILON, epsilon))?;
    let llama = LlamaSettings {
        names: &names::GGUF,
        tied: !checkpoint.contains(names::GGUF.head),
        has_qkv_bias: architecture == "qwen2" || checkpoint.contains("blk.0.attn_q.bias"),
        has_output_bias: checkpoint.contains("blk.0.attn_output.bias"),
        has_qk_norms: architecture.starts_with("qwen3"),
        // The converter reorders the rows of a Llama's queries and keys to suit this.
        is_interleaved: architecture == "llama",
        ..LlamaSettings::new(dimensions, rotary.frequencies, epsilon).rope_scale(rotary.scale)
    };
    file.accept(WINDOW, &0.into());
    let settings = if architecture == "gemma3" {
        // The converter adds one to each gain. In 16 bits that would round away most of a small one.
        checkpoint.shift("*norm.weight", -1.0);
        gemma(&mut file, stream, llama)?
    } else {
        config::require_no_window(&mut file, WINDOW, dimensions.context).map(|()| llama)?
    };

    let settings = match mixture(&mut file, &architecture, dimensions)? {
        Some(mixture) => {
            checkpoint = checkpoint.renamed(expert_as_module)?;
            settings.with_mixture(mixture)
        }
        None => settings,
    };

    file.only("attention.causal", true)?;
    let unused_experts = ["expert_count", "expert_used_count", "expert_shared_feed_forward_length"];
    for name in unused_experts.into_iter().chain(["attn_logit_softcapping", "final_logit_softcapping"]) {
        file.only(name, 0)?;
    }
    file.finish(&["rope.scaling.finetuned"]).map(|()| (settings, checkpoint))
}

/// Early Mixtrals have a tensor for each expert, such as `blk.0.ffn_up.3.weight`.
fn expert_as_module(name: &str) -> String {
    match name.split('.').collect::<Vec<_>>()[..] {
        ["blk", layer, part @ ("ffn_gate" | "ffn_up" | "ffn_down"), expert, "weight"] => {
            format!("blk.{layer}.mlp.experts.{expert}.{}_proj.weight", part.trim_start_matches("ffn_"))
        }
        _ => name.to_owned(),
    }
}

/// The file does not say whether the weights are renormalised. llama.cpp always does that.
fn mixture(file: &mut Settings, architecture: &str, dimensions: Dimensions) -> Result<Option<Mixture>> {
    let [experts, k, width] = ["expert_count", "expert_used_count", "expert_feed_forward_length"];
    let count = match architecture {
        "qwen3moe" => file.required(experts)?,
        "llama" => match file.or(experts, 0)? {
            0 => return Ok(None),
            count => count,
        },
        _ => return Ok(None),
    };
    let width = match architecture {
        "llama" => ("feed_forward_length", dimensions.expanded),
        _ => (width, file.required(width)?),
    };
    let sizes = [(experts, count), (k, file.required(k)?), width];
    Mixture::new(file, sizes, Kind::Softmax { renormalizes: true }).map(Some)
}

fn dimensions(file: &mut Settings, token_count: Option<usize>) -> Result<Dimensions> {
    let names @ [heads, kv_heads, head_dim] =
        ["attention.head_count", "attention.head_count_kv", "attention.key_length"];
    let (hidden, heads) = (file.required("embedding_length")?, file.required(heads)?);
    let (kv_heads, head_dim) = (file.optional(kv_heads)?, file.optional(head_dim)?);
    let [kv_heads, head_dim] = config::check_heads(file, names, hidden, heads, kv_heads, head_dim)?;
    file.only("attention.value_length", head_dim)?;
    file.only("rope.dimension_count", head_dim)?;
    if let Some(count) = token_count {
        file.or_insert("vocab_size", count);
    }
    Ok(Dimensions {
        layers: file.required("block_count")?,
        expanded: file.required("feed_forward_length")?,
        vocabulary: file.required("vocab_size")?,
        context: file.required("context_length")?,
        hidden,
        heads,
        kv_heads,
        head_dim,
    })
}

fn rotary(file: &mut Settings, stream: &Stream, dimensions: Dimensions, theta: f64) -> Result<Rotary> {
    let plain = RopeFrequencies::new(dimensions.head_dim, file.or("rope.freq_base", theta)?);
    // llama.cpp takes a factor of zero for none.
    let factor = file.optional("rope.scaling.factor")?.filter(|&factor| factor != 0.0).unwrap_or(1.0);
    let original_context = file.or("rope.scaling.original_context_length", dimensions.context)?;
    let frequencies = match file.optional::<String>("rope.scaling.type")?.as_deref() {
        Some("none") => plain,
        Some("linear") | None => plain.linear(factor),
        Some("yarn") => plain.yarn(Yarn::new(factor, original_context)),
        Some(other) => return Err(file.unsupported("rope.scaling.type", other, "none, linear or yarn")),
    };
    Rotary::upload(frequencies, stream, file)
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a period, or a flag for each layer")]
enum Pattern {
    Period(NonZeroUsize),
    Listed(Vec<bool>),
}

fn gemma(file: &mut Settings, stream: &Stream, llama: LlamaSettings) -> Result<LlamaSettings> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let Dimensions { layers, hidden, heads, head_dim, .. } = llama.dimensions;
    let sliding_layers = match file.or(PATTERN, Pattern::Period(gemma3::PERIOD))? {
        Pattern::Period(period) => SlidingLayers::Period(period),
        Pattern::Listed(flags) if flags.len() == layers => SlidingLayers::Listed(flags),
        Pattern::Listed(flags) => {
            return Err(file.unsupported(PATTERN, flags, format!("one for each of the {layers} layers")));
        }
    };
    let local = RopeFrequencies::new(head_dim, file.or("rope.freq_base_swa", gemma3::LOCAL_THETA)?);
    let rotary = Some(Rotary::upload(local, stream, file)?);
    Ok(LlamaSettings {
        sliding: file.optional(WINDOW)?.map(|window| Sliding { window, layers: sliding_layers, rotary }),
        attention_scale: (layers == GEMMA_27B_LAYERS).then(|| (heads as f32 / hidden as f32).sqrt()),
        ..gemma3::layers(llama)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_single_experts_tensor_is_renamed() {
        assert_eq!(
            super::expert_as_module("blk.7.ffn_down.3.weight"),
            "blk.7.mlp.experts.3.down_proj.weight"
        );
        for name in ["blk.7.ffn_down.weight", "blk.7.ffn_down_exps.weight", "blk.7.ffn_gate_inp.weight"] {
            assert_eq!(super::expert_as_module(name), name);
        }
    }
}
