use ferrokern_simt::ScalarKind;

use super::{Norm, QuantizedNorm};
use crate::reference::{Expected, fetch, sum_error};
use crate::{Float, Quantized, Reference, Result, Stream, View};

pub fn specify<T: Float, const R: usize>(
    op: &Norm<T, R>,
    stream: &Stream,
    output: View<T, R>,
) -> Result<Reference> {
    let (columns, epsilon) = (output.shape()[R - 1], f64::from(op.epsilon));
    let (centred, weight_offset) = (op.centred, f64::from(op.weight_offset));
    let (mut input, weight) = (fetch(stream, op.input.unwrap_or(output))?, fetch(stream, op.weight)?);
    if let Some(residual) = op.residual {
        input
            .iter_mut()
            .zip(fetch(stream, residual)?)
            .for_each(|(x, residual)| *x = T::from_f32(*x + residual).to_f32());
    }
    let bias = op.bias.map_or(Ok(vec![0.0; columns]), |bias| fetch(stream, bias))?;
    Ok(Reference::new(&output.shape(), move |row| {
        let x: Vec<f64> = input[row * columns..][..columns].iter().map(|&x| x.into()).collect();
        let average = |term: &dyn Fn(f64) -> f64| x.iter().map(|&x| term(x)).sum::<f64>() / columns as f64;
        let mean = if centred { average(&|x| x) } else { 0.0 };
        let deviation = (average(&|x| (x - mean).powi(2)) + epsilon).sqrt();
        let element = |column: usize| {
            let (normalized, weight) =
                ((x[column] - mean) / deviation, f64::from(weight[column]) + weight_offset);
            let slack = sum_error(columns) * (f64::from(centred) + normalized.abs()) * weight.abs();
            Expected { value: normalized * weight + f64::from(bias[column]), slack }
        };
        (0..columns).map(element).collect()
    }))
}

pub fn specify_quantized<T: Float, Q: Quantized, const R: usize>(
    op: &QuantizedNorm<T, R>,
    stream: &Stream,
) -> Result<Reference> {
    let (input, calibrated) = (op.input()?, (!op.is_dynamic).then(|| fetch(stream, op.scales)).transpose()?);
    let (norm, most) = (specify(&op.norm, stream, input)?, f64::from(Q::MAX_VALUE));
    let is_integer = Q::KIND == ScalarKind::I8;
    Ok(Reference::new(&input.shape(), move |row| {
        let results = (norm.compute)(&[row]).remove(0);
        let error = |result: &Expected| result.slack + T::last_place(result.value);
        let (scale, relative_error) = match &calibrated {
            Some(scales) => (scales[row % scales.len()].into(), 0.0),
            None => {
                let largest =
                    results.iter().map(|result| result.value.abs()).max_by(f64::total_cmp).unwrap_or(0.0);
                let scale =
                    if largest.is_nan() { largest } else { (largest / most).max(f32::MIN_POSITIVE.into()) };
                (scale, results.iter().map(error).fold(0.0, f64::max) / (scale * most))
            }
        };
        let factor = f64::recip(scale).clamp(f32::MIN.into(), f32::MAX.into());
        let q = |result: &Expected| {
            let steps = (result.value * factor).clamp(-most - f64::from(is_integer), most);
            let value = if is_integer && steps.is_nan() { 0.0 } else { steps };
            Expected { value, slack: error(result) * factor.abs() + relative_error * value.abs() }
        };
        results.iter().map(q).collect()
    }))
}
