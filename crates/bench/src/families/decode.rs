//! Decoding one query a sequence from shuffled pages. The shape is batch x heads x kv_heads x length x head_dim.

use ferrokern::{Attention, Float, Result};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub const PAGE_TOKENS: usize = 16;

pub fn find(case: &Case) -> Found {
    if case.op != "decode" || case.option.is_some() {
        return Ok(None);
    }
    Ok(Workload::of_floats(case.dtype, DecodeCase(case.sizes()?)))
}

struct DecodeCase([usize; 5]);

impl FloatOp for DecodeCase {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let [batch, heads, kv_heads, length, dim] = self.0;
        let pages = length.div_ceil(PAGE_TOKENS);
        let (queries, pool) =
            ([batch, 1, heads, dim], [batch.saturating_mul(pages), PAGE_TOKENS, kv_heads, dim]);
        let (q, k, v) = (tensors.normal(queries)?, tensors.normal(pool)?, tensors.normal(pool)?);
        let (table, lengths) = (tensors.shuffled_ids([batch, pages])?, tensors.lengths(batch, length)?);
        let mut output = tensors.output::<T, 4>(queries)?;
        Ok(Box::new(move |stream, action| {
            action.apply(stream, Attention::new(&q, &k, &v).paged(&table, &lengths), &mut output)
        }))
    }
}
