//! Normalisations. The shape is rows x columns.

use ferrokern::{Float, LayerNorm, Result};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub fn find(case: &Case) -> Found {
    Ok(match (case.op.as_str(), case.option.as_deref()) {
        ("layer_norm", None) => Workload::of_floats(case.dtype, LayerNormCase(case.sizes()?)),
        _ => None,
    })
}

struct LayerNormCase([usize; 2]);

impl FloatOp for LayerNormCase {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let shape @ [_, columns] = self.0;
        let (x, weight, bias) =
            (tensors.normal(shape)?, tensors.normal([columns])?, tensors.normal([columns])?);
        let mut y = tensors.output::<T, 2>(shape)?;
        Ok(Box::new(move |stream, action| {
            action.apply(stream, LayerNorm::new(&x, &weight).bias(&bias), &mut y)
        }))
    }
}
