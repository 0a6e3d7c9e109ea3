//! The norms and softmax. The shape is rows x columns.

use ferrokern::{Float, LayerNorm, Result, RmsNorm, Softmax};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub fn find(case: &Case) -> Found {
    let op = match (case.op.as_str(), case.option.as_deref()) {
        ("layer_norm", None) => RowOp::LayerNorm,
        ("rms_norm", None) => RowOp::RmsNorm,
        ("add_rms_norm", None) => RowOp::AddRmsNorm,
        ("softmax", None) => RowOp::Softmax,
        ("softmax", Some("mask")) => RowOp::MaskedSoftmax,
        _ => return Ok(None),
    };
    Ok(Workload::of_floats(case.dtype, RowCase(op, case.sizes()?)))
}

#[derive(Clone, Copy)]
enum RowOp {
    LayerNorm,
    RmsNorm,
    /// Writes the sum too.
    AddRmsNorm,
    Softmax,
    /// With one mask for all the rows.
    MaskedSoftmax,
}

struct RowCase(RowOp, [usize; 2]);

impl FloatOp for RowCase {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let Self(op, shape @ [_, columns]) = *self;
        let (x, mut y) = (tensors.normal(shape)?, tensors.output::<T, 2>(shape)?);
        Ok(match op {
            RowOp::LayerNorm => {
                let (weight, bias) = (tensors.normal([columns])?, tensors.normal([columns])?);
                Box::new(move |stream, action| {
                    action.apply(stream, LayerNorm::new(&x, &weight).bias(&bias), &mut y)
                })
            }
            RowOp::RmsNorm => {
                let weight = tensors.normal([columns])?;
                Box::new(move |stream, action| action.apply(stream, RmsNorm::new(&x, &weight), &mut y))
            }
            RowOp::AddRmsNorm => {
                let (weight, residual) = (tensors.normal([columns])?, tensors.normal(shape)?);
                let mut sum = tensors.output(shape)?;
                Box::new(move |stream, action| {
                    action.apply(stream, RmsNorm::new(&x, &weight).residual(&residual).sum(&mut sum), &mut y)
                })
            }
            RowOp::Softmax => Box::new(move |stream, action| action.apply(stream, Softmax::new(&x), &mut y)),
            RowOp::MaskedSoftmax => {
                let mask = tensors.normal([columns])?;
                Box::new(move |stream, action| {
                    action.apply(stream, Softmax::new(&x).mask(mask.view().broadcast(shape)?), &mut y)
                })
            }
        })
    }
}
