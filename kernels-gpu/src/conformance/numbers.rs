//! Arithmetic and conversions, a record of arguments for each thread.

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Half, math};

use super::{Buffers, in_grid, read, write};

/// Reads `a`, `b` and `c`. Writes `exp2`, the reciprocal and the reciprocal root of `a`, the larger of `a` and `b`,
/// `a * b + c`, `a` in TF32, and `a * b + c` saturated.
pub(super) fn functions(buffers: &Buffers) {
    let [a, b, c] = read(buffers.input, in_grid(LANES)).map(f32::from_bits);
    let results = [
        math::exp2(a),
        math::reciprocal(a),
        math::reciprocal_sqrt(a),
        math::max_or_nan(a, b),
        math::fma(a, b, c),
        f32::from_bits(math::round_to_tf32(a)),
        math::fma_saturating(a, b, c),
    ];
    write(buffers.output, in_grid(LANES), results.map(f32::to_bits));
}

/// Reads two `f32` and a word of two `T`. Writes the first `f32` rounded, both packed, the word's low half widened as
/// a `T`, both its halves widened from the word, and the larger of the packed pair and the word.
pub(super) fn conversions<T: Half>(buffers: &Buffers) {
    let index = in_grid(LANES);
    let [low, high, word] = read(buffers.input, index);
    let [low, high] = [low, high].map(f32::from_bits);
    let record = buffers.output.of::<u32>().at(6 * index);
    record.cast().store(T::from_f32(low));
    record.at(1).store(T::pack(low, high));
    let narrow: T = buffers.input.of::<u32>().at(3 * index + 2).cast().load();
    record.at(2).cast().store(narrow.to_f32());
    record.at(3).cast().store(T::from_word(word, 0));
    record.at(4).cast().store(T::from_word(word, 1));
    record.at(5).store(math::max_of_pairs::<T>(T::pack(low, high), word));
}
