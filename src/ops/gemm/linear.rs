use std::marker::PhantomData;

use super::options::{Options, option_methods, require_matrices};
use super::problem::Call;
use super::{naive, plan, reference};
use crate::device::Operands;
use crate::error::Argument;
use crate::ops::Launcher;
use crate::ops::sealed::Steps;
use crate::{Float, Op, Reference, Result, Stream, View};

/// A layer: `output = activation(alpha · input · weightᵀ + bias) + residual + beta · output`.
///
/// The input is `[..., K]` with up to four axes, the weight `[N, K]` as checkpoints store it, and the output
/// `[..., N]`, of type `O`. Layouts, speed and accuracy are as for [`MatMul`](crate::MatMul).
///
/// ```
/// use ferrokern::{Activation, Linear, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[1.0f32, 2.0, 3.0], [1, 3])?;
/// let weight = stream.upload(&[1.0, 1.0, 1.0, 0.0, 0.0, -1.0], [2, 3])?;
/// let bias = stream.upload(&[0.5, 0.5], [2])?;
/// let mut y = stream.zeros([1, 2])?;
///
/// Linear::new(&x, &weight).bias(&bias).activation(Activation::Relu).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [6.5, 0.0]);
///
/// // The weight's first row as the gate of its second: relu(6) · -3.
/// let mut z = stream.zeros([1, 1])?;
/// Linear::new(&x, &weight).activation(Activation::Relu).gated().launch(&stream, &mut z)?;
/// assert_eq!(stream.download(&z)?, [-18.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Linear<'a, T: Float, const R: usize, O: Float = T> {
    input: View<'a, T, R>,
    weight: View<'a, T, 2>,
    options: Options<'a, T, R>,
    output: PhantomData<O>,
}

impl<'a, T: Float, const R: usize> Linear<'a, T, R> {
    /// Multiplies each row of `input` by each row of `weight`.
    pub fn new(input: impl Into<View<'a, T, R>>, weight: impl Into<View<'a, T, 2>>) -> Self {
        const { assert!(R <= 4, "Linear takes up to four axes") };
        Self { input: input.into(), weight: weight.into(), options: Options::NONE, output: PhantomData }
    }
}

option_methods!(Linear { input, weight });

impl<T: Float, const R: usize, O: Float> Op<O, R> for Linear<'_, T, R, O> {}

impl<T: Float, const R: usize, O: Float> Steps<O, R> for Linear<'_, T, R, O> {
    const NAME: &'static str = "Linear";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input"), self.weight.operand("weight")]
            .into_iter()
            .chain(self.options.inputs())
            .collect()
    }

    fn updates_output(&self) -> bool {
        self.options.settings.beta != 0.0
    }

    fn check(&self, output: View<O, R>) -> Result<()> {
        let (input, weight, argument) =
            (self.input.shape(), self.weight.shape(), |name| Argument(Self::NAME, name));
        argument("weight").require_shape(&weight, &[weight[0], input[R - 1]], ("input", &input))?;
        require_matrices(argument("input"), self.input)?;
        require_matrices(argument("weight"), self.weight)?;
        let mut sums = input;
        sums[R - 1] = weight[0];
        self.options.check(Self::NAME, [("input", &input), ("weight", &weight)], sums, output)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<O, R>) -> Result<()> {
        plan::tuned(&Call::new(self.input, self.weight, &self.options, output), launcher)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<O, R>) -> Result<()> {
        naive::launch::<T>(&Call::new(self.input, self.weight, &self.options, output), launcher)
    }

    fn specify(&self, stream: &Stream, output: View<O, R>) -> Result<Reference> {
        reference::specify(stream, self.input, self.weight, &self.options, output)
    }
}
