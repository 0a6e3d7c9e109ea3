use super::options::{Options, Settings, with_residual};
use super::problem::four_axes;
use crate::reference::{Expected, F32_ROUNDING, fetch};
use crate::{Element, Float, Reference, Result, Stream, View};

/// Each operand of a TF32 product is off by up to 2⁻¹¹.
const TF32_ERROR: f64 = 1.001 / 1024.0;

/// An operand, packed, as four axes.
pub struct Operand(Vec<f32>, [usize; 4]);

impl Operand {
    pub fn new<const R: usize>(values: Vec<f32>, shape: [usize; R]) -> Self {
        Self(values, four_axes(shape, 1))
    }

    pub fn fetch<T: Element, const R: usize>(stream: &Stream, view: View<T, R>) -> Result<Self> {
        Ok(Self::new(fetch(stream, view)?, view.shape()))
    }
}

/// A call's tensors, packed. Each shape has four axes.
struct Product<S> {
    a: Operand,
    /// `[..., N, K]`.
    b: Operand,
    sum: S,
    output_shape: [usize; 4],
    bias: Option<Vec<f32>>,
    /// Tensors of the output's shape, each with its factor.
    addends: Vec<(Vec<f32>, f32)>,
    settings: Settings,
}

/// `b` is `[..., N, K]`.
pub fn specify<T: Float, O: Float, const R: usize, const S: usize>(
    stream: &Stream,
    a: View<T, R>,
    b: View<T, S>,
    options: &Options<T, R>,
    output: View<O, R>,
) -> Result<Reference> {
    let operand_error = if options.settings.tf32 { TF32_ERROR } else { 0.0 };
    let sum = move |a: &[f32], b: &[f32], _| sum_within(a, b, operand_error);
    specify_with(stream, [Operand::fetch(stream, a)?, Operand::fetch(stream, b)?], sum, options, output)
}

/// `sum` is the dot product of a row of each operand. It also gets their indices: in all of the output, and in `b`.
pub fn specify_with<T: Float, O: Float, const R: usize>(
    stream: &Stream,
    [a, b]: [Operand; 2],
    sum: impl Fn(&[f32], &[f32], [usize; 2]) -> Expected + Send + Sync + 'static,
    options: &Options<T, R>,
    output: View<O, R>,
) -> Result<Reference> {
    let (settings, work) = (options.settings, 2 * a.1[3]);
    let residual = with_residual!(options.residual, |view| fetch(stream, view)).transpose()?;
    let old_output = (settings.beta != 0.0).then(|| fetch(stream, output)).transpose()?;
    let product = Product {
        a,
        b,
        sum,
        output_shape: four_axes(output.shape(), 1),
        bias: options.bias.map(|bias| fetch(stream, bias)).transpose()?,
        addends: [residual.zip(Some(1.0)), old_output.zip(Some(settings.beta))]
            .into_iter()
            .flatten()
            .collect(),
        settings,
    };
    Ok(Reference { work, ..Reference::by_groups(&output.shape(), move |rows| product.rows(rows)) })
}

impl<S: Fn(&[f32], &[f32], [usize; 2]) -> Expected> Product<S> {
    fn rows(&self, indices: &[usize]) -> Vec<Vec<Expected>> {
        let mut rows = vec![Vec::new(); indices.len()];
        for column in 0..self.output_shape[3] {
            rows.iter_mut().zip(indices).for_each(|(row, &index)| row.push(self.element(index, column)));
        }
        rows
    }

    /// `index` counts the rows of all the batch.
    fn element(&self, index: usize, column: usize) -> Expected {
        let columns = self.output_shape[3];
        let mut result = self.settings.activation.specify(self.affine(index, column));
        if self.settings.gated {
            let (gate, up) = (result, self.affine(index, columns + column));
            let carried = gate.slack * (up.value.abs() + up.slack) + up.slack * gate.value.abs();
            result = rounded(gate.value * up.value, carried);
        }
        self.addends.iter().fold(result, |Expected { value, slack }, (tensor, scale)| {
            rounded(value + f64::from(*scale) * f64::from(tensor[index * columns + column]), slack)
        })
    }

    /// `alpha · a · b + bias`, for one element.
    fn affine(&self, index: usize, column: usize) -> Expected {
        let [_, batches, rows, _] = self.output_shape;
        let (batch, row) = ([index / rows / batches, index / rows % batches], index % rows);
        let (a, b) = (operand_row(&self.a, batch, row), operand_row(&self.b, batch, column));
        let (sum, alpha) = ((self.sum)(a, b, [index, column]), f64::from(self.settings.alpha));
        let bias = self.bias.as_ref().map_or(0.0, |bias| bias[column].into());
        rounded(alpha * sum.value + bias, sum.slack * alpha.abs())
    }
}

/// `a · b`, summed in `f32`.
pub fn float_sum(a: &[f32], b: &[f32]) -> Expected {
    sum_within(a, b, 0.0)
}

/// [`float_sum`], of terms that are each off by a share of `operand_error`.
fn sum_within(a: &[f32], b: &[f32], operand_error: f64) -> Expected {
    let (value, magnitude) = dot(a, b);
    Expected { value, slack: (3.5 * (a.len() as f64).sqrt() * F32_ROUNDING + operand_error) * magnitude }
}

/// A value that has `slack` already, and is then rounded to `f32`.
fn rounded(value: f64, slack: f64) -> Expected {
    Expected { value, slack: slack + F32_ROUNDING * value.abs() }
}

/// A batch axis of size 1 is shared.
fn operand_row(Operand(elements, shape): &Operand, batch: [usize; 2], row: usize) -> &[f32] {
    let matrix = batch[0] % shape[0] * shape[1] + batch[1] % shape[1];
    &elements[(matrix * shape[2] + row) * shape[3]..][..shape[3]]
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
