//! Fits a scale to some values, and rounds them under it.

use core::array;

use ferrokern_simt::math::max_or_nan;
use ferrokern_simt::{Float, Global, Quantized, Vector, e4m3, thread};

use crate::parts::reduce::across_lanes;
use crate::parts::row_op::Statistic;

/// The inverse of `scale`, clamped to be finite, so that zero stays zero under any scale.
pub fn inverse(scale: f32) -> f32 {
    (1.0 / scale).clamp(f32::MIN, f32::MAX)
}

/// The scale that maps the `largest` magnitude of a row to the largest quantized value.
pub fn fitted_scale(largest: f32, largest_quantized: f32) -> f32 {
    max_or_nan(largest / largest_quantized, f32::MIN_POSITIVE)
}

/// The largest magnitude, or NaN.
#[derive(Clone, Copy)]
pub struct AbsMax(pub f32);

impl AbsMax {
    /// Compares bits, which order magnitudes as their values do, with NaN last. That spares widening each element.
    pub fn of<T: Float>(vectors: &[Vector<T>]) -> Self {
        let (mut largest, bits) = (0, 8 * size_of::<T>());
        for (vector, i) in (0..vectors.len() * T::PER_VECTOR).map(|i| (i / T::PER_VECTOR, i % T::PER_VECTOR))
        {
            // This moves the element to the top of the word, and its sign out. What lies below it only breaks ties.
            largest = largest.max(vectors[vector].words[i * bits / 32] << (33 - bits - i * bits % 32));
        }
        Self(T::from_word(largest >> (33 - bits), 0))
    }
}

impl Statistic for AbsMax {
    const EMPTY: Self = Self(0.0);

    fn merge(self, other: Self) -> Self {
        Self(max_or_nan(self.0, other.0))
    }

    fn across_lanes(self, lanes: u32) -> Self {
        Self(across_lanes(self.0, lanes, max_or_nan))
    }

    fn to_array(self) -> [f32; 4] {
        [self.0; 4]
    }

    fn from_array(array: [f32; 4]) -> Self {
        Self(array[0])
    }
}

/// A quantized type that is chosen at run time, so that one kernel serves both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Encoding {
    E4m3,
    I8,
}

impl Encoding {
    pub(crate) fn fitted_scale(self, largest: AbsMax) -> f32 {
        fitted_scale(largest.0, if self == Self::I8 { i8::LARGEST } else { e4m3::LARGEST })
    }

    pub(crate) fn byte(self, value: f32) -> u8 {
        if self == Self::I8 { i8::from_f32(value) as u8 } else { e4m3::from_f32(value).0 }
    }

    /// Quantizes `value(0)`, `value(1)` and so on under the `scale` that was fitted to them, four to a word.
    pub(crate) fn words<const N: usize>(self, value: impl Fn(usize) -> f32, scale: Fitted) -> [u32; N] {
        let steps = |word: usize, i: usize| value(4 * word + i) * scale.inverse;
        if self == Self::I8 {
            thread::keep_branch();
            return array::from_fn(|word| pack_in_range(|i| steps(word, i)) & scale.integer_mask);
        }
        array::from_fn(|word| e4m3::to_word(|i| steps(word, i)))
    }

    /// Stores the [`words`](Self::words) of `vector` in one access, for which `target` must be aligned.
    pub(crate) fn store<T: Float>(self, target: Global<u8>, vector: Vector<T>, scale: Fitted) {
        if size_of::<T>() == 2 {
            target.cast().store(self.words::<2>(|i| vector.get(i), scale))
        } else {
            target.cast().store(self.words::<1>(|i| vector.get(i), scale))
        }
    }
}

/// A fitted scale, in the form that is applied. If it is finite, every value is in range under it.
#[derive(Clone, Copy)]
pub struct Fitted {
    inverse: f32,
    /// Under any other scale each value becomes zero or NaN, and so 0 in `i8`.
    integer_mask: u32,
}

impl Fitted {
    pub fn new(scale: f32) -> Self {
        Self { inverse: inverse(scale), integer_mask: if scale <= f32::MAX { u32::MAX } else { 0 } }
    }
}

/// Rounds four values that are in the range of `i8` into a word, in half the instructions of saturating conversions.
fn pack_in_range(value: impl Fn(usize) -> f32) -> u32 {
    // Its ulp is 1, so adding it rounds to an integer in the low bits.
    const ANCHOR: f32 = (3 << 22) as f32;
    // With 128 more, no byte is negative and borrows from the next.
    let byte = |i: usize| (value(i) + (ANCHOR + 128.0)).to_bits().wrapping_sub(ANCHOR.to_bits());
    (0..4).fold(0, |word: u32, i| word.wrapping_add(byte(i) << (8 * i))) ^ 0x8080_8080
}
