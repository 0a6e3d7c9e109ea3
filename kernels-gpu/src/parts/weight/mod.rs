//! A quantized weight on the device, and its decoding.
//!
//! Every format is repacked into four planes. Two hold the quantized values, row by row, and two their scales, with
//! the rows innermost. The kinds of both are read at run time, once for 32 values, so one kernel takes every format.

mod codes;
pub mod runs;
mod scaling;

use core::array;

pub use codes::{Codes, TABLE_ZERO, Words, byte_place};
use ferrokern_simt::math::{fma, permute_bytes};
use ferrokern_simt::{Address, Float, Global, Vector, e4m3, f16, thread};
pub use scaling::{Affine, Scaling};

use super::divisor::Divisor;
use super::vectors;

/// A *unit* is this many neighbours in a row. No quantization group is smaller.
pub const UNIT: usize = 32;
/// A fused projection has at most three, of Q, K and V.
pub const MAX_PARTS: usize = 4;

/// What a part's planes hold. It fills a word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(4))]
pub struct Encoding {
    /// Of the low and the high plane.
    pub codes: Codes,
    /// Of the coarse and the fine plane.
    pub scaling: Scaling,
    /// The zero point, unless `scaling` has its own.
    pub zero: u16,
}

/// A unit as it is stored. Whatever its encoding lacks may be anything.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Unit {
    pub words: Words,
    pub coarse: u32,
    pub fine: u16,
}

/// Some rows in one encoding.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Part {
    /// For each row and unit, its words.
    pub low: Address,
    /// The same.
    pub high: Address,
    /// For each group, a word for each row.
    pub coarse: Address,
    /// For each unit, 16 bits for each row.
    pub fine: Address,
    /// Zero if the weight lacks this part.
    pub rows: usize,
    /// The rows that those two planes have room for. It is a multiple of four, and fits 32 bits.
    pub stride: usize,
    /// Units in a group.
    pub group: Divisor<u32>,
    /// See [`Encoding`].
    pub encoding: Encoding,
}

/// The rows of its parts, one after another.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Weight {
    /// Those that it has come first.
    pub parts: [Part; MAX_PARTS],
    /// Units in a row. The last repeats the last column, so that it is finite where that one is.
    pub units: usize,
    /// For each of the K packed columns, the `u32` column that it stands for. Null if they are in order.
    pub order: Address,
}

/// Where one row's planes start.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    low: Global<Vector<u32>>,
    high: Global<u32>,
    coarse: Global<u32>,
    fine: Global<u16>,
    stride: u32,
    group: Divisor<u32>,
    pub encoding: Encoding,
}

impl Weight {
    /// `row` must exist.
    pub(crate) fn row(&self, mut row: usize) -> Row {
        let mut part = self.parts[0];
        for next in 1..MAX_PARTS {
            if row >= part.rows {
                (row, part) = (row - part.rows, self.parts[next]);
                // Otherwise LLVM selects the part's address, which copies the parameters to the stack.
                thread::keep_branch();
            }
        }
        let Part { low, high, coarse, fine, stride, group, encoding, .. } = part;
        let high = high.of().at(row * self.units * encoding.codes.plane_words()[1] as usize);
        let (low, coarse, fine) = (low.of().at(row * self.units), coarse.of().at(row), fine.of().at(row));
        Row { low, high, coarse, fine, stride: stride as u32, group, encoding }
    }

    /// The column that a `packed` one stands for.
    pub(crate) fn column(&self, packed: usize) -> usize {
        if self.order.is_some() { self.order.of::<u32>().at(packed).load() as usize } else { packed }
    }
}

impl Row {
    pub fn low(&self, unit: u32) -> Global<Vector<u32>> {
        self.low.at(unit as usize)
    }

    pub fn high(&self, unit: u32) -> Global<u32> {
        self.high.at(unit as usize * self.encoding.codes.plane_words()[1] as usize)
    }

    pub fn coarse(&self, unit: u32) -> Global<u32> {
        self.coarse.at(self.group.div_rem(unit).0 as usize * self.stride as usize)
    }

    pub fn fine(&self, unit: u32) -> Global<u16> {
        self.fine.at(unit as usize * self.stride as usize)
    }

    pub fn load(&self, unit: u32) -> Unit {
        let ([low, high], [has_coarse, has_fine]) =
            (self.encoding.codes.plane_words(), self.encoding.scaling.planes());
        let low = if low > 0 { self.low(unit).load() } else { Vector::ZERO };
        let word = |i: usize| vectors::load_bits(self.high(unit).at(i), (i as u32) < high);
        Unit {
            words: array::from_fn(|i| if i < 4 { low.words[i] } else { word(i - 4) }),
            coarse: vectors::load_bits(self.coarse(unit), has_coarse),
            fine: vectors::load_bits(self.fine(unit), has_fine) as u16,
        }
    }
}

impl Encoding {
    /// A unit's values in `f32`, rounded to `T`, two in a word.
    pub(crate) fn decode<T: Float>(self, Unit { words, coarse, fine }: Unit) -> [u32; UNIT / 2] {
        /// A byte in the lowest bits of this float, 2²³, is added to its value.
        const ANCHOR: u32 = 0x4b00_0000;
        let half = |bits: u16| Float::to_f32(f16::from_bits(bits));
        let Affine { zero, scales, offsets } = self.scaling.decode(self.zero, coarse, fine, half);
        if self.codes == Codes::E4m3 {
            thread::keep_branch();
            return in_pairs::<T>(|k| e4m3::from_word(words[byte_place(k).0], byte_place(k).1) * scales[0]);
        }
        let (bytes, zero) = (self.codes.unpack(words), f32::from_bits(ANCHOR | zero));
        in_pairs::<T>(|k| {
            let (word, byte) = byte_place(k);
            let code = f32::from_bits(permute_bytes(bytes[word], ANCHOR, 0x7650 | byte as u32));
            fma(code - zero, scales[k / 16], offsets[k / 16])
        })
    }
}

fn in_pairs<T: Float>(value: impl Fn(usize) -> f32) -> [u32; UNIT / 2] {
    array::from_fn(|pair| T::to_word(|i| value(2 * pair + i)))
}
