//! Depthwise convolution, by FMA. A thread takes a few channels, in a *strip* of four pixels of one row.
//!
//! A block keeps the filters of its channels in shared memory. Every kernel here adds up the taps in the same order.

pub(super) mod any;
pub mod square;

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::{Float, Shared, thread};

use crate::parts::divisor::Divisor;
use crate::parts::image::Items;
use crate::parts::schedule::{every, remaining};
use crate::parts::vectors::load_bits;

/// Channels of a thread in the kernel for any filter.
pub const UNIT: usize = 8;
/// Pixels in a strip. With more, the sums and the weights would not fit the registers.
pub const STRIP: usize = 4;
/// Threads in a block.
pub const THREADS: u32 = 128;
/// That leaves a thread 168 registers.
pub const BLOCKS_PER_SM: u32 = 3;
/// That many blocks then fit the smallest SM.
pub const SHARED_BYTES: u32 = 32 << 10;

/// Weights that a thread has in flight while it stages them.
const BURST: usize = 16;

/// The shared memory of a channel: its weights, its bias and its scale in `f32`.
pub const fn channel_bytes(taps: usize) -> usize {
    (taps + 2) * size_of::<f32>()
}

/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// What to compute.
    pub convolution: super::Params,
    /// The images, their segments of rows, the strips of a row, and the threads that share a block's channels.
    pub items: Items,
    /// The rows in a segment.
    pub segment: u32,
    /// The items that a thread takes.
    pub turns: u32,
    /// From one block's first item to the next block's, and from one turn's to the next.
    pub steps: [usize; 2],
    /// The blocks that share out the channels.
    pub channel_blocks: Divisor<u32>,
    /// A filter's rows times its columns.
    pub taps: Divisor<u32>,
    /// A filter's columns.
    pub columns: Divisor<u32>,
    /// Whether every pixel is whole, aligned runs of a thread's channels.
    pub vectorized: bool,
    /// Whether the weights lie in order, without gaps.
    pub is_packed: bool,
}

/// A thread's `N` channels in one strip.
struct Strip<'a, const N: usize> {
    params: &'a Params,
    image: usize,
    /// The first pixel of its segment.
    pixel: [u32; 2],
    channel: usize,
    /// Its first channel among the block's.
    own: u32,
}

impl Params {
    /// Stages the block's filters, and has each thread `visit` its strips. The operands are `E`.
    ///
    /// It first has the thread `prefetch` its first strip, since all blocks start together, and memory would idle.
    fn for_strips<E: Float, T: Float, const N: usize>(
        &self,
        prefetch: impl Fn(Strip<N>),
        visit: impl Fn(Strip<N>),
    ) {
        let (part, channel_block) = self.channel_blocks.div_rem(thread::block());
        let channels = self.items.sizes[2].value() * N;
        let first_channel = channel_block as usize * channels;
        let strip = |item: usize| {
            let (image, [segment, strip], unit) = self.items.place(item);
            let (pixel, channel) = ([segment * self.segment, strip * STRIP as u32], first_channel + unit * N);
            let exists = item < self.items.count && channel < self.convolution.items.sizes[2].value();
            (exists, Strip { params: self, image, pixel, channel, own: (unit * N) as u32 })
        };
        let first = || part as usize * self.steps[0] + thread::opaque(thread::index()) as usize;
        if let (true, strip) = strip(first()) {
            prefetch(strip);
        }
        thread::await_inputs();
        self.stage_filters::<E, T>(first_channel, channels as u32);
        thread::sync_block();
        for turn in 0..self.turns {
            if let (true, strip) = strip(first() + turn as usize * self.steps[1]) {
                visit(strip);
            }
        }
    }

    /// For each tap, and then the biases and the scales, shared memory has a value for each of so many `channels`.
    fn stage_filters<E: Float, T: Float>(&self, first_channel: usize, channels: u32) {
        let (convolution, taps) = (&self.convolution, self.taps.value());
        let present = remaining(first_channel, convolution.items.sizes[2].value(), channels);
        let staged = |tap: u32, own: u32| Shared::<f32>::base().at(tap * channels + own);
        let (filters, count) = (convolution.filters.at::<E>(first_channel, [0; 2], 0), taps * present);
        let own_indices =
            |step: usize, end: u32| every(thread::index() as usize, step * THREADS as usize, end as usize);
        if self.is_packed {
            for first in own_indices(BURST, count) {
                thread::keep_rolled();
                let index = |i: usize| first as u32 + i as u32 * THREADS;
                let loaded: [u32; BURST] = array::from_fn(|i| {
                    load_bits(filters.at(first).at(i * THREADS as usize), index(i) < count)
                });
                for (i, (own, tap)) in (0..BURST).map(|i| (i, self.taps.div_rem(index(i)))) {
                    // With these outside it, the branch becomes a predicate.
                    let (place, weight) =
                        (thread::opaque(staged(tap, own)), thread::opaque(E::from_word(loaded[i], 0)));
                    if index(i) < count {
                        place.store(weight);
                    }
                }
            }
        } else {
            for (own, tap) in own_indices(1, count).map(|index| self.taps.div_rem(index as u32)) {
                let (channel, place) = (first_channel + own as usize, self.columns.div_rem(tap).into());
                staged(tap, own).store(convolution.filters.at::<E>(channel, place, 0).load().to_f32());
            }
        }
        for (own, channel) in own_indices(1, present).map(|own| (own as u32, first_channel + own)) {
            let bias = load_bits::<T>(convolution.bias.of().at(channel), convolution.bias.is_some());
            let scale = load_bits(convolution.scales.at(channel), size_of::<E>() == 1);
            staged(taps, own).store(T::from_word(bias, 0));
            staged(taps + 1, own).store(f32::from_bits(scale));
        }
    }
}

impl<const N: usize> Strip<'_, N> {
    /// The weights of a `tap`. After the last come the biases, and then the scales.
    fn staged(&self, tap: u32) -> [f32; N] {
        let channels = (self.params.items.sizes[2].value() * N) as u32;
        let pairs = Shared::<f32>::base().at(tap * channels + self.own).cast::<[f32; 2]>();
        let mut values = [0.0; N];
        (0..N / 2).for_each(|i| [values[2 * i], values[2 * i + 1]] = pairs.at(i as u32).load());
        values
    }

    /// Scales the `sums` of some pixels if they are of `i8`, and adds the biases.
    fn affine<E, const PIXELS: usize>(&self, sums: [[f32; N]; PIXELS]) -> [[f32; N]; PIXELS] {
        let (taps, input_scale) = (self.params.taps.value(), self.params.convolution.input_scale);
        let (biases, scales) =
            (self.staged(taps), if size_of::<E>() == 1 { self.staged(taps + 1) } else { [1.0; N] });
        array::from_fn(|pixel| {
            array::from_fn(|i| match size_of::<E>() {
                1 => fma(sums[pixel][i] * input_scale, scales[i], biases[i]),
                _ => sums[pixel][i] + biases[i],
            })
        })
    }
}

fn add_products<const N: usize>(sums: &mut [f32; N], x: [f32; N], weights: [f32; N]) {
    *sums = array::from_fn(|i| fma(x[i], weights[i], sums[i]));
}
