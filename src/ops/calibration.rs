//! Finding the scales of INT8 activations.

use std::fmt;

use ferrokern_kernels::calibration::{BINS, DROPPED_BITS, NAIVE, Params, TUNED, bin};
use ferrokern_kernels::parts::image::Items;
use ferrokern_kernels::parts::schedule::NAIVE_THREADS;
use ferrokern_simt::Address;

use super::Launcher;
use super::image::{self, image};
use super::sealed::Steps;
use crate::device::Operands;
use crate::error::Argument;
use crate::reference::{Expected, Tolerance, fetch};
use crate::{Float, Op, Quantized, Reference, Result, Stream, Tensor, View, ViewMut};

/// That many fit an SM's shared memory on Hopper. More would only add to the clearing and the adding up of bins.
const BLOCKS_PER_SM: usize = 3;

/// A histogram on the device of one tensor's magnitudes, over all the sample inputs that [`Observe`] has added. Its
/// bins are 1/64 of their magnitude apart, or less.
///
/// ```
/// use ferrokern::{Calibration, Observe, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[0.5f32, -127.0, 3.0, 254.0], [1, 1, 1, 4])?;
/// let mut calibration = Calibration::new(&stream)?;
///
/// Observe::new(&x).launch(&stream, &mut calibration)?;
/// assert_eq!(calibration.i8_scale(&stream, 100.0)?, 2.0);
/// assert_eq!(calibration.i8_scale(&stream, 75.0)?, 1.0);
/// # Ok::<(), ferrokern::Error>(())
/// ```
pub struct Calibration {
    /// The low word of each bin's count, and its high word.
    counts: Tensor<i32, 2>,
}

fn joined(words: &[i32]) -> Vec<u64> {
    (0..BINS).map(|bin| u64::from(words[BINS + bin] as u32) << 32 | u64::from(words[bin] as u32)).collect()
}

impl Calibration {
    /// One that has seen nothing.
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { counts: stream.zeros([2, BINS])? })
    }

    /// Waits for the histogram, and returns the scale under which `percentile` percent of the magnitudes fit an `i8`.
    /// With 100 that is the largest, rounded up to its bin, over 127. A little less, such as 99.99, clips outliers and
    /// gives the rest finer steps.
    ///
    /// # Errors
    /// If `percentile` is not above 0 and up to 100, or it has seen nothing, NaN or infinity.
    pub fn i8_scale(&self, stream: &Stream, percentile: f64) -> Result<f32> {
        let argument = |name| Argument("Calibration::i8_scale", name);
        if !(percentile > 0.0 && percentile <= 100.0) {
            return Err(argument("percentile").bad_value(percentile, "a number above 0, up to 100"));
        }
        let counts = joined(&stream.download(&self.counts)?);
        let total: u64 = counts.iter().sum();
        if total == 0 {
            return Err(argument("samples").bad_value(0, "at least one element"));
        } else if counts[BINS - 1] > 0 {
            return Err(argument("samples").bad_value(f32::NAN, "only finite elements"));
        }
        let (allowed, mut clipped) = ((total as f64 * (100.0 - percentile) / 100.0) as u64, 0);
        let last = counts.iter().rposition(|count| {
            clipped += count;
            clipped > allowed
        });
        // Any scale serves a tensor of zeros, so one is taken that overflows nothing.
        let magnitude =
            last.filter(|&bin| bin > 0).map_or(1.0, |bin| f32::from_bits((bin as u32) << DROPPED_BITS));
        Ok((magnitude / i8::MAX_VALUE).max(f32::MIN_POSITIVE))
    }
}

impl<'a> From<&'a Calibration> for View<'a, i32, 2> {
    fn from(calibration: &'a Calibration) -> Self {
        calibration.counts.view()
    }
}

impl<'a> From<&'a mut Calibration> for ViewMut<'a, i32, 2> {
    fn from(calibration: &'a mut Calibration) -> Self {
        calibration.counts.view_mut()
    }
}

impl fmt::Debug for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Calibration").finish_non_exhaustive()
    }
}

/// Adds the magnitudes of `[batch, height, width, channels]` to a [`Calibration`], which is its output. Channels are
/// contiguous.
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Observe<'a, T: Float> {
    input: View<'a, T, 4>,
}

impl<'a, T: Float> Observe<'a, T> {
    /// Reads `input`.
    pub fn new(input: impl Into<View<'a, T, 4>>) -> Self {
        Self { input: input.into() }
    }

    /// An item is so many `channels` of a pixel.
    fn params(&self, output: View<i32, 2>, channels: usize) -> Params {
        let [images, height, width, all] = self.input.shape();
        Params {
            input: image(self.input),
            items: Items::new([images, height, width, all.div_ceil(channels)]),
            channels: all,
            counts: [0, output.strides()[0]].map(|offset| Address(output.address_of(offset))),
            vectorized: image::is_vectorized([self.input]),
        }
    }
}

impl<T: Float> Op<i32, 2> for Observe<'_, T> {}

impl<T: Float> Steps<i32, 2> for Observe<'_, T> {
    const NAME: &'static str = "Observe";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input")].into_iter().collect()
    }

    fn updates_output(&self) -> bool {
        true
    }

    fn check(&self, output: View<i32, 2>) -> Result<()> {
        if output.shape() != [2, BINS] || output.strides()[1] != 1 {
            return Err(Argument(Self::NAME, "output").bad_shape(&output.shape(), "that of a `Calibration`"));
        }
        image::require_image(Argument(Self::NAME, "input"), self.input)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<i32, 2>) -> Result<()> {
        let (params, most) =
            (self.params(output, T::PER_VECTOR), BLOCKS_PER_SM * launcher.properties().sm_count as usize);
        // A block counts in 32 bits.
        let blocks =
            params.items.count.div_ceil(NAIVE_THREADS as usize).min(most).max(params.items.count >> 27);
        // SAFETY: the parameters describe the checked views.
        unsafe { launcher.launch(launcher.blocks::<T, _>(&TUNED, blocks), &params) }
    }

    fn naive(&self, launcher: &mut Launcher, output: View<i32, 2>) -> Result<()> {
        // SAFETY: as above.
        unsafe {
            launcher.launch(launcher.threads::<T, _>(&NAIVE, self.input.len()), &self.params(output, 1))
        }
    }

    fn specify(&self, stream: &Stream, output: View<i32, 2>) -> Result<Reference> {
        let mut counts = joined(&stream.download(output)?);
        fetch(stream, self.input)?.into_iter().for_each(|x| counts[bin(x)] = counts[bin(x)].wrapping_add(1));
        let word =
            |count: u64, row: usize| Expected { value: ((count >> (32 * row)) as i32).into(), slack: 0.0 };
        let reference = Reference::new(&output.shape(), move |row| {
            counts.iter().map(|&count| word(count, row)).collect()
        });
        Ok(Reference { tolerance: Tolerance::None, ..reference })
    }
}
