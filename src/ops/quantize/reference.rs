//! Both ops are defined by their `f32` arithmetic, so their references are exact.

use ferrokern_simt::ScalarKind;

use super::{Dequantize, Quantize};
use crate::reference::{Expected, Tolerance, fetch};
use crate::{Float, Quantized, Reference, Result, Stream, e4m3};

pub fn quantize<T: Float, Q: Quantized, const R: usize>(
    op: &Quantize<T, R>,
    stream: &Stream,
) -> Result<Reference> {
    let (input, shape) = (fetch(stream, op.input)?, op.input.shape());
    let fit = |row: &[f32]| {
        // In this order a NaN without a sign is the largest.
        let scales = row.iter().map(|x| (x / Q::MAX_VALUE).abs());
        scales.fold(f32::MIN_POSITIVE, |a, b| std::cmp::max_by(a, b, f32::total_cmp))
    };
    let scales = if op.is_dynamic {
        input.chunks(shape[R - 1].max(1)).map(fit).collect()
    } else {
        fetch(stream, op.scales)?
    };
    Ok(exactly(input, scales, &shape, |x, scale| {
        let steps = x * scale.recip().clamp(f32::MIN, f32::MAX);
        match Q::KIND {
            ScalarKind::I8 => (steps.round_ties_even() as i8).into(),
            _ => e4m3::from_f32(steps).into(),
        }
    }))
}

pub fn dequantize<Q: Quantized, T: Float, const R: usize>(
    op: &Dequantize<Q, R>,
    stream: &Stream,
) -> Result<Reference> {
    let (input, scales) = (fetch(stream, op.input)?, fetch(stream, op.scales)?);
    Ok(exactly(input, scales, &op.input.shape(), |q, scale| T::from_f32(q * scale).to_f32()))
}

/// `convert` takes an element and the scale of its row.
fn exactly(input: Vec<f32>, scales: Vec<f32>, shape: &[usize], convert: fn(f32, f32) -> f32) -> Reference {
    let columns = shape[shape.len() - 1];
    let row = move |row: usize| {
        let element =
            |&x: &f32| Expected { value: convert(x, scales[row % scales.len()]).into(), slack: 0.0 };
        input[row * columns..][..columns].iter().map(element).collect()
    };
    Reference { tolerance: Tolerance::None, ..Reference::new(shape, row) }
}
