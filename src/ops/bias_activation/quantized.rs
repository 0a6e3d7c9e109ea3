//! A gated activation that is fused with quantization to 8 bits.

use super::GatedActivation;
use crate::device::Operands;
use crate::error::Argument;
use crate::ops::quantize::{Scales, blocks, reference};
use crate::ops::sealed::Steps;
use crate::ops::{Launcher, axes};
use crate::{Float, Op, Quantized, Reference, Result, Stream, View};

/// A [`GatedActivation`] and then [`Quantize::block_scaled`](crate::Quantize::block_scaled), in one pass and with the
/// bits of the two in turn. Its output is `i8` or [`e4m3`](crate::e4m3).
///
/// ```
/// use ferrokern::{Activation, GatedActivation, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let (gate, up) = (stream.upload(&[2.0f32, -1.0, 4.0], [1, 3])?, stream.upload(&[127.0, 9.0, -5.0], [1, 3])?);
/// let (mut quantized, mut scales) = (stream.zeros::<i8, 2>([1, 3])?, stream.zeros([1, 1])?);
///
/// GatedActivation::new(Activation::Relu, &gate, &up).quantize_blocks(&mut scales).launch(&stream, &mut quantized)?;
/// assert_eq!((stream.download(&quantized)?, stream.download(&scales)?), (vec![127, 0, -10], vec![2.0]));
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct QuantizedGatedActivation<'a, T: Float, const R: usize> {
    pub(super) gated: GatedActivation<'a, T, R>,
    pub(super) scales: View<'a, f32, 2>,
}

const NAME: &str = "QuantizedGatedActivation";

impl<T: Float, Q: Quantized, const R: usize> Op<Q, R> for QuantizedGatedActivation<'_, T, R> {}

impl<T: Float, Q: Quantized, const R: usize> Steps<Q, R> for QuantizedGatedActivation<'_, T, R> {
    const NAME: &'static str = NAME;

    fn inputs(&self) -> Operands<'_> {
        let mut operands = self.gated.inputs();
        operands.push(self.scales.written_operand("scales"));
        operands
    }

    fn check(&self, output: View<Q, R>) -> Result<()> {
        let GatedActivation { gate, up, .. } = self.gated;
        let model = ("gate", &gate.shape()[..]);
        axes::require_alike(NAME, model, &[("gate", Some(gate)), ("up", Some(up))])?;
        axes::require_alike(NAME, model, &[("output", Some(output))])?;
        Scales::Blocks(self.scales).check(Argument(NAME, "scales"), true, model)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<Q, R>) -> Result<()> {
        let GatedActivation { activation, gate, up } = self.gated;
        blocks::quantize(gate, Some((activation, up)), self.scales, launcher, output, false)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<Q, R>) -> Result<()> {
        let GatedActivation { activation, gate, up } = self.gated;
        blocks::quantize(gate, Some((activation, up)), self.scales, launcher, output, true)
    }

    fn specify(&self, stream: &Stream, _: View<Q, R>) -> Result<Reference> {
        let floats = self.gated.specify(stream, self.gated.gate)?;
        reference::fused::<T, Q>(floats, Scales::Blocks(self.scales), true, stream)
    }
}
