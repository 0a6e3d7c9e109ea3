//! The kernels for the usual square filters, with no dilation, on aligned pixels.
//!
//! A thread keeps its weights in registers, and goes down a segment of rows. It loads and widens each row of the input
//! once, and adds it to every row of the output that is under way.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::{Float, Global, Vector, thread};

use super::{Params, STRIP, Strip, add_products};
use crate::parts::image::Image;
use crate::parts::vectors::{load_run, opaque_pointer, store_run};

/// Channels of a thread under a filter of 3 × 3.
pub const SMALL_UNIT: usize = 4;
/// The same under a larger one, whose weights take more registers.
pub const LARGE_UNIT: usize = 2;
/// That leaves such a thread all 255.
pub const LARGE_BLOCKS_PER_SM: u32 = 2;

/// Rows of the output that L2 is asked ahead for, beyond the one in registers. On an H100, four are 13% slower.
const ROWS_AHEAD: u32 = 1;
/// The most pixels of a row of the input that a strip covers.
const LONGEST_SPAN: usize = 11;

/// Whether there is a kernel for a filter of this `side` at this `stride`.
pub const fn takes(side: u32, stride: u32) -> bool {
    matches!((side, stride), (3 | 5, 1 | 2) | (7, 1))
}

/// For filters of 3 × 3. The operands are `E`.
pub(in crate::conv) fn small<E: Float, T: Float>(params: &Params) {
    params.for_strips::<E, T, SMALL_UNIT>(
        |strip| strip.prefetch_start::<E>(),
        |strip| match params.convolution.geometry.stride[0] {
            1 => strip.slide::<E, T, 3, 1>(),
            _ => strip.slide::<E, T, 3, 2>(),
        },
    );
}

/// For the others.
pub(in crate::conv) fn large<E: Float, T: Float>(params: &Params) {
    let geometry = &params.convolution.geometry;
    params.for_strips::<E, T, LARGE_UNIT>(
        |strip| strip.prefetch_start::<E>(),
        |strip| match (geometry.window[0], geometry.stride[0]) {
            (5, 1) => strip.slide::<E, T, 5, 1>(),
            (5, _) => strip.slide::<E, T, 5, 2>(),
            _ => strip.slide::<E, T, 7, 1>(),
        },
    );
}

/// Makes each row of `sums` a round older, and if it `is_needed` adds its products with the new `rows` of the input.
#[inline(always)]
fn advance<const N: usize, const SIDE: usize, const STRIDE: usize>(
    sums: &mut [[[f32; N]; STRIP]; SIDE],
    rows: &[[[f32; N]; LONGEST_SPAN]; STRIDE],
    weights: &[[[f32; N]; SIDE]; SIDE],
    is_needed: impl Fn(usize) -> bool,
) {
    for age in (0..SIDE.div_ceil(STRIDE)).rev() {
        sums[age] = if age == 0 { [[0.0; N]; STRIP] } else { sums[age - 1] };
        if !is_needed(age) {
            thread::keep_branch();
            continue;
        }
        for down in 0..STRIDE.min(SIDE - age * STRIDE) {
            for (column, pixel) in (0..SIDE * STRIP).map(|index| (index / STRIP, index % STRIP)) {
                let weights = weights[age * STRIDE + down][column];
                add_products(&mut sums[age][pixel], rows[down][pixel * STRIDE + column], weights);
            }
        }
    }
}

impl<const N: usize> Strip<'_, N> {
    /// The column that this thread asks L2 for, from the first that the strip covers. Each of four neighbouring
    /// threads, which share a sector, takes another.
    fn prefetched_column(side: usize, stride: usize) -> usize {
        side / 2 + thread::opaque(thread::index()) as usize % STRIP * stride
    }

    /// Asks L2 for the rows that come before those which the rounds ask for.
    fn prefetch_start<E>(&self) {
        let (convolution, geometry) = (&self.params.convolution, &self.params.convolution.geometry);
        let (side, stride, corner) = (geometry.window[0], geometry.stride[0], geometry.corner(self.pixel));
        let column = corner[1].wrapping_add(Self::prefetched_column(side as usize, stride as usize) as u32);
        for down in 0..ROWS_AHEAD * stride {
            for across in 0..stride {
                let pixel = [corner[0].wrapping_add(down), column.wrapping_add(across)];
                if geometry.contains(pixel) {
                    convolution.input.at::<E>(self.image, pixel, self.channel).prefetch();
                }
            }
        }
    }

    fn slide<E: Float, T: Float, const SIDE: usize, const STRIDE: usize>(&self) {
        // A strip covers `span` pixels of a row of the input, and `depth` rows of the output are under way.
        let (span, depth) = ((STRIP - 1) * STRIDE + SIDE, SIDE.div_ceil(STRIDE));
        let convolution = &self.params.convolution;
        let (Image { strides, .. }, geometry) = (convolution.input, &convolution.geometry);
        let weights: [[_; SIDE]; SIDE] =
            array::from_fn(|row| array::from_fn(|column| self.staged((row * SIDE + column) as u32)));
        let ([mut y, x], height) = (geometry.corner(self.pixel), convolution.items.sizes[0].value() as u32);
        let mut place = convolution.input.at::<E>(self.image, [y, x], self.channel);
        let rounds = self.params.segment.min(height - self.pixel[0]) + depth as u32 - 1;
        // A bit for each column of the span that lies in the image.
        let inside = |across: usize| x.wrapping_add(across as u32) < geometry.size[1];
        let columns = (0..span).fold(0, |bits, across| bits | u32::from(inside(across)) << across);
        let mut load = |rounds_left: u32| -> [[Vector<E>; LONGEST_SPAN]; STRIDE] {
            // Without `opaque`, each column's address and condition would be kept in registers across the rounds.
            let existing = |down: usize, is_needed: bool| {
                thread::opaque(if is_needed & (y.wrapping_add(down as u32) < geometry.size[0]) {
                    columns
                } else {
                    0
                })
            };
            let at = |[down, across]: [usize; 2]| place.at(down * strides[1]).at(across * strides[2]);
            let first = [ROWS_AHEAD as usize * STRIDE, Self::prefetched_column(SIDE, STRIDE)];
            for shift in (0..STRIDE * STRIDE).map(|i| [first[0] + i / STRIDE, first[1] + i % STRIDE]) {
                if existing(shift[0], rounds_left > ROWS_AHEAD) >> shift[1] & 1 == 1 {
                    at(shift).prefetch();
                }
            }
            let loaded = array::from_fn(|down| {
                let (mut source, columns) = (at([down, 0]), existing(down, rounds_left > 0));
                array::from_fn(|across| {
                    if across >= span {
                        return Vector::ZERO;
                    }
                    let run = load_run::<E, N>(source, columns & 1 << across != 0);
                    source = opaque_pointer(source.at(strides[2]));
                    run
                })
            });
            (y, place) = (y.wrapping_add(STRIDE as u32), opaque_pointer(place.at(STRIDE * strides[1])));
            loaded
        };
        let (mut sums, mut next) = ([[[0.0; N]; STRIP]; SIDE], load(rounds));
        for round in 0..rounds {
            thread::keep_rolled();
            let rows: [[[f32; N]; LONGEST_SPAN]; STRIDE] =
                array::from_fn(|down| array::from_fn(|across| array::from_fn(|i| next[down][across].get(i))));
            next = load(rounds - 1 - round);
            // Near a segment's ends, some of the rows under way lie outside it.
            let is_needed = |age: usize| round.wrapping_sub(age as u32) <= rounds - depth as u32;
            if SIDE == 3 || is_needed(0) & is_needed(depth - 1) {
                advance::<N, SIDE, STRIDE>(&mut sums, &rows, &weights, |_| true);
            } else {
                advance::<N, SIDE, STRIDE>(&mut sums, &rows, &weights, is_needed);
            }
            if round + 1 >= depth as u32 {
                self.finish_row::<E, T>(self.pixel[0] + round + 1 - depth as u32, sums[depth - 1]);
            }
        }
    }

    fn finish_row<E: Float, T: Float>(&self, row: u32, sums: [[f32; N]; STRIP]) {
        let (convolution, is_i8) = (&self.params.convolution, size_of::<E>() == 1);
        let (mut results, residual) = (self.affine::<E, STRIP>(sums), &convolution.residual);
        convolution.activate_around(results.as_flattened_mut(), |results| {
            let terms = match is_i8 && convolution.is_residual_i8 {
                true => self.load_row::<i8>(residual, row),
                false => self.load_row::<T>(residual, row),
            };
            (0..STRIP * N)
                .for_each(|i| results[i] = fma(terms[i / N][i % N], convolution.residual_scale, results[i]));
        });
        if is_i8 && convolution.output_factor > 0.0 {
            self.store_row::<i8>(row, results.map(|pixel| pixel.map(|it| it * convolution.output_factor)));
        } else {
            self.store_row::<T>(row, results);
        }
    }

    fn first_in<T>(&self, image: &Image, row: u32) -> Global<T> {
        opaque_pointer(image.at(self.image, [row, self.pixel[1]], self.channel))
    }

    fn has_pixel(&self, index: usize) -> bool {
        thread::opaque(self.pixel[1]) + (index as u32) < self.params.convolution.items.sizes[1].value() as u32
    }

    fn load_row<R: Float>(&self, image: &Image, row: u32) -> [[f32; N]; STRIP] {
        let first = self.first_in::<R>(image, row);
        let loaded: [_; STRIP] =
            array::from_fn(|i| load_run::<R, N>(first.at(i * image.strides[2]), self.has_pixel(i)));
        loaded.map(|run| array::from_fn(|i| run.get(i)))
    }

    fn store_row<O: Float>(&self, row: u32, results: [[f32; N]; STRIP]) {
        let output = &self.params.convolution.output;
        let first = self.first_in::<O>(output, row);
        for i in 0..STRIP {
            if self.has_pixel(i) {
                store_run(first.at(i * output.strides[2]), results[i]);
            }
        }
    }
}
