//! A quantized weight on the device, and its decoding.
//!
//! Every format is repacked into four planes. Two hold the quantized values, row by row, and two their scales, with
//! the rows innermost. The kinds of both are read at run time, so one kernel takes every format.

mod codes;
mod encoding;
pub mod runs;
mod scaling;

use core::ops::Range;

pub use codes::{Codes, E2M1_ZERO, IQ4_NL_ZERO, Words, byte_place};
pub use encoding::Encoding;
use ferrokern_simt::{Address, Global, Vector, thread, warp};
pub use scaling::{Affine, Scaling};

use super::divisor::Divisor;
use super::schedule::every;
use super::vectors::{self, opaque_pointer};

/// A *unit* is this many neighbours in a row. No quantization group is smaller.
pub const UNIT: usize = 32;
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
    /// The same.
    pub high: Address,
    /// For each group, a word for each row.
    pub coarse: Address,
    /// For each unit, 16 bits for each row.
    pub fine: Address,
    /// Zero if the weight lacks this part.
    pub rows: usize,
    /// The rows that those two planes have room for. It is a multiple of four, and below 2³⁰.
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
    /// The bytes from one group or unit to the next in those two planes. In 32 bits, an address takes one instruction.
    pitches: [u32; 2],
    group: Divisor<u32>,
    pub encoding: Encoding,
}

impl Weight {
    /// Whether any 16 rows from a multiple of 16 share an encoding that has loops of its own,
    /// and in a `gated` product share it with their values.
    pub fn is_regular(&self, gated: bool) -> bool {
        let parts = || self.parts.iter().filter(|part| part.rows > 0);
        !self.order.is_some()
            && self.units > 0
            && parts().all(|part| part.encoding.is_common())
            && parts().rev().skip(1).all(|part| !gated && part.rows.is_multiple_of(16))
    }

    pub(crate) fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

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
        Row { low, high, coarse, fine, pitches: [4, 2].map(|bytes| bytes * stride as u32), group, encoding }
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
        self.coarse.cast::<u8>().at(self.group.div_rem(unit).0 as usize * self.pitches[0] as usize).cast()
    }

    pub fn fine(&self, unit: u32) -> Global<u16> {
        self.fine.cast::<u8>().at(unit as usize * self.pitches[1] as usize).cast()
    }

    /// [`Encoding::specialize`] for a row. Where the scaling fixes the group, that becomes a constant too.
    #[inline(always)]
    pub fn specialize(self, mut run: impl FnMut(Self)) {
        self.encoding.specialize(|encoding| {
            let group = encoding.scaling.group_units().map_or(self.group, Divisor::<u32>::new);
            run(Self { encoding, group, ..self })
        });
    }

    /// The row that is `rows` further on in the same part, of a weight with `units` a row.
    pub fn below(&self, rows: usize, units: usize) -> Self {
        let high = self.high.at(rows * units * self.encoding.codes.plane_words()[1] as usize);
        Self {
            low: opaque_pointer(self.low.at(rows * units)),
            high: opaque_pointer(high),
            coarse: opaque_pointer(self.coarse.at(rows)),
            fine: opaque_pointer(self.fine.at(rows)),
            ..*self
        }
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

    /// Prefetches a unit's quantized values into L2. It need not exist.
    pub fn prefetch(&self, unit: u32) {
        let [low, high] = self.encoding.codes.plane_words();
        if low > 0 {
            self.low(unit).prefetch();
        }
        if high > 0 {
            self.high(unit).prefetch();
        }
    }

    /// Has a warp prefetch the scales of some `units`, for its even lanes' rows and its odd ones'. Each of those sets
    /// lies together.
    pub fn prefetch_scales(&self, units: Range<u32>) {
        let [has_coarse, has_fine] = self.encoding.scaling.planes();
        for unit in
            every((units.start + warp::lane() / 2) as usize, warp::LANES as usize / 2, units.end as usize)
        {
            thread::keep_rolled();
            if has_coarse {
                self.coarse(unit as u32).prefetch();
            }
            if has_fine {
                self.fine(unit as u32).prefetch();
            }
        }
    }
}
