//! Resizing feature maps.

use ferrokern_kernels::parts::image::{Items, Scaling};
use ferrokern_kernels::resize::{NAIVE, Params, TUNED};

use super::image::{self, Pixels, image};
use super::sealed::Steps;
use super::{Launcher, slow_path};
use crate::device::Operands;
use crate::error::Argument;
use crate::reference::{Expected, F32_ROUNDING, Tolerance};
use crate::{Element, Op, Reference, Result, Stream, View};

/// Resizes `[batch, height, width, channels]` to the output's height and width, as PyTorch's `interpolate` does when it
/// is given a size. For photographs, see [`Preprocess`](crate::Preprocess).
///
/// `T` is a float, or `i8`, whose scale stays the same. Channels are contiguous. The nearest pixel is exact, and a
/// bilinear one is within a few `f32` roundings of its largest neighbour.
///
/// ```
/// use ferrokern::{Op, Resize};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let (x, mut y) = (stream.upload(&[0.0f32, 8.0], [1, 1, 2, 1])?, stream.zeros([1, 1, 4, 1])?);
///
/// Resize::bilinear(&x).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [0.0, 2.0, 6.0, 8.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Resize<'a, T: Element> {
    input: View<'a, T, 4>,
    is_bilinear: bool,
    aligns_corners: bool,
}

impl<'a, T: Element> Resize<'a, T> {
    /// Pixel `i` takes the input's pixel ⌊i · input size / output size⌋.
    pub fn nearest(input: impl Into<View<'a, T, 4>>) -> Self {
        const { assert!(image::is_float_or_i8::<T>(), "Resize takes floats or i8") };
        Self { input: input.into(), is_bilinear: false, aligns_corners: false }
    }

    /// Each pixel is a weighted mean of four. The two images' outer edges coincide.
    pub fn bilinear(input: impl Into<View<'a, T, 4>>) -> Self {
        Self { is_bilinear: true, ..Self::nearest(input) }
    }

    /// Has the centres of the corner pixels coincide instead. It is only for bilinear resizing.
    pub fn align_corners(self) -> Self {
        Self { aligns_corners: true, ..self }
    }

    fn ratios(&self, output: View<T, 4>) -> [f32; 2] {
        [1, 2].map(|axis| self.input.shape()[axis] as f32 / output.shape()[axis] as f32)
    }

    /// An item is so many `channels` of a pixel.
    fn params(&self, output: View<T, 4>, channels: usize) -> Params {
        let (shape @ [images, height, width, all], source) = (output.shape(), image::size(self.input));
        Params {
            input: image(self.input),
            output: image(output),
            items: Items::new([images, height, width, all.div_ceil(channels)]),
            channels: all,
            scalings: [0, 1].map(|axis| Scaling::new(source[axis], shape[1 + axis], self.aligns_corners)),
            last: source.map(|side| side as u32 - 1),
            ratios: self.ratios(output),
            is_bilinear: self.is_bilinear,
            vectorized: image::is_vectorized([self.input, output]),
        }
    }
}

impl<T: Element> Op<T, 4> for Resize<'_, T> {}

impl<T: Element> Steps<T, 4> for Resize<'_, T> {
    const NAME: &'static str = "Resize";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input")].into_iter().collect()
    }

    fn check(&self, output: View<T, 4>) -> Result<()> {
        let (argument, input, shape) =
            (|name| Argument(Self::NAME, name), self.input.shape(), output.shape());
        argument("output").require_shape(
            &shape,
            &[input[0], shape[1], shape[2], input[3]],
            ("input", &input),
        )?;
        if self.input.len() == 0 && output.len() > 0 {
            return Err(argument("input").bad_shape(&input, "images of at least one pixel"));
        } else if self.aligns_corners && !self.is_bilinear {
            return Err(argument("align_corners").bad_value(true, "it only in bilinear resizing"));
        }
        image::require_image(argument("input"), self.input)?;
        image::require_image(argument("output"), output)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        let params = self.params(output, T::PER_VECTOR);
        launcher.slow_if(!params.vectorized, &slow_path::UNALIGNED_CHANNELS);
        // SAFETY: the parameters describe the checked views.
        unsafe { launcher.launch(launcher.threads::<T, _>(&TUNED, params.items.count), &params) }
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        // SAFETY: as above.
        unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, output.len()), &self.params(output, 1)) }
    }

    fn specify(&self, stream: &Stream, output: View<T, 4>) -> Result<Reference> {
        let (input, source, size) =
            (Pixels::fetch(stream, self.input)?, image::size(self.input), image::size(output));
        let (Self { is_bilinear, aligns_corners, .. }, ratios) = (*self, self.ratios(output));
        let reference = Reference::new(&output.shape(), move |row| {
            let (image, pixel) = image::place(row, size);
            let [rows, columns] = [0, 1].map(|axis| match is_bilinear {
                true => neighbours(pixel[axis], [source[axis], size[axis]], aligns_corners).to_vec(),
                false => vec![(((pixel[axis] as f32 * ratios[axis]) as usize).min(source[axis] - 1), 1.0)],
            });
            let resized = |channel: usize| {
                let taps = rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column)));
                taps.fold(Expected { value: 0.0, slack: 0.0 }, |sum, (row, column)| {
                    let x = f64::from(input.at(image, [row.0, column.0])[channel]);
                    Expected {
                        value: sum.value + row.1 * column.1 * x,
                        slack: sum.slack + 8.0 * F32_ROUNDING * x.abs(),
                    }
                })
            };
            (0..input.shape[3]).map(resized).collect()
        });
        Ok(Reference {
            tolerance: if is_bilinear { Tolerance::OwnSlack } else { Tolerance::None },
            ..reference
        })
    }
}

/// The two pixels of the `source` on either side of pixel `index` of the `target`, with their weights.
fn neighbours(index: usize, [source, target]: [usize; 2], aligns_corners: bool) -> [(usize, f64); 2] {
    let place = match aligns_corners {
        true => (index * (source - 1)) as f64 / (target - 1).max(1) as f64,
        false => ((2 * index + 1) * source) as f64 / (2 * target) as f64 - 0.5,
    };
    let (before, share) = (place.floor(), place - place.floor());
    [(before as usize, 1.0 - share), (((before + 1.0) as usize).min(source - 1), share)]
}
