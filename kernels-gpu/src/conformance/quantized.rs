//! The conversions and products of quantized values.

use core::array;

use ferrokern_simt::math::permute_bytes;
use ferrokern_simt::quantized::{decode_nibbles, multiply_bf16_pairs};
use ferrokern_simt::tma::{self, ROW_BYTES};
use ferrokern_simt::warp::LANES;
use ferrokern_simt::wgmma::{self, Accumulator, Descriptor};
use ferrokern_simt::{Half, Quantized, Shared, thread};

use super::{Buffers, fill_shared, in_grid, read, write};

/// Rows of `a`.
pub const ROWS: usize = 64;
/// Rows of `b`.
pub const COLUMNS: usize = 48;
/// Of `a` and then `b` in shared memory.
pub const IMAGE_BYTES: usize = (ROWS + COLUMNS) * ROW_BYTES as usize;
const TILES: usize = COLUMNS / 8;

/// Reads four `f32` and a word of four `T`. Writes the four rounded into a word, the first rounded and widened again,
/// and the word's four elements widened.
pub(super) fn conversions<T: Quantized>(buffers: &Buffers) {
    thread::await_inputs();
    let [values @ .., word] = read::<5>(buffers.input, in_grid(LANES));
    let values = values.map(f32::from_bits);
    let [a, b, c, d] = array::from_fn(|i| T::from_word(word, i).to_bits());
    let record = [T::to_word(|i| values[i]), T::from_f32(values[0]).to_f32().to_bits(), a, b, c, d];
    write(buffers.output, in_grid(LANES), record);
}

/// Reads a word of 4-bit values and a packed scale and zero point. Writes the pair of weights.
pub(super) fn nibbles<T: Half>(buffers: &Buffers) {
    thread::await_inputs();
    let [word, scale_zero] = read(buffers.input, in_grid(LANES));
    write(buffers.output, in_grid(LANES), [decode_nibbles::<T>(word, scale_zero)]);
}

/// Reads two pairs of `bf16`. Writes the pair of their products.
pub(super) fn pair_products(buffers: &Buffers) {
    thread::await_inputs();
    let [a, b] = read(buffers.input, in_grid(LANES));
    write(buffers.output, in_grid(LANES), [multiply_bf16_pairs(a, b)]);
}

/// Reads two words and a selector. Writes the bytes that it selects.
pub(super) fn permutations(buffers: &Buffers) {
    thread::await_inputs();
    let [low, high, selector] = read(buffers.input, in_grid(LANES));
    write(buffers.output, in_grid(LANES), [permute_bytes(low, high, selector)]);
}

/// The input is an image of shared memory. A record is a thread's accumulator of `a · bᵀ`, over 128 bytes of K.
pub(super) fn product<T: Quantized>(buffers: &Buffers) {
    thread::await_inputs();
    fill_shared(IMAGE_BYTES, wgmma::THREADS, |index| buffers.input.of().at(index).load());
    tma::fence_proxy_async();
    thread::sync_block();
    let [a, b] = [0, ROWS as u32].map(|row| Descriptor::new(Shared::<u8>::base().at(row * ROW_BYTES), 0));
    let mut accumulator = Accumulator::<TILES>::ZERO;
    // The first product must replace these.
    *accumulator.fragments() = [[1.0; 4]; TILES];
    accumulator.pin();
    wgmma::fence();
    for k in 0..4 {
        accumulator.multiply::<T, false, false>(a.bytes_on(32 * k), b.bytes_on(32 * k), k > 0);
    }
    wgmma::commit();
    wgmma::wait::<0>();
    let acc = accumulator.fragments().as_flattened();
    write::<{ 4 * TILES }>(buffers.output, thread::index() as usize, array::from_fn(|i| acc[i].to_bits()));
}
