use super::LayerNorm;
use crate::reference::{Expected, F32_ROUNDING, fetch};
use crate::{Float, Reference, Result, Stream};

pub fn specify<T: Float, const R: usize>(op: &LayerNorm<T, R>, stream: &Stream) -> Result<Reference> {
    let (columns, epsilon) = (op.input.shape()[R - 1], f64::from(op.epsilon));
    let (mut input, weight) = (fetch(stream, op.input)?, fetch(stream, op.weight)?);
    if let Some(residual) = op.residual {
        input
            .iter_mut()
            .zip(fetch(stream, residual)?)
            .for_each(|(x, residual)| *x = T::from_f32(*x + residual).to_f32());
    }
    let bias = op.bias.map_or(Ok(vec![0.0; columns]), |bias| fetch(stream, bias))?;
    Ok(Reference::new(&op.input.shape(), move |row| {
        let x: Vec<f64> = input[row * columns..][..columns].iter().map(|&x| x.into()).collect();
        let average = |term: &dyn Fn(f64) -> f64| x.iter().map(|&x| term(x)).sum::<f64>() / columns as f64;
        let mean = average(&|x| x);
        let deviation = (average(&|x| (x - mean).powi(2)) + epsilon).sqrt();
        // Both sums may be off by this share of their terms' magnitudes.
        let sum_error = 4.0 * (columns as f64).sqrt() * F32_ROUNDING;
        let element = |column: usize| {
            let (normalized, weight) = ((x[column] - mean) / deviation, f64::from(weight[column]));
            let slack = sum_error * (1.0 + normalized.abs()) * weight.abs();
            Expected { value: normalized * weight + f64::from(bias[column]), slack }
        };
        (0..columns).map(element).collect()
    }))
}
