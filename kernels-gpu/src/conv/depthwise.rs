//! Depthwise convolution, by FMA. A thread takes a *unit* of eight channels, in a *strip* of four pixels of one row.
//!
//! A block keeps the filters of some units in shared memory. It takes neighbouring strips one after another, so that
//! the rows which they share stay in L1.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::{Float, Global, Shared, Vector, thread};

use crate::parts::divisor::Divisor;
use crate::parts::image::Items;
use crate::parts::schedule::{every, remaining};
use crate::parts::vectors::{self, Widened, load_bits};

/// Channels in a unit.
pub const UNIT: usize = 8;
/// Pixels in a strip. With more, the sums and a row of 7 weights would not fit the registers.
pub const STRIP: usize = 4;
/// Threads in a block.
pub const THREADS: u32 = 128;
/// That leaves a thread 168 registers.
pub const BLOCKS_PER_SM: u32 = 3;
/// That many blocks then fit the smallest SM.
pub const SHARED_BYTES: u32 = 32 << 10;

/// The shared memory of a unit: its weights, biases and scales in `f32`.
pub const fn unit_bytes(taps: usize) -> usize {
    (taps + 2) * size_of::<Widened>()
}

/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// What to compute.
    pub convolution: super::Params,
    /// The strips of the output, each with a block's units.
    pub items: Items,
    /// How many of those a block takes.
    pub block_items: usize,
    /// The blocks that share out the channels.
    pub channel_blocks: Divisor<u32>,
    /// Whether every pixel is whole, aligned units.
    pub vectorized: bool,
}

/// The sums of a strip.
type Sums = [Widened; STRIP];

/// A thread's unit in one strip.
struct Strip<'a> {
    params: &'a Params,
    image: usize,
    pixel: [u32; 2],
    channel: usize,
    /// The channels that exist.
    count: u32,
    weights: Shared<Vector<f32>>,
}

/// The operands are `E`.
pub(super) fn run<E: Float, T: Float>(params @ Params { convolution, items, .. }: &Params) {
    let (part, channel_block) = params.channel_blocks.div_rem(thread::block());
    let (geometry, channels) = (&convolution.geometry, convolution.items.sizes[2].value());
    let first_channel = channel_block as usize * items.sizes[2].value() * UNIT;
    thread::await_inputs();
    stage_filters::<E, T>(params, first_channel);
    thread::sync_block();

    let first = part as usize * params.block_items;
    for item in
        every(first + thread::index() as usize, THREADS as usize, items.count.min(first + params.block_items))
    {
        let (image, [row, strip], unit) = items.place(item);
        let (pixel, channel) = ([row, strip * STRIP as u32], first_channel + unit * UNIT);
        let (count, weights) = (remaining(channel, channels, UNIT as u32), Shared::base().at(unit as u32));
        let strip = Strip { params, image, pixel, channel, count, weights };
        let sums = match (geometry.window[1], geometry.stride[1]) {
            _ if !params.vectorized || geometry.dilation[1] > 1 => strip.any_sums::<E>(),
            (3, 1) => strip.sums::<E, 3, 1, 6>(),
            (3, 2) => strip.sums::<E, 3, 2, 9>(),
            (5, 1) => strip.sums::<E, 5, 1, 8>(),
            (5, 2) => strip.sums::<E, 5, 2, 11>(),
            (7, 1) => strip.sums::<E, 7, 1, 10>(),
            _ => strip.any_sums::<E>(),
        };
        strip.finish::<E, T>(sums);
    }
}

/// For each tap, and then the biases and the scales, shared memory has the first half of each unit and then the second.
fn stage_filters<E: Float, T: Float>(Params { convolution, items, .. }: &Params, first_channel: usize) {
    let (units, [rows, columns]) = (items.sizes[2].value() as u32, convolution.geometry.window);
    let taps = rows * columns;
    for index in every(thread::index() as usize, THREADS as usize, ((taps + 2) * units) as usize * UNIT) {
        let (own, tap) = (index as u32 / (taps + 2), index as u32 % (taps + 2));
        let channel = (first_channel + own as usize).min(convolution.items.sizes[2].value() - 1);
        let value = if tap < taps {
            convolution.filters.at::<E>(channel, [tap / columns, tap % columns], 0).load().to_f32()
        } else if tap == taps {
            T::from_word(load_bits::<T>(convolution.bias.of().at(channel), convolution.bias.is_some()), 0)
        } else if size_of::<E>() == 1 {
            convolution.scales.at(channel).load()
        } else {
            1.0
        };
        Shared::<[f32; 4]>::base().at((2 * tap + own / 4 % 2) * units + own / 8).get(own % 4).store(value);
    }
}

/// A unit fills only half of a vector of bytes.
fn load_unit<E: Float>(source: Global<E>, count: u32, vectorized: bool) -> Vector<E> {
    match size_of::<E>() {
        1 if vectorized && count > 0 => vectors::load_half(source),
        _ => vectors::load(source, count.min(UNIT as u32), vectorized),
    }
}

fn widen<E: Float>(unit: Vector<E>) -> Widened {
    array::from_fn(|i| unit.get(i))
}

fn add_products(sums: &mut Widened, x: Widened, weights: Widened) {
    *sums = array::from_fn(|i| fma(x[i], weights[i], sums[i]));
}

impl Strip<'_> {
    fn staged(&self, tap: u32) -> Widened {
        let halves = [0, 1]
            .map(|half| self.weights.at((2 * tap + half) * self.params.items.sizes[2].value() as u32).load());
        array::from_fn(|i| halves[i / 4].get(i % 4))
    }

    fn input<E: Float>(&self, pixel: [u32; 2], vectorized: bool) -> Vector<E> {
        let convolution = &self.params.convolution;
        let count = if convolution.geometry.contains(pixel) { self.count } else { 0 };
        load_unit(convolution.input.at(self.image, pixel, self.channel), count, vectorized)
    }

    /// For a filter of `COLUMNS`, under which a strip covers `SPAN` pixels of a row. Each is loaded and widened once.
    fn sums<E: Float, const COLUMNS: usize, const STRIDE: usize, const SPAN: usize>(&self) -> Sums {
        const { assert!(SPAN == (STRIP - 1) * STRIDE + COLUMNS) };
        let (geometry, mut sums) = (&self.params.convolution.geometry, [[0.0; UNIT]; STRIP]);
        for row in 0..geometry.window[0] {
            thread::keep_rolled();
            // Without `opaque`, each column's offset would be kept in registers across the rows.
            let [y, x] = geometry.under(geometry.corner(self.pixel), [row, 0]).map(thread::opaque);
            let loaded: [Vector<E>; SPAN] =
                array::from_fn(|i| self.input([y, x.wrapping_add(i as u32)], true));
            let weights: [_; COLUMNS] =
                array::from_fn(|column| self.staged(row * COLUMNS as u32 + column as u32));
            for i in 0..SPAN {
                let x = widen(loaded[i]);
                for pixel in 0..STRIP {
                    if (pixel * STRIDE..pixel * STRIDE + COLUMNS).contains(&i) {
                        add_products(&mut sums[pixel], x, weights[i - pixel * STRIDE]);
                    }
                }
            }
        }
        sums
    }

    /// The same sums, in the same order, for any filter and alignment.
    fn any_sums<E: Float>(&self) -> Sums {
        let (geometry, mut sums) = (&self.params.convolution.geometry, [[0.0; UNIT]; STRIP]);
        for row in 0..geometry.window[0] {
            for column in 0..geometry.window[1] {
                thread::keep_rolled();
                let weights = self.staged(row * geometry.window[1] + column);
                let loaded: [Vector<E>; STRIP] = array::from_fn(|i| {
                    let corner = geometry.corner([self.pixel[0], thread::opaque(self.pixel[1]) + i as u32]);
                    self.input(geometry.under(corner, [row, column]), self.params.vectorized)
                });
                (0..STRIP).for_each(|i| add_products(&mut sums[i], widen(loaded[i]), weights));
            }
        }
        sums
    }

    fn finish<E: Float, T: Float>(&self, mut sums: Sums) {
        let (&Self { params: Params { convolution, vectorized, .. }, image, channel, count, .. }, is_i8) =
            (self, size_of::<E>() == 1);
        let taps = convolution.geometry.window[0] * convolution.geometry.window[1];
        let (biases, scales) = (self.staged(taps), self.staged(taps + 1));
        for step in 0..remaining(self.pixel[1] as usize, convolution.items.sizes[1].value(), STRIP as u32) {
            thread::keep_rolled();
            let (pixel, residual) = ([self.pixel[0], self.pixel[1] + step], &convolution.residual);
            let terms = match residual.address.is_some() {
                false => [0.0; UNIT],
                true if is_i8 && convolution.is_residual_i8 => {
                    widen(load_unit::<i8>(residual.at(image, pixel, channel), count, *vectorized))
                }
                true => widen(load_unit::<T>(residual.at(image, pixel, channel), count, *vectorized)),
            };
            let mut results: Widened = array::from_fn(|i| match is_i8 {
                true => fma(sums[0][i] * convolution.input_scale, scales[i], biases[i]),
                false => sums[0][i] + biases[i],
            });
            // The loop stays rolled, so the next pixel's sums move to the front.
            sums = array::from_fn(|i| sums[(i + 1).min(STRIP - 1)]);
            convolution.activate(&mut results, terms);
            if is_i8 && convolution.output_factor > 0.0 {
                let bytes = Vector::<i8>::from_fn(|i| results[i % UNIT] * convolution.output_factor);
                let target = convolution.output.at::<i8>(image, pixel, channel);
                match *vectorized && count > 0 {
                    true => target.cast().store([bytes.words[0], bytes.words[1]]),
                    false => vectors::store_part(target, bytes, 0..count.min(UNIT as u32)),
                }
            } else {
                let target = convolution.output.at::<T>(image, pixel, channel);
                vectors::store(target, Vector::from_fn(|i| results[i]), count, *vectorized);
            }
        }
    }
}
