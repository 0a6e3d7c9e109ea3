use crate::reference::{Expected, Tolerance, fetch};
use crate::{Float, Reference, Result, Stream, View};

pub fn specify<T: Float, const R: usize>(
    input: View<T, R>,
    stream: &Stream,
    output: View<T, R>,
) -> Result<Reference> {
    let (rows, columns) = (input.shape()[R - 2], input.shape()[R - 1]);
    let input = fetch(stream, input)?;
    let row = move |output_row: usize| {
        let (matrix, column) = (output_row / columns, output_row % columns);
        (0..rows)
            .map(|row| Expected { value: input[(matrix * rows + row) * columns + column].into(), slack: 0.0 })
            .collect()
    };
    Ok(Reference { tolerance: Tolerance::None, ..Reference::new(&output.shape(), row) })
}
