//! `Gemma3ForCausalLM`, alone or as the text model of a `Gemma3ForConditionalGeneration`.

use std::num::NonZeroUsize;

use ferrokern::{Activation, Stream};
use serde_json::Value;

use crate::architectures::config::{activation, finish};
use crate::architectures::llama::config::{self, Defaults};
use crate::architectures::llama::settings::{Sliding, SlidingLayers};
use crate::architectures::llama::{LlamaSettings, names};
use crate::architectures::rope::{self, Rotary};
use crate::decoder::Dimensions;
use crate::files::Settings;
use crate::{Checkpoint, Result};

const DEFAULTS: Defaults = Defaults {
    layers: 26,
    hidden: 2304,
    heads: 8,
    kv_heads: Some(4),
    head_dim: Some(256),
    expanded: 9216,
    vocabulary: 262_208,
    context: 131_072,
};
pub const PERIOD: NonZeroUsize = NonZeroUsize::new(6).unwrap();
pub const GLOBAL_THETA: f64 = 1e6;
pub const LOCAL_THETA: f64 = 1e4;

/// What sets its layers apart from those of `llama`, in any file.
pub fn layers(llama: LlamaSettings) -> LlamaSettings {
    LlamaSettings {
        token_scale: Some((llama.dimensions.hidden as f32).sqrt()),
        activation: Activation::GeluTanh,
        one_plus_weight: true,
        has_qk_norms: true,
        has_post_norms: true,
        ..llama
    }
}

pub fn settings(mut file: Settings, stream: &Stream) -> Result<LlamaSettings> {
    let dimensions = config::dimensions(&mut file, &DEFAULTS)?;
    let [global, local] = rotaries(&mut file, stream, dimensions)?;
    let usual = SlidingLayers::Period(file.or("sliding_window_pattern", PERIOD)?);
    let window = config::window(&mut file)?;
    let Some(sliding) = config::sliding(&mut file, dimensions.layers, window, usual)? else {
        return Err(file.unsupported("sliding_window", Value::Null, "a number of tokens"));
    };
    file.only("use_bidirectional_attention", false)?;
    file.only("attn_logit_softcapping", Value::Null)?;
    file.only("final_logit_softcapping", Value::Null)?;

    let scalar: f64 = file.or("query_pre_attn_scalar", 256.0)?;
    if !(1e-30..=1e30).contains(&scalar) {
        return Err(file.unsupported("query_pre_attn_scalar", scalar, "a positive number"));
    }
    let has_bias = file.or("attention_bias", false)?;
    let settings = LlamaSettings {
        names: &names::POST_NORMS,
        tied: file.or("tie_word_embeddings", true)?,
        activation: activation(&mut file, "hidden_activation", Activation::GeluTanh)?,
        has_qkv_bias: has_bias,
        has_output_bias: has_bias,
        attention_scale: Some(scalar.sqrt().recip() as f32),
        sliding: Some(Sliding { rotary: Some(local), ..sliding }),
        ..layers(config::settings(&mut file, dimensions, global)?)
    };
    finish(file, &[]).map(|()| settings)
}

/// Those of the layers without the window, and with it.
fn rotaries(file: &mut Settings, stream: &Stream, dimensions: Dimensions) -> Result<[Rotary; 2]> {
    let mut by_kind = file.section("rope_parameters")?;
    let (mut global, local) = (by_kind.section("full_attention")?, by_kind.section("sliding_attention")?);
    by_kind.finish(&[])?;
    // Before version 5, transformers wrote this and the two bases. It lays it over a `rope_type` of `default`.
    global.or_insert("rope_type", "default");
    global.overlay(file.section("rope_scaling")?);
    let mut load = |rope, name, theta| rope::parse(rope, file.or(name, theta)?, None, stream, dimensions);
    Ok([load(global, "rope_theta", GLOBAL_THETA)?, load(local, "rope_local_base_freq", LOCAL_THETA)?])
}

/// Those of the text model in the config.json of a multimodal one.
pub fn text_settings(mut file: Settings, stream: &Stream) -> Result<LlamaSettings> {
    let mut text = file.section("text_config")?;
    text.only("model_type", "gemma3_text")?;
    // The head belongs to the outer model.
    let tied = file.or("tie_word_embeddings", Some(true))? == Some(true);
    finish(file, &["vision_config", "mm_tokens_per_image", "*_token_index"])?;
    Ok(LlamaSettings { tied, ..settings(text, stream)? })
}

/// The text model of a multimodal `checkpoint`. The versions of transformers nest it in different ways.
pub fn text_model(checkpoint: Checkpoint) -> Result<Checkpoint> {
    let rename = |stored: &str| {
        let name = stored.strip_prefix("model.").unwrap_or(stored);
        super::with_prefix(name.strip_prefix("language_model.").unwrap_or(name))
    };
    Ok(checkpoint.renamed(rename)?.without(&["model.vision_tower.*", "model.multi_modal_projector.*"]))
}
