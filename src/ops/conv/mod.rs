//! Convolution.

mod depthwise;
mod filters;
mod plan;
mod reference;

use std::marker::PhantomData;

pub use filters::{Filters, StoredFilters};

use super::image::{self, Sliding};
use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::Operands;
use crate::error::Argument;
use crate::{Activation, Element, Float, Op, Reference, Result, Stream, View};

/// One more product of -128 and -128 would overflow an `i32`.
const LARGEST_I8_FILTER: usize = (1 << 17) - 1;

/// `output = activation(conv(input, filters) + bias) + residual`, as PyTorch's `conv2d` computes it, but in NHWC.
///
/// The input is `[batch, height, width, channels]`, the filters `[filters, rows, columns, channels / groups]`, and the
/// output has the [`output_shape`](Self::output_shape). Channels are contiguous. An output that is a slice of a wider
/// tensor's channels makes concatenation free. A pair is for the rows, then the columns; a 1-D convolution has one row.
///
/// The operands are `E`, the output is `O`, and the bias is `T`. They differ only in [INT8](Self::quantized). The
/// padding is zeros, and the tolerance is that of [`MatMul`](crate::MatMul). `f32` is exact but slow.
///
/// ```
/// use ferrokern::{Activation, Conv2d, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[1.0f32, 2.0, 4.0], [1, 1, 3, 1])?;
/// let filters = stream.upload(&[-1.0, 1.0], [1, 1, 2, 1])?;
/// let conv = Conv2d::new(&x, &filters).padding([0, 1]).activation(Activation::Relu);
/// let mut y = stream.zeros(conv.output_shape()?)?;
///
/// conv.launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [1.0, 1.0, 2.0, 0.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Conv2d<'a, T: Float, E: Element = T, O: Element = T> {
    input: View<'a, E, 4>,
    filters: View<'a, E, 4>,
    options: Options<'a, T>,
    output: PhantomData<O>,
}

#[derive(Clone, Copy, Debug)]
struct Options<'a, T: Float> {
    sliding: Sliding,
    groups: usize,
    bias: Option<View<'a, T, 1>>,
    activation: Activation,
    /// A residual is at most one of these two.
    residual: Option<View<'a, T, 4>>,
    i8_residual: Option<View<'a, i8, 4>>,
    is_residual_early: bool,
    filter_scales: Option<View<'a, f32, 1>>,
    /// Each is 1 for floats.
    input_scale: f32,
    residual_scale: f32,
    output_scale: f32,
}

impl<'a, T: Float> Conv2d<'a, T> {
    /// Slides each of `filters` over `input`, a pixel at a time and with no padding.
    pub fn new(input: impl Into<View<'a, T, 4>>, filters: impl Into<View<'a, T, 4>>) -> Self {
        Self::with(input.into(), filters.into())
    }
}

impl<'a, T: Float> Conv2d<'a, T, i8, T> {
    /// INT8: an element of `input` stands for its value times `input_scale`, which [`Calibration`](crate::Calibration)
    /// finds. There is one of `filter_scales` for each filter, or one for all. `T` is `f16` or `bf16`.
    ///
    /// Sums are exact, and a filter has at most 131,071 elements.
    pub fn quantized(
        input: impl Into<View<'a, i8, 4>>,
        input_scale: f32,
        filters: impl Into<View<'a, i8, 4>>,
        filter_scales: impl Into<View<'a, f32, 1>>,
    ) -> Self {
        let mut conv = Self::with(input.into(), filters.into());
        (conv.options.input_scale, conv.options.filter_scales) = (input_scale, Some(filter_scales.into()));
        conv
    }

    /// Writes `i8`: each result over `scale`, rounded as [`Quantize`](crate::Quantize) rounds.
    pub fn i8_output(self, scale: f32) -> Conv2d<'a, T, i8, i8> {
        let options = Options { output_scale: scale, ..self.options };
        Conv2d { input: self.input, filters: self.filters, options, output: PhantomData }
    }
}

impl<'a, T: Float, O: Element> Conv2d<'a, T, i8, O> {
    /// A [`residual`](Self::residual) whose elements stand for their values times `scale`.
    pub fn i8_residual(mut self, residual: impl Into<View<'a, i8, 4>>, scale: f32) -> Self {
        (self.options.residual, self.options.i8_residual) = (None, Some(residual.into()));
        self.options.residual_scale = scale;
        self
    }
}

impl<'a, T: Float, E: Element, O: Element> Conv2d<'a, T, E, O> {
    fn with(input: View<'a, E, 4>, filters: View<'a, E, 4>) -> Self {
        let options = Options {
            sliding: Sliding::new(image::size(filters)),
            groups: 1,
            bias: None,
            activation: Activation::Identity,
            residual: None,
            i8_residual: None,
            is_residual_early: false,
            filter_scales: None,
            input_scale: 1.0,
            residual_scale: 1.0,
            output_scale: 1.0,
        };
        Self { input, filters, options, output: PhantomData }
    }

    /// Moves the filters so many pixels at a time.
    pub fn stride(mut self, stride: [usize; 2]) -> Self {
        self.options.sliding.stride = stride;
        self
    }

    /// Spreads a filter's taps so many pixels apart.
    pub fn dilation(mut self, dilation: [usize; 2]) -> Self {
        self.options.sliding.dilation = dilation;
        self
    }

    /// Adds so many pixels of zeros on both sides.
    pub fn padding(self, padding: [usize; 2]) -> Self {
        self.uneven_padding(padding, padding)
    }

    /// Adds zeros `before`, at the top and the left, and `after`. A causal 1-D convolution has only some on the left.
    pub fn uneven_padding(mut self, before: [usize; 2], after: [usize; 2]) -> Self {
        self.options.sliding.padding = [before, after];
        self
    }

    /// Cuts the channels and the filters into so many groups, each a convolution of its own. With one for each channel
    /// it is depthwise.
    pub fn groups(mut self, groups: usize) -> Self {
        self.options.groups = groups;
        self
    }

    /// Adds an element of `bias` for each filter, before the activation.
    pub fn bias(mut self, bias: impl Into<View<'a, T, 1>>) -> Self {
        self.options.bias = Some(bias.into());
        self
    }

    /// Applies `activation` after the bias.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.options.activation = activation;
        self
    }

    /// Adds `residual`, of the output's shape, after the activation.
    pub fn residual(mut self, residual: impl Into<View<'a, T, 4>>) -> Self {
        (self.options.residual, self.options.i8_residual) = (Some(residual.into()), None);
        self.options.residual_scale = 1.0;
        self
    }

    /// Adds the residual before the activation instead, as a ResNet does.
    pub fn residual_first(mut self) -> Self {
        self.options.is_residual_early = true;
        self
    }

    /// The shape that the output must have.
    ///
    /// # Errors
    /// If the filters, the groups and the geometry do not go with the input.
    pub fn output_shape(&self) -> Result<[usize; 4]> {
        let (input @ [batch, .., channels], filters) = (self.input.shape(), self.filters.shape());
        let (groups, argument) = (self.options.groups, |name| Argument(Self::NAME, name));
        if groups == 0 || !channels.is_multiple_of(groups) || !filters[0].is_multiple_of(groups) {
            let expected = format!("a divisor of the {channels} channels and the {} filters", filters[0]);
            return Err(argument("groups").bad_value(groups, expected));
        }
        if filters[3] != channels / groups {
            let expected = format!(
                "{} channels, for {groups} group(s) in `input` of shape {input:?}",
                channels / groups
            );
            return Err(argument("filters").bad_shape(&filters, expected));
        }
        let [height, width] =
            self.options.sliding.output_size(argument("filters"), image::size(self.input))?;
        Ok([batch, height, width, filters[0]])
    }
}

impl<T: Float, E: Element, O: Element> Op<O, 4> for Conv2d<'_, T, E, O> {}

impl<T: Float, E: Element, O: Element> Steps<O, 4> for Conv2d<'_, T, E, O> {
    const NAME: &'static str = "Conv2d";

    fn inputs(&self) -> Operands<'_> {
        let Options { bias, residual, i8_residual, filter_scales, .. } = &self.options;
        let optional = [
            bias.map(|it| it.operand("bias")),
            residual.map(|it| it.operand("residual")),
            i8_residual.map(|it| it.operand("residual")),
            filter_scales.map(|it| it.operand("filter_scales")),
        ];
        [self.input.operand("input"), self.filters.operand("filters")]
            .into_iter()
            .chain(optional.into_iter().flatten())
            .collect()
    }

    fn check(&self, output: View<O, 4>) -> Result<()> {
        let (options, argument) = (&self.options, |name| Argument(Self::NAME, name));
        let (shape, filters) = (self.output_shape()?, self.filters.shape());
        argument("output").require_shape(&output.shape(), &shape, ("input", &self.input.shape()))?;
        image::require_image(argument("input"), self.input)?;
        image::require_image(argument("output"), output)?;
        axes::require_rows(argument("filters"), self.filters)?;
        axes::require_alike(Self::NAME, ("output", &shape), &[("residual", options.residual)])?;
        axes::require_alike(Self::NAME, ("output", &shape), &[("residual", options.i8_residual)])?;
        if let Some(bias) = options.bias {
            axes::require_vector(argument("bias"), bias, filters[0], ("filters", &filters))?;
        }
        let Some(filter_scales) = options.filter_scales else { return Ok(()) };
        if size_of::<T>() != 2 {
            return Err(argument("bias").bad_value(T::NAME, "the type f16 or bf16 beside INT8"));
        }
        let len = filters[1..].iter().fold(1usize, |len, &size| len.saturating_mul(size));
        if len > LARGEST_I8_FILTER {
            let expected =
                format!("filters of at most {LARGEST_I8_FILTER} elements, so that no sum overflows an i32");
            return Err(argument("filters").bad_shape(&filters, expected));
        }
        let scales = [
            ("input_scale", options.input_scale),
            ("residual_scale", options.residual_scale),
            ("output_scale", options.output_scale),
        ];
        if let Some((name, scale)) = scales.into_iter().find(|(_, scale)| !scale.is_normal() || *scale < 0.0)
        {
            return Err(argument(name).bad_value(scale, "a finite number of at least 2⁻¹²⁶"));
        }
        axes::require_scales(argument("filter_scales"), filter_scales, ("filters", &[filters[0], len]))
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<O, 4>) -> Result<()> {
        plan::tuned(self, launcher, output)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<O, 4>) -> Result<()> {
        plan::naive::<T, E>(&plan::params(self, output), launcher)
    }

    fn specify(&self, stream: &Stream, output: View<O, 4>) -> Result<Reference> {
        reference::specify(self, stream, output)
    }
}
