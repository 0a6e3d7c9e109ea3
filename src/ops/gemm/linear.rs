use std::marker::PhantomData;

use ferrokern_kernels::gemm::{FunctionParams, custom};

use super::options::{Options, option_methods, require_matrices, shared_steps};
use super::problem::{Call, Strided};
use super::reference::{Fetched, float_sum, specify};
use crate::device::{Operand, Operands};
use crate::error::Argument;
use crate::ops::sealed::Steps;
use crate::{Activation, Float, Op, Reference, Result, Stream, View, ViewMut};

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
        Self { input: input.into(), weight: weight.into(), options: Options::new(), output: PhantomData }
    }
}

option_methods!(Linear { input, weight });

impl<T: Float, const R: usize, O: Float> Linear<'_, T, R, O> {
    fn call(&self, output: View<O, R>) -> Call {
        Call::new(self.input, Strided::of(self.weight), &self.options, output)
    }
}

impl<T: Float, O: Float> Linear<'_, T, 2, O> {
    /// Launches with another crate's `kernels`, whose function takes `params` and may read `others`.
    pub(crate) fn launch_custom(
        &self,
        stream: &Stream,
        output: ViewMut<O, 2>,
        (kernels, params, others): (&'static custom::Kernels, FunctionParams, &[Operand]),
    ) -> Result<()> {
        let activation = self.options.settings.activation;
        if activation != Activation::Identity {
            return Err(Argument(Self::NAME, "activation").bad_value(activation, "none beside a function"));
        }
        crate::ops::run(self, stream, output, others, |op, launcher, output| {
            let mut call = Call { custom: Some(kernels), ..op.call(output) };
            call.problem.epilogue.function_params = params;
            launcher.tuned(|launcher| super::plan::tuned(&call, launcher))
        })
    }
}

impl<T: Float, const R: usize, O: Float> Op<O, R> for Linear<'_, T, R, O> {}

impl<T: Float, const R: usize, O: Float> Steps<O, R> for Linear<'_, T, R, O> {
    const NAME: &'static str = "Linear";

    shared_steps!(O);

    fn inputs(&self) -> Operands<'_> {
        self.options.inputs([self.input.operand("input"), self.weight.operand("weight")])
    }

    fn check(&self, output: View<O, R>) -> Result<()> {
        self.options.check_layer(Self::NAME, (self.input.shape(), self.weight.shape()), output)?;
        require_matrices(Argument(Self::NAME, "input"), self.input)?;
        require_matrices(Argument(Self::NAME, "weight"), self.weight)
    }

    fn specify(&self, stream: &Stream, output: View<O, R>) -> Result<Reference> {
        let operands = [Fetched::of(stream, self.input)?, Fetched::of(stream, self.weight)?];
        specify(stream, operands, float_sum(self.options.settings.tf32), &self.options, output)
    }
}
