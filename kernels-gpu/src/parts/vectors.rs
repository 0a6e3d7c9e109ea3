//! Loads and stores of 16-byte vectors that may be partial or misaligned.
//!
//! `count` is how many of the vector's elements exist. A `vectorized` access is one instruction. It needs an aligned
//! address, and a vector that is whole or absent.

use core::array;
use core::hint::select_unpredictable;
use core::ops::Range;

use ferrokern_simt::{Address, Float, Global, Scalar, Vector, thread};

/// One element, in the low bits of a word; zero unless it `exists`.
pub fn load_bits<T: Scalar>(source: Global<T>, exists: bool) -> u32 {
    match size_of::<T>() {
        _ if !exists => 0,
        1 => source.cast::<u8>().load().into(),
        2 => source.cast::<u16>().load().into(),
        _ => source.cast().load(),
    }
}

/// The vector whose elements are `bits(0)`, `bits(1)` and so on, each in the low bits of a word.
pub fn assemble<T: Scalar>(mut bits: impl FnMut(usize) -> u32) -> Vector<T> {
    let mut all = [0; 16];
    for i in 0..T::PER_VECTOR {
        all[i] = bits(i);
    }
    Vector::from_words(array::from_fn(|i| match size_of::<T>() {
        1 => all[4 * i] | all[4 * i + 1] << 8 | all[4 * i + 2] << 16 | all[4 * i + 3] << 24,
        2 => all[2 * i] | all[2 * i + 1] << 16,
        _ => all[i],
    }))
}

/// Elements that do not exist are zero.
pub fn load<T: Scalar>(source: Global<T>, count: u32, vectorized: bool) -> Vector<T> {
    match vectorized {
        true if count > 0 => source.cast().load(),
        true => Vector::ZERO,
        false => gather(source, 1, count),
    }
}

/// The first half of a vector, from a multiple of 8 bytes.
pub fn load_half<T>(source: Global<T>) -> Vector<T> {
    let [low, high] = source.cast::<[u32; 2]>().load();
    Vector::from_words([low, high, 0, 0])
}

/// `N` aligned elements of 2 to 16 bytes in all, at the start of a vector. They are zeros unless they `exist`.
pub fn load_run<T: Scalar, const N: usize>(source: Global<T>, exist: bool) -> Vector<T> {
    match N * size_of::<T>() {
        2 => Vector::from_words([load_bits::<u16>(source.cast(), exist), 0, 0, 0]),
        4 => Vector::from_words([load_bits::<u32>(source.cast(), exist), 0, 0, 0]),
        _ if !exist => Vector::ZERO,
        8 => load_half(source),
        _ => source.cast().load(),
    }
}

/// Rounds and stores such a run.
pub fn store_run<T: Float, const N: usize>(target: Global<T>, values: [f32; N]) {
    let vector = Vector::<T>::from_fn(|i| if i < N { values[i] } else { 0.0 });
    match N * size_of::<T>() {
        2 => target.cast().store(vector.words[0] as u16),
        4 => target.cast().store(vector.words[0]),
        8 => target.cast().store([vector.words[0], vector.words[1]]),
        _ => target.cast().store(vector),
    }
}

/// Elements that lie `stride` apart.
pub fn gather<T: Scalar>(source: Global<T>, stride: usize, count: u32) -> Vector<T> {
    assemble(|i| load_bits(source.at(i * stride), (i as u32) < count))
}

pub fn store<T: Scalar>(target: Global<T>, vector: Vector<T>, count: u32, vectorized: bool) {
    if vectorized {
        if count > 0 {
            target.cast().store(vector);
        }
        return;
    }
    store_part(target, vector, 0..count);
}

/// Stores the elements of `part`, one by one.
pub fn store_part<T: Scalar>(target: Global<T>, vector: Vector<T>, part: Range<u32>) {
    for i in 0..T::PER_VECTOR {
        if part.contains(&(i as u32)) {
            match size_of::<T>() {
                1 => target.at(i).cast().store((vector.words[i / 4] >> (i % 4 * 8)) as u8),
                2 => target.at(i).cast().store((vector.words[i / 2] >> (i % 2 * 16)) as u16),
                _ => target.at(i).cast().store(vector.words[i]),
            }
        }
    }
}

/// Elements from the last aligned address to `place`.
pub fn misalignment<T>(place: Global<T>) -> u32 {
    place.address() as u32 % 16 / size_of::<T>() as u32
}

/// Elements from `place` to the next aligned address; none if it is one.
pub fn head<T>(place: Global<T>) -> u32 {
    (place.address() as u32).wrapping_neg() % 16 / size_of::<T>() as u32
}

/// The vector that starts `misalignment` elements into `low`, and goes on in `high`.
pub fn realign<T>(low: Vector<T>, high: Vector<T>, misalignment: u32) -> Vector<T> {
    let bytes = misalignment * size_of::<T>() as u32;
    let word = |i: usize| if i < 4 { low.words[i] } else { high.words[i - 4] };
    let by_pairs: [u32; 6] = array::from_fn(|i| select_unpredictable(bytes & 8 != 0, word(i + 2), word(i)));
    let by_words: [u32; 5] =
        array::from_fn(|i| select_unpredictable(bytes & 4 != 0, by_pairs[i + 1], by_pairs[i]));
    Vector::from_words(array::from_fn(|i| {
        ((u64::from(by_words[i + 1]) << 32 | u64::from(by_words[i])) >> (bytes % 4 * 8)) as u32
    }))
}

/// A vector's elements as `f32`. Those of a wider type fill only the start.
pub type Widened = [f32; 8];

pub fn widen<T: Float>(vector: Vector<T>) -> Widened {
    array::from_fn(|i| if i < T::PER_VECTOR { vector.get(i) } else { 0.0 })
}

/// Returns `pointer`, hidden from the optimiser. It would otherwise keep its terms in registers, or add each constant
/// offset to it ahead of a loop and keep all those addresses.
pub fn opaque_pointer<T>(pointer: Global<T>) -> Global<T> {
    let [low, high] = [0, 32].map(|shift| u64::from(thread::opaque((pointer.address() >> shift) as u32)));
    Address(high << 32 | low).of()
}
