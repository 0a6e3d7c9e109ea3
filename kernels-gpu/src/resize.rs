//! Nearest and bilinear resizing of feature maps.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::{Float, Vector, bf16, f16, kernels, thread};

use crate::parts::image::{Image, Items, Scaling};
use crate::parts::schedule::{NAIVE_THREADS, remaining, thread_items};
use crate::parts::vectors;

/// The parameters of both kernels.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub input: Image,
    pub output: Image,
    /// The output's vectors or elements.
    pub items: Items,
    pub channels: usize,
    pub scalings: [Scaling; 2],
    /// The input's last row and column.
    pub last: [u32; 2],
    /// The input's size over the output's. PyTorch finds the nearest pixel with these `f32`s.
    pub ratios: [f32; 2],
    pub is_bilinear: bool,
    /// Whether every pixel is whole, aligned vectors.
    pub vectorized: bool,
}

impl Params {
    fn nearest(&self, pixel: [u32; 2]) -> [u32; 2] {
        array::from_fn(|axis| ((pixel[axis] as f32 * self.ratios[axis]) as u32).min(self.last[axis]))
    }

    /// The four pixels around the output's `pixel`, with their weights.
    fn neighbours(&self, pixel: [u32; 2]) -> [([u32; 2], f32); 4] {
        let [rows, columns] = [0, 1].map(|axis| {
            let (next, share) = self.scalings[axis].locate(pixel[axis]);
            [(next.max(1) - 1, 1.0 - share), (next.min(self.last[axis]), share)]
        });
        array::from_fn(|i| ([rows[i / 2].0, columns[i % 2].0], rows[i / 2].1 * columns[i % 2].1))
    }
}

/// A thread takes a vector of one pixel.
fn tuned<T: Float>(params: &Params) {
    thread::await_inputs();
    for item in thread_items(params.items.count) {
        let (image, pixel, vector) = params.items.place(item);
        let channel = vector * T::PER_VECTOR;
        let count = remaining(channel, params.channels, T::PER_VECTOR as u32);
        let load =
            |source| vectors::load::<T>(params.input.at(image, source, channel), count, params.vectorized);
        let results = if params.is_bilinear {
            let loaded = params.neighbours(pixel).map(|(source, weight)| (load(source), weight));
            Vector::from_fn(|i| (0..4).fold(0.0, |sum, n| fma(loaded[n].0.get(i), loaded[n].1, sum)))
        } else {
            load(params.nearest(pixel))
        };
        vectors::store(params.output.at(image, pixel, channel), results, count, params.vectorized);
    }
}

fn naive<T: Float>(params: &Params) {
    for item in thread_items(params.items.count) {
        let (image, pixel, channel) = params.items.place(item);
        let (load, around) =
            (|source| params.input.at::<T>(image, source, channel).load(), params.neighbours(pixel));
        let result = match params.is_bilinear {
            true => T::from_f32((0..4).fold(0.0, |sum, n| fma(load(around[n].0).to_f32(), around[n].1, sum))),
            false => load(params.nearest(pixel)),
        };
        params.output.at(image, pixel, channel).store(result);
    }
}

kernels! {
    /// A thread for each vector.
    pub static TUNED: Params = resize<T in [f16, bf16, f32, i8]> {
        body: tuned::<T>, targets: Both, threads: NAIVE_THREADS, blocks_per_sm: 3, shared_bytes: 0,
    }
    /// A thread for each element.
    pub static NAIVE: Params = resize_naive<T in [f16, bf16, f32, i8]> {
        body: naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
