use super::Norm;
use crate::reference::{Expected, fetch, sum_error};
use crate::{Float, Reference, Result, Stream, View};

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
