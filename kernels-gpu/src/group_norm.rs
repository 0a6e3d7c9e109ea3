//! GroupNorm in NHWC, in three kernels.
//!
//! A vector may straddle groups, so the first takes the moments of each channel over a chunk of pixels. The second
//! merges them for each group, and the third normalises.

use core::array;

use ferrokern_simt::math::{fma, reciprocal, reciprocal_sqrt};
use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Address, Float, Global, Shared, Vector, bf16, f16, kernels, thread};

use crate::parts::activation::Activation;
use crate::parts::divisor::Divisor;
use crate::parts::image::{Image, Items};
use crate::parts::reduce::{Partials, Reduce, compensated_sum};
use crate::parts::schedule::{NAIVE_THREADS, admit_and_await, block_items, every, remaining, thread_items};
use crate::parts::vectors::{self, Widened, load_bits, opaque_pointer, widen};

/// Threads in a block.
pub const THREADS: u32 = 256;
/// Pixels that a thread has in flight while it works on as many.
const BURST: usize = 4;

/// A mean and a variance.
pub type Moments = [f32; 2];

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub input: Image,
    pub output: Image,
    /// Either may be null.
    pub weight: Address,
    pub bias: Address,
    /// [`Moments`] for each channel: in each chunk of an image, and then those of its group.
    pub moments: Address,
    /// The blocks' work: the images, their chunks, one column, and the tiles of a pixel's vectors.
    pub items: Items,
    pub images: usize,
    pub channels: usize,
    pub groups: Divisor<usize>,
    pub group_channels: Divisor<u32>,
    pub columns: Divisor<u32>,
    /// Pixels in an image, and in a chunk.
    pub pixels: u32,
    pub chunk: u32,
    /// Vectors in a tile, which has a thread for each in each of its `rows`.
    pub tile: Divisor<u32>,
    pub rows: Divisor<u32>,
    pub epsilon: f32,
    pub activation: Activation,
    /// Whether every pixel is whole, aligned vectors.
    pub vectorized: bool,
}

/// A thread's vector of channels, in every `rows`th pixel of a chunk.
#[derive(Clone, Copy)]
struct Share {
    image: usize,
    chunk: u32,
    channel: usize,
    count: u32,
    /// Its first pixel, what is added for the next, and how many it has.
    first: u32,
    step: i32,
    pixels: u32,
}

impl Share {
    fn reversed(self) -> Self {
        let last = self.first.wrapping_add(self.pixels.wrapping_sub(1).wrapping_mul(self.step as u32));
        Self { first: last, step: -self.step, ..self }
    }
}

impl Params {
    fn chunks(&self) -> u32 {
        self.items.sizes[0].value() as u32
    }

    fn moments(&self, image: usize, chunk: u32, channel: usize) -> Global<Moments> {
        self.moments
            .of()
            .at((image * (self.chunks() as usize + 1) + chunk as usize) * self.channels + channel)
    }

    fn chunk_pixels(&self, chunk: u32) -> u32 {
        self.chunk.min(self.pixels - chunk * self.chunk)
    }

    fn share<T: Float>(&self, item: usize) -> Share {
        let ((image, [chunk, _], tile), (row, vector)) =
            (self.items.place(item), self.tile.div_rem(thread::index()));
        let channel = (tile * self.tile.value() as usize + vector as usize) * T::PER_VECTOR;
        let rows = self.rows.value();
        let count = if row < rows { remaining(channel, self.channels, T::PER_VECTOR as u32) } else { 0 };
        let pixels =
            if count > 0 { self.rows.div_rem(self.chunk_pixels(chunk) + rows - 1 - row).0 } else { 0 };
        Share { image, chunk, channel, count, first: chunk * self.chunk + row, step: rows as i32, pixels }
    }

    /// Gives the place in `image` of each of a thread's pixels in turn, and then places that must not be touched.
    fn places<T, const IS_EVEN: bool>(&self, image: Image, share: Share) -> impl FnMut() -> Global<T> {
        let (mut pixel, stride) = (share.first, (share.step as usize).wrapping_mul(image.strides[2]));
        let mut even = image.at(share.image, [0, pixel], share.channel);
        move || {
            let place = if IS_EVEN {
                even
            } else {
                image.at(share.image, self.columns.div_rem(pixel.min(self.pixels - 1)).into(), share.channel)
            };
            (pixel, even) = (pixel.wrapping_add(share.step as u32), opaque_pointer(even.at(stride)));
            place
        }
    }

    /// Starts loading a thread's pixels, and returns what gives each burst of them in turn. Zeros follow the last.
    fn bursts<T: Float, const IS_EVEN: bool>(&self, share: Share) -> impl FnMut() -> [Vector<T>; BURST] {
        let (mut place, mut index) = (self.places::<T, IS_EVEN>(self.input, share), 0);
        let mut load = move || {
            array::from_fn(|_| {
                index += 1;
                let count = if index <= share.pixels { share.count } else { 0 };
                vectors::load(place(), count, IS_EVEN || self.vectorized)
            })
        };
        let mut next = load();
        move || core::mem::replace(&mut next, load())
    }

    /// The moments of each channel over a thread's pixels, by Welford's method, which does not cancel.
    #[inline(always)]
    fn own_moments<T: Float, const IS_EVEN: bool>(&self, share: Share) -> [Moments; 8] {
        let (mut burst, mut inverse, mut means, mut squares) =
            (self.bursts::<T, IS_EVEN>(share), 0.0, [0.0; 8], [0.0; 8]);
        for first in every(0, BURST, share.pixels as usize) {
            thread::keep_rolled();
            let loaded = burst();
            for (x, seen) in (0..BURST).map(|i| (widen(loaded[i]), (first + i) as u32 + 1)) {
                if seen <= share.pixels {
                    inverse = reciprocal(seen as f32);
                    for i in 0..T::PER_VECTOR {
                        let deviation = x[i] - means[i];
                        means[i] = fma(deviation, inverse, means[i]);
                        squares[i] = fma(deviation, x[i] - means[i], squares[i]);
                    }
                }
            }
        }
        array::from_fn(|i| [means[i], squares[i] * inverse])
    }

    #[inline(always)]
    fn normalize_own<T: Float, const IS_EVEN: bool>(&self, share: Share) {
        // The first kernel has waited for the input.
        let mut burst = thread::ahead_of_inputs(|| self.bursts::<T, IS_EVEN>(share));
        let mut target = self.places::<T, IS_EVEN>(self.output, share);
        thread::await_inputs();
        let terms: [_; 8] = array::from_fn(|i| {
            let channel = (share.channel + i % T::PER_VECTOR).min(self.channels - 1);
            let [mean, variance] = self.moments(share.image, self.chunks(), channel).load();
            (mean, self.affine::<T>(channel, variance))
        });
        for first in every(0, BURST, share.pixels as usize) {
            thread::keep_rolled();
            let loaded = burst();
            for (index, x) in (0..BURST).map(|i| (first + i, widen(loaded[i]))) {
                let mut y: Widened = array::from_fn(|i| fma(x[i] - terms[i].0, terms[i].1[0], terms[i].1[1]));
                self.activation.apply(&mut y[..T::PER_VECTOR]);
                let count = if index < share.pixels as usize { share.count } else { 0 };
                vectors::store(target(), Vector::from_fn(|i| y[i]), count, IS_EVEN || self.vectorized);
            }
        }
    }

    /// What the deviations of a `channel` are multiplied by, and its bias.
    fn affine<T: Float>(&self, channel: usize, variance: f32) -> [f32; 2] {
        let [weight, bias] = [self.weight, self.bias]
            .map(|it| T::from_word(load_bits::<T>(it.of().at(channel), it.is_some()), 0));
        [reciprocal_sqrt(variance + self.epsilon) * if self.weight.is_some() { weight } else { 1.0 }, bias]
    }
}

/// The moments of a whole from `count` parts, each with its share of the elements. `total` adds up over the threads
/// that each take every `step`th part from `first`.
fn merged(
    [first, step, count]: [usize; 3],
    part: impl Fn(usize) -> (f32, Moments),
    total: impl Fn(f32) -> f32,
) -> Moments {
    // The shares add up to 1 only roughly, which would show in a mean far from 0.
    let (pivot, parts) = (part(0).1[0], || every(first, step, count).map(&part));
    let mean = pivot + total(parts().fold(0.0, |sum, (share, [mean, _])| fma(share, mean - pivot, sum)));
    let add = |sum: f32, (share, [own, variance]): (f32, Moments)| {
        fma(share * (own - mean), own - mean, fma(share, variance, sum))
    };
    [mean, total(parts().fold(0.0, add))]
}

fn channel_moments<T: Float, const IS_EVEN: bool>(params: &Params) {
    let shared = |thread: u32, i: u32| Shared::<Moments>::base().at(thread * T::PER_VECTOR as u32 + i);
    // The last kernel reads the input at once, so this one must wait before it admits the next.
    thread::await_inputs();
    for item in block_items(params.items.count) {
        let share = params.share::<T>(item);
        let own = params.own_moments::<T, IS_EVEN>(share);
        (0..T::PER_VECTOR).for_each(|i| shared(thread::index(), i as u32).store(own[i]));
        thread::sync_block();
        let (pixels, tile) = (params.chunk_pixels(share.chunk), params.tile.value());
        let first = params.items.place(item).2 * tile as usize * T::PER_VECTOR;
        let ((each, longer), inverse) = (params.rows.div_rem(pixels), reciprocal(pixels as f32));
        let channels = remaining(first, params.channels, tile * T::PER_VECTOR as u32);
        for own in every(thread::index() as usize, THREADS as usize, channels as usize) {
            let part = |row: usize| {
                let count = each + u32::from((row as u32) < longer);
                (count as f32 * inverse, shared(row as u32 * tile, own as u32).load())
            };
            let moments = merged([0, 1, params.rows.value().min(pixels) as usize], part, |sum| sum);
            params.moments(share.image, share.chunk, first + own).store(moments);
        }
        thread::sync_block();
    }
}

/// A block takes one group of one image.
fn group_moments(params: &Params) {
    let (me, channels) = (thread::index() as usize, params.group_channels.value() as usize);
    let inverse = reciprocal(params.pixels as f32 * channels as f32);
    admit_and_await();
    for item in block_items(params.images * params.groups.value()) {
        let (image, group) = params.groups.div_rem(item);
        let part = |index: usize| {
            let (chunk, own) = params.group_channels.div_rem(index as u32);
            let moments = params.moments(image, chunk, group * channels + own as usize).load();
            (params.chunk_pixels(chunk) as f32 * inverse, moments)
        };
        let parts = [me, THREADS as usize, params.chunks() as usize * channels];
        let moments = merged(parts, part, Reduce::<{ THREADS / LANES }>::sum);
        for own in every(me, THREADS as usize, channels) {
            params.moments(image, params.chunks(), group * channels + own).store(moments);
        }
    }
}

fn normalize<T: Float, const IS_EVEN: bool>(params: &Params) {
    for item in block_items(params.items.count) {
        // What was read last is the likeliest to be in L2.
        params.normalize_own::<T, IS_EVEN>(params.share::<T>(params.items.count - 1 - item).reversed());
    }
}

fn naive<T: Float>(params: &Params) {
    let channels = params.group_channels.value() as usize;
    for item in thread_items(params.images * params.groups.value()) {
        let (image, group) = params.groups.div_rem(item);
        let x = |pixel: u32, channel: usize| {
            params.input.at::<T>(image, params.columns.div_rem(pixel).into(), channel).load().to_f32()
        };
        let (own, inverse) =
            (group * channels..(group + 1) * channels, reciprocal(params.pixels as f32 * channels as f32));
        let mean_of = |term: &dyn Fn(f32) -> f32| {
            compensated_sum(
                (0..params.pixels)
                    .map(|pixel| compensated_sum(own.clone().map(|channel| term(x(pixel, channel))))),
            )
        };
        let mean = mean_of(&|x| x * inverse);
        let variance = mean_of(&|x| (x - mean) * inverse * (x - mean));
        for channel in own.clone() {
            let [scale, bias] = params.affine::<T>(channel, variance);
            for pixel in 0..params.pixels {
                let mut y = [fma(x(pixel, channel) - mean, scale, bias)];
                params.activation.apply(&mut y);
                params
                    .output
                    .at(image, params.columns.div_rem(pixel).into(), channel)
                    .store(T::from_f32(y[0]));
            }
        }
    }
}

kernels! {
    /// A block for each tile of each chunk. An image's pixels are aligned vectors that lie evenly apart.
    pub static CHANNEL_MOMENTS: Params = group_norm_channels<T in [f16, bf16, f32]> {
        body: channel_moments::<T, true>, targets: Both, threads: THREADS, blocks_per_sm: 3,
        shared_bytes: THREADS as usize * size_of::<[Moments; 8]>(),
    }
    /// The same for any layout.
    pub static STRIDED_CHANNEL_MOMENTS: Params = group_norm_channels_strided<T in [f16, bf16, f32]> {
        body: channel_moments::<T, false>, targets: Both, threads: THREADS, blocks_per_sm: 2,
        shared_bytes: THREADS as usize * size_of::<[Moments; 8]>(),
    }
    /// A block for each group.
    pub static GROUP_MOMENTS: Params = group_norm_groups<T in [f32]> {
        body: group_moments, targets: Both, threads: THREADS, blocks_per_sm: 4,
        shared_bytes: size_of::<Partials>(),
    }
    /// As [`CHANNEL_MOMENTS`].
    pub static NORMALIZE: Params = group_norm<T in [f16, bf16, f32]> {
        body: normalize::<T, true>, targets: Both, threads: THREADS, blocks_per_sm: 2, shared_bytes: 0,
    }
    /// The same for any layout.
    pub static STRIDED_NORMALIZE: Params = group_norm_strided<T in [f16, bf16, f32]> {
        body: normalize::<T, false>, targets: Both, threads: THREADS, blocks_per_sm: 2, shared_bytes: 0,
    }
    /// A thread for each group.
    pub static NAIVE: Params = group_norm_naive<T in [f16, bf16, f32]> {
        body: naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
