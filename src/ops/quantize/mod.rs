//! Quantization to 8 bits, and back.

mod plan;
mod reference;

use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::{Operand, Operands};
use crate::error::Argument;
use crate::{Element, Float, Op, Quantized, Reference, Result, Stream, View, ViewMut};

/// Rounds `input · (1 / scale)` to `i8` or [`e4m3`](crate::e4m3), with a scale for each row or one for all.
///
/// It takes up to four axes, and the last must be contiguous. The arithmetic is `f32`. Rounding is to nearest,
/// ties to even, and saturates: at -128 and 127, or at ±448. Zero stays zero, under a scale of zero too. NaN
/// stays NaN in `e4m3`, and becomes 0 in `i8`.
///
/// ```
/// use ferrokern::{Op, Quantize};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[254.0f32, -20.0, 0.5, 127.0], [2, 2])?;
/// let (mut quantized, mut scales) = (stream.zeros::<i8, 2>([2, 2])?, stream.zeros([2])?);
///
/// Quantize::dynamic(&x, &mut scales).launch(&stream, &mut quantized)?;
/// assert_eq!(stream.download(&scales)?, [2.0, 1.0]);
/// assert_eq!(stream.download(&quantized)?, [127, -10, 0, 127]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Quantize<'a, T: Float, const R: usize> {
    input: View<'a, T, R>,
    scales: View<'a, f32, 1>,
    /// Whether the op writes the scales first.
    is_dynamic: bool,
}

impl<'a, T: Float, const R: usize> Quantize<'a, T, R> {
    /// Reads `input`, which has the output's shape, and calibrated `scales`.
    pub fn new(input: impl Into<View<'a, T, R>>, scales: impl Into<View<'a, f32, 1>>) -> Self {
        const { assert!(R <= 4, "Quantize takes up to four axes") };
        Self { input: input.into(), scales: scales.into(), is_dynamic: false }
    }

    /// First writes a scale for each row: its largest magnitude over [`Quantized::MAX_VALUE`], and at least 2⁻¹²⁶.
    ///
    /// That reads the input twice. A row with NaN or infinity gets it as its scale, and so passes it on. An
    /// empty input leaves the scales as they are.
    pub fn dynamic(input: impl Into<View<'a, T, R>>, scales: impl Into<ViewMut<'a, f32, 1>>) -> Self {
        Self { is_dynamic: true, ..Self::new(input, scales.into().into_written()) }
    }
}

impl<T: Float, Q: Quantized, const R: usize> Op<Q, R> for Quantize<'_, T, R> {}

impl<T: Float, Q: Quantized, const R: usize> Steps<Q, R> for Quantize<'_, T, R> {
    const NAME: &'static str = "Quantize";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input"), scales_operand(self.scales, self.is_dynamic)].into_iter().collect()
    }

    fn check(&self, output: View<Q, R>) -> Result<()> {
        check(<Self as Steps<Q, R>>::NAME, self.input, self.scales, self.is_dynamic, output)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<Q, R>) -> Result<()> {
        plan::quantize(self, launcher, output, false)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<Q, R>) -> Result<()> {
        plan::quantize(self, launcher, output, true)
    }

    fn specify(&self, stream: &Stream, _: View<Q, R>) -> Result<Reference> {
        reference::quantize::<T, Q, R>(self, stream)
    }
}

/// `quantized · scale`, with a scale for each row or one for all, into an output of any [`Float`] type.
///
/// It takes up to four axes, and the last must be contiguous. The product is rounded to `f32`, and then to the
/// output's type.
///
/// ```
/// use ferrokern::{Dequantize, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let (quantized, scales) = (stream.upload(&[4i8, -10, 0, 127], [2, 2])?, stream.upload(&[0.5, 2.0], [2])?);
/// let mut y = stream.zeros::<f32, 2>([2, 2])?;
///
/// Dequantize::new(&quantized, &scales).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [2.0, -5.0, 0.0, 254.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Dequantize<'a, Q: Quantized, const R: usize> {
    input: View<'a, Q, R>,
    scales: View<'a, f32, 1>,
}

impl<'a, Q: Quantized, const R: usize> Dequantize<'a, Q, R> {
    /// Reads `input`, which has the output's shape.
    pub fn new(input: impl Into<View<'a, Q, R>>, scales: impl Into<View<'a, f32, 1>>) -> Self {
        const { assert!(R <= 4, "Dequantize takes up to four axes") };
        Self { input: input.into(), scales: scales.into() }
    }
}

impl<Q: Quantized, T: Float, const R: usize> Op<T, R> for Dequantize<'_, Q, R> {}

impl<Q: Quantized, T: Float, const R: usize> Steps<T, R> for Dequantize<'_, Q, R> {
    const NAME: &'static str = "Dequantize";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input"), self.scales.operand("scales")].into_iter().collect()
    }

    fn check(&self, output: View<T, R>) -> Result<()> {
        check(<Self as Steps<T, R>>::NAME, self.input, self.scales, false, output)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        plan::dequantize(self, launcher, output, false)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        plan::dequantize(self, launcher, output, true)
    }

    fn specify(&self, stream: &Stream, _: View<T, R>) -> Result<Reference> {
        reference::dequantize::<Q, T, R>(self, stream)
    }
}

fn check<In: Element, Out: Element, const R: usize>(
    op: &'static str,
    input: View<In, R>,
    scales: View<f32, 1>,
    is_dynamic: bool,
    output: View<Out, R>,
) -> Result<()> {
    let model = ("input", &input.shape()[..]);
    axes::require_alike(op, model, &[("input", Some(input))])?;
    axes::require_alike(op, model, &[("output", Some(output))])?;
    require_scales(op, scales, is_dynamic, model.1)
}

/// Requires scales for an input of `shape`. Dynamic ones cannot be shared.
pub(super) fn require_scales(
    op: &'static str,
    scales: View<f32, 1>,
    is_dynamic: bool,
    shape: &[usize],
) -> Result<()> {
    let (argument, rows) = (Argument(op, "scales"), shape[..shape.len() - 1].iter().product());
    if is_dynamic {
        return argument.require_shape(&scales.shape(), &[rows], ("input", shape));
    }
    axes::require_scales(argument, scales, ("input", shape))
}

pub(super) fn scales_operand(scales: View<'_, f32, 1>, is_dynamic: bool) -> Operand<'_> {
    if is_dynamic { scales.written_operand("scales") } else { scales.operand("scales") }
}
