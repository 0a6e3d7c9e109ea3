//! Transposing.

mod plan;
mod reference;

use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::Operands;
use crate::error::Argument;
use crate::{Float, Op, Reference, Result, Stream, View};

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
pub struct Transpose<'a, T: Float, const R: usize> {
    input: View<'a, T, R>,
}

impl<'a, T: Float, const R: usize> Transpose<'a, T, R> {
    /// Transposes `input`, which has at least two axes.
    pub fn new(input: impl Into<View<'a, T, R>>) -> Self {
        const { assert!(R >= 2, "Transpose takes at least two axes") };
        Self { input: input.into() }
    }
}

impl<T: Float, const R: usize> Op<T, R> for Transpose<'_, T, R> {}

impl<T: Float, const R: usize> Steps<T, R> for Transpose<'_, T, R> {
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
        plan::tuned(self.input, launcher, output)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        plan::naive(self.input, launcher, output)
    }

    fn specify(&self, stream: &Stream, output: View<T, R>) -> Result<Reference> {
        reference::specify(self.input, stream, output)
    }
}
