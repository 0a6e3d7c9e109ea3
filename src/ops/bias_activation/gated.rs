use super::{BiasActivation, QuantizedGatedActivation};
use crate::device::Operands;
use crate::ops::sealed::Steps;
use crate::ops::{Launcher, axes};
use crate::{Activation, Float, Op, Reference, Result, Stream, View, ViewMut};

/// `output = activation(gate) · up`, in one pass, for up to four axes: SwiGLU with [`Activation::Silu`], and
/// GeGLU with either GELU.
///
/// The last axis must be contiguous. A result is within a unit in its last place of the reference, plus the
/// activation's error times `up`. [`Linear::gated`](crate::Linear::gated) does this as part of a product.
///
/// ```
/// use ferrokern::{Activation, GatedActivation, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let fused = stream.upload(&[0.0f32, 100.0, 7.0, 2.0], [1, 4])?;
/// let (gate, up) = (fused.view().slice(1, ..2)?, fused.view().slice(1, 2..)?);
/// let mut y = stream.zeros([1, 2])?;
///
/// GatedActivation::new(Activation::Silu, gate, up).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [0.0, 200.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct GatedActivation<'a, T: Float, const R: usize> {
    pub(super) activation: Activation,
    pub(super) gate: View<'a, T, R>,
    pub(super) up: View<'a, T, R>,
}

impl<'a, T: Float, const R: usize> GatedActivation<'a, T, R> {
    /// `gate` and `up` have the output's shape.
    pub fn new(
        activation: Activation,
        gate: impl Into<View<'a, T, R>>,
        up: impl Into<View<'a, T, R>>,
    ) -> Self {
        const { assert!(R <= 4, "GatedActivation takes up to four axes") };
        Self { activation, gate: gate.into(), up: up.into() }
    }

    /// Quantizes the result to 8 bits and writes each block's scale, as
    /// [`Quantize::block_scaled`](crate::Quantize::block_scaled) does.
    pub fn quantize_blocks(
        self,
        scales: impl Into<ViewMut<'a, f32, 2>>,
    ) -> QuantizedGatedActivation<'a, T, R> {
        QuantizedGatedActivation { gated: self, scales: scales.into().into_written() }
    }

    fn general(&self) -> BiasActivation<'a, T, R> {
        let Self { activation, gate, up } = *self;
        BiasActivation { input: Some(gate), bias: None, activation, other: Some(up), gated: true }
    }
}

impl<T: Float, const R: usize> Op<T, R> for GatedActivation<'_, T, R> {}

impl<T: Float, const R: usize> Steps<T, R> for GatedActivation<'_, T, R> {
    const NAME: &'static str = "GatedActivation";

    fn inputs(&self) -> Operands<'_> {
        [self.gate.operand("gate"), self.up.operand("up")].into_iter().collect()
    }

    fn check(&self, output: View<T, R>) -> Result<()> {
        let views = [("gate", Some(self.gate)), ("up", Some(self.up)), ("output", Some(output))];
        axes::require_alike(Self::NAME, ("gate", &self.gate.shape()), &views)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        self.general().tuned(launcher, output)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        self.general().naive(launcher, output)
    }

    fn specify(&self, stream: &Stream, output: View<T, R>) -> Result<Reference> {
        self.general().specify(stream, output)
    }
}
