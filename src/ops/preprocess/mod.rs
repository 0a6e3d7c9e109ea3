//! From a frame of bytes to a network's input.

mod reference;

use ferrokern_kernels::parts::image::{Image, Items, Scaling};
use ferrokern_kernels::preprocess::{Axis, NAIVE, Params, TILE, TUNED};

use super::Launcher;
use super::image::{self, image};
use super::sealed::Steps;
use crate::device::Operands;
use crate::error::Argument;
use crate::{Element, Op, Reference, Result, Stream, View};

/// An antialiased filter can be four times as wide as its frame, and its taps must still fit the coordinates.
const LONGEST_FRAME: usize = 1 << 28;

/// BT.601 in the range of video, as OpenCV converts NV12.
const BT601: [[f32; 4]; 3] = {
    const fn colour(cb: f32, cr: f32) -> [f32; 4] {
        [255.0 / 219.0, cb, cr, -16.0 * 255.0 / 219.0 - 128.0 * (cb + cr)]
    }
    [colour(0.0, 1.596_027), colour(-0.391_762, -0.812_968), colour(2.017_232, 0.0)]
};

/// The bytes of a pixel. A fourth is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum PixelFormat {
    Rgb,
    Bgr,
    Rgba,
    Bgra,
}

/// Resizes frames of bytes, crops them or adds a border, and normalises them, in one kernel.
///
/// The output is `[batch, height, width, channels]`, of a float type or `i8`. Its first three channels are red, green
/// and blue, and any others are zero. By default a frame is stretched to that size by an antialiased bilinear filter,
/// and its levels are divided by 255. A pair is for the rows, then the columns.
///
/// A resized pixel is rounded to a level, and is within one level of Pillow 13's, or [without
/// antialiasing](Self::without_antialiasing) of OpenCV's.
///
/// ```
/// use ferrokern::{Op, PixelFormat, Preprocess};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let frame = stream.upload(&[[0u8, 0, 255]; 8].concat(), [1, 2, 4, 3])?;
/// let mut pixels = stream.zeros::<f32, 4>([1, 1, 1, 4])?;
///
/// Preprocess::new(&frame, PixelFormat::Bgr).normalize([0.5; 3], [0.5; 3]).launch(&stream, &mut pixels)?;
/// assert_eq!(stream.download(&pixels)?.iter().map(|x| x.round()).collect::<Vec<_>>(), [1.0, -1.0, -1.0, 0.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Preprocess<'a> {
    frames: View<'a, u8, 4>,
    source: Source<'a>,
    matrix: [[f32; 4]; 3],
    fit: Fit,
    corner: Option<[usize; 2]>,
    border: u8,
    is_cubic: bool,
    is_antialiased: bool,
    mean: [f32; 3],
    deviation: [f32; 3],
}

#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    Interleaved(PixelFormat),
    /// With the chroma.
    Nv12(View<'a, u8, 4>),
}

/// The size of the resized frame.
#[derive(Clone, Copy, Debug)]
enum Fit {
    Stretched,
    Sized([usize; 2]),
    Letterboxed,
}

impl<'a> Preprocess<'a> {
    /// `frames` is `[batch, height, width, 3 or 4]`. For rows with a pitch, slice a wider tensor.
    pub fn new(frames: impl Into<View<'a, u8, 4>>, format: PixelFormat) -> Self {
        Self {
            frames: frames.into(),
            source: Source::Interleaved(format),
            matrix: BT601,
            fit: Fit::Stretched,
            corner: None,
            border: 0,
            is_cubic: false,
            is_antialiased: true,
            mean: [0.0; 3],
            deviation: [1.0; 3],
        }
    }

    /// NV12: `luma` is `[batch, height, width, 1]`, and `chroma` is Cb and Cr in `[batch, ⌈height / 2⌉, ⌈width / 2⌉,
    /// 2]`. It is converted as BT.601 in the range of video.
    pub fn nv12(luma: impl Into<View<'a, u8, 4>>, chroma: impl Into<View<'a, u8, 4>>) -> Self {
        Self { source: Source::Nv12(chroma.into()), ..Self::new(luma, PixelFormat::Rgb) }
    }

    /// Converts NV12 in another way. Red, green and blue each have factors for the bytes Y, Cb and Cr, and an offset.
    pub fn matrix(self, matrix: [[f32; 4]; 3]) -> Self {
        Self { matrix, ..self }
    }

    /// Resizes to `size`, and crops its centre. Where the output is larger, it has a black border.
    pub fn resize(self, size: [usize; 2]) -> Self {
        Self { fit: Fit::Sized(size), ..self }
    }

    /// Crops the resized frame from this `corner` instead.
    pub fn crop_at(self, corner: [usize; 2]) -> Self {
        Self { corner: Some(corner), ..self }
    }

    /// Keeps a frame's proportions, and centres it in a grey border of this `level`. YOLO's is 114.
    pub fn letterbox(self, level: u8) -> Self {
        Self { fit: Fit::Letterboxed, border: level, ..self }
    }

    /// Takes a bicubic filter.
    pub fn bicubic(self) -> Self {
        Self { is_cubic: true, ..self }
    }

    /// Resizes as OpenCV does, from the nearest 2 × 2 or 4 × 4 pixels. That is faster for a large frame.
    pub fn without_antialiasing(self) -> Self {
        Self { is_antialiased: false, ..self }
    }

    /// Writes `(level / 255 - mean) / deviation` for each colour. For `i8`, multiply the deviations by its scale.
    pub fn normalize(self, mean: [f32; 3], deviation: [f32; 3]) -> Self {
        Self { mean, deviation, ..self }
    }

    /// The resized frame's size, and where an output of `size` starts in it.
    fn placement(&self, size: [usize; 2]) -> ([usize; 2], [isize; 2]) {
        let source = image::size(self.frames);
        let resized = match self.fit {
            Fit::Stretched => size,
            Fit::Sized(resized) => resized,
            Fit::Letterboxed => {
                let ratio = f64::min(size[0] as f64 / source[0] as f64, size[1] as f64 / source[1] as f64);
                source.map(|side| ((side as f64 * ratio).round_ties_even() as usize).max(1))
            }
        };
        let offset = |axis: usize| {
            self.corner.map_or((resized[axis] as isize - size[axis] as isize) / 2, |it| it[axis] as isize)
        };
        (resized, [0, 1].map(offset))
    }

    /// The axis that is filtered last, and then the other. Pillow rounds to bytes between its passes, and since version
    /// 13 takes the vertical one first if that drops over twice as many rows as the other drops columns.
    fn order(&self, resized: [usize; 2]) -> [usize; 2] {
        let dropped = [0, 1].map(|axis| image::size(self.frames)[axis].saturating_sub(resized[axis]));
        if self.is_antialiased && dropped[0] > 2 * dropped[1] { [1, 0] } else { [0, 1] }
    }

    /// For each colour, what its level is multiplied by, and what is then added.
    fn normalization(&self) -> [[f64; 2]; 3] {
        [0, 1, 2].map(|i| [1.0 / 255.0, -f64::from(self.mean[i])].map(|it| it / f64::from(self.deviation[i])))
    }

    /// An item is a `tile` of pixels.
    fn params<T: Element>(&self, output: View<T, 4>, tile: [usize; 2]) -> Params {
        let ([images, height, width, channels], source) = (output.shape(), image::size(self.frames));
        let (resized, offsets) = self.placement([height, width]);
        // The kernel always filters along its rows first, so for the other order it gets everything transposed.
        let order = self.order(resized);
        let turned = |image: Image| Image {
            strides: [0, 1 + order[0], 1 + order[1]].map(|i| image.strides[i]),
            ..image
        };
        let [down, across] = [0, 1].map(|i| [height, width][order[i]].div_ceil(tile[i]));
        let axis = |i: usize| {
            let widened = if self.is_antialiased { source[i].max(resized[i]) } else { resized[i] };
            Axis {
                scaling: Scaling::new(source[i], resized[i], false),
                source: source[i] as u32,
                resized: resized[i] as u32,
                output: [height, width][i] as u32,
                offset: offsets[i] as i32,
                radius: (widened << u32::from(self.is_cubic)).div_ceil(resized[i]) as u32,
                sharpness: (resized[i] as f64 / widened as f64) as f32,
            }
        };
        Params {
            frames: turned(image(self.frames)),
            chroma: turned(self.chroma().map(image).unwrap_or_default()),
            output: turned(image(output)),
            items: Items::new([images, down, across, 1]),
            channels,
            axes: order.map(axis),
            matrix: self.matrix,
            normalization: self.normalization().map(|pair| pair.map(|it| it as f32)),
            border: self.border.into(),
            is_bgr: self.is_bgr(),
            is_cubic: self.is_cubic,
            is_antialiased: self.is_antialiased,
        }
    }

    fn chroma(&self) -> Option<View<'a, u8, 4>> {
        if let Source::Nv12(chroma) = self.source { Some(chroma) } else { None }
    }

    fn is_bgr(&self) -> bool {
        matches!(self.source, Source::Interleaved(PixelFormat::Bgr | PixelFormat::Bgra))
    }
}

impl<T: Element> Op<T, 4> for Preprocess<'_> {}

impl<T: Element> Steps<T, 4> for Preprocess<'_> {
    const NAME: &'static str = "Preprocess";

    fn inputs(&self) -> Operands<'_> {
        [self.frames.operand("frames")]
            .into_iter()
            .chain(self.chroma().map(|it| it.operand("chroma")))
            .collect()
    }

    fn check(&self, output: View<T, 4>) -> Result<()> {
        const { assert!(image::is_float_or_i8::<T>(), "Preprocess writes floats or i8") };
        let argument = |name| Argument(<Self as Steps<T, 4>>::NAME, name);
        let (frames @ [images, height, width, _], shape) = (self.frames.shape(), output.shape());
        let bytes = match self.source {
            Source::Interleaved(PixelFormat::Rgb | PixelFormat::Bgr) => 3,
            Source::Interleaved(PixelFormat::Rgba | PixelFormat::Bgra) => 4,
            Source::Nv12(_) => 1,
        };
        let are_sides = |pair: [usize; 2]| pair.iter().all(|side| (1..=LONGEST_FRAME).contains(side));
        if frames[3] != bytes || !are_sides([height, width]) {
            return Err(argument("frames")
                .bad_shape(&frames, format!("sides of 1 to 2²⁸ pixels, of {bytes} byte(s) each")));
        } else if shape[0] != images || shape[3] < 3 {
            return Err(
                argument("output").bad_shape(&shape, format!("{images} image(s) of at least 3 channels"))
            );
        }
        if let Some(chroma) = self.chroma() {
            let expected = [images, height.div_ceil(2), width.div_ceil(2), 2];
            argument("chroma").require_shape(&chroma.shape(), &expected, ("luma", &frames))?;
            image::require_image(argument("chroma"), chroma)?;
        }
        match (self.fit, self.corner) {
            (Fit::Sized(size), _) if !are_sides(size) => {
                return Err(argument("resize").bad_value(size, "sides of 1 to 2²⁸"));
            }
            (_, Some(corner)) if corner.iter().any(|&it| it > LONGEST_FRAME) => {
                return Err(argument("crop_at").bad_value(corner, "a corner within 2²⁸ pixels"));
            }
            _ => {}
        }
        if !self.normalization().as_flattened().iter().all(|&it| (it as f32).is_finite()) {
            let expected = "finite means, and deviations that are not 0";
            return Err(argument("normalize").bad_value((self.mean, self.deviation), expected));
        } else if !self.matrix.as_flattened().iter().all(|it| it.is_finite()) {
            return Err(argument("matrix").bad_value(self.matrix, "finite numbers"));
        }
        image::require_image(argument("frames"), self.frames)?;
        image::require_image(argument("output"), output)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        let params = self.params(output, TILE);
        // SAFETY: the parameters describe the checked views, and the kernel clamps each tap to the frame.
        unsafe { launcher.launch(launcher.blocks::<T, _>(&TUNED, params.items.count), &params) }
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        let params = self.params(output, [1; 2]);
        // SAFETY: as above.
        unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, params.items.count), &params) }
    }

    fn specify(&self, stream: &Stream, output: View<T, 4>) -> Result<Reference> {
        reference::specify(self, stream, output)
    }
}
