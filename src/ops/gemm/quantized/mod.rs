//! The layer with 8-bit operands.

pub(super) mod blocks;
pub(super) mod reference;

use blocks::WeightBlocks;
use ferrokern_kernels::gemm::Format;
use ferrokern_simt::ScalarKind;

use super::options::{Options, epilogue_methods, shared_steps};
use super::problem::{Call, Strided};
use crate::device::Operands;
use crate::error::Argument;
use crate::ops::axes;
use crate::ops::quantize::Scales;
use crate::ops::sealed::Steps;
use crate::{Float, Op, Quantized, Reference, Result, Stream, View, e4m3};

/// One more product of -128 and -128 would overflow an `i32`.
const LARGEST_I8_K: usize = (1 << 17) - 1;

/// [`Linear`](crate::Linear) for an input and a weight that are quantized to 8 bits, on the tensor cores.
///
/// An element stands for its value times the scale of its row, or [of its block](Self::block_scaled).
/// [`Quantize`](crate::Quantize) makes both. The input is `[..., K]` with up to four axes, and the weight `[N, K]`. The
/// bias, the residual and the output are `T`. Their last axes are contiguous, and a tensor's rows lie evenly apart.
/// Rows that start at multiples of 16 bytes are several times faster.
///
/// Sums of `i8` are exact, and K is at most 131,071. Sums of [`e4m3`] are kept in `f32`, but Hopper first adds each
/// 128 terms in 14 bits: there each term may lose 2⁻¹³ of the largest term or sum among them.
///
/// ```
/// use ferrokern::{Op, QuantizedLinear};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let (x, x_scale) = (stream.upload(&[10i8, 20, 30], [1, 3])?, stream.upload(&[0.5], [1])?);
/// let weight = stream.upload(&[1, 1, 1, 0, 0, -1], [2, 3])?;
/// let weight_scales = stream.upload(&[0.25, 2.0], [2])?;
/// let mut y = stream.zeros::<f32, 2>([1, 2])?;
///
/// QuantizedLinear::new(&x, &x_scale, &weight, &weight_scales).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [7.5, -30.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct QuantizedLinear<'a, Q: Quantized, T: Float, const R: usize> {
    input: View<'a, Q, R>,
    weight: View<'a, Q, 2>,
    /// Of the input and of the weight, both of one kind.
    scales: [Scales<'a>; 2],
    format: Format,
    options: Options<'a, T, R>,
}

impl<'a, Q: Quantized, T: Float, const R: usize> QuantizedLinear<'a, Q, T, R> {
    /// Multiplies each row of `input` by each row of `weight`. Each has a scale for every row, or one for all.
    pub fn new(
        input: impl Into<View<'a, Q, R>>,
        input_scales: impl Into<View<'a, f32, 1>>,
        weight: impl Into<View<'a, Q, 2>>,
        weight_scales: impl Into<View<'a, f32, 1>>,
    ) -> Self {
        let format = if Q::KIND == ScalarKind::I8 { Format::I8 } else { Format::E4m3 };
        let scales = [input_scales.into(), weight_scales.into()].map(Scales::Rows);
        Self::with(input.into(), weight.into(), scales, format)
    }

    fn with(input: View<'a, Q, R>, weight: View<'a, Q, 2>, scales: [Scales<'a>; 2], format: Format) -> Self {
        const { assert!(R <= 4, "QuantizedLinear takes up to four axes") };
        Self { input, weight, scales, format, options: Options::new() }
    }

    fn weight_blocks(&self) -> WeightBlocks {
        WeightBlocks::new(self.weight.shape()[0], self.options.settings.gated)
    }

    epilogue_methods!(T);

    fn call(&self, output: View<T, R>) -> Call {
        let mut call = Call::new(self.input, Strided::of(self.weight), &self.options, output);
        let epilogue = &mut call.problem.epilogue;
        match self.scales {
            [Scales::Rows(input), Scales::Rows(weight)] => {
                epilogue.scales = [input, weight].map(axes::scales);
                (epilogue.is_affine, epilogue.has_i32_sums) = (true, self.format == Format::I8);
            }
            [Scales::Blocks(input), Scales::Blocks(weight)] => {
                call.problem.block_scaling = blocks::scaling(input, weight)
            }
            _ => unreachable!("each constructor takes scales of one kind"),
        }
        call.problem.format = self.format;
        // The kernels of both 16-bit types also write `f32`.
        Call { kind: if T::KIND == ScalarKind::F32 { ScalarKind::Bf16 } else { T::KIND }, ..call }
    }
}

impl<'a, T: Float, const R: usize> QuantizedLinear<'a, e4m3, T, R> {
    /// Block-scaled FP8, as DeepSeek and Qwen publish it. The input has a scale for each 1 × 128 block,
    /// `[rows, ⌈K / 128⌉]`, which [`Quantize::block_scaled`](crate::Quantize::block_scaled) makes. The weight has one
    /// for each 128 × 128 block, `[⌈N / 128⌉, ⌈K / 128⌉]`: a checkpoint's `weight_scale_inv`. Both may have any
    /// strides.
    ///
    /// In a [`gated`](Self::gated) product each half of the weight has blocks of its own, so stack the scales of the
    /// two projections as their weights are stacked.
    ///
    /// ```
    /// use ferrokern::{Op, Quantize, QuantizedLinear, e4m3};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// let x = stream.upload(&[7.0f32; 160], [1, 160])?;
    /// let (mut quantized, mut x_scales) = (stream.zeros([1, 160])?, stream.zeros([1, 2])?);
    /// let weight = stream.upload(&[e4m3::from_f32(1.0); 160], [1, 160])?;
    /// let weight_scales = stream.upload(&[0.5, 2.0], [1, 2])?;
    /// let mut y = stream.zeros::<f32, 2>([1, 1])?;
    ///
    /// Quantize::block_scaled(&x, &mut x_scales).launch(&stream, &mut quantized)?;
    /// QuantizedLinear::block_scaled(&quantized, &x_scales, &weight, &weight_scales).launch(&stream, &mut y)?;
    /// assert_eq!(stream.download(&y)?, [7.0 * (128.0 * 0.5 + 32.0 * 2.0)]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn block_scaled(
        input: impl Into<View<'a, e4m3, R>>,
        input_scales: impl Into<View<'a, f32, 2>>,
        weight: impl Into<View<'a, e4m3, 2>>,
        weight_scales: impl Into<View<'a, f32, 2>>,
    ) -> Self {
        let scales = [input_scales.into(), weight_scales.into()].map(Scales::Blocks);
        Self::with(input.into(), weight.into(), scales, Format::E4m3Blocks)
    }

    /// Fast accumulation: lets Hopper accumulate all of K in 14 bits, with no promotion to `f32`. That is faster, and
    /// loses more the longer K is: next to a sum of 65,536, terms below 8 vanish. Block scales need the
    /// promotion, so with them it changes nothing.
    pub fn coarse_sums(self) -> Self {
        if self.format == Format::E4m3 { Self { format: Format::E4m3FastAccumulation, ..self } } else { self }
    }
}

impl<Q: Quantized, T: Float, const R: usize> Op<T, R> for QuantizedLinear<'_, Q, T, R> {}

impl<Q: Quantized, T: Float, const R: usize> Steps<T, R> for QuantizedLinear<'_, Q, T, R> {
    const NAME: &'static str = "QuantizedLinear";

    shared_steps!(T);

    fn inputs(&self) -> Operands<'_> {
        let scales =
            [self.scales[0].operand("input_scales", false), self.scales[1].operand("weight_scales", false)];
        self.options
            .inputs([self.input.operand("input"), self.weight.operand("weight")].into_iter().chain(scales))
    }

    fn check(&self, output: View<T, R>) -> Result<()> {
        let (input, weight, argument) =
            (self.input.shape(), self.weight.shape(), |name| Argument(Self::NAME, name));
        self.options.check_layer(Self::NAME, (input, weight), output)?;
        self.options.require_even(Self::NAME, self.input, output)?;
        if self.format == Format::I8 && weight[1] > LARGEST_I8_K {
            let expected = format!("a K of at most {LARGEST_I8_K}, so that no sum overflows an i32");
            return Err(argument("input").bad_shape(&input, expected));
        }
        axes::require_rows(argument("weight"), self.weight)?;
        self.scales[0].check(argument("input_scales"), false, ("input", &input))?;
        match self.scales[1] {
            Scales::Blocks(scales) => self.weight_blocks().check(argument("weight_scales"), scales, weight),
            rows => rows.check(argument("weight_scales"), false, ("weight", &weight)),
        }
    }

    fn specify(&self, stream: &Stream, output: View<T, R>) -> Result<Reference> {
        reference::specify(self, stream, output)
    }
}
