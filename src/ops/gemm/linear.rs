use std::marker::PhantomData;

use ferrokern_kernels::gemm::{FunctionParams, custom};

use super::normed::{InputNorm, normed_sum};
use super::options::{Options, option_methods, require_matrices};
use super::problem::{Call, Strided};
use super::reference::{Fetched, float_sum, specify};
use crate::device::{Operand, Operands};
use crate::error::Argument;
use crate::ops::Launcher;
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
    norm: Option<InputNorm<'a, T>>,
    options: Options<'a, T, R>,
    output: PhantomData<O>,
}

impl<'a, T: Float, const R: usize> Linear<'a, T, R> {
    /// Multiplies each row of `input` by each row of `weight`.
    pub fn new(input: impl Into<View<'a, T, R>>, weight: impl Into<View<'a, T, 2>>) -> Self {
        const { assert!(R <= 4, "Linear takes up to four axes") };
        Self {
            input: input.into(),
            weight: weight.into(),
            norm: None,
            options: Options::new(),
            output: PhantomData,
        }
    }
}

option_methods!(Linear { input, weight, norm });

impl<'a, T: Float, const R: usize, O: Float> Linear<'a, T, R, O> {
    /// First normalises each row of the input, as [`RmsNorm`](crate::RmsNorm) does with this `weight` and `epsilon`.
    ///
    /// One row that takes the GEMV, as in decoding, then needs no kernel for its norm. Other calls are no faster than
    /// the two ops. The rows of each tensor must be contiguous and lie evenly apart, and K is at most 1/64 of
    /// [`scratch_bytes`](crate::Properties::scratch_bytes).
    ///
    /// ```
    /// use ferrokern::{Linear, Op};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// let (x, gains) = (stream.upload(&[2.0f32, -2.0], [1, 2])?, stream.upload(&[1.0, 5.0], [2])?);
    /// let (weight, mut y) = (stream.upload(&[3.0, 1.0], [1, 2])?, stream.zeros([1, 1])?);
    ///
    /// Linear::new(&x, &weight).rms_norm(&gains, 0.0).launch(&stream, &mut y)?;
    /// assert_eq!(stream.download(&y)?, [-2.0]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn rms_norm(self, weight: impl Into<View<'a, T, 1>>, epsilon: f32) -> Self {
        Self { norm: Some(InputNorm { weight: weight.into(), epsilon }), ..self }
    }

    fn launch_call(&self, call: &Call, launcher: &mut Launcher) -> Result<()> {
        match &self.norm {
            Some(norm) => norm.tuned(call, launcher),
            None => super::plan::tuned(call, launcher),
        }
    }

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
            launcher.tuned(|launcher| op.launch_call(&call, launcher))
        })
    }
}

impl<T: Float, const R: usize, O: Float> Op<O, R> for Linear<'_, T, R, O> {}

impl<T: Float, const R: usize, O: Float> Steps<O, R> for Linear<'_, T, R, O> {
    const NAME: &'static str = "Linear";

    fn updates_output(&self) -> bool {
        self.options.settings.beta != 0.0
    }

    fn inputs(&self) -> Operands<'_> {
        let operands = [self.input.operand("input"), self.weight.operand("weight")];
        self.options.inputs(operands.into_iter().chain(self.norm.map(|it| it.weight.operand("rms_norm"))))
    }

    fn check(&self, output: View<O, R>) -> Result<()> {
        self.options.check_layer(Self::NAME, (self.input.shape(), self.weight.shape()), output)?;
        if let Some(norm) = &self.norm {
            self.options.require_even(Self::NAME, self.input, output)?;
            norm.check(Self::NAME, self.input)?;
        }
        require_matrices(Argument(Self::NAME, "input"), self.input)?;
        require_matrices(Argument(Self::NAME, "weight"), self.weight)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<O, R>) -> Result<()> {
        self.launch_call(&self.call(output), launcher)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<O, R>) -> Result<()> {
        match &self.norm {
            Some(norm) => norm.naive(&self.call(output), launcher),
            None => super::naive::launch::<T>(self.call(output).problem, launcher),
        }
    }

    fn specify(&self, stream: &Stream, output: View<O, R>) -> Result<Reference> {
        let (weight, tf32) = (Fetched::of(stream, self.weight)?, self.options.settings.tf32);
        if let Some(norm) = &self.norm {
            let operands = [norm.fetch(stream, self.input)?, weight];
            return specify(stream, operands, normed_sum::<T>(tf32), &self.options, output);
        }
        specify(stream, [Fetched::of(stream, self.input)?, weight], float_sum(tf32), &self.options, output)
    }
}
