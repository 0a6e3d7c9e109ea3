use crate::reference::{Expected, Tolerance};
use crate::tensor::Layout;
use crate::{Element, Reference, Result, Stream, View};

/// The output's axis `i` is the input's axis `order[i]`.
pub fn specify<T: Element, const R: usize>(
    input: View<T, R>,
    stream: &Stream,
    order: [usize; R],
) -> Result<Reference> {
    let packed = Layout::packed::<T>(crate::error::Argument("reference", "input"), input.shape())?;
    let (Layout { shape, strides, .. }, input) = (packed.permute(order)?, stream.download(input)?);
    let row = move |row: usize| {
        let step = |(rest, at): (usize, usize), axis: usize| {
            (rest / shape[axis], at + rest % shape[axis] * strides[axis])
        };
        let (_, start) = (0..R - 1).rev().fold((row, 0), step);
        let element =
            |column: usize| Expected { value: input[start + column * strides[R - 1]].widen(), slack: 0.0 };
        (0..shape[R - 1]).map(element).collect()
    };
    Ok(Reference { tolerance: Tolerance::None, ..Reference::new(&shape, row) })
}
