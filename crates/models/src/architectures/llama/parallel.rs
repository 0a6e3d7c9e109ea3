//! How the family is split over ranks, as in Megatron-LM.
//!
//! A block's first product is cut by its outputs and its last by its inputs, so each rank gets a part of the block's
//! sum, and one all-reduce completes it. Every rank holds the tables and the norms whole.
//!
//! Experts are not cut: each rank holds an equal share of them, and its part of the sum is what those add.

use std::ops::Range;

use super::LlamaSettings;
use super::names::{LATENT_KEYS, LATENT_QUERIES, SHARED_EXPERT};
use crate::checkpoint::{Axis, Cut};
use crate::decoder::{Dimensions, Latent, Shard};
use crate::{Checkpoint, Result};

/// Makes the settings and the checkpoint of a whole model those of the smaller one that `shard` runs.
pub fn split(
    shard: Shard,
    mut settings: LlamaSettings,
    mut checkpoint: Checkpoint,
) -> Result<(LlamaSettings, Checkpoint)> {
    let (whole, names) = (settings.dimensions, settings.names);
    let (heads, kv_heads) = (shard.share(whole.heads, "attention heads")?, shard.kv_heads(whole)?);
    let expanded = shard.share(whole.expanded, "feed-forward columns")?;
    let dimensions =
        Dimensions { heads: heads.len(), kv_heads: kv_heads.len(), expanded: expanded.len(), ..whole };

    let pattern = |module: &str, tensor: &str| format!("{}.*.{module}.{tensor}", names.layers);
    let mut cut = |module, axis, part: &Range<usize>, count: usize, width: usize| {
        let [start, end, len] = [part.start, part.end, count].map(|it| it.saturating_mul(width));
        let cut = Cut { axis, part: start..end, len, ranks: shard.ranks };
        checkpoint.cut(pattern(module, "weight"), cut.clone());
        if axis == Axis::Rows {
            checkpoint.cut(pattern(module, "bias"), cut);
        }
    };
    let [q, k, v] = names.qkv;
    if let Some(latent @ Latent { plain_dim, value_dim, .. }) = settings.latent {
        cut(
            latent.query_rank.map_or(q, |_| LATENT_QUERIES[2]),
            Axis::Rows,
            &heads,
            whole.heads,
            latent.query_width(1),
        );
        cut(LATENT_KEYS[2], Axis::Rows, &heads, whole.heads, plain_dim.saturating_add(value_dim));
    } else {
        cut(q, Axis::Rows, &heads, whole.heads, whole.head_dim);
        cut(k, Axis::Rows, &kv_heads, whole.kv_heads, whole.head_dim);
        cut(v, Axis::Rows, &kv_heads, whole.kv_heads, whole.head_dim);
    }
    let value_dim = settings.latent.map_or(whole.head_dim, |latent| latent.value_dim);
    cut(names.attention_output, Axis::Columns, &heads, whole.heads, value_dim);
    let mut cut_block = |[gate, up, down]: [_; 3], part: &Range<usize>, width: usize| {
        for (module, axis) in [(gate, Axis::Rows), (up, Axis::Rows), (down, Axis::Columns)] {
            cut(module, axis, part, width, 1);
        }
    };
    cut_block([names.gate, names.up, names.down], &expanded, whole.expanded);
    if let Some(mixture) = &mut settings.mixture {
        let shared = shard.share(mixture.shared, "columns of the shared expert")?;
        cut_block(SHARED_EXPERT, &shared, mixture.shared);
        (mixture.local, mixture.shared) = (shard.share(mixture.experts, "experts")?, shared.len());
        checkpoint.drop_where(|name| mixture.is_remote(name));
    }

    // The sum must get a bias only once.
    let has_output_bias = settings.has_output_bias && shard.rank == 0;
    if has_output_bias != settings.has_output_bias {
        checkpoint = checkpoint.without(&[&pattern(names.attention_output, "bias")]);
    }
    Ok((LlamaSettings { dimensions, has_output_bias, shard, ..settings }, checkpoint))
}
