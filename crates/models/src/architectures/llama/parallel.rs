//! How the family is split over ranks, as in Megatron-LM.
//!
//! A block's first product is cut by its outputs and its last by its inputs, so each rank gets a part of the block's
//! sum, and one all-reduce completes it. Every rank holds the tables and the norms whole.

use std::ops::Range;

use super::LlamaSettings;
use crate::checkpoint::{Axis, Cut};
use crate::decoder::{Dimensions, Shard};
use crate::{Checkpoint, Result};

/// Makes the settings and the checkpoint of a whole model those of the smaller one that `shard` runs.
pub fn split(
    shard: Shard,
    settings: LlamaSettings,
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
    cut(q, Axis::Rows, &heads, whole.heads, whole.head_dim);
    cut(k, Axis::Rows, &kv_heads, whole.kv_heads, whole.head_dim);
    cut(v, Axis::Rows, &kv_heads, whole.kv_heads, whole.head_dim);
    cut(names.attention_output, Axis::Columns, &heads, whole.heads, whole.head_dim);
    cut(names.gate, Axis::Rows, &expanded, whole.expanded, 1);
    cut(names.up, Axis::Rows, &expanded, whole.expanded, 1);
    cut(names.down, Axis::Columns, &expanded, whole.expanded, 1);

    // The sum must get a bias only once.
    let has_output_bias = settings.has_output_bias && shard.rank == 0;
    if has_output_bias != settings.has_output_bias {
        checkpoint = checkpoint.without(&[&pattern(names.attention_output, "bias")]);
    }
    Ok((LlamaSettings { dimensions, has_output_bias, shard, ..settings }, checkpoint))
}
