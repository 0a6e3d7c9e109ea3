//! Matrix products. The shape is M x N x K.

use ferrokern::{Activation, Float, Linear, Result};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub fn find(case: &Case) -> Found {
    let bias_gelu = match (case.op.as_str(), case.option.as_deref()) {
        ("linear", None) => false,
        ("linear", Some("bias_gelu")) => true,
        _ => return Ok(None),
    };
    Ok(Workload::of_floats(case.dtype, LinearCase { sizes: case.sizes()?, bias_gelu }))
}

struct LinearCase {
    sizes: [usize; 3],
    bias_gelu: bool,
}

impl FloatOp for LinearCase {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let [m, n, k] = self.sizes;
        let (x, weight) = (tensors.normal([m, k])?, tensors.normal([n, k])?);
        let bias = self.bias_gelu.then(|| tensors.normal([n])).transpose()?;
        let mut y = tensors.output::<T, 2>([m, n])?;
        Ok(Box::new(move |stream, action| {
            let plain = Linear::new(&x, &weight);
            let op = bias.as_ref().map_or(plain, |bias| plain.bias(bias).activation(Activation::GeluTanh));
            action.apply(stream, op, &mut y)
        }))
    }

    fn operations(&self) -> Option<f64> {
        let [m, n, k] = self.sizes.map(|size| size as f64);
        Some(2.0 * m * n * k)
    }
}
