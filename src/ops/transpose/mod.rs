//! Changing the order of axes.

mod permute;
mod plan;
mod reference;

pub use permute::Permute;

use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::Operands;
use crate::error::Argument;
use crate::{Element, Op, Reference, Result, Stream, View};

/// Copies the input with its last two axes swapped, bit for bit. Any axes before them are a batch.
///
/// The last axis must be contiguous on both sides. [`View::transpose`] swaps the axes without a copy.
///
/// ```
/// use ferrokern::{Op, Transpose};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
/// let mut y = stream.zeros([3, 2])?;
///
/// Transpose::new(&x).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Transpose<'a, T: Element, const R: usize> {
    input: View<'a, T, R>,
}

impl<'a, T: Element, const R: usize> Transpose<'a, T, R> {
    /// Transposes `input`, which has at least two axes.
    pub fn new(input: impl Into<View<'a, T, R>>) -> Self {
        const { assert!(R >= 2, "Transpose takes at least two axes") };
        Self { input: input.into() }
    }
}

impl<T: Element, const R: usize> Op<T, R> for Transpose<'_, T, R> {}

impl<T: Element, const R: usize> Steps<T, R> for Transpose<'_, T, R> {
    const NAME: &'static str = "Transpose";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input")].into_iter().collect()
    }

    fn check(&self, output: View<T, R>) -> Result<()> {
        let expected = self.input.transpose().shape();
        Argument(Self::NAME, "output").require_shape(
            &output.shape(),
            &expected,
            ("input", &self.input.shape()),
        )?;
        axes::require_rows(Argument(Self::NAME, "input"), self.input)?;
        axes::require_rows(Argument(Self::NAME, "output"), output)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        plan::transpose(self.input, launcher, output, false)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        plan::transpose(self.input, launcher, output, true)
    }

    fn specify(&self, stream: &Stream, _: View<T, R>) -> Result<Reference> {
        let mut order = std::array::from_fn(|axis| axis);
        order.swap(R - 2, R - 1);
        reference::specify(self.input, stream, order)
    }
}
