//! A norm that is fused with quantization to 8 bits.

use super::{Norm, plan, reference};
use crate::device::Operands;
use crate::error::Argument;
use crate::ops::quantize::{self, Scales};
use crate::ops::sealed::Steps;
use crate::ops::{Launcher, axes};
use crate::{Float, Op, Quantized, Reference, Result, Stream, View};

/// A [`LayerNorm`](crate::LayerNorm) or an [`RmsNorm`](crate::RmsNorm), and then [`Quantize`](crate::Quantize), in
/// one pass. Their `quantize`, `quantize_dynamic` and `quantize_blocks` make it. Its output is `i8` or
/// [`e4m3`](crate::e4m3).
///
/// The norm's result is rounded to `T` first, so the tolerance is that of the two ops in turn. Rows of up to 32 KiB
/// that are aligned multiples of 16 bytes are read once. Any others are read several times, far more slowly.
///
/// ```
/// use ferrokern::{Op, RmsNorm};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[2.0f32, -2.0, 2.0, 2.0], [1, 4])?;
/// let weight = stream.upload(&[254.0, 20.0, 0.0, 8.0], [4])?;
/// let (mut quantized, mut scales) = (stream.zeros::<i8, 2>([1, 4])?, stream.zeros([1])?);
///
/// RmsNorm::new(&x, &weight).epsilon(0.0).quantize_dynamic(&mut scales).launch(&stream, &mut quantized)?;
/// assert_eq!((stream.download(&quantized)?, stream.download(&scales)?), (vec![127, -10, 0, 4], vec![2.0]));
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct QuantizedNorm<'a, T: Float, const R: usize> {
    pub(super) norm: Norm<'a, T, R>,
    pub(super) scales: Scales<'a>,
    /// Whether the op writes the scales.
    pub(super) is_dynamic: bool,
}

const NAME: &str = "QuantizedNorm";

impl<'a, T: Float, const R: usize> QuantizedNorm<'a, T, R> {
    pub(super) fn input(&self) -> Result<View<'a, T, R>> {
        let refusal = || {
            Argument(NAME, "input").bad_value("the output", "a tensor of floats; use `new`, not `in_place`")
        };
        self.norm.input.ok_or_else(refusal)
    }
}

impl<T: Float, Q: Quantized, const R: usize> Op<Q, R> for QuantizedNorm<'_, T, R> {}

impl<T: Float, Q: Quantized, const R: usize> Steps<Q, R> for QuantizedNorm<'_, T, R> {
    const NAME: &'static str = NAME;

    fn inputs(&self) -> Operands<'_> {
        let mut operands = self.norm.operands();
        operands.push(self.scales.operand("scales", self.is_dynamic));
        operands
    }

    fn check(&self, output: View<Q, R>) -> Result<()> {
        let input = self.input()?;
        self.norm.check(NAME, input)?;
        axes::require_alike(NAME, ("input", &input.shape()), &[("output", Some(output))])?;
        self.scales.check(Argument(NAME, "scales"), self.is_dynamic, ("input", &input.shape()))
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<Q, R>) -> Result<()> {
        plan::quantized(self, launcher, output, false)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<Q, R>) -> Result<()> {
        plan::quantized(self, launcher, output, true)
    }

    fn specify(&self, stream: &Stream, _: View<Q, R>) -> Result<Reference> {
        let floats = reference::specify(&self.norm, stream, self.input()?)?;
        quantize::reference::fused::<T, Q>(floats, self.scales, self.is_dynamic, stream)
    }
}
