//! `DeepseekV3ForCausalLM`: latent attention, and after a few dense layers, experts in groups beside a shared one.

use std::num::NonZeroUsize;

use ferrokern::Stream;

use crate::architectures::config::finish;
use crate::architectures::llama::mixture::{Kind, Mixture, SparseLayers};
use crate::architectures::llama::{LlamaSettings, config};
use crate::architectures::rope;
use crate::decoder::{Dimensions, Latent};
use crate::files::Settings;
use crate::{Checkpoint, Result};

/// The limits of attention over a latent cache.
const MOST_LATENT: usize = 512;
const MOST_ROTARY: usize = 64;

/// They are for training, for other programs' parallelism, or for the layer that drafts tokens.
const HARMLESS: &[&str] =
    &["aux_loss_alpha", "ep_size", "num_mtp_layers", "num_nextn_predict_layers", "pretraining_tp", "seq_aux"];

pub fn settings(mut file: Settings, stream: &Stream) -> Result<LlamaSettings> {
    let (latent, mixture) = (latent(&mut file)?, mixture(&mut file)?);
    let dimensions = Dimensions {
        layers: file.or("num_hidden_layers", 61)?,
        hidden: file.or("hidden_size", 7168)?,
        heads: file.or("num_attention_heads", NonZeroUsize::new(128).unwrap())?.get(),
        kv_heads: 1,
        head_dim: latent.width + latent.rotary_dim,
        expanded: file.or("intermediate_size", 18_432)?,
        vocabulary: file.or("vocab_size", 129_280)?,
        context: file.or("max_position_embeddings", 4096)?,
    };
    file.only("num_key_value_heads", dimensions.heads)?;
    file.only("attention_bias", false)?;
    file.only("hidden_act", "silu")?;
    let rotary = rope::load(&mut file, stream, Dimensions { head_dim: latent.rotary_dim, ..dimensions })?;
    let settings = LlamaSettings {
        attention_scale: Some(rotary.score_factor / (latent.query_width(1) as f32).sqrt()),
        is_interleaved: file.or("rope_interleave", Some(true))? == Some(true),
        tied: file.or("tie_word_embeddings", false)?,
        latent: Some(latent),
        ..config::settings(&mut file, dimensions, rotary)?.with_mixture(mixture)
    };
    finish(file, HARMLESS).map(|()| settings)
}

fn latent(file: &mut Settings) -> Result<Latent> {
    let mut dim = |name: &str, default: usize, most: usize| match file.or(name, default)? {
        dim if (8..=most).contains(&dim) && dim.is_multiple_of(8) => Ok(dim),
        other => Err(file.unsupported(name, other, format!("a multiple of 8, up to {most}"))),
    };
    let latent = Latent {
        width: dim("kv_lora_rank", 512, MOST_LATENT)?,
        rotary_dim: dim("qk_rope_head_dim", 64, MOST_ROTARY)?,
        plain_dim: file.or("qk_nope_head_dim", 128)?,
        value_dim: file.or("v_head_dim", 128)?,
        query_rank: file.or("q_lora_rank", Some(1536))?,
    };
    // Transformers derives these two, and saves them.
    file.only("head_dim", latent.rotary_dim)?;
    file.only("qk_head_dim", latent.query_width(1)).map(|()| latent)
}

fn mixture(file: &mut Settings) -> Result<Mixture> {
    file.only("scoring_func", "sigmoid")?;
    file.only("topk_method", "noaux_tc")?;
    file.only("moe_layer_freq", 1)?;
    let kind = Kind::DeepSeek {
        groups: file.or("n_group", 8)?,
        kept: file.or("topk_group", 4)?,
        renormalizes: file.or("norm_topk_prob", Some(true))? == Some(true),
        scale: file.or("routed_scaling_factor", 2.5)?,
    };
    let mixture = Mixture::read(file, ["n_routed_experts", "moe_intermediate_size"], [256, 8, 2048], kind)?;
    Ok(Mixture {
        shared: mixture.width.saturating_mul(file.or("n_shared_experts", 1)?),
        layers: SparseLayers { first: file.or("first_k_dense_replace", 3)?, ..SparseLayers::ALL },
        ..mixture
    })
}

/// Published checkpoints have one more layer, which drafts tokens, and which transformers leaves out too.
pub fn without_draft_layer(checkpoint: Checkpoint, settings: &LlamaSettings) -> Checkpoint {
    let layer = format!("{}.{}", settings.names.layers, settings.dimensions.layers);
    if checkpoint.contains(&format!("{layer}.eh_proj.weight")) {
        checkpoint.without(&[&format!("{layer}.*")])
    } else {
        checkpoint
    }
}
