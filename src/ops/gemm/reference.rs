use super::Linear;
use crate::reference::{Expected, F32_ROUNDING, fetch};
use crate::{Float, Reference, Result, Stream, View};

pub fn specify<T: Float, const R: usize>(
    op: &Linear<T, R>,
    stream: &Stream,
    output: View<T, R>,
) -> Result<Reference> {
    let ([n, k], activation) = (op.weight.shape(), op.activation);
    let (input, weight) = (fetch(stream, op.input)?, fetch(stream, op.weight)?);
    let bias = op.bias.map_or(Ok(vec![0.0; n]), |bias| fetch(stream, bias))?;
    let row = move |row: usize| {
        let element = |column: usize| {
            let terms = input[row * k..][..k]
                .iter()
                .zip(&weight[column * k..])
                .map(|(&x, &w)| f64::from(x) * f64::from(w));
            let (sum, magnitude) =
                terms.fold((0.0, 0.0), |(sum, magnitude), term| (sum + term, magnitude + term.abs()));
            let value = sum + f64::from(bias[column]);
            activation.specify(Expected {
                value,
                slack: F32_ROUNDING * (3.5 * (k as f64).sqrt() * magnitude + value.abs()),
            })
        };
        (0..n).map(element).collect()
    };
    Ok(Reference { work: 2 * k, ..Reference::new(&output.shape(), row) })
}
