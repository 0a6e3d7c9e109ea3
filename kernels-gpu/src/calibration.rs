//! A histogram of magnitudes, whose bins are the floats with six bits of fraction. So it needs no range in advance.

use ferrokern_simt::{Address, Float, Shared, bf16, f16, kernels, thread};

use crate::parts::image::{Image, Items};
use crate::parts::schedule::{NAIVE_THREADS, every, remaining, thread_items};
use crate::parts::vectors;

/// The bits of an `f32` that a bin does not tell apart. With one fewer, the bins would not fit shared memory.
pub const DROPPED_BITS: u32 = 17;
/// The last bin takes NaN, and what rounds up to infinity.
pub const BINS: usize = (f32::INFINITY.to_bits() >> DROPPED_BITS) as usize + 1;

/// The parameters of both kernels.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub input: Image,
    /// The input's vectors or elements.
    pub items: Items,
    pub channels: usize,
    /// The low word of each bin's count, and its high word.
    pub counts: [Address; 2],
    /// Whether every pixel is whole, aligned vectors.
    pub vectorized: bool,
}

/// The first bin that is at least the magnitude of `value`.
pub fn bin(value: f32) -> usize {
    (value.abs().to_bits().div_ceil(1 << DROPPED_BITS) as usize).min(BINS - 1)
}

impl Params {
    fn add(&self, bin: usize, count: u32) {
        let [low, high] = self.counts.map(|words| words.of::<u32>().at(bin));
        if low.fetch_add(count).checked_add(count).is_none() {
            high.fetch_add(1);
        }
    }
}

/// A block counts in shared memory first. It takes fewer than 2³² elements.
fn tuned<T: Float>(params: &Params) {
    let shared = |bin: usize| Shared::<u32>::base().at(bin as u32);
    let own_bins = every(thread::index() as usize, NAIVE_THREADS as usize, BINS);
    own_bins.clone().for_each(|bin| shared(bin).store(0));
    thread::sync_block();
    thread::await_inputs();
    for item in thread_items(params.items.count) {
        let (image, pixel, vector) = params.items.place(item);
        let count = remaining(vector * T::PER_VECTOR, params.channels, T::PER_VECTOR as u32);
        let loaded = vectors::load::<T>(
            params.input.at(image, pixel, vector * T::PER_VECTOR),
            count,
            params.vectorized,
        );
        for i in 0..T::PER_VECTOR {
            if (i as u32) < count {
                shared(bin(loaded.get(i))).fetch_add(1);
            }
        }
    }
    thread::sync_block();
    for bin in own_bins {
        if let count @ 1.. = shared(bin).load() {
            params.add(bin, count);
        }
    }
}

fn naive<T: Float>(params: &Params) {
    for item in thread_items(params.items.count) {
        let (image, pixel, channel) = params.items.place(item);
        params.add(bin(params.input.at::<T>(image, pixel, channel).load().to_f32()), 1);
    }
}

kernels! {
    /// A thread for each vector.
    pub static TUNED: Params = observe<T in [f16, bf16, f32]> {
        body: tuned::<T>, targets: Both, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 4 * BINS,
    }
    /// A thread for each element.
    pub static NAIVE: Params = observe_naive<T in [f16, bf16, f32]> {
        body: naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
