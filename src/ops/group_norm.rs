//! GroupNorm.

use std::ops::RangeInclusive;

use ferrokern_kernels::group_norm::{
    CHANNEL_MOMENTS, GROUP_MOMENTS, Moments, NAIVE, NORMALIZE, Params, STRIDED_CHANNEL_MOMENTS,
    STRIDED_NORMALIZE, THREADS,
};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::image::{Image, Items};
use ferrokern_simt::Address;

use super::image::{self, LONGEST_SIDE, image};
use super::sealed::Steps;
use super::{Launcher, axes, slow_path};
use crate::device::Operands;
use crate::error::Argument;
use crate::reference::{Expected, F32_ROUNDING, fetch, sum_error};
use crate::{Activation, Float, Op, Reference, Result, Stream, View};

/// One chunk's moments and the groups' then fit the least scratch memory.
const MOST_CHANNELS: usize = 16_384;
/// The pixels of a thread. With fewer, its moments would not be small beside what it reads. With more, a few blocks of
/// a last wave would take long.
const THREAD_PIXELS: RangeInclusive<usize> = 32..=64;

/// Normalises each group of channels over a whole image of `[batch, height, width, channels]`, as PyTorch's
/// `group_norm` does, and then applies an activation.
///
/// Channels are contiguous, and there are at most 16,384. The moments are within a few times the `f32` rounding error
/// of their sums, however far the mean is from zero.
///
/// ```
/// use ferrokern::{Activation, GroupNorm, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let (x, mut y) = (stream.upload(&[1.0f32, 9.0, 3.0, 5.0], [1, 1, 2, 2])?, stream.zeros([1, 1, 2, 2])?);
///
/// GroupNorm::new(&x, 2).epsilon(0.0).activation(Activation::Relu).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [0.0, 1.0, 1.0, 0.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct GroupNorm<'a, T: Float> {
    input: View<'a, T, 4>,
    groups: usize,
    weight: Option<View<'a, T, 1>>,
    bias: Option<View<'a, T, 1>>,
    epsilon: f32,
    activation: Activation,
}

impl<'a, T: Float> GroupNorm<'a, T> {
    /// `groups` divides the channels of `input`, which has the output's shape.
    pub fn new(input: impl Into<View<'a, T, 4>>, groups: usize) -> Self {
        Self {
            input: input.into(),
            groups,
            weight: None,
            bias: None,
            epsilon: 1e-5,
            activation: Activation::Identity,
        }
    }

    /// Multiplies each normalised channel by its element of `weight`.
    pub fn weight(self, weight: impl Into<View<'a, T, 1>>) -> Self {
        Self { weight: Some(weight.into()), ..self }
    }

    /// Then adds its element of `bias`.
    pub fn bias(self, bias: impl Into<View<'a, T, 1>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// What is added to the variance, in place of 10⁻⁵.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Applies `activation` last.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// The chunks depend only on an image's shape and the device, so the batch changes no bit.
    fn params(&self, launcher: &Launcher, output: View<T, 4>) -> Params {
        let ([images, height, width, channels], device) = (output.shape(), launcher.properties());
        let (pixels, vectors) = (height * width, channels.div_ceil(T::PER_VECTOR));
        let tile = vectors.div_ceil(vectors.div_ceil(THREADS as usize));
        let rows = THREADS as usize / tile;
        let room = device.scratch_bytes() / (channels * size_of::<Moments>()) - 1;
        let each = pixels
            .div_ceil(device.sm_count as usize * rows)
            .clamp(*THREAD_PIXELS.start(), *THREAD_PIXELS.end());
        let chunk = (each * rows).max(pixels.div_ceil(room));
        // In an image of one column, the next pixel is the one below.
        let pixels_of = |view| {
            let Image { address, strides: [between, down, across] } = image(view);
            Image { address, strides: [between, down, if width == 1 { down } else { across }] }
        };
        let divisor = |value: usize| Divisor::<u32>::new(value as u32);
        Params {
            input: pixels_of(self.input),
            output: pixels_of(output),
            weight: axes::optional(self.weight),
            bias: axes::optional(self.bias),
            moments: Address::NULL,
            items: Items::new([images, pixels.div_ceil(chunk), 1, vectors.div_ceil(tile)]),
            images,
            channels,
            groups: Divisor::<usize>::new(self.groups),
            group_channels: divisor(channels / self.groups),
            columns: divisor(width),
            pixels: pixels as u32,
            chunk: chunk as u32,
            tile: divisor(tile),
            rows: divisor(rows),
            epsilon: self.epsilon,
            activation: self.activation.on_device(),
            vectorized: image::is_vectorized([self.input, output]),
        }
    }
}

impl<T: Float> Op<T, 4> for GroupNorm<'_, T> {}

impl<T: Float> Steps<T, 4> for GroupNorm<'_, T> {
    const NAME: &'static str = "GroupNorm";

    fn inputs(&self) -> Operands<'_> {
        let vectors = self
            .weight
            .map(|it| it.operand("weight"))
            .into_iter()
            .chain(self.bias.map(|it| it.operand("bias")));
        vectors.chain([self.input.operand("input")]).collect()
    }

    fn check(&self, output: View<T, 4>) -> Result<()> {
        let (argument, shape @ [_, height, width, channels]) =
            (|name| Argument(Self::NAME, name), self.input.shape());
        axes::require_alike(
            Self::NAME,
            ("input", &shape),
            &[("input", Some(self.input)), ("output", Some(output))],
        )?;
        if channels > MOST_CHANNELS || height.saturating_mul(width) > LONGEST_SIDE {
            return Err(
                argument("input").bad_shape(&shape, "images of under 2³⁰ pixels, and up to 16,384 channels")
            );
        } else if self.groups == 0 || !channels.is_multiple_of(self.groups) {
            return Err(
                argument("groups").bad_value(self.groups, format!("a divisor of the {channels} channels"))
            );
        } else if !(0.0..f32::INFINITY).contains(&self.epsilon) {
            return Err(argument("epsilon").bad_value(self.epsilon, "a finite number that is not negative"));
        }
        [("weight", self.weight), ("bias", self.bias)].into_iter().try_for_each(|(name, vector)| {
            vector.map_or(Ok(()), |it| axes::require_vector(argument(name), it, channels, ("input", &shape)))
        })
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        let all = Params { moments: launcher.scratch(), ..self.params(launcher, output) };
        launcher.slow_if(!all.vectorized, &slow_path::UNALIGNED_CHANNELS);
        let ([_, height, width, _], sides) = (output.shape(), [all.input, all.output]);
        let has_even_rows = |Image { strides, .. }| height == 1 || strides[1] == width * strides[2];
        let [moments, normalize] = match all.vectorized && sides.into_iter().all(has_even_rows) {
            true => [&CHANNEL_MOMENTS, &NORMALIZE],
            false => [&STRIDED_CHANNEL_MOMENTS, &STRIDED_NORMALIZE],
        };
        let image_bytes = (all.items.sizes[0].value() + 1) * all.channels * size_of::<Moments>();
        let most = launcher.properties().scratch_bytes() / image_bytes;
        for first in (0..all.images).step_by(most) {
            let from = |image: Image| Image {
                address: Address(image.address.0 + (first * image.strides[0] * size_of::<T>()) as u64),
                ..image
            };
            let images = most.min(all.images - first);
            let items = Items { count: all.items.count / all.images * images, ..all.items };
            let params = Params { input: from(all.input), output: from(all.output), images, items, ..all };
            // SAFETY: the parameters describe some images of the checked views, whose moments fit the scratch memory.
            unsafe {
                launcher.launch(launcher.blocks::<T, _>(moments, items.count), &params)?;
                launcher.launch(launcher.blocks::<f32, _>(&GROUP_MOMENTS, images * self.groups), &params)?;
                launcher.launch(launcher.blocks::<T, _>(normalize, items.count), &params)?;
            }
        }
        Ok(())
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        let params = self.params(launcher, output);
        // SAFETY: the parameters describe the checked views.
        unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, params.images * self.groups), &params) }
    }

    fn specify(&self, stream: &Stream, output: View<T, 4>) -> Result<Reference> {
        let (input, [images, height, width, channels]) = (fetch(stream, self.input)?, output.shape());
        let (Self { groups, epsilon, activation, .. }, pixels) = (*self, height * width);
        let vector =
            |it: Option<View<T, 1>>, usual: f32| it.map_or(Ok(vec![usual; channels]), |it| fetch(stream, it));
        let (weight, bias, own) = (vector(self.weight, 1.0)?, vector(self.bias, 0.0)?, channels / groups);
        let moments = |index: usize| {
            let first = index / groups * pixels * channels + index % groups * own;
            let values = (0..pixels)
                .flat_map(|pixel| &input[first + pixel * channels..][..own])
                .map(|&x| f64::from(x));
            let mean = values.clone().sum::<f64>() / (pixels * own) as f64;
            let variance = values.map(|x| (x - mean).powi(2)).sum::<f64>() / (pixels * own) as f64;
            (mean, (variance + f64::from(epsilon)).sqrt())
        };
        let moments: Vec<_> = (0..if output.len() > 0 { images * groups } else { 0 }).map(moments).collect();
        Ok(Reference::new(&output.shape(), move |row| {
            let normalised = |channel: usize| {
                let (mean, deviation) = moments[row / pixels * groups + channel / own];
                let z = (f64::from(input[row * channels + channel]) - mean) / deviation;
                // A running mean is rounded at its own size, and that moves the variance too.
                let error = (sum_error(pixels * own) + 16.0 * F32_ROUNDING * mean.abs() / deviation)
                    * (1.0 + z.abs());
                let (weight, bias) = (f64::from(weight[channel]), f64::from(bias[channel]));
                let value = z * weight + bias;
                activation
                    .specify(Expected { value, slack: error * weight.abs() + F32_ROUNDING * value.abs() })
            };
            (0..channels).map(normalised).collect()
        }))
    }
}
