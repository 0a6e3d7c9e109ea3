//! Quantization to 8 bits, and back.

pub(super) mod blocks;
mod plan;
pub(super) mod reference;
mod scales;

pub(super) use scales::{Scales, block_scales, encoding};

use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::Operands;
use crate::error::Argument;
use crate::{Element, Float, Op, Quantized, Reference, Result, Stream, View, ViewMut};

/// Rounds `input · (1 / scale)` to `i8` or [`e4m3`](crate::e4m3), with a scale for each row, one for all, or one
/// for each block of a row.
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
    scales: Scales<'a>,
    /// Whether the op writes the scales first.
    is_dynamic: bool,
}

impl<'a, T: Float, const R: usize> Quantize<'a, T, R> {
    /// Reads `input`, which has the output's shape, and calibrated `scales`.
    pub fn new(input: impl Into<View<'a, T, R>>, scales: impl Into<View<'a, f32, 1>>) -> Self {
        Self::with(input.into(), Scales::Rows(scales.into()), false)
    }

    /// First writes a scale for each row: its largest magnitude over [`Quantized::MAX_VALUE`], and at least 2⁻¹²⁶.
    ///
    /// Rows of up to 64 KiB that are aligned multiples of 16 bytes are read once, and any others twice. A row with NaN
    /// or infinity gets it as its scale, and so passes it on. An empty input leaves the scales as they are.
    pub fn dynamic(input: impl Into<View<'a, T, R>>, scales: impl Into<ViewMut<'a, f32, 1>>) -> Self {
        Self::with(input.into(), Scales::Rows(scales.into().into_written()), true)
    }

    /// As [`dynamic`](Self::dynamic), with a scale for each 128 elements of a row. The last block of a row may be
    /// shorter. `scales` are `[rows, ⌈width / 128⌉]`, with any strides. The input is read once.
    ///
    /// ```
    /// use ferrokern::{Op, Quantize, e4m3};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// let x = stream.upload(&[[224.0f32; 128], [896.0; 128]].concat(), [1, 256])?;
    /// let (mut quantized, mut scales) = (stream.zeros::<e4m3, 2>([1, 256])?, stream.zeros([1, 2])?);
    ///
    /// Quantize::block_scaled(&x, &mut scales).launch(&stream, &mut quantized)?;
    /// assert_eq!(stream.download(&scales)?, [0.5, 2.0]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn block_scaled(input: impl Into<View<'a, T, R>>, scales: impl Into<ViewMut<'a, f32, 2>>) -> Self {
        Self::with(input.into(), Scales::Blocks(scales.into().into_written()), true)
    }

    fn with(input: View<'a, T, R>, scales: Scales<'a>, is_dynamic: bool) -> Self {
        const { assert!(R <= 4, "Quantize takes up to four axes") };
        Self { input, scales, is_dynamic }
    }
}

impl<T: Float, Q: Quantized, const R: usize> Op<Q, R> for Quantize<'_, T, R> {}

impl<T: Float, Q: Quantized, const R: usize> Steps<Q, R> for Quantize<'_, T, R> {
    const NAME: &'static str = "Quantize";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input"), self.scales.operand("scales", self.is_dynamic)].into_iter().collect()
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

/// `quantized · scale`, with any of the scales of [`Quantize`], into an output of any [`Float`] type.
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
    scales: Scales<'a>,
}

impl<'a, Q: Quantized, const R: usize> Dequantize<'a, Q, R> {
    /// Reads `input`, which has the output's shape, with a scale for each row or one for all.
    pub fn new(input: impl Into<View<'a, Q, R>>, scales: impl Into<View<'a, f32, 1>>) -> Self {
        Self::with(input.into(), Scales::Rows(scales.into()))
    }

    /// The same with a scale for each 128 elements of a row: `[rows, ⌈width / 128⌉]`, with any strides.
    pub fn block_scaled(input: impl Into<View<'a, Q, R>>, scales: impl Into<View<'a, f32, 2>>) -> Self {
        Self::with(input.into(), Scales::Blocks(scales.into()))
    }

    fn with(input: View<'a, Q, R>, scales: Scales<'a>) -> Self {
        const { assert!(R <= 4, "Dequantize takes up to four axes") };
        Self { input, scales }
    }
}

impl<Q: Quantized, T: Float, const R: usize> Op<T, R> for Dequantize<'_, Q, R> {}

impl<Q: Quantized, T: Float, const R: usize> Steps<T, R> for Dequantize<'_, Q, R> {
    const NAME: &'static str = "Dequantize";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input"), self.scales.operand("scales", false)].into_iter().collect()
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
    scales: Scales,
    is_dynamic: bool,
    output: View<Out, R>,
) -> Result<()> {
    let model = ("input", &input.shape()[..]);
    axes::require_alike(op, model, &[("input", Some(input))])?;
    axes::require_alike(op, model, &[("output", Some(output))])?;
    scales.check(Argument(op, "scales"), is_dynamic, model)
}
