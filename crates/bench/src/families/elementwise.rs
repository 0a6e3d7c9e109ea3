//! Element-wise ops. The shape is rows x columns.

use ferrokern::{Activation, BiasActivation, Float, Result};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub fn find(case: &Case) -> Found {
    Ok(match (case.op.as_str(), case.option.as_deref()) {
        ("bias_relu", None) => Workload::of_floats(case.dtype, BiasRelu(case.sizes()?)),
        _ => None,
    })
}

struct BiasRelu([usize; 2]);

impl FloatOp for BiasRelu {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let shape @ [_, columns] = self.0;
        let (x, bias) = (tensors.normal(shape)?, tensors.normal([columns])?);
        let mut y = tensors.output::<T, 2>(shape)?;
        Ok(Box::new(move |stream, action| {
            action.apply(stream, BiasActivation::new(&x).bias(&bias).activation(Activation::Relu), &mut y)
        }))
    }
}
