//! A lane's two neighbouring rows of a [regular](Weight::is_regular) weight, whose scales lie together.

use core::array;

use ferrokern_simt::{Global, thread};

use super::{Encoding, FINE_ROWS, Part, Row, Weight, Words};
use crate::parts::divisor::Divisor;
use crate::parts::vectors::opaque_pointer;

/// The scales of one unit in both rows, as they are stored.
#[derive(Clone, Copy, Default)]
pub struct Scales {
    pub coarse: [u32; 2],
    pub fine: u32,
}

impl Scales {
    /// The coarse and the fine entry of one `row`.
    pub fn of(self, row: usize) -> (u32, u16) {
        (self.coarse[row], (self.fine >> (16 * row)) as u16)
    }
}

/// The rows.
#[derive(Clone, Copy)]
pub struct Rows {
    first: Row,
    /// In a row.
    pub units: u32,
}

impl Rows {
    /// Calls `run` with the rows that start `offset` below the warp's `first` in its `part`. That exists, and `offset`
    /// is even. Rows past the weight's edge are clamped to it, or to the padding beyond.
    ///
    /// On a GPU each common encoding gets a copy of `run`, in which it is a constant.
    #[inline(always)]
    pub fn specialize(weight: &Weight, (part, first): (Part, usize), offset: u32, mut run: impl FnMut(Self)) {
        let (row, units) = ((first as u32 + offset).min(part.rows as u32 - 1) & !1, weight.units as u32);
        part.encoding.specialize(|encoding| {
            // Each copy computes its own addresses. Shared ones would be held in the same registers in all, and spill.
            let group = encoding.scaling.group_units().map_or(part.group, Divisor::<u32>::new);
            let first = Part { encoding, group, ..part }.row(thread::opaque(row) as usize, units as usize);
            let (low, high) = (opaque_pointer(first.low), opaque_pointer(first.high));
            let (coarse, fine) = (opaque_pointer(first.coarse), opaque_pointer(first.fine));
            run(Self { first: Row { low, high, coarse, fine, ..first }, units })
        });
    }

    pub fn encoding(&self) -> Encoding {
        self.first.encoding
    }

    /// Where the low or the high `plane` has a `unit` of the first or the second `row`, if that takes a vector.
    pub fn vector(&self, plane: usize, row: u32, unit: u32) -> Global<[u32; 4]> {
        let index = thread::opaque(row * self.units + unit);
        if plane == 0 { self.first.low(index).cast() } else { self.first.high(index).cast() }
    }

    /// Where a narrower high plane has a `unit` of both rows, which take a `U`.
    pub fn narrow<U>(&self, unit: u32) -> Global<U> {
        self.first.high(thread::opaque(unit)).cast()
    }

    pub fn coarse(&self, unit: u32) -> Global<[u32; 2]> {
        self.first.coarse(unit).cast()
    }

    pub fn fine(&self, unit: u32) -> Global<u32> {
        self.first.fine(thread::opaque(unit)).cast()
    }

    /// Starts loading a `unit` of each row and their scales; or those of the rows that lie `below` them, by a multiple
    /// of [`FINE_ROWS`].
    #[inline(always)]
    pub fn load(&self, unit: u32, below: u32) -> ([Words; 2], Scales) {
        let ([low, high], [has_coarse, has_fine]) =
            (self.encoding().codes.plane_words(), self.encoding().scaling.planes());
        let skipped = below * self.units;
        let vectors = |plane: usize| {
            array::from_fn(|row| self.vector(plane, row as u32, unit + skipped).load_streamed())
        };
        let low = if low > 0 { vectors(0) } else { [[0; 4]; 2] };
        let high = match high {
            0 => [[0; 4]; 2],
            1 => {
                let [first, second] = self.narrow::<[u32; 2]>(unit + skipped / 2).load_streamed();
                [[first, 0, 0, 0], [second, 0, 0, 0]]
            }
            2 => {
                let [a, b, c, d] = self.narrow::<[u32; 4]>(unit + skipped / 2).load_streamed();
                [[a, b, 0, 0], [c, d, 0, 0]]
            }
            _ => vectors(1),
        };
        let coarse = if has_coarse {
            self.coarse(unit).at(below as usize / 2).load_among_neighbours()
        } else {
            [0; 2]
        };
        let fine =
            if has_fine { self.fine(unit + skipped / FINE_ROWS as u32).load_among_neighbours() } else { 0 };
        let words = |row: usize| array::from_fn(|i| if i < 4 { low[row][i] } else { high[row][i - 4] });
        ([words(0), words(1)], Scales { coarse, fine })
    }
}
