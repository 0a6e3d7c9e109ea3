//! Attention. The shape is batch x heads x kv_heads x length x head_dim.

use ferrokern::{Attention, Float, Result};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub fn find(case: &Case) -> Found {
    let causal = match (case.op.as_str(), case.option.as_deref()) {
        ("attention", None) => false,
        ("attention", Some("causal")) => true,
        _ => return Ok(None),
    };
    Ok(Workload::of_floats(case.dtype, AttentionCase { sizes: case.sizes()?, causal }))
}

struct AttentionCase {
    sizes: [usize; 5],
    causal: bool,
}

impl FloatOp for AttentionCase {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let Self { sizes: [batch, heads, kv_heads, length, dim], causal } = *self;
        let (queries, keys) = ([batch, length, heads, dim], [batch, length, kv_heads, dim]);
        let (q, k, v) = (tensors.normal(queries)?, tensors.normal(keys)?, tensors.normal(keys)?);
        let mut output = tensors.output::<T, 4>(queries)?;
        Ok(Box::new(move |stream, action| {
            let op = Attention::new(&q, &k, &v);
            action.apply(stream, if causal { op.causal() } else { op }, &mut output)
        }))
    }

    /// The two products. By convention, a causal mask halves them.
    fn operations(&self) -> Option<f64> {
        let [batch, heads, _, length, dim] = self.sizes.map(|size| size as f64);
        Some(4.0 * batch * heads * length * length * dim * if self.causal { 0.5 } else { 1.0 })
    }
}
