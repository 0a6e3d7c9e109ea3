//! The layer whose weight alone is quantized.

mod experts;
mod formats;
pub(super) mod gemv;
mod planes;
mod rounding;
mod weight;

use std::marker::PhantomData;

pub use experts::QuantizedExperts;
use ferrokern_kernels::gemm::Access;
pub use formats::{GgufType, StoredScales, StoredWeight};
pub use weight::QuantizedWeight;

use super::options::{Options, epilogue_methods, shared_steps};
use super::problem::{Call, Strided};
use super::reference::{Fetched, float_sum, specify};
use crate::device::Operands;
use crate::ops::sealed::Steps;
use crate::{Float, Op, Reference, Result, Stream, View};

/// [`Linear`](crate::Linear) for an `f16` or `bf16` input and a [`QuantizedWeight`], as in W4A16 or W8A16.
///
/// The input is `[..., K]` with up to four axes. Every last axis is contiguous, and a tensor's rows lie evenly
/// apart. The result is as accurate as `Linear`'s on the weight's values.
///
/// ```
/// use ferrokern::{WeightOnlyLinear, QuantizedWeight, Op, f16};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// // Two rows of one group: all (9 - 8) · 0.5, and all (0 - 3) · 2.
/// let (codes, scales) = ([[9; 32], [0; 32]], [0.5, 2.0].map(f16::from_f32));
/// let weight = QuantizedWeight::pack(&stream, codes.as_flattened(), &scales, &[8, 3], [2, 32], 32)?;
/// let x = stream.upload(&[f16::ONE; 32], [1, 32])?;
/// let mut y = stream.zeros([1, 2])?;
///
/// WeightOnlyLinear::new(&x, &weight).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [16.0, -192.0].map(f16::from_f32));
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct WeightOnlyLinear<'a, T: Float, const R: usize, O: Float = T> {
    input: View<'a, T, R>,
    weight: &'a QuantizedWeight<T>,
    options: Options<'a, T, R>,
    output: PhantomData<O>,
}

impl<'a, T: Float, const R: usize> WeightOnlyLinear<'a, T, R> {
    /// Multiplies each row of `input` by each row of `weight`.
    pub fn new(input: impl Into<View<'a, T, R>>, weight: &'a QuantizedWeight<T>) -> Self {
        const { assert!(R <= 4, "WeightOnlyLinear takes up to four axes") };
        Self { input: input.into(), weight, options: Options::new(), output: PhantomData }
    }
}

impl<'a, T: Float, const R: usize, O: Float> WeightOnlyLinear<'a, T, R, O> {
    epilogue_methods!(O);

    /// Writes `f32`, as for logits. A residual given after this is `f32` too.
    pub fn f32_output(self) -> WeightOnlyLinear<'a, T, R, f32> {
        WeightOnlyLinear {
            input: self.input,
            weight: self.weight,
            options: self.options,
            output: PhantomData,
        }
    }

    fn call(&self, output: View<O, R>) -> Call {
        let mut call = Call::new(self.input, Strided::default(), &self.options, output);
        (call.problem.format, call.problem.weight) = (self.weight.format(), self.weight.on_device());
        call.problem.b.access = Access::KMajor;
        call
    }
}

impl<T: Float, const R: usize, O: Float> Op<O, R> for WeightOnlyLinear<'_, T, R, O> {}

impl<T: Float, const R: usize, O: Float> Steps<O, R> for WeightOnlyLinear<'_, T, R, O> {
    const NAME: &'static str = "WeightOnlyLinear";

    shared_steps!(O);

    fn inputs(&self) -> Operands<'_> {
        self.options.inputs(self.weight.operands("weight").chain([self.input.operand("input")]))
    }

    fn check(&self, output: View<O, R>) -> Result<()> {
        self.options.check_layer(Self::NAME, (self.input.shape(), self.weight.shape()), output)?;
        self.options.require_even(Self::NAME, self.input, output)
    }

    fn specify(&self, stream: &Stream, output: View<O, R>) -> Result<Reference> {
        let values = self.weight.dequantize(stream)?.into_iter().map(T::to_f32).collect();
        let operands = [Fetched::of(stream, self.input)?, Fetched::new(values, self.weight.shape())];
        specify(stream, operands, float_sum(false), &self.options, output)
    }
}
