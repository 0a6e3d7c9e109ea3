//! What the ops on images share. An image is `[batch, height, width, channels]`, and a pair is for the rows, then the
//! columns.

use std::array;

use ferrokern_kernels::parts::image::{Geometry, Image};
use ferrokern_simt::ScalarKind;

use super::axes::{self, stride_of};
use crate::error::Argument;
use crate::reference::fetch;
use crate::{Element, Result, Stream, View};

/// The kernels' coordinates have 32 bits, with room for a sign and for a window past the end.
pub const LONGEST_SIDE: usize = (1 << 30) - 1;

pub fn image<T: Element>(view: View<T, 4>) -> Image {
    Image { address: view.address(), strides: array::from_fn(|axis| stride_of(view, axis)) }
}

/// The height and the width.
pub fn size<T: Element>(view: View<T, 4>) -> [usize; 2] {
    [view.shape()[1], view.shape()[2]]
}

/// Whether every pixel is whole, aligned runs of so many `elements`.
pub fn has_runs<T: Element>(view: View<T, 4>, elements: usize) -> bool {
    let Image { address, strides } = image(view);
    address.0.is_multiple_of((elements * size_of::<T>()) as u64)
        && strides.iter().chain(&view.shape()[3..]).all(|it| it.is_multiple_of(elements))
}

/// Whether every pixel of each view is whole, aligned vectors.
pub fn is_vectorized<T: Element, const N: usize>(views: [View<T, 4>; N]) -> bool {
    views.into_iter().all(|view| has_runs(view, T::PER_VECTOR))
}

/// Whether the kernels that take floats or INT8 are built for `T`.
pub const fn is_float_or_i8<T: Element>() -> bool {
    matches!(T::KIND, ScalarKind::F16 | ScalarKind::Bf16 | ScalarKind::F32 | ScalarKind::I8)
}

pub fn require_image<T: Element>(argument: Argument, view: View<T, 4>) -> Result<()> {
    if view.shape()[1..].iter().any(|&size| size > LONGEST_SIDE) {
        return Err(argument.bad_shape(&view.shape(), "a height, a width and channels below 2³⁰"));
    }
    axes::require_rows(argument, view)
}

/// The image and the pixel of a reference's `row`, in an output of this `size`.
pub fn place(row: usize, size: [usize; 2]) -> (usize, [usize; 2]) {
    (row / size[1] / size[0], [row / size[1] % size[0], row % size[1]])
}

/// A downloaded image.
pub struct Pixels {
    values: Vec<f32>,
    pub shape: [usize; 4],
}

impl Pixels {
    pub fn fetch<T: Element>(stream: &Stream, view: View<T, 4>) -> Result<Self> {
        Ok(Self { values: fetch(stream, view)?, shape: view.shape() })
    }

    /// The channels of a pixel.
    pub fn at(&self, image: usize, [row, column]: [usize; 2]) -> &[f32] {
        let [_, height, width, channels] = self.shape;
        &self.values[((image * height + row) * width + column) * channels..][..channels]
    }
}

/// How a window slides over an image.
#[derive(Clone, Copy, Debug)]
pub struct Sliding {
    pub window: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    /// Before the image, then after it.
    pub padding: [[usize; 2]; 2],
    /// Whether a last window may hang over the padding, as under PyTorch's `ceil_mode`.
    pub rounds_up: bool,
}

impl Sliding {
    pub fn new(window: [usize; 2]) -> Self {
        Self { window, stride: [1; 2], dilation: [1; 2], padding: [[0; 2]; 2], rounds_up: false }
    }

    /// The pixels from a window's first to its last.
    pub fn span(&self, axis: usize) -> usize {
        (self.window[axis] - 1).saturating_mul(self.dilation[axis]).saturating_add(1)
    }

    /// The size of the output for an input of `size`. `window` is the argument that gave the window.
    pub fn output_size(&self, window @ Argument(op, _): Argument, size: [usize; 2]) -> Result<[usize; 2]> {
        for (name, pair) in [("stride", self.stride), ("dilation", self.dilation)] {
            if pair.iter().any(|step| !(1..=LONGEST_SIDE).contains(step)) {
                return Err(Argument(op, name).bad_value(pair, "steps of at least 1, and below 2³⁰"));
            }
        }
        let [before, after] = self.padding;
        let padded = [0, 1].map(|axis| size[axis].saturating_add(before[axis]).saturating_add(after[axis]));
        if padded.iter().any(|&side| side > LONGEST_SIDE) {
            return Err(
                Argument(op, "padding").bad_value(self.padding, "a padded image with sides below 2³⁰")
            );
        }
        let along = |axis: usize| {
            let (stride, overhang) =
                (self.stride[axis], if self.rounds_up { self.stride[axis] - 1 } else { 0 });
            let span =
                (self.window[axis] > 0).then(|| self.span(axis)).filter(|&span| span <= LONGEST_SIDE)?;
            let last = (padded[axis] + overhang).checked_sub(span)? / stride;
            // No window that hangs over starts after the image.
            Some(last + usize::from(!self.rounds_up || last * stride < size[axis] + before[axis]))
        };
        along(0).zip(along(1)).map(Into::into).ok_or_else(|| {
            let expected = format!(
                "a size of at least 1 that, under a dilation of {:?}, fits the padded image of {padded:?}",
                self.dilation
            );
            window.bad_shape(&self.window, expected)
        })
    }

    /// It must have an [`output_size`](Self::output_size).
    pub fn geometry(&self, size: [usize; 2]) -> Geometry {
        let [size, window, stride, dilation, padding] =
            [size, self.window, self.stride, self.dilation, self.padding[0]]
                .map(|pair| pair.map(|it| it as u32));
        Geometry { size, window, stride, dilation, padding }
    }

    /// For each tap of the output's `pixel`, row by row, where it lies in the padded image.
    pub fn taps(self, pixel: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
        let place =
            move |tap: [usize; 2]| array::from_fn(|i| pixel[i] * self.stride[i] + tap[i] * self.dilation[i]);
        (0..self.window[0] * self.window[1])
            .map(move |tap| place([tap / self.window[1], tap % self.window[1]]))
    }

    /// The channels at such a `place`, unless it is in the padding.
    pub fn read<'a>(&self, input: &'a Pixels, image: usize, place: [usize; 2]) -> Option<&'a [f32]> {
        let inside = |axis: usize| {
            place[axis].checked_sub(self.padding[0][axis]).filter(|&it| it < input.shape[1 + axis])
        };
        Some(input.at(image, [inside(0)?, inside(1)?]))
    }
}
