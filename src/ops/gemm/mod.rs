//! Matrix products.

mod plan;
mod reference;

use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::Operands;
use crate::error::Argument;
use crate::{Activation, Float, Op, Reference, Result, Stream, View};

/// `output = activation(input · weightᵀ + bias)`, in one kernel.
///
/// The input is `[..., K]` with up to three axes, the weight `[N, K]` as checkpoints store it, and the output
/// `[..., N]`. The last axis of each must be contiguous. `f16` and `bf16` run on the tensor cores, fastest
/// when every row starts at a multiple of 16 bytes; `f32` is exact, never TF32. Sums are kept in `f32`.
///
/// A result is within a unit in its last place of the reference, plus 4 · √K · 2⁻²⁴ · Σ|input · weight|.
///
/// ```
/// use ferrokern::{Activation, Linear, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[1.0f32, 2.0, 3.0], [1, 3])?;
/// let weight = stream.upload(&[1.0, 1.0, 1.0, 0.0, 0.0, -1.0], [2, 3])?;
/// let bias = stream.upload(&[0.5, 0.5], [2])?;
/// let mut y = stream.zeros([1, 2])?;
///
/// Linear::new(&x, &weight).bias(&bias).activation(Activation::Relu).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [6.5, 0.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Linear<'a, T: Float, const R: usize> {
    input: View<'a, T, R>,
    weight: View<'a, T, 2>,
    bias: Option<View<'a, T, 1>>,
    activation: Activation,
}

impl<'a, T: Float, const R: usize> Linear<'a, T, R> {
    /// Multiplies each row of `input` by each row of `weight`.
    pub fn new(input: impl Into<View<'a, T, R>>, weight: impl Into<View<'a, T, 2>>) -> Self {
        const { assert!(R <= 3, "Linear takes up to three axes") };
        Self { input: input.into(), weight: weight.into(), bias: None, activation: Activation::Identity }
    }

    /// Adds `bias`, of length N, to each row.
    pub fn bias(self, bias: impl Into<View<'a, T, 1>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Applies `activation` after the bias.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }
}

impl<T: Float, const R: usize> Op<T, R> for Linear<'_, T, R> {}

impl<T: Float, const R: usize> Steps<T, R> for Linear<'_, T, R> {
    const NAME: &'static str = "Linear";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input"), self.weight.operand("weight")]
            .into_iter()
            .chain(self.bias.map(|bias| bias.operand("bias")))
            .collect()
    }

    fn check(&self, output: View<T, R>) -> Result<()> {
        let (input, weight, argument) =
            (self.input.shape(), self.weight.shape(), |name| Argument(Self::NAME, name));
        argument("weight").require_shape(&weight, &[weight[0], input[R - 1]], ("input", &input))?;
        let mut expected = input;
        expected[R - 1] = weight[0];
        if output.shape() != expected {
            let expected = format!(
                "{expected:?} to go with `input` of shape {input:?} and `weight` of shape {weight:?}"
            );
            return Err(argument("output").bad_shape(&output.shape(), expected));
        }
        axes::require_rows(argument("input"), self.input)?;
        axes::require_rows(argument("weight"), self.weight)?;
        axes::require_rows(argument("output"), output)?;
        self.bias.map_or(Ok(()), |bias| {
            axes::require_vector(argument("bias"), bias, weight[0], ("weight", &weight))
        })
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        plan::tuned(self, launcher, output)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        plan::naive(self, launcher, output)
    }

    fn specify(&self, stream: &Stream, output: View<T, R>) -> Result<Reference> {
        reference::specify(self, stream, output)
    }
}
