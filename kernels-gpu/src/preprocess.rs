//! From a frame of bytes to a network's input: colour conversion, resizing, a crop or a border, and normalisation.
//!
//! The resized frame is never stored. An output pixel is filtered along the rows first, and then down the columns.

use core::array;

use ferrokern_simt::math::{fma, reciprocal};
use ferrokern_simt::{Float, Shared, bf16, f16, kernels, thread};

use crate::parts::image::{Image, Items, Scaling};
use crate::parts::schedule::{NAIVE_THREADS, block_items, thread_items};

/// The rows and columns of a block's tile of the output.
pub const TILE: [usize; 2] = [8, NAIVE_THREADS as usize / 8];

/// Red, green and blue, from 0 to 255.
type Colour = [f32; 3];

/// How one axis is resized and placed.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Axis {
    pub scaling: Scaling,
    /// The sizes of the frame, of the resized frame, and of the output.
    pub source: u32,
    pub resized: u32,
    pub output: u32,
    /// Where the output starts in the resized frame. With a border it is negative.
    pub offset: i32,
    /// Half of the filter's taps.
    pub radius: u32,
    /// What a distance in the frame is multiplied by. Antialiasing widens the filter, so that this is below 1.
    pub sharpness: f32,
}

/// The parameters of both kernels.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// The colours, or NV12's luma.
    pub frames: Image,
    /// NV12's second plane, or null.
    pub chroma: Image,
    pub output: Image,
    /// The output's tiles or pixels.
    pub items: Items,
    pub channels: usize,
    pub axes: [Axis; 2],
    /// For each colour, its factors of Y, Cb and Cr, and its offset.
    pub matrix: [[f32; 4]; 3],
    /// For each colour, what its level is multiplied by, and what is then added.
    pub normalization: [[f32; 2]; 3],
    pub border: f32,
    pub is_bgr: bool,
    pub is_cubic: bool,
    /// If so, it resizes as Pillow does, and otherwise as OpenCV does.
    pub is_antialiased: bool,
}

/// The taps along an axis of one resized pixel.
struct Taps {
    first: i32,
    end: i32,
    /// The pixel's place in the frame, as a whole number and a fraction.
    centre: (i32, f32),
}

/// Rounds as a byte would.
fn level(value: f32) -> f32 {
    ((value + 0.5) as u32).min(255) as f32
}

impl Axis {
    /// The resized frame's index at the output's `index`, or at its nearest edge, and whether that is outside it.
    fn resized_index(&self, index: u32) -> (u32, bool) {
        let resized = index as i32 + self.offset;
        (resized.max(0).min(self.resized as i32 - 1) as u32, resized as u32 >= self.resized)
    }
}

impl Params {
    /// Pillow leaves out the taps beyond the frame, where OpenCV repeats its edge.
    fn taps(&self, axis: usize, index: u32) -> Taps {
        let axis = &self.axes[axis];
        let (next, share) = axis.scaling.locate(axis.resized_index(index).0);
        let (first, end) = (next as i32 - axis.radius as i32, (next + axis.radius) as i32);
        let (first, end) =
            if self.is_antialiased { (first.max(0), end.min(axis.source as i32)) } else { (first, end) };
        Taps { first, end, centre: (next as i32 - 1, share) }
    }

    /// It is zero beyond the taps.
    fn weight(&self, axis: usize, taps: &Taps, tap: i32) -> f32 {
        let x = ((tap - taps.centre.0) as f32 - taps.centre.1).abs() * self.axes[axis].sharpness;
        // The cubic is Keys's, with each library's own slope at 1.
        let slope = if self.is_antialiased { -0.5 } else { -0.75 };
        match self.is_cubic {
            false => (1.0 - x).max(0.0),
            true if x < 1.0 => fma(fma(slope + 2.0, x, -slope - 3.0) * x, x, 1.0),
            true if x < 2.0 => slope * (x - 1.0) * (x - 2.0) * (x - 2.0),
            true => 0.0,
        }
    }

    fn colour(&self, image: usize, taps: [i32; 2]) -> Colour {
        let pixel = [0, 1].map(|axis| taps[axis].max(0).min(self.axes[axis].source as i32 - 1) as u32);
        let byte = |plane: &Image, pixel, channel| f32::from(plane.at::<u8>(image, pixel, channel).load());
        if !self.chroma.address.is_some() {
            return array::from_fn(|i| byte(&self.frames, pixel, if self.is_bgr { 2 - i } else { i }));
        }
        let (y, [cb, cr]) =
            (byte(&self.frames, pixel, 0), [0, 1].map(|i| byte(&self.chroma, pixel.map(|it| it / 2), i)));
        self.matrix.map(|[a, b, c, offset]| fma(a, y, fma(b, cb, fma(c, cr, offset))).clamp(0.0, 255.0))
    }

    /// The frame's `row`, filtered at these `columns`.
    fn along_row(&self, image: usize, row: i32, columns: &Taps) -> Colour {
        let mut mean = WeightedMean::default();
        for column in columns.first..columns.end {
            mean.add(self.weight(1, columns, column), self.colour(image, [row, column]));
        }
        // Pillow keeps bytes between its two passes, which cuts off a cubic's overshoot.
        if self.is_antialiased { mean.get().map(level) } else { mean.get() }
    }

    fn filtered(&self, image: usize, rows: &Taps, columns: &Taps) -> Colour {
        let mut mean = WeightedMean::default();
        for row in rows.first..rows.end {
            mean.add(self.weight(0, rows, row), self.along_row(image, row, columns));
        }
        mean.get()
    }

    fn store<T: Float>(&self, image: usize, pixel: [u32; 2], colour: Colour) {
        let is_border = self.axes[0].resized_index(pixel[0]).1 | self.axes[1].resized_index(pixel[1]).1;
        for i in 0..3 {
            let ([factor, offset], level) =
                (self.normalization[i], if is_border { self.border } else { level(colour[i]) });
            self.output.at(image, pixel, i).store(T::from_f32(fma(level, factor, offset)));
        }
        for channel in 3..self.channels {
            self.output.at(image, pixel, channel).store(T::from_f32(0.0));
        }
    }
}

#[derive(Default)]
struct WeightedMean {
    sums: Colour,
    weight: f32,
}

impl WeightedMean {
    fn add(&mut self, weight: f32, colour: Colour) {
        *self = Self {
            sums: array::from_fn(|i| fma(weight, colour[i], self.sums[i])),
            weight: self.weight + weight,
        };
    }

    fn get(&self) -> Colour {
        self.sums.map(|sum| sum * reciprocal(self.weight))
    }
}

/// Antialiased filters overlap. So a block filters each row of the frame once, and shares that through shared memory.
fn tuned<T: Float>(params: &Params) {
    let ([height, width], me) = (TILE.map(|side| side as u32), thread::index());
    let shared = |row: u32, i: usize| Shared::<f32>::base().at((3 * row + i as u32) * width + me % width);
    thread::await_inputs();
    for item in block_items(params.items.count) {
        let (image, [down, across], _) = params.items.place(item);
        let pixel = [down * height + me / width, across * width + me % width];
        let (rows, columns) = (params.taps(0, pixel[0]), params.taps(1, pixel[1]));
        let colour = if params.is_antialiased {
            let (mut mean, mut first) = (WeightedMean::default(), params.taps(0, down * height).first);
            let end = params.taps(0, down * height + height - 1).end;
            while first < end {
                let own = params.along_row(image, (first + (me / width) as i32).min(end - 1), &columns);
                (0..3).for_each(|i| shared(me / width, i).store(own[i]));
                thread::sync_block();
                for row in 0..height {
                    let weight = if first + (row as i32) < end {
                        params.weight(0, &rows, first + row as i32)
                    } else {
                        0.0
                    };
                    mean.add(weight, array::from_fn(|i| shared(row, i).load()));
                }
                thread::sync_block();
                first += height as i32;
            }
            mean.get()
        } else {
            params.filtered(image, &rows, &columns)
        };
        if pixel[0] < params.axes[0].output && pixel[1] < params.axes[1].output {
            params.store::<T>(image, pixel, colour);
        }
    }
}

fn naive<T: Float>(params: &Params) {
    for item in thread_items(params.items.count) {
        let (image, pixel, _) = params.items.place(item);
        params.store::<T>(
            image,
            pixel,
            params.filtered(image, &params.taps(0, pixel[0]), &params.taps(1, pixel[1])),
        );
    }
}

kernels! {
    /// A block for each tile.
    pub static TUNED: Params = preprocess<T in [f16, bf16, f32, i8]> {
        body: tuned::<T>, targets: Both, threads: NAIVE_THREADS, blocks_per_sm: 3,
        shared_bytes: NAIVE_THREADS as usize * size_of::<Colour>(),
    }
    /// A thread for each pixel.
    pub static NAIVE: Params = preprocess_naive<T in [f16, bf16, f32, i8]> {
        body: naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
