//! The layer with 8-bit operands.

mod reference;

use ferrokern_kernels::gemm::{Format, Scaling};
use ferrokern_simt::ScalarKind;

use super::options::{Options, as_matrix, epilogue_methods};
use super::problem::Call;
use super::{naive, plan};
use crate::device::Operands;
use crate::error::Argument;
use crate::ops::sealed::Steps;
use crate::ops::{Launcher, axes};
use crate::{Float, Op, Quantized, Reference, Result, Stream, View, e4m3};

/// One more product of -128 and -128 would overflow an `i32`.
const LARGEST_I8_K: usize = (1 << 17) - 1;

/// [`Linear`](crate::Linear) for an input and a weight that are quantized to 8 bits, on the tensor cores.
///
/// An element stands for its value times the scale of its row. [`Quantize`](crate::Quantize) makes both. The input is
/// `[..., K]` with up to four axes, and the weight `[N, K]`. The bias, the residual and the output are `T`. Every
/// last axis is contiguous, and a tensor's rows lie evenly apart. Rows that start at multiples of 16 bytes are
/// several times faster.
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
    input_scales: View<'a, f32, 1>,
    weight: View<'a, Q, 2>,
    weight_scales: View<'a, f32, 1>,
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
        const { assert!(R <= 4, "QuantizedLinear takes up to four axes") };
        Self {
            input: input.into(),
            input_scales: input_scales.into(),
            weight: weight.into(),
            weight_scales: weight_scales.into(),
            format: if Q::KIND == ScalarKind::I8 { Format::I8 } else { Format::E4m3 },
            options: Options::NONE,
        }
    }

    epilogue_methods!(T);

    fn call(&self, output: View<T, R>) -> Result<Call> {
        let (input, output) =
            (as_matrix(Self::NAME, "input", self.input)?, as_matrix(Self::NAME, "output", output)?);
        let scaling = Scaling {
            rows: axes::scales(self.input_scales),
            columns: axes::scales(self.weight_scales),
            bias: axes::optional(self.options.bias),
            has_f32_bias: size_of::<T>() == 4,
            is_deferred: false,
            alpha: self.options.settings.alpha,
            format: self.format,
        };
        Ok(Call::new(input, self.weight, &self.options.for_matrices(Self::NAME)?, output).scaled(scaling))
    }
}

impl<T: Float, const R: usize> QuantizedLinear<'_, e4m3, T, R> {
    /// Fast accumulation: lets Hopper accumulate all of K in 14 bits, with no promotion to `f32`. That is faster, and
    /// loses more the longer K is: next to a sum of 65,536, terms below 8 vanish.
    pub fn coarse_sums(self) -> Self {
        Self { format: Format::E4m3FastAccumulation, ..self }
    }
}

impl<Q: Quantized, T: Float, const R: usize> Op<T, R> for QuantizedLinear<'_, Q, T, R> {}

impl<Q: Quantized, T: Float, const R: usize> Steps<T, R> for QuantizedLinear<'_, Q, T, R> {
    const NAME: &'static str = "QuantizedLinear";

    fn inputs(&self) -> Operands<'_> {
        let scales = [self.input_scales.operand("input_scales"), self.weight_scales.operand("weight_scales")];
        let quantized = [self.input.operand("input"), self.weight.operand("weight")];
        quantized.into_iter().chain(scales).chain(self.options.inputs()).collect()
    }

    fn updates_output(&self) -> bool {
        self.options.settings.beta != 0.0
    }

    fn check(&self, output: View<T, R>) -> Result<()> {
        let (input, weight, argument) =
            (self.input.shape(), self.weight.shape(), |name| Argument(Self::NAME, name));
        argument("weight").require_shape(&weight, &[weight[0], input[R - 1]], ("input", &input))?;
        if self.format == Format::I8 && weight[1] > LARGEST_I8_K {
            let expected = format!("a K of at most {LARGEST_I8_K}, so that no sum overflows an i32");
            return Err(argument("input").bad_shape(&input, expected));
        }
        axes::require_rows(argument("input"), self.input)?;
        axes::require_rows(argument("weight"), self.weight)?;
        axes::require_scales(argument("input_scales"), self.input_scales, ("input", &input))?;
        axes::require_scales(argument("weight_scales"), self.weight_scales, ("weight", &weight))?;
        let mut sums = input;
        sums[R - 1] = weight[0];
        self.options.check(Self::NAME, [("input", &input), ("weight", &weight)], sums, output)?;
        self.call(output).map(drop)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        plan::tuned(&self.call(output)?, launcher)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        naive::launch::<T>(&self.call(output)?, launcher)
    }

    fn specify(&self, stream: &Stream, output: View<T, R>) -> Result<Reference> {
        reference::specify(self, stream, output)
    }
}
