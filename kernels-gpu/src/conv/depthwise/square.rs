//! The kernels for the usual square filters, with no dilation, on aligned pixels.
//!
//! A thread keeps its weights in registers, and goes down a segment of rows. It loads and widens each row of the input
//! once, and adds it to every row of the output that is under way.

use core::array;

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

/// Rows of the output that L2 is asked ahead for. The registers hold only one, too little to keep memory busy.
const ROWS_AHEAD: u32 = 4;
/// The most pixels of a row of the input that a strip covers.
const LONGEST_SPAN: usize = 11;

/// Whether there is a kernel for a filter of this `side` at this `stride`.
pub const fn takes(side: u32, stride: u32) -> bool {
    matches!((side, stride), (3 | 5, 1 | 2) | (7, 1))
}

/// For filters of 3 × 3. The operands are `E`.
pub(in crate::conv) fn small<E: Float, T: Float>(params: &Params) {
    params.for_strips::<E, T, SMALL_UNIT>(|strip| match params.convolution.geometry.stride[0] {
        1 => strip.slide::<E, T, 3, 1>(),
        _ => strip.slide::<E, T, 3, 2>(),
    });
}

/// For the others.
pub(in crate::conv) fn large<E: Float, T: Float>(params: &Params) {
    let geometry = &params.convolution.geometry;
    params.for_strips::<E, T, LARGE_UNIT>(|strip| match (geometry.window[0], geometry.stride[0]) {
        (5, 1) => strip.slide::<E, T, 5, 1>(),
        (5, _) => strip.slide::<E, T, 5, 2>(),
        _ => strip.slide::<E, T, 7, 1>(),
    });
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
        let mut load = |rounds_left: u32| -> [[Vector<E>; LONGEST_SPAN]; STRIDE] {
            // Without `opaque`, each column's address and condition would be kept in registers across the rounds.
            let (x, own) = (thread::opaque(x), thread::opaque(thread::index()) as usize % STRIP);
            let exists = |[down, across]: [usize; 2]| {
                geometry.contains([y.wrapping_add(down as u32), x.wrapping_add(across as u32)])
            };
            let at = |[down, across]: [usize; 2]| place.at(down * strides[1]).at(across * strides[2]);
            // Each of four neighbouring threads, which share a sector, asks for another part of the strip.
            let first = [ROWS_AHEAD as usize * STRIDE, SIDE / 2 + own * STRIDE];
            for shift in (0..STRIDE * STRIDE).map(|i| [first[0] + i / STRIDE, first[1] + i % STRIDE]) {
                if (rounds_left > ROWS_AHEAD) & exists(shift) {
                    at(shift).prefetch();
                }
            }
            let loaded = array::from_fn(|down| {
                let mut source = at([down, 0]);
                array::from_fn(|across| {
                    if across >= span {
                        return Vector::ZERO;
                    }
                    let run = load_run::<E, N>(source, (rounds_left > 0) & exists([down, across]));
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
        let terms = match residual.address.is_some() {
            false => [[0.0; N]; STRIP],
            true if is_i8 && convolution.is_residual_i8 => self.load_row::<i8>(residual, row),
            true => self.load_row::<T>(residual, row),
        };
        convolution.activate(results.as_flattened_mut(), terms.as_flattened());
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
