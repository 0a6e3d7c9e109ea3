//! What every architecture's config.json has in common.

use ferrokern::Activation;
use serde_json::Value;

use crate::checkpoint::Scheme;
use crate::files::Settings;
use crate::{ModelFiles, Result, generate};

/// Settings that change no hidden state or logit at inference.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    // Where the model came from, and how other programs load it.
    "_*", "*_version", "architectures", "auto_map", "custom_pipelines", "dtype", "model_name", "name_or_path",
    "torch_dtype", "transformers.js_config", "unsloth_fixed",
    // Training.
    "*_dropout", "*_dropout_prob", "*_pdrop", "finetuning_task", "gradient_checkpointing", "initializer_range",
    // How transformers computes, and what else it returns.
    "attn_implementation", "chunk_size_feed_forward", "output_attentions", "output_hidden_states", "output_past",
    "return_dict", "tf_legacy_loss", "torchscript", "use_bfloat16", "use_cache",
    // Heads and pipelines for other tasks.
    "id2label", "label2id", "num_labels", "prefix", "problem_type", "task_specific_params", "tie_encoder_decoder",
    // The tokenizer and the generator read these, if they need them.
    "*_token_id", "eos_token_ids", "tokenizer_class",
];

/// The `model_type` of config.json, which must be one of `expected`.
pub(crate) fn model_type(files: &ModelFiles, expected: &[&str]) -> Result<String> {
    one_of(&mut files.settings("config.json")?, "model_type", expected)
}

/// The settings of config.json that are particular to this `model_type`, which runs only from floats.
pub(super) fn open(files: &ModelFiles, model_type: &str) -> Result<Settings> {
    let mut config = open_quantized(files, model_type)?;
    let has_only_floats = Scheme::read(&mut config).is_ok_and(|schemes| schemes.is_empty());
    if has_only_floats {
        return Ok(config);
    }
    let found: Value = files.settings("config.json")?.required("quantization_config")?;
    let expected =
        format!("none: a quantized {model_type} is not read, so use the model that it was made from");
    Err(config.unsupported("quantization_config", found, expected))
}

/// The same with its `quantization_config`.
pub(super) fn open_quantized(files: &ModelFiles, model_type: &str) -> Result<Settings> {
    let mut config = files.settings("config.json")?;
    // It comes first, so that another architecture is reported as that, and not by its settings.
    one_of(&mut config, "model_type", &[model_type])?;
    config.only("add_cross_attention", false)?;
    config.only("is_encoder_decoder", false)?;
    config.only("pruned_heads", serde_json::Map::new())?;
    Ok(config)
}

/// Refuses the unread settings, except the `harmless` ones of this architecture and those of any.
pub(super) fn finish(config: Settings, harmless: &[&str]) -> Result<()> {
    // Old versions of transformers saved the settings for generation here.
    let generation: Vec<_> = generate::setting_names().collect();
    config.finish(&[harmless, HARMLESS, &generation].concat())
}

/// The setting `name`, which must be one of `expected`.
pub(crate) fn one_of(config: &mut Settings, name: &str, expected: &[&str]) -> Result<String> {
    let found: String = config.required(name)?;
    if expected.contains(&found.as_str()) {
        return Ok(found);
    }
    let expected: Vec<_> = expected.iter().map(|value| format!("{value:?}")).collect();
    Err(config.unsupported(name, found, expected.join(" or ")))
}

/// The activation of a feed-forward block other than SwiGLU.
pub(super) fn activation(config: &mut Settings, name: &str, default: Activation) -> Result<Activation> {
    match config.optional::<String>(name)?.as_deref() {
        None => Ok(default),
        Some("gelu") => Ok(Activation::Gelu),
        Some("gelu_new" | "gelu_pytorch_tanh") => Ok(Activation::GeluTanh),
        Some("relu") => Ok(Activation::Relu),
        Some(other) => Err(config.unsupported(name, other, "gelu, gelu_new or relu")),
    }
}

pub(super) fn epsilon(config: &mut Settings, name: &str, default: f64) -> Result<f32> {
    config.or(name, default).and_then(|epsilon| check_epsilon(config, name, epsilon))
}

pub(super) fn check_epsilon(config: &Settings, name: &str, epsilon: f64) -> Result<f32> {
    if (0.0..f32::INFINITY).contains(&(epsilon as f32)) {
        return Ok(epsilon as f32);
    }
    Err(config.unsupported(name, epsilon, "a finite number that is not negative"))
}

/// The head dim that follows from the setting `name`, which splits `hidden` into `heads`.
pub(super) fn head_dim(config: &Settings, name: &str, hidden: usize, heads: usize) -> Result<usize> {
    hidden.checked_div(heads).filter(|&dim| dim * heads == hidden && is_head_dim(dim)).ok_or_else(|| {
        let expected =
            format!("a number that splits the hidden size of {hidden} into multiples of 8, up to 256");
        config.unsupported(name, heads, expected)
    })
}

/// Whether attention takes heads of this size.
pub(super) fn is_head_dim(dim: usize) -> bool {
    (8..=256).contains(&dim) && dim.is_multiple_of(8)
}
