//! Sampling. The shape is rows x vocabulary. Normal logits are flatter than a model's, which is hard on top-p.

use ferrokern::{Float, Result, Sample};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

const TEMPERATURE: f32 = 0.8;
const TOP_K: usize = 50;
const TOP_P: f32 = 0.9;

pub fn find(case: &Case) -> Found {
    let (temperature, top_k, top_p) = match (case.op.as_str(), case.option.as_deref()) {
        ("sample", None) => (TEMPERATURE, 0, 1.0),
        ("sample", Some("argmax")) => (0.0, 0, 1.0),
        ("sample", Some("top_p")) => (TEMPERATURE, 0, TOP_P),
        ("sample", Some("top_k_top_p")) => (TEMPERATURE, TOP_K, TOP_P),
        _ => return Ok(None),
    };
    Ok(Workload::of_floats(case.dtype, SampleCase { shape: case.sizes()?, temperature, top_k, top_p }))
}

#[derive(Clone, Copy)]
struct SampleCase {
    shape: [usize; 2],
    temperature: f32,
    top_k: usize,
    top_p: f32,
}

impl FloatOp for SampleCase {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let Self { shape: shape @ [rows, _], temperature, top_k, top_p } = *self;
        let logits = tensors.normal::<T, 2>(shape)?;
        let (mut offsets, mut ids) = (tensors.stream().zeros([rows])?, tensors.stream().zeros([rows])?);
        Ok(Box::new(move |stream, action| {
            let op = Sample::new(&logits, 0, &mut offsets).temperature(temperature).top_k(top_k).top_p(top_p);
            action.apply_over(stream, op, &mut ids, -1)
        }))
    }
}
