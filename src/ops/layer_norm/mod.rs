//! Layer normalisation.

mod plan;
mod reference;

use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::Operands;
use crate::error::Argument;
use crate::{Float, Op, Reference, Result, Stream, View};

/// `output = (x - mean) / √(variance + epsilon) · weight + bias` along the last of up to four axes.
///
/// `x` is the input, or its sum with a residual, rounded to `T` as a separate add would round it. The last
/// axis must be contiguous. A row of up to 16,384 elements is read once; a longer one, three times.
///
/// A result is within a unit in its last place of the reference, plus a few times the `f32` rounding error
/// of the row's sums.
///
/// ```
/// use ferrokern::{LayerNorm, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[1.0f32, 2.0], [1, 2])?;
/// let residual = stream.upload(&[0.0, 3.0], [1, 2])?;
/// let (weight, bias) = (stream.upload(&[1.0, 2.0], [2])?, stream.upload(&[10.0, 10.0], [2])?);
/// let mut y = stream.zeros([1, 2])?;
///
/// LayerNorm::new(&x, &weight).bias(&bias).residual(&residual).epsilon(0.0).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [9.0, 12.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct LayerNorm<'a, T: Float, const R: usize> {
    input: View<'a, T, R>,
    residual: Option<View<'a, T, R>>,
    weight: View<'a, T, 1>,
    bias: Option<View<'a, T, 1>>,
    epsilon: f32,
}

impl<'a, T: Float, const R: usize> LayerNorm<'a, T, R> {
    /// Normalises `input`, which has the output's shape, and multiplies each row by `weight`.
    pub fn new(input: impl Into<View<'a, T, R>>, weight: impl Into<View<'a, T, 1>>) -> Self {
        const { assert!(R <= 4, "LayerNorm takes up to four axes") };
        Self { input: input.into(), residual: None, weight: weight.into(), bias: None, epsilon: 1e-5 }
    }

    /// Adds `bias` to each row, last.
    pub fn bias(self, bias: impl Into<View<'a, T, 1>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Adds `residual`, of the input's shape, to the input first.
    pub fn residual(self, residual: impl Into<View<'a, T, R>>) -> Self {
        Self { residual: Some(residual.into()), ..self }
    }

    /// Sets what is added to the variance: finite and not negative. The default is 10⁻⁵.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }
}

impl<T: Float, const R: usize> Op<T, R> for LayerNorm<'_, T, R> {}

impl<T: Float, const R: usize> Steps<T, R> for LayerNorm<'_, T, R> {
    const NAME: &'static str = "LayerNorm";

    fn inputs(&self) -> Operands<'_> {
        let optional = [
            self.residual.map(|residual| residual.operand("residual")),
            self.bias.map(|bias| bias.operand("bias")),
        ];
        [self.input.operand("input"), self.weight.operand("weight")]
            .into_iter()
            .chain(optional.into_iter().flatten())
            .collect()
    }

    fn check(&self, output: View<T, R>) -> Result<()> {
        let shape = self.input.shape();
        for (name, view) in
            [("input", Some(self.input)), ("residual", self.residual), ("output", Some(output))]
        {
            if let Some(view) = view {
                Argument(Self::NAME, name).require_shape(&view.shape(), &shape, ("input", &shape))?;
                axes::require_rows(Argument(Self::NAME, name), view)?;
            }
        }
        for (name, vector) in [("weight", Some(self.weight)), ("bias", self.bias)] {
            if let Some(vector) = vector {
                axes::require_vector(Argument(Self::NAME, name), vector, shape[R - 1], ("input", &shape))?;
            }
        }
        if !(0.0..f32::INFINITY).contains(&self.epsilon) {
            return Err(Argument(Self::NAME, "epsilon")
                .bad_value(self.epsilon, "a finite number that is not negative"));
        }
        Ok(())
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        plan::tuned(self, launcher, output)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        plan::naive(self, launcher, output)
    }

    fn specify(&self, stream: &Stream, _: View<T, R>) -> Result<Reference> {
        reference::specify(self, stream)
    }
}
