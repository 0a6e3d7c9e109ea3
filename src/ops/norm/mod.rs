//! LayerNorm and RMSNorm.

mod plan;
mod quantized;
mod reference;

pub(super) use plan::rms_of_rows;
pub use quantized::QuantizedNorm;

use super::quantize::Scales;
use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::Operands;
use crate::error::Argument;
use crate::{Float, Op, Reference, Result, Stream, View, ViewMut};

/// `output = (x - mean) / √(variance + epsilon) · weight + bias` along the last of up to four axes.
///
/// `x` is the input, or its sum with a residual, rounded to `T` as a separate add would round it. The last
/// axis must be contiguous. A row of up to 256 KiB is read once on Hopper, and one of up to 24 KiB elsewhere.
/// A longer one may be read twice.
///
/// A result is within a unit in its last place of the reference, plus a few times the `f32` rounding error
/// of the row's sums. The sum of its squared deviations must fit an `f32`.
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
pub struct LayerNorm<'a, T: Float, const R: usize>(Norm<'a, T, R>);

/// `output = x / √(mean(x²) + epsilon) · weight` along the last of up to four axes.
///
/// `x`, the layouts and the tolerance are as for [`LayerNorm`]. To normalise each head of Q or K, give it a
/// `[tokens, heads, head_dim]` view.
///
/// ```
/// use ferrokern::{Op, RmsNorm};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let (x, weight) = (stream.upload(&[1.0f32, -3.0], [1, 2])?, stream.upload(&[1.0, 5.0], [2])?);
/// let (mut hidden, mut y) = (stream.upload(&[1.0, 1.0], [1, 2])?, stream.zeros([1, 2])?);
///
/// RmsNorm::new(&x, &weight).residual_in_place(&mut hidden).epsilon(0.0).launch(&stream, &mut y)?;
/// assert_eq!((stream.download(&hidden)?, stream.download(&y)?), (vec![2.0, -2.0], vec![1.0, -5.0]));
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct RmsNorm<'a, T: Float, const R: usize>(Norm<'a, T, R>);

#[derive(Clone, Copy, Debug)]
struct Norm<'a, T: Float, const R: usize> {
    /// Whether the mean is taken away.
    centred: bool,
    /// Without one, the output is the input.
    input: Option<View<'a, T, R>>,
    residual: Option<View<'a, T, R>>,
    sum: Option<View<'a, T, R>>,
    weight: View<'a, T, 1>,
    weight_offset: f32,
    bias: Option<View<'a, T, 1>>,
    epsilon: f32,
}

impl<'a, T: Float, const R: usize> LayerNorm<'a, T, R> {
    /// Adds `bias` to each row, last.
    pub fn bias(self, bias: impl Into<View<'a, T, 1>>) -> Self {
        Self(Norm { bias: Some(bias.into()), ..self.0 })
    }
}

impl<T: Float, const R: usize> RmsNorm<'_, T, R> {
    /// Multiplies by `1 + weight`, taken in `f32`, as Gemma does.
    pub fn one_plus_weight(self) -> Self {
        Self(Norm { weight_offset: 1.0, ..self.0 })
    }
}

macro_rules! norms {
    ($($norm:ident: $centred:literal),+) => {$(
        impl<'a, T: Float, const R: usize> $norm<'a, T, R> {
            /// Normalises `input`, which has the output's shape, and multiplies each row by `weight`.
            pub fn new(input: impl Into<View<'a, T, R>>, weight: impl Into<View<'a, T, 1>>) -> Self {
                Self(Norm { input: Some(input.into()), ..Self::in_place(weight).0 })
            }

            /// Normalises the output itself.
            pub fn in_place(weight: impl Into<View<'a, T, 1>>) -> Self {
                Self(Norm::new($centred, weight.into()))
            }

            /// Adds `residual`, of the input's shape, to the input first.
            pub fn residual(self, residual: impl Into<View<'a, T, R>>) -> Self {
                Self(Norm { residual: Some(residual.into()), ..self.0 })
            }

            /// Also writes what it normalises, the input plus any residual, to `sum`.
            pub fn sum(self, sum: impl Into<ViewMut<'a, T, R>>) -> Self {
                Self(Norm { sum: Some(sum.into().into_written()), ..self.0 })
            }

            /// Takes `running` as both the [`residual`](Self::residual) and the [`sum`](Self::sum).
            pub fn residual_in_place(self, running: impl Into<ViewMut<'a, T, R>>) -> Self {
                let running = Some(running.into().into_written());
                Self(Norm { residual: running, sum: running, ..self.0 })
            }

            /// Sets what is added under the square root: finite and not negative. The default is 10⁻⁵.
            pub fn epsilon(self, epsilon: f32) -> Self {
                Self(Norm { epsilon, ..self.0 })
            }

            /// Quantizes the result to 8 bits under calibrated `scales`, as [`Quantize::new`](crate::Quantize::new)
            /// does.
            pub fn quantize(self, scales: impl Into<View<'a, f32, 1>>) -> QuantizedNorm<'a, T, R> {
                QuantizedNorm { norm: self.0, scales: Scales::Rows(scales.into()), is_dynamic: false }
            }

            /// Quantizes the result to 8 bits and writes each row's scale, as
            /// [`Quantize::dynamic`](crate::Quantize::dynamic) does.
            pub fn quantize_dynamic(self, scales: impl Into<ViewMut<'a, f32, 1>>) -> QuantizedNorm<'a, T, R> {
                QuantizedNorm { norm: self.0, scales: Scales::Rows(scales.into().into_written()), is_dynamic: true }
            }

            /// Quantizes the result to 8 bits and writes each block's scale, as
            /// [`Quantize::block_scaled`](crate::Quantize::block_scaled) does.
            pub fn quantize_blocks(self, scales: impl Into<ViewMut<'a, f32, 2>>) -> QuantizedNorm<'a, T, R> {
                QuantizedNorm { norm: self.0, scales: Scales::Blocks(scales.into().into_written()), is_dynamic: true }
            }
        }

        impl<T: Float, const R: usize> Op<T, R> for $norm<'_, T, R> {}

        impl<T: Float, const R: usize> Steps<T, R> for $norm<'_, T, R> {
            const NAME: &'static str = stringify!($norm);

            fn inputs(&self) -> Operands<'_> {
                self.0.operands()
            }

            fn updates_output(&self) -> bool {
                self.0.input.is_none()
            }

            fn check(&self, output: View<T, R>) -> Result<()> {
                self.0.check(Self::NAME, output)
            }

            fn tuned(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
                plan::tuned(&self.0, launcher, output)
            }

            fn naive(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
                plan::naive(&self.0, launcher, output)
            }

            fn specify(&self, stream: &Stream, output: View<T, R>) -> Result<Reference> {
                reference::specify(&self.0, stream, output)
            }
        }
    )+};
}
norms!(LayerNorm: true, RmsNorm: false);

impl<'a, T: Float, const R: usize> Norm<'a, T, R> {
    fn new(centred: bool, weight: View<'a, T, 1>) -> Self {
        const { assert!(R <= 4, "a norm takes up to four axes") };
        Self {
            centred,
            input: None,
            residual: None,
            sum: None,
            weight,
            weight_offset: 0.0,
            bias: None,
            epsilon: 1e-5,
        }
    }

    fn operands(&self) -> Operands<'a> {
        let operands = [
            self.input.map(|input| input.operand("input")),
            self.residual.map(|residual| residual.operand("residual")),
            self.sum.map(|sum| sum.written_operand("sum")),
            Some(self.weight.operand("weight")),
            self.bias.map(|bias| bias.operand("bias")),
        ];
        operands.into_iter().flatten().collect()
    }

    fn check(&self, op: &'static str, output: View<T, R>) -> Result<()> {
        let shape = self.input.unwrap_or(output).shape();
        let views =
            [("input", self.input), ("residual", self.residual), ("sum", self.sum), ("output", Some(output))];
        axes::require_alike(op, ("input", &shape), &views)?;
        for (name, param) in [("weight", Some(self.weight)), ("bias", self.bias)] {
            if let Some(param) = param {
                axes::require_vector(Argument(op, name), param, shape[R - 1], ("input", &shape))?;
            }
        }
        require_epsilon(op, self.epsilon)
    }
}

pub(super) fn require_epsilon(op: &'static str, epsilon: f32) -> Result<()> {
    if (0.0..f32::INFINITY).contains(&epsilon) {
        return Ok(());
    }
    Err(Argument(op, "epsilon").bad_value(epsilon, "a finite number that is not negative"))
}
