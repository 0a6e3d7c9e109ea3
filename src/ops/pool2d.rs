//! Pooling of images.

use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::image::Items;
use ferrokern_kernels::pool2d::{LARGE, LINE_VECTORS, NAIVE, Params, SMALL, SMALL_MAX, TEAM};

use super::image::{self, Pixels, Sliding, image};
use super::sealed::Steps;
use super::{Launcher, slow_path};
use crate::device::Operands;
use crate::error::Argument;
use crate::reference::{Expected, Tolerance, sum_error};
use crate::{Element, Op, Reference, Result, Stream, View};

/// The maximum or the mean of each window of `[batch, height, width, channels]`, by the rules of PyTorch's `max_pool2d`
/// and `avg_pool2d`.
///
/// `T` is a float, or `i8`, whose scale stays the same. Channels are contiguous, and a pair is for the rows, then the
/// columns. A maximum is exact, ignores the padding and keeps NaN. A mean is within a few times the `f32` rounding
/// error of its sum.
///
/// ```
/// use ferrokern::{Op, Pool2d};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[1.0f32, 5.0, 3.0, -1.0], [1, 1, 4, 1])?;
/// let (mut largest, mut mean) = (stream.zeros([1, 1, 2, 1])?, stream.zeros([1, 1, 1, 1])?);
///
/// Pool2d::max(&x, [1, 2]).launch(&stream, &mut largest)?;
/// Pool2d::global_average(&x).launch(&stream, &mut mean)?;
/// assert_eq!((stream.download(&largest)?, stream.download(&mean)?), (vec![5.0, 3.0], vec![2.0]));
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Pool2d<'a, T: Element> {
    input: View<'a, T, 4>,
    sliding: Sliding,
    is_max: bool,
    counts_padding: bool,
}

impl<'a, T: Element> Pool2d<'a, T> {
    /// The maximum of each `window`. The stride is at first the window's size.
    pub fn max(input: impl Into<View<'a, T, 4>>, window: [usize; 2]) -> Self {
        const { assert!(image::is_float_or_i8::<T>(), "Pool2d takes floats or i8") };
        let sliding = Sliding { stride: window.map(|side| side.max(1)), ..Sliding::new(window) };
        Self { input: input.into(), sliding, is_max: true, counts_padding: true }
    }

    /// The same for the mean, in which the padding counts as zeros.
    pub fn average(input: impl Into<View<'a, T, 4>>, window: [usize; 2]) -> Self {
        Self { is_max: false, ..Self::max(input, window) }
    }

    /// The maximum of each whole image, as `[batch, 1, 1, channels]`.
    pub fn global_max(input: impl Into<View<'a, T, 4>>) -> Self {
        let input = input.into();
        Self::max(input, image::size(input))
    }

    /// The same for the mean.
    pub fn global_average(input: impl Into<View<'a, T, 4>>) -> Self {
        Self { is_max: false, ..Self::global_max(input) }
    }

    /// Moves the window so many pixels at a time.
    pub fn stride(mut self, stride: [usize; 2]) -> Self {
        self.sliding.stride = stride;
        self
    }

    /// Spreads a maximum's taps so many pixels apart.
    pub fn dilation(mut self, dilation: [usize; 2]) -> Self {
        self.sliding.dilation = dilation;
        self
    }

    /// Adds so many pixels on both sides: at most half a window.
    pub fn padding(mut self, padding: [usize; 2]) -> Self {
        self.sliding.padding = [padding; 2];
        self
    }

    /// Keeps a last window that hangs over the padded image, if it starts before the image ends.
    pub fn ceil_mode(mut self) -> Self {
        self.sliding.rounds_up = true;
        self
    }

    /// Leaves the padding out of a mean, as `count_include_pad=False` does.
    pub fn exclude_padding(self) -> Self {
        Self { counts_padding: false, ..self }
    }

    /// The shape that the output must have.
    ///
    /// # Errors
    /// If the geometry does not go with the input.
    pub fn output_shape(&self) -> Result<[usize; 4]> {
        let (Sliding { window, dilation, padding: [padding, _], .. }, shape) =
            (self.sliding, self.input.shape());
        let argument = |name| Argument(Self::NAME, name);
        if shape[1..3].contains(&0) {
            return Err(argument("input").bad_shape(&shape, "images of at least one pixel"));
        } else if padding[0] > window[0] / 2 || padding[1] > window[1] / 2 {
            return Err(
                argument("padding").bad_value(padding, format!("at most half of the window of {window:?}"))
            );
        } else if !self.is_max && dilation != [1; 2] {
            return Err(argument("dilation").bad_value(dilation, "none for a mean"));
        }
        let [height, width] = self.sliding.output_size(argument("window"), image::size(self.input))?;
        Ok([shape[0], height, width, shape[3]])
    }

    /// An item is so many `channels` of a pixel.
    fn params(&self, output: View<T, 4>, channels: usize) -> Params {
        let [images, height, width, all] = output.shape();
        Params {
            input: image(self.input),
            output: image(output),
            geometry: self.sliding.geometry(image::size(self.input)),
            items: Items::new([images, height, width, all.div_ceil(channels)]),
            channels: all,
            window_columns: Divisor::<usize>::new(self.sliding.window[1]),
            is_max: self.is_max,
            counts_padding: self.counts_padding,
            vectorized: image::is_vectorized([self.input, output]),
        }
    }
}

impl<T: Element> Op<T, 4> for Pool2d<'_, T> {}

impl<T: Element> Steps<T, 4> for Pool2d<'_, T> {
    const NAME: &'static str = "Pool2d";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input")].into_iter().collect()
    }

    fn check(&self, output: View<T, 4>) -> Result<()> {
        let argument = |name| Argument(Self::NAME, name);
        argument("output").require_shape(
            &output.shape(),
            &self.output_shape()?,
            ("input", &self.input.shape()),
        )?;
        image::require_image(argument("input"), self.input)?;
        image::require_image(argument("output"), output)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        // The choice must not follow the batch, since the two add up in different orders.
        let is_large = self.sliding.window[0] * self.sliding.window[1] >= TEAM;
        let params = self.params(output, T::PER_VECTOR * if is_large { LINE_VECTORS } else { 1 });
        launcher.slow_if(!params.vectorized, &slow_path::UNALIGNED_CHANNELS);
        let is_plain_max = self.is_max && params.vectorized && self.sliding.dilation == [1; 2];
        let launch = match is_large {
            true => launcher.blocks::<T, _>(&LARGE, params.items.count),
            false => {
                launcher.threads::<T, _>(if is_plain_max { &SMALL_MAX } else { &SMALL }, params.items.count)
            }
        };
        // SAFETY: the parameters describe the checked views.
        unsafe { launcher.launch(launch, &params) }
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        // SAFETY: as above.
        unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, output.len()), &self.params(output, 1)) }
    }

    fn specify(&self, stream: &Stream, output: View<T, 4>) -> Result<Reference> {
        let (input, size) = (Pixels::fetch(stream, self.input)?, image::size(output));
        let Self { sliding, is_max, counts_padding, .. } = *self;
        let lowest = if size_of::<T>() == 1 { i8::MIN.into() } else { f64::NEG_INFINITY };
        let reference = Reference::new(&output.shape(), move |row| {
            let (image, pixel) = image::place(row, size);
            let pixels: Vec<_> =
                sliding.taps(pixel).filter_map(|tap| sliding.read(&input, image, tap)).collect();
            let is_padded =
                |tap: &[usize; 2]| (0..2).all(|i| tap[i] < input.shape[1 + i] + 2 * sliding.padding[0][i]);
            let count =
                if counts_padding { sliding.taps(pixel).filter(is_padded).count() } else { pixels.len() };
            let pooled = |channel: usize| {
                let values = pixels.iter().map(|pixel| f64::from(pixel[channel]));
                if is_max {
                    let value = values.fold(lowest, |a, b| if b > a || b.is_nan() { b } else { a });
                    return Expected { value, slack: 0.0 };
                }
                let terms = values.map(|value| value / count as f64);
                Expected {
                    value: terms.clone().sum(),
                    slack: sum_error(count) * terms.map(f64::abs).sum::<f64>(),
                }
            };
            (0..input.shape[3]).map(pooled).collect()
        });
        let tolerance = if is_max { Tolerance::None } else { Tolerance::OwnSlack };
        Ok(Reference { work: sliding.window[0] * sliding.window[1], tolerance, ..reference })
    }
}
