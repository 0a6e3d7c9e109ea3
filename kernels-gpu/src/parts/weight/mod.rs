//! A quantized weight on the device, and its decoding.
//!
//! Every format is repacked into four planes. Two hold the quantized values, and two their scales. The kinds of both
//! are read at run time, so one kernel takes every format.

mod codes;
mod encoding;
pub mod pipeline;
pub(crate) mod rows;
pub mod runs;
mod scaling;

pub use codes::{Codes, FP4_FACTOR, IQ4_NL_ZERO, Words, byte_place, fp4_pair};
pub use encoding::Encoding;
use ferrokern_simt::{Address, Global, Vector, thread};
pub use scaling::{Affine, Scaling};

use super::divisor::Divisor;
use super::vectors;

/// A *unit* is this many neighbours in a row. No quantization group is smaller.
pub const UNIT: usize = 32;
/// Rows whose entries of the fine plane lie together.
pub const FINE_ROWS: usize = 8;
/// A fused projection has at most three, of Q, K and V.
pub const MAX_PARTS: usize = 4;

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
    /// The same, for each [`Codes::high_rows`] rows.
    pub high: Address,
    /// For each group, a word for each row.
    pub coarse: Address,
    /// For each [`FINE_ROWS`] rows and each unit, 16 bits for each of those rows.
    pub fine: Address,
    /// Zero if the weight lacks this part.
    pub rows: usize,
    /// The rows that the planes have room for. It is a multiple of [`FINE_ROWS`], and below 2³⁰.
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
    /// The bytes from one group to the next in the coarse plane. In 32 bits, an address takes one instruction.
    pitch: u32,
    group: Divisor<u32>,
    pub encoding: Encoding,
}

/// Where the first unit of `row` is, in a plane with `units` a row in which a power of two of `rows` alternate.
pub fn interleaved(row: usize, rows: usize, units: usize) -> usize {
    (row & !(rows - 1)) * units + (row & (rows - 1))
}

impl Part {
    /// The same number of rows, from `first` in the planes. That is a multiple of [`FINE_ROWS`].
    pub(crate) fn rows_on(&self, first: usize, units: usize) -> Self {
        let ([low, high], place) = (self.encoding.codes.plane_words(), (first * units) as u64);
        Self {
            low: Address(self.low.0 + 4 * u64::from(low) * place),
            high: Address(self.high.0 + 4 * u64::from(high) * place),
            coarse: Address(self.coarse.0 + 4 * first as u64),
            fine: Address(self.fine.0 + 2 * place),
            ..*self
        }
    }

    fn row(&self, row: usize, units: usize) -> Row {
        let Self { low, high, coarse, fine, stride, group, encoding, .. } = *self;
        let high_units = interleaved(row, encoding.codes.high_rows(), units);
        Row {
            low: low.of().at(row * units),
            high: high.of().at(high_units * encoding.codes.plane_words()[1] as usize),
            coarse: coarse.of().at(row),
            fine: fine.of().at(interleaved(row, FINE_ROWS, units)),
            pitch: 4 * stride as u32,
            group,
            encoding,
        }
    }
}

impl Weight {
    /// Whether the rows of each tile of `tile_rows` share an encoding that has loops of its own, and in a `gated`
    /// product share it with their values, which start at an even row.
    pub fn is_regular(&self, tile_rows: usize, gated: bool) -> bool {
        let parts = || self.parts.iter().filter(|part| part.rows > 0);
        !self.order.is_some()
            && self.units > 0
            && parts().all(|part| part.encoding.is_common())
            && parts().rev().skip(1).all(|part| !gated && part.rows.is_multiple_of(tile_rows))
            && (!gated || self.rows().is_multiple_of(4))
    }

    pub(crate) fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

    /// The part that has `row`, which must exist, and the row's index there.
    pub(crate) fn part_of(&self, mut row: usize) -> (Part, usize) {
        let mut part = self.parts[0];
        for next in 1..MAX_PARTS {
            if row >= part.rows {
                (row, part) = (row - part.rows, self.parts[next]);
                // Otherwise LLVM selects the part's address, which copies the parameters to the stack.
                thread::keep_branch();
            }
        }
        (part, row)
    }

    /// `row` must exist.
    pub(crate) fn row(&self, row: usize) -> Row {
        let (part, row) = self.part_of(row);
        part.row(row, self.units)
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
        let codes = self.encoding.codes;
        self.high.at(unit as usize * (codes.high_rows() as u32 * codes.plane_words()[1]) as usize)
    }

    pub fn coarse(&self, unit: u32) -> Global<u32> {
        self.coarse.cast::<u8>().at(self.group.div_rem(unit).0 as usize * self.pitch as usize).cast()
    }

    pub fn fine(&self, unit: u32) -> Global<u16> {
        self.fine.at(unit as usize * FINE_ROWS)
    }

    pub fn load(&self, unit: u32) -> Unit {
        let ([low, high], [has_coarse, has_fine]) =
            (self.encoding.codes.plane_words(), self.encoding.scaling.planes());
        let [a, b, c, d] = if low > 0 { self.low(unit).load_streamed().words } else { [0; 4] };
        let [e, f, g, h] = if high == 4 {
            self.high(unit).cast::<Vector<u32>>().load_streamed().words
        } else if high == 2 {
            let [e, f] = self.high(unit).cast::<[u32; 2]>().load_streamed();
            [e, f, 0, 0]
        } else {
            [if high == 1 { self.high(unit).load_streamed() } else { 0 }, 0, 0, 0]
        };
        Unit {
            words: [a, b, c, d, e, f, g, h],
            coarse: vectors::load_bits(self.coarse(unit), has_coarse),
            fine: vectors::load_bits(self.fine(unit), has_fine) as u16,
        }
    }
}
