//! Softmax and log-softmax.

mod plan;
mod reference;

use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::Operands;
use crate::error::Argument;
use crate::{Float, Op, Reference, Result, Stream, View};

/// The softmax of `scale · input + mask` along the last of up to four axes, or its logarithm.
///
/// A row of only -∞ gives NaN, as does one with +∞ or NaN in it. The last axis must be contiguous.
///
/// A row of up to 131,072 elements is read once on Hopper, and one of up to 16,384 elsewhere (8192 in `f32` with
/// a mask). A longer one is read twice.
///
/// A result is within a unit in its last place of the reference, plus a few `f32` roundings of its exponent and
/// of the row's sum. One below 2⁻¹²⁶ may be zero.
///
/// ```
/// use ferrokern::{Op, Softmax};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[3.0f32, 3.0, 9.0, 0.0, -200.0, 9.0], [2, 3])?;
/// let mask = stream.upload(&[0.0, 0.0, f32::NEG_INFINITY], [3])?;
/// let mut y = stream.zeros([2, 3])?;
///
/// Softmax::new(&x).mask(mask.view().broadcast([2, 3])?).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [0.5, 0.5, 0.0, 1.0, 0.0, 0.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Softmax<'a, T: Float, const R: usize> {
    /// Without one, the output is the input.
    input: Option<View<'a, T, R>>,
    mask: Option<View<'a, T, R>>,
    scale: f32,
    logarithm: bool,
}

impl<'a, T: Float, const R: usize> Softmax<'a, T, R> {
    /// Reads `input`, which has the output's shape.
    pub fn new(input: impl Into<View<'a, T, R>>) -> Self {
        Self { input: Some(input.into()), ..Self::in_place() }
    }

    /// Reads the output itself.
    pub fn in_place() -> Self {
        const { assert!(R <= 4, "Softmax takes up to four axes") };
        Self { input: None, mask: None, scale: 1.0, logarithm: false }
    }

    /// Multiplies the input by a finite `scale` first.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Adds `mask` after the scale: -∞ hides an element. It has the input's shape, which
    /// [`View::broadcast`] can give it.
    pub fn mask(self, mask: impl Into<View<'a, T, R>>) -> Self {
        Self { mask: Some(mask.into()), ..self }
    }

    /// Gives the natural logarithm of the softmax, without ever forming the softmax itself.
    pub fn log(self) -> Self {
        Self { logarithm: true, ..self }
    }
}

impl<T: Float, const R: usize> Op<T, R> for Softmax<'_, T, R> {}

impl<T: Float, const R: usize> Steps<T, R> for Softmax<'_, T, R> {
    const NAME: &'static str = "Softmax";

    fn inputs(&self) -> Operands<'_> {
        [self.input.map(|input| input.operand("input")), self.mask.map(|mask| mask.operand("mask"))]
            .into_iter()
            .flatten()
            .collect()
    }

    fn updates_output(&self) -> bool {
        self.input.is_none()
    }

    fn check(&self, output: View<T, R>) -> Result<()> {
        let views = [("input", self.input), ("mask", self.mask), ("output", Some(output))];
        axes::require_alike(Self::NAME, ("input", &self.input.unwrap_or(output).shape()), &views)?;
        if !self.scale.is_finite() {
            return Err(Argument(Self::NAME, "scale").bad_value(self.scale, "a finite number"));
        }
        Ok(())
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
