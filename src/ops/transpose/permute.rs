use super::{plan, reference};
use crate::device::Operands;
use crate::error::Argument;
use crate::ops::sealed::Steps;
use crate::ops::{Launcher, axes};
use crate::{Element, Op, Reference, Result, Stream, View};

/// Copies up to four axes into a new order, bit for bit: the output's axis `i` is the input's axis `order[i]`.
///
/// The last axis must be contiguous on both sides. [`View::permute`] reorders the axes without a copy.
///
/// ```
/// use ferrokern::{Op, Permute};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let planes = stream.upload(&[1u8, 2, 10, 20, 100, 200], [1, 3, 1, 2])?;
/// let mut pixels = stream.zeros([1, 1, 2, 3])?;
///
/// Permute::nchw_to_nhwc(&planes).launch(&stream, &mut pixels)?;
/// assert_eq!(stream.download(&pixels)?, [1, 10, 100, 2, 20, 200]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Permute<'a, T: Element, const R: usize> {
    input: View<'a, T, R>,
    order: [usize; R],
}

impl<'a, T: Element, const R: usize> Permute<'a, T, R> {
    /// `order` names each axis of `input` once.
    pub fn new(input: impl Into<View<'a, T, R>>, order: [usize; R]) -> Self {
        const { assert!(R <= 4, "Permute takes up to four axes") };
        Self { input: input.into(), order }
    }
}

impl<'a, T: Element> Permute<'a, T, 4> {
    /// Moves the channels of a batch of images from the second axis to the last.
    pub fn nchw_to_nhwc(input: impl Into<View<'a, T, 4>>) -> Self {
        Self::new(input, [0, 2, 3, 1])
    }

    /// Moves the channels of a batch of images from the last axis to the second.
    pub fn nhwc_to_nchw(input: impl Into<View<'a, T, 4>>) -> Self {
        Self::new(input, [0, 3, 1, 2])
    }
}

impl<T: Element, const R: usize> Op<T, R> for Permute<'_, T, R> {}

impl<T: Element, const R: usize> Steps<T, R> for Permute<'_, T, R> {
    const NAME: &'static str = "Permute";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input")].into_iter().collect()
    }

    fn check(&self, output: View<T, R>) -> Result<()> {
        let argument = |name| Argument(Self::NAME, name);
        let bad_order = |_| argument("order").bad_value(self.order, format!("each axis below {R} once"));
        let expected = self.input.permute(self.order).map_err(bad_order)?.shape();
        argument("output").require_shape(&output.shape(), &expected, ("input", &self.input.shape()))?;
        axes::require_rows(argument("input"), self.input)?;
        axes::require_rows(argument("output"), output)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        plan::permute(self.input, self.order, launcher, output, false)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, R>) -> Result<()> {
        plan::permute(self.input, self.order, launcher, output, true)
    }

    fn specify(&self, stream: &Stream, _: View<T, R>) -> Result<Reference> {
        reference::specify(self.input, stream, self.order)
    }
}
