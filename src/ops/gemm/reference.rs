use super::options::{Options, Settings};
use super::problem::four_axes;
use crate::reference::{Expected, F32_ROUNDING, fetch};
use crate::{Element, Float, Reference, Result, Stream, View};

/// Each operand of a TF32 product is off by up to 2⁻¹¹.
const TF32_ERROR: f64 = 1.001 / 1024.0;

/// An operand, packed, as four axes.
pub struct Fetched(Vec<f32>, [usize; 4]);

impl Fetched {
    pub fn new<const R: usize>(values: Vec<f32>, shape: [usize; R]) -> Self {
        Self(values, four_axes(shape, 1))
    }

    pub fn of<T: Element, const R: usize>(stream: &Stream, view: View<T, R>) -> Result<Self> {
        Ok(Self::new(fetch(stream, view)?, view.shape()))
    }

    /// A batch axis of size 1 is shared.
    fn row(&self, batch: [usize; 2], row: usize) -> &[f32] {
        let [outer, inner, rows, k] = self.1;
        &self.0[((batch[0] % outer * inner + batch[1] % inner) * rows + row) * k..][..k]
    }
}

/// `b` is `[..., N, K]`. `sum` is the dot product of a row of each operand. It also gets their indices: in all of
/// the output, and in `b`.
pub fn specify<T: Float, O: Float, const R: usize>(
    stream: &Stream,
    [a, b]: [Fetched; 2],
    sum: impl Fn(&[f32], &[f32], [usize; 2]) -> Expected + Send + Sync + 'static,
    options: &Options<T, R>,
    output: View<O, R>,
) -> Result<Reference> {
    let (Settings { alpha, beta, activation, gated, .. }, work) = (options.settings, 2 * a.1[3]);
    let [_, batches, rows, columns] = four_axes(output.shape(), 1);
    let bias = options.bias.map(|bias| fetch(stream, bias)).transpose()?;
    let residual = options.residual.map(|it| fetch(stream, it));
    let residual = residual.or(options.f32_residual.map(|it| fetch(stream, it))).transpose()?;
    let old_output = (beta != 0.0).then(|| fetch(stream, output)).transpose()?;
    let addends = [residual.zip(Some(1.0)), old_output.zip(Some(f64::from(beta)))];
    // `index` counts the rows of all the batch.
    let affine = move |index: usize, column: usize| {
        let (batch, alpha) = ([index / rows / batches, index / rows % batches], f64::from(alpha));
        let sum = sum(a.row(batch, index % rows), b.row(batch, column), [index, column]);
        let bias = bias.as_ref().map_or(0.0, |bias| bias[column].into());
        rounded(alpha * sum.value + bias, sum.slack * alpha.abs())
    };
    let element = move |index: usize, column: usize| {
        let mut result = activation.specify(affine(index, column));
        if gated {
            result = product(result, affine(index, columns + column));
        }
        addends.iter().flatten().fold(result, |Expected { value, slack }, (tensor, scale)| {
            rounded(value + scale * f64::from(tensor[index * columns + column]), slack)
        })
    };
    // A group of rows takes each row of `b` together, while it is in the cache.
    let group = move |indices: &[usize]| {
        let mut rows = vec![Vec::new(); indices.len()];
        for column in 0..columns {
            rows.iter_mut().zip(indices).for_each(|(row, &index)| row.push(element(index, column)));
        }
        rows
    };
    Ok(Reference { work, ..Reference::by_groups(&output.shape(), group) })
}

/// `a · b`, summed in `f32`, of operands that may first be rounded to `tf32`.
pub fn float_sum(tf32: bool) -> impl Fn(&[f32], &[f32], [usize; 2]) -> Expected {
    move |a, b, _| {
        let ((value, magnitude), operand_error) = (dot(a, b), if tf32 { TF32_ERROR } else { 0.0 });
        Expected { value, slack: (3.5 * (a.len() as f64).sqrt() * F32_ROUNDING + operand_error) * magnitude }
    }
}

/// The product in `f32` of two values that each have slack.
pub fn product(a: Expected, b: Expected) -> Expected {
    rounded(a.value * b.value, a.slack * (b.value.abs() + b.slack) + b.slack * a.value.abs())
}

/// A value that has `slack` already, and is then rounded to `f32`.
pub fn rounded(value: f64, slack: f64) -> Expected {
    Expected { value, slack: slack + F32_ROUNDING * value.abs() }
}

/// The sum of the products, and of their magnitudes.
pub fn dot(a: &[f32], b: &[f32]) -> (f64, f64) {
    // Several running sums, since one alone would wait for each of its additions.
    const LANES: usize = 8;
    let (mut sums, mut magnitudes) = ([0.0; LANES], [0.0; LANES]);
    let mut add = |a: &[f32], b: &[f32]| {
        for (lane, (&a, &b)) in a.iter().zip(b).enumerate() {
            let term = f64::from(a) * f64::from(b);
            (sums[lane], magnitudes[lane]) = (sums[lane] + term, magnitudes[lane] + term.abs());
        }
    };
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    a.iter().zip(b).for_each(|(a, b)| add(a, b));
    add(a_rest, b_rest);
    (sums.iter().sum(), magnitudes.iter().sum())
}
