use super::Softmax;
use crate::reference::{Expected, F32_ROUNDING, fetch, sum_error};
use crate::{Float, Reference, Result, Stream, View};

pub fn specify<T: Float, const R: usize>(
    op: &Softmax<T, R>,
    stream: &Stream,
    output: View<T, R>,
) -> Result<Reference> {
    let (columns, scale, logarithm) = (output.shape()[R - 1], f64::from(op.scale), op.logarithm);
    let input = fetch(stream, op.input.unwrap_or(output))?;
    let mask = op.mask.map(|mask| fetch(stream, mask)).transpose()?;
    // A score that is just the input has no error of its own.
    let score_rounding = if scale == 1.0 && mask.is_none() { 0.0 } else { F32_ROUNDING };
    Ok(Reference::new(&output.shape(), move |row| {
        let score =
            |at: usize| scale * f64::from(input[at]) + mask.as_ref().map_or(0.0, |mask| mask[at].into());
        let scores: Vec<f64> = (row * columns..).take(columns).map(score).collect();
        let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let log_total = scores.iter().map(|score| (score - largest).exp()).sum::<f64>().ln();
        let element = |score: &f64| {
            let log = score - largest - log_total;
            let log_error = sum_error(columns)
                + 4.0 * F32_ROUNDING * log.abs()
                + score_rounding * (score.abs() + largest.abs());
            if logarithm {
                return Expected { value: log, slack: log_error };
            }
            Expected { value: log.exp(), slack: log.exp() * log_error + f64::from(f32::MIN_POSITIVE) }
        };
        scores.iter().map(element).collect()
    }))
}
