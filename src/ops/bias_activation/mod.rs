//! Bias and activation in one pass.

mod gated;
mod plan;
mod quantized;
mod reference;

pub use gated::GatedActivation;
pub use quantized::QuantizedGatedActivation;

use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::Operands;
use crate::error::Argument;
use crate::{Activation, Float, Op, Reference, Result, Stream, View};

/// `output = activation(input + bias) + residual`, in one pass, for up to four axes.
///
/// The bias runs along the last axis, which must be contiguous. A result is within a unit in its last place
/// of the reference, and for the curved activations a few `f32` roundings of their argument.
///
/// ```
/// use ferrokern::{Activation, BiasActivation, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[1.0f32, -2.0, -3.0, 4.0], [2, 2])?;
/// let bias = stream.upload(&[0.5, 1.0], [2])?;
/// let mut y = stream.zeros([2, 2])?;
///
/// BiasActivation::new(&x).bias(&bias).activation(Activation::Relu).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [1.5, 0.0, 0.0, 5.0]);
///
/// BiasActivation::in_place().bias(&bias).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [2.0, 1.0, 0.5, 6.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct BiasActivation<'a, T: Float, const R: usize> {
    /// Without one, the output is the input.
    input: Option<View<'a, T, R>>,
    bias: Option<View<'a, T, 1>>,
    activation: Activation,
    /// The residual, or if `gated` a factor.
    other: Option<View<'a, T, R>>,
    gated: bool,
}

impl<'a, T: Float, const R: usize> BiasActivation<'a, T, R> {
    /// Reads `input`, which has the output's shape.
    pub fn new(input: impl Into<View<'a, T, R>>) -> Self {
        Self { input: Some(input.into()), ..Self::in_place() }
    }

    /// Reads the output itself.
    pub fn in_place() -> Self {
        const { assert!(R <= 4, "BiasActivation takes up to four axes") };
        Self { input: None, bias: None, activation: Activation::Identity, other: None, gated: false }
    }

    /// Adds `bias` to each row.
    pub fn bias(self, bias: impl Into<View<'a, T, 1>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Applies `activation` after the bias.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Adds `residual`, of the output's shape, after the activation.
    pub fn residual(self, residual: impl Into<View<'a, T, R>>) -> Self {
        Self { other: Some(residual.into()), ..self }
    }
}

impl<T: Float, const R: usize> Op<T, R> for BiasActivation<'_, T, R> {}

impl<T: Float, const R: usize> Steps<T, R> for BiasActivation<'_, T, R> {
    const NAME: &'static str = "BiasActivation";

    fn inputs(&self) -> Operands<'_> {
        let residual = self.other.map(|residual| residual.operand("residual"));
        [self.input.map(|input| input.operand("input")), self.bias.map(|bias| bias.operand("bias")), residual]
            .into_iter()
            .flatten()
            .collect()
    }

    fn updates_output(&self) -> bool {
        self.input.is_none()
    }

    fn check(&self, output: View<T, R>) -> Result<()> {
        let shape = self.input.unwrap_or(output).shape();
        let views = [("output", Some(output)), ("input", self.input), ("residual", self.other)];
        axes::require_alike(Self::NAME, ("input", &shape), &views)?;
        self.bias.map_or(Ok(()), |bias| {
            axes::require_vector(Argument(Self::NAME, "bias"), bias, shape[R - 1], ("input", &shape))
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
