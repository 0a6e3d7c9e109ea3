//! Matrix products. The shape is M x N x K, after the batch if there is one.

use ferrokern::{Activation, Float, Linear, MatMul, Result};

use super::Found;
use crate::case::{Case, Dtype};
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub fn find(case: &Case) -> Found {
    let form = match (case.op.as_str(), case.option.as_deref()) {
        ("linear", None) => Form::Linear,
        ("linear", Some("bias_gelu")) => Form::BiasGelu,
        ("linear", Some("swiglu")) => Form::Swiglu,
        ("linear", Some("tf32")) if case.dtype == Dtype::F32 => Form::Tf32,
        ("matmul", None) => Form::MatMul { batches: 1 },
        ("batched_matmul", None) => {
            let [batches, m, n, k] = case.sizes()?;
            return Ok(Workload::of_floats(
                case.dtype,
                Product { sizes: [m, n, k], form: Form::MatMul { batches } },
            ));
        }
        _ => return Ok(None),
    };
    Ok(Workload::of_floats(case.dtype, Product { sizes: case.sizes()?, form }))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Linear,
    BiasGelu,
    Swiglu,
    Tf32,
    MatMul { batches: usize },
}

struct Product {
    sizes: [usize; 3],
    form: Form,
}

impl Product {
    fn weight_rows(&self) -> usize {
        self.sizes[1].saturating_mul(if self.form == Form::Swiglu { 2 } else { 1 })
    }
}

impl FloatOp for Product {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let ([m, n, k], form) = (self.sizes, self.form);
        if let Form::MatMul { batches } = form {
            let (a, b) = (tensors.normal([batches, m, k])?, tensors.normal([batches, k, n])?);
            let mut c = tensors.output::<T, 3>([batches, m, n])?;
            return Ok(Box::new(move |stream, action| action.apply(stream, MatMul::new(&a, &b), &mut c)));
        }
        if form == Form::Tf32 {
            let (x, weight, mut y) =
                (tensors.normal([m, k])?, tensors.normal([n, k])?, tensors.output([m, n])?);
            return Ok(Box::new(move |stream, action| {
                action.apply(stream, Linear::new(&x, &weight).tf32(), &mut y)
            }));
        }
        let (x, weight) = (tensors.normal([m, k])?, tensors.normal([self.weight_rows(), k])?);
        let bias = (form == Form::BiasGelu).then(|| tensors.normal([n])).transpose()?;
        let mut y = tensors.output::<T, 2>([m, n])?;
        Ok(Box::new(move |stream, action| {
            let plain = Linear::new(&x, &weight);
            let op = match &bias {
                Some(bias) => plain.bias(bias).activation(Activation::GeluTanh),
                None if form == Form::Swiglu => plain.activation(Activation::Silu).gated(),
                None => plain,
            };
            action.apply(stream, op, &mut y)
        }))
    }

    fn operations(&self) -> Option<f64> {
        let batches = if let Form::MatMul { batches } = self.form { batches } else { 1 };
        Some(
            [2, batches, self.sizes[0], self.weight_rows(), self.sizes[2]]
                .iter()
                .map(|&size| size as f64)
                .product(),
        )
    }
}
