//! What the family's config.json files have in common.

use std::num::NonZeroUsize;

use ferrokern::Stream;

use super::LlamaSettings;
use super::settings::{Sliding, SlidingLayers};
use crate::Result;
use crate::architectures::config;
use crate::architectures::rope::{self, Rotary};
use crate::decoder::Dimensions;
use crate::files::Settings;

/// The default in every class of transformers that has a window.
const WINDOW: Option<NonZeroUsize> = NonZeroUsize::new(4096);

/// The sizes that a class of transformers gives a config.json which lacks them.
pub struct Defaults {
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    /// Without a number, each head has its own.
    pub kv_heads: Option<usize>,
    /// Without a number, the heads split the hidden size.
    pub head_dim: Option<usize>,
    pub expanded: usize,
    pub vocabulary: usize,
    pub context: usize,
}

/// The settings of a model with SwiGLU and one kind of rotary embeddings, which is all that Llama itself is.
pub fn read(file: &mut Settings, stream: &Stream, defaults: &Defaults) -> Result<LlamaSettings> {
    let dimensions = dimensions(file, defaults)?;
    file.only("hidden_act", "silu")?;
    let rotary = rope::load(file, stream, dimensions)?;
    Ok(LlamaSettings { tied: file.or("tie_word_embeddings", false)?, ..settings(file, dimensions, rotary)? })
}

/// Reads the settings that every variant names alike.
pub fn settings(file: &mut Settings, dimensions: Dimensions, rotary: Rotary) -> Result<LlamaSettings> {
    file.only("is_causal", true)?;
    let epsilon = config::epsilon(file, "rms_norm_eps", 1e-6)?;
    Ok(LlamaSettings::new(dimensions, rotary.frequencies, epsilon).rope_scale(rotary.scale))
}

pub fn dimensions(file: &mut Settings, defaults: &Defaults) -> Result<Dimensions> {
    let names @ [heads, kv_heads, head_dim] = ["num_attention_heads", "num_key_value_heads", "head_dim"];
    let (hidden, heads) = (file.or("hidden_size", defaults.hidden)?, file.or(heads, defaults.heads)?);
    let (kv_heads, head_dim) = (file.or(kv_heads, defaults.kv_heads)?, file.or(head_dim, defaults.head_dim)?);
    let [kv_heads, head_dim] = check_heads(file, names, hidden, heads, kv_heads, head_dim)?;
    Ok(Dimensions {
        layers: file.or("num_hidden_layers", defaults.layers)?,
        expanded: file.or("intermediate_size", defaults.expanded)?,
        vocabulary: file.or("vocab_size", defaults.vocabulary)?,
        context: file.or("max_position_embeddings", defaults.context)?,
        hidden,
        heads,
        kv_heads,
        head_dim,
    })
}

/// The KV heads and the head dim, as they are set or follow from the others. `names` are those of the last three.
pub fn check_heads(
    file: &Settings,
    names: [&str; 3],
    hidden: usize,
    heads: usize,
    kv_heads: Option<usize>,
    head_dim: Option<usize>,
) -> Result<[usize; 2]> {
    let [heads_name, kv_heads_name, head_dim_name] = names;
    let head_dim = match head_dim {
        Some(dim) if config::is_head_dim(dim) => dim,
        Some(dim) => return Err(file.unsupported(head_dim_name, dim, "a multiple of 8, up to 256")),
        None => config::head_dim(file, heads_name, hidden, heads)?,
    };
    let kv_heads = kv_heads.unwrap_or(heads);
    if kv_heads == 0 || !heads.is_multiple_of(kv_heads) {
        return Err(file.unsupported(kv_heads_name, kv_heads, format!("a divisor of {heads}")));
    }
    Ok([kv_heads, head_dim])
}

pub fn window(file: &mut Settings) -> Result<Option<NonZeroUsize>> {
    file.or("sliding_window", WINDOW)
}

/// Gives `window` to those of the model's `layers` that `layer_types` names, or without that list to the `usual` ones.
pub fn sliding(
    file: &mut Settings,
    layers: usize,
    window: Option<NonZeroUsize>,
    usual: SlidingLayers,
) -> Result<Option<Sliding>> {
    let Some(kinds) = file.optional::<Vec<String>>("layer_types")? else {
        return Ok(window.map(|window| Sliding { window, layers: usual, rotary: None }));
    };
    let is_sliding = |kind: &String| match (kind.as_str(), window) {
        ("full_attention", _) => Ok(false),
        ("sliding_attention", Some(_)) => Ok(true),
        (other, None) => {
            Err(file.unsupported("layer_types", other, r#""full_attention", as there is no window"#))
        }
        (other, _) => {
            Err(file.unsupported("layer_types", other, r#""full_attention" or "sliding_attention""#))
        }
    };
    let listed = kinds.iter().map(is_sliding).collect::<Result<_>>()?;
    if kinds.len() != layers {
        return Err(file.unsupported("layer_types", kinds, format!("one for each of the {layers} layers")));
    }
    Ok(window.map(|window| Sliding { window, layers: SlidingLayers::Listed(listed), rotary: None }))
}

/// Requires that the window `name`, if it is set, hides no token.
pub fn require_no_window(file: &mut Settings, name: &str, context: usize) -> Result<()> {
    match file.optional::<usize>(name)?.filter(|&window| window < context) {
        Some(window) => {
            Err(file.unsupported(name, window, format!("none, or the whole context of {context}")))
        }
        None => Ok(()),
    }
}
