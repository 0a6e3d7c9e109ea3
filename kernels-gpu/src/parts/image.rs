//! Batches of images in NHWC, and the windows that slide over them. A pair is for the rows, then the columns.
//!
//! Coordinates are `u32`s that wrap, so one comparison finds those in the padding on either side.

use core::array;

use ferrokern_simt::{Address, Global};

use super::divisor::Divisor;

/// A coordinate that no window's corner or tap can bring into an image.
pub(crate) const NOWHERE: u32 = 1 << 31;

/// A batch whose channels are contiguous.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Image {
    /// Null for one that was left out.
    pub address: Address,
    /// Elements between images, rows and columns.
    pub strides: [usize; 3],
}

impl Image {
    /// Elements from an image's first pixel to `pixel`, which may lie in the padding.
    pub(crate) fn offset(&self, pixel: [u32; 2]) -> usize {
        let along = |axis: usize| (pixel[axis] as i32 as usize).wrapping_mul(self.strides[1 + axis]);
        along(0).wrapping_add(along(1))
    }

    pub(crate) fn at<T>(&self, image: usize, pixel: [u32; 2], channel: usize) -> Global<T> {
        self.address.of().at(image * self.strides[0] + channel).at(self.offset(pixel))
    }
}

/// How a filter's or a pool's window slides over an image.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Geometry {
    /// Of the image.
    pub size: [u32; 2],
    pub window: [u32; 2],
    pub stride: [u32; 2],
    pub dilation: [u32; 2],
    /// Before the first row and the first column.
    pub padding: [u32; 2],
}

impl Geometry {
    /// The first pixel of the window of the output's `pixel`.
    pub(crate) fn corner(&self, pixel: [u32; 2]) -> [u32; 2] {
        array::from_fn(|axis| pixel[axis].wrapping_mul(self.stride[axis]).wrapping_sub(self.padding[axis]))
    }

    /// The pixel under `tap` of the window at `corner`.
    pub(crate) fn under(&self, corner: [u32; 2], tap: [u32; 2]) -> [u32; 2] {
        array::from_fn(|axis| corner[axis].wrapping_add(tap[axis].wrapping_mul(self.dilation[axis])))
    }

    pub(crate) fn contains(&self, pixel: [u32; 2]) -> bool {
        (pixel[0] < self.size[0]) & (pixel[1] < self.size[1])
    }
}

/// Numbers the parts of a batch's pixels, such as their channels or their vectors.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Items {
    /// How many there are.
    pub count: usize,
    /// Rows, columns, and the parts of a pixel.
    pub sizes: [Divisor<usize>; 3],
}

impl Items {
    /// For so many images, rows, columns and parts.
    pub fn new([images, sizes @ ..]: [usize; 4]) -> Self {
        Self { count: images * sizes.iter().product::<usize>(), sizes: sizes.map(Divisor::<usize>::new) }
    }

    /// The image, the pixel and the part of `item`.
    pub(crate) fn place(&self, item: usize) -> (usize, [u32; 2], usize) {
        let (pixel, part) = self.sizes[2].div_rem(item);
        let (line, column) = self.sizes[1].div_rem(pixel);
        let (image, row) = self.sizes[0].div_rem(line);
        (image, [row as u32, column as u32], part)
    }
}

/// Maps an axis of a resized image to its source. It works in integers, since an `f32` is off by a thousandth of a
/// pixel in a large image.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Scaling {
    step: usize,
    offset: usize,
    denominator: Divisor<usize>,
    inverse: f32,
}

impl Scaling {
    /// Aligns the outer edges of the end pixels, or else their `centres`.
    pub fn new(source: usize, target: usize, centres: bool) -> Self {
        let (step, offset, denominator) = match centres {
            true => (source - 1, (target - 1).max(1), (target - 1).max(1)),
            false => (2 * source, source + target, 2 * target),
        };
        let inverse = (1.0 / denominator as f64) as f32;
        Self { step, offset, denominator: Divisor::<usize>::new(denominator), inverse }
    }

    /// The first source pixel whose centre lies after that of `index`, and the share of the way there from the one
    /// before.
    pub(crate) fn locate(&self, index: u32) -> (u32, f32) {
        let (next, rest) = self.denominator.div_rem(index as usize * self.step + self.offset);
        (next as u32, rest as u32 as f32 * self.inverse)
    }
}
