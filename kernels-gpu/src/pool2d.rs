//! The maximum or the mean of each window of an image.

use core::array;

use ferrokern_simt::math::{max_of_pairs, max_or_nan, reciprocal};
use ferrokern_simt::{Float, ScalarKind, Shared, Vector, bf16, f16, kernels, thread};

use crate::parts::divisor::Divisor;
use crate::parts::image::{Geometry, Image, Items};
use crate::parts::reduce::compensated_sum;
use crate::parts::schedule::{NAIVE_THREADS, block_items, every, remaining, thread_items};
use crate::parts::vectors::{self, opaque_pointer};

/// The vectors of a pixel that a block of [`LARGE`] takes: one line of the cache.
pub const LINE_VECTORS: usize = 8;
/// The threads of such a block that share a vector's window.
pub const TEAM: usize = NAIVE_THREADS as usize / LINE_VECTORS;
/// The side of the square of taps that a thread has in flight. The usual window is one such square.
const BURST: usize = 3;
/// The taps of a large window that a thread has in flight.
const LARGE_BURST: usize = 4;
/// The sign bits of four bytes.
const SIGNS: u32 = 0x8080_8080;

/// A value for each element of a vector, of which a wider type uses only the start.
type Totals = [f32; 16];

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub input: Image,
    pub output: Image,
    pub geometry: Geometry,
    /// The output's vectors, lines or elements.
    pub items: Items,
    pub channels: usize,
    pub window_columns: Divisor<usize>,
    pub is_max: bool,
    pub counts_padding: bool,
    /// Whether every pixel is whole, aligned vectors.
    pub vectorized: bool,
}

impl Params {
    /// What changes no result.
    fn identity(&self) -> f32 {
        if self.is_max { f32::NEG_INFINITY } else { 0.0 }
    }

    fn combine(&self, a: f32, b: f32) -> f32 {
        if self.is_max { max_or_nan(a, b) } else { a + b }
    }

    /// What the total of the window at `corner` is multiplied by. A mean's window is not dilated.
    fn factor(&self, corner: [u32; 2]) -> f32 {
        let Geometry { size, window, padding, .. } = &self.geometry;
        let counted = |axis: usize| {
            let (start, margin) =
                (corner[axis] as i32, if self.counts_padding { padding[axis] as i32 } else { 0 });
            ((start + window[axis] as i32).min(size[axis] as i32 + margin) - start.max(-margin)) as f32
        };
        if self.is_max { 1.0 } else { reciprocal(counted(0) * counted(1)) }
    }

    /// The vector from `channel` under a `tap`, which is the identity outside the window or the image.
    fn load<T: Float>(&self, (image, corner, channel): (usize, [u32; 2], usize), tap: [u32; 2]) -> Vector<T> {
        let (geometry, count) = (&self.geometry, remaining(channel, self.channels, T::PER_VECTOR as u32));
        let pixel = geometry.under(corner, tap);
        match geometry.contains(pixel) & (tap[0] < geometry.window[0]) & (tap[1] < geometry.window[1]) {
            true => vectors::load(self.input.at(image, pixel, channel), count, self.vectorized),
            false => Vector::from_fn(|_| self.identity()),
        }
    }

    #[inline(always)]
    fn add<T: Float, const N: usize>(&self, totals: &mut Totals, loaded: [Vector<T>; N]) {
        if self.is_max { fold(totals, loaded, max_or_nan) } else { fold(totals, loaded, |a, b| a + b) }
    }
}

#[inline(always)]
fn fold<T: Float, const N: usize>(
    totals: &mut Totals,
    loaded: [Vector<T>; N],
    combine: impl Fn(f32, f32) -> f32,
) {
    thread::keep_branch();
    for (tap, i) in (0..N * T::PER_VECTOR).map(|index| (index / T::PER_VECTOR, index % T::PER_VECTOR)) {
        totals[i] = combine(totals[i], loaded[tap].get(i));
    }
}

/// A thread takes a vector of one pixel.
fn small<T: Float>(params @ Params { geometry, .. }: &Params) {
    thread::await_inputs();
    for item in thread_items(params.items.count) {
        let (image, pixel, vector) = params.items.place(item);
        let (corner, channel, mut totals) =
            (geometry.corner(pixel), vector * T::PER_VECTOR, [params.identity(); 16]);
        for row in every(0, BURST, geometry.window[0] as usize) {
            for column in every(0, BURST, geometry.window[1] as usize) {
                thread::keep_rolled();
                let first = [row, column].map(|it| thread::opaque(it as u32));
                let tap = |i: usize| [first[0] + (i / BURST) as u32, first[1] + (i % BURST) as u32];
                let loaded = array::from_fn(|i| params.load((image, corner, channel), tap(i)));
                params.add::<T, { BURST * BURST }>(&mut totals, loaded);
            }
        }
        let (factor, count) =
            (params.factor(corner), remaining(channel, params.channels, T::PER_VECTOR as u32));
        let results = Vector::<T>::from_fn(|i| totals[i] * factor);
        vectors::store(params.output.at(image, pixel, channel), results, count, params.vectorized);
    }
}

/// [`small`], for the maximum of aligned vectors with no dilation. It compares packed pairs, and a tap outside the
/// image repeats the nearest one inside, so that no load has a condition.
fn small_max<T: Float>(params @ Params { input, geometry: Geometry { size, window, .. }, .. }: &Params) {
    thread::await_inputs();
    for item in thread_items(params.items.count) {
        let (image, pixel, vector) = params.items.place(item);
        let (corner, channel) = (params.geometry.corner(pixel), vector * T::PER_VECTOR);
        let first = corner.map(|it| (it as i32).max(0) as u32);
        let end = [0, 1].map(|axis| corner[axis].wrapping_add(window[axis]).min(size[axis]));
        // Without `opaque`, the offsets would be kept in registers across the loops.
        let offsets = |axis: usize, first: usize| -> [usize; BURST] {
            let first = thread::opaque(first as u32);
            array::from_fn(|i| (first + i as u32).min(end[axis] - 1) as usize * input.strides[1 + axis])
        };
        let start = opaque_pointer(input.at::<T>(image, [0; 2], channel));
        let target = opaque_pointer(params.output.at::<T>(image, pixel, channel));
        let mut largest = Vector::<T>::from_fn(|_| f32::NEG_INFINITY).words.map(comparable::<T>);
        for row in every(first[0] as usize, BURST, end[0] as usize) {
            for column in every(first[1] as usize, BURST, end[1] as usize) {
                thread::keep_rolled();
                let (rows, columns) = (offsets(0, row), offsets(1, column));
                let loaded: [Vector<T>; BURST * BURST] =
                    array::from_fn(|i| start.at(rows[i / BURST]).at(columns[i % BURST]).cast().load());
                for (tap, i) in (0..4 * BURST * BURST).map(|index| (index / 4, index % 4)) {
                    let words = comparable::<T>(loaded[tap].words[i]);
                    largest[i] = [0, 1].map(|half| larger::<T>(largest[i][half], words[half]));
                }
            }
        }
        let words =
            largest.map(|[even, odd]| if size_of::<T>() == 1 { (even | odd << 8) ^ SIGNS } else { even });
        target.cast().store(Vector::<T>::from_words(words));
    }
}

/// A word as [`larger`] takes it. Bytes become two pairs of subnormal `f16`s, which order as they do.
fn comparable<T>(word: u32) -> [u32; 2] {
    if size_of::<T>() == 1 { [0, 8].map(|shift| (word ^ SIGNS) >> shift & 0x00ff_00ff) } else { [word; 2] }
}

fn larger<T: Float>(a: u32, b: u32) -> u32 {
    match T::KIND {
        ScalarKind::F32 => max_or_nan(f32::from_bits(a), f32::from_bits(b)).to_bits(),
        ScalarKind::Bf16 => max_of_pairs::<bf16>(a, b),
        _ => max_of_pairs::<f16>(a, b),
    }
}

/// A block takes a line of one pixel, and its threads share out the taps.
fn large<T: Float>(params @ Params { geometry, .. }: &Params) {
    let (me, line) = (thread::index() as usize, LINE_VECTORS * T::PER_VECTOR);
    let shared = |index: usize| Shared::<f32>::base().at(index as u32);
    thread::await_inputs();
    for item in block_items(params.items.count) {
        let (image, pixel, part) = params.items.place(item);
        let (corner, mut totals) = (geometry.corner(pixel), [params.identity(); 16]);
        let (taps, own) = (geometry.window[0] as usize * geometry.window[1] as usize, me % LINE_VECTORS);
        for first in every(me / LINE_VECTORS, LARGE_BURST * TEAM, taps) {
            thread::keep_rolled();
            let loaded = array::from_fn(|i| {
                let (row, column) = params.window_columns.div_rem(first + i * TEAM);
                params.load((image, corner, part * line + own * T::PER_VECTOR), [row as u32, column as u32])
            });
            params.add::<T, LARGE_BURST>(&mut totals, loaded);
        }
        (0..T::PER_VECTOR).for_each(|i| shared(me * T::PER_VECTOR + i).store(totals[i]));
        thread::sync_block();
        if me < line && part * line + me < params.channels {
            let members = (0..TEAM).map(|member| shared(member * line + me).load());
            let total = members.fold(params.identity(), |a, b| params.combine(a, b));
            params
                .output
                .at(image, pixel, part * line + me)
                .store(T::from_f32(total * params.factor(corner)));
        }
        thread::sync_block();
    }
}

fn naive<T: Float>(params @ Params { geometry, .. }: &Params) {
    for item in thread_items(params.items.count) {
        let (image, pixel, channel) = params.items.place(item);
        let corner = geometry.corner(pixel);
        let values = (0..geometry.window[0] as usize * geometry.window[1] as usize).map(|tap| {
            let (row, column) = params.window_columns.div_rem(tap);
            match geometry.under(corner, [row as u32, column as u32]) {
                source if geometry.contains(source) => {
                    params.input.at::<T>(image, source, channel).load().to_f32()
                }
                _ => params.identity(),
            }
        });
        let total =
            if params.is_max { values.fold(f32::NEG_INFINITY, max_or_nan) } else { compensated_sum(values) };
        params.output.at(image, pixel, channel).store(T::from_f32(total * params.factor(corner)));
    }
}

/// A vector of bytes has twice the totals, and if it is misaligned twice the loads.
const fn blocks_per_sm<T>() -> u32 {
    if size_of::<T>() == 1 { 1 } else { 2 }
}

kernels! {
    /// For small windows.
    pub static SMALL: Params = pool2d<T in [f16, bf16, f32, i8]> {
        body: small::<T>, targets: Both, threads: NAIVE_THREADS, blocks_per_sm: blocks_per_sm::<T>(), shared_bytes: 0,
    }
    /// For their maximum, as most networks take it.
    pub static SMALL_MAX: Params = pool2d_max<T in [f16, bf16, f32, i8]> {
        body: small_max::<T>, targets: Both, threads: NAIVE_THREADS, blocks_per_sm: 3, shared_bytes: 0,
    }
    /// For large windows, such as a whole image.
    pub static LARGE: Params = pool2d_large<T in [f16, bf16, f32, i8]> {
        body: large::<T>, targets: Both, threads: NAIVE_THREADS, blocks_per_sm: blocks_per_sm::<T>(),
        shared_bytes: NAIVE_THREADS as usize * size_of::<Totals>(),
    }
    /// A thread for each element.
    pub static NAIVE: Params = pool2d_naive<T in [f16, bf16, f32, i8]> {
        body: naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
