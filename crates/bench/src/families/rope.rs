//! RoPE with the append to shuffled slots of a cache. The shape is tokens x heads x kv_heads x head_dim.

use ferrokern::{Float, Result, Rope, RopeFrequencies};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub fn find(case: &Case) -> Found {
    if case.op != "rope_append" || case.option.is_some() {
        return Ok(None);
    }
    Ok(Workload::of_floats(case.dtype, RopeAppend(case.sizes()?)))
}

struct RopeAppend([usize; 4]);

impl FloatOp for RopeAppend {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let [tokens, heads, kv_heads, dim] = self.0;
        let qkv = tensors.normal::<T, 3>([tokens, heads.saturating_add(kv_heads.saturating_mul(2)), dim])?;
        let (mut query, cache) = (tensors.output([tokens, heads, dim])?, [1, tokens, kv_heads, dim]);
        let (mut keys, mut values) = (tensors.output(cache)?, tensors.output(cache)?);
        let frequencies = RopeFrequencies::new(dim, 500_000.0).upload(tensors.stream())?;
        let slots = tensors.shuffled_ids([1, tokens])?;
        Ok(Box::new(move |stream, action| {
            let part = |start: usize, len: usize| qkv.view().slice(1, start..start + len);
            let (q, k, v) = (part(0, heads)?, part(heads, kv_heads)?, part(heads + kv_heads, kv_heads)?);
            let slots = slots.view().reshape([tokens])?;
            let op = Rope::new(q, &frequencies, slots).append(k, v, slots, &mut keys, &mut values);
            action.apply(stream, op, &mut query)
        }))
    }
}
