//! Element-wise ops. The shape is rows x columns, of the output.

use ferrokern::{Activation, BiasActivation, Float, GatedActivation, Result};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub fn find(case: &Case) -> Found {
    Ok(match (case.op.as_str(), case.option.as_deref()) {
        ("bias_relu", None) => Workload::of_floats(case.dtype, BiasRelu(case.sizes()?)),
        ("swiglu", None) => Workload::of_floats(case.dtype, SwiGlu(case.sizes()?)),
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

struct SwiGlu([usize; 2]);

impl FloatOp for SwiGlu {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let shape @ [rows, columns] = self.0;
        let x = tensors.normal::<T, 2>([rows, columns.saturating_mul(2)])?;
        let mut y = tensors.output(shape)?;
        Ok(Box::new(move |stream, action| {
            let (gate, up) = (x.view().slice(1, ..columns)?, x.view().slice(1, columns..)?);
            action.apply(stream, GatedActivation::new(Activation::Silu, gate, up), &mut y)
        }))
    }
}
