use super::BiasActivation;
use crate::reference::{Expected, F32_ROUNDING, fetch};
use crate::{Float, Reference, Result, Stream, View};

pub fn specify<T: Float, const R: usize>(
    op: &BiasActivation<T, R>,
    stream: &Stream,
    output: View<T, R>,
) -> Result<Reference> {
    let (columns, activation, gated) = (output.shape()[R - 1], op.activation, op.gated);
    let input = fetch(stream, op.input.unwrap_or(output))?;
    let bias = op.bias.map(|bias| fetch(stream, bias)).transpose()?;
    let other = op.other.map(|other| fetch(stream, other)).transpose()?;
    Ok(Reference::new(&output.shape(), move |row| {
        let element = |column: usize| {
            let sum = f64::from(input[row * columns + column])
                + bias.as_ref().map_or(0.0, |bias| bias[column].into());
            let Expected { value, slack } =
                activation.specify(Expected { value: sum, slack: F32_ROUNDING * sum.abs() });
            match other.as_ref().map(|other| f64::from(other[row * columns + column])) {
                None => Expected { value, slack },
                Some(up) if gated => Expected { value: value * up, slack: slack * up.abs() },
                Some(residual) => Expected { value: value + residual, slack },
            }
        };
        (0..columns).map(element).collect()
    }))
}
