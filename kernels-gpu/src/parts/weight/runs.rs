//! Decodes whole rows of a weight. A warp takes a *run* of a row, with a lane for each unit, and turns it in shared
//! memory so that its stores are coalesced.

use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Half, Shared, Vector, thread};

use super::{UNIT, Weight};
use crate::parts::divisor::Divisor;
use crate::parts::schedule::{every, remaining};
use crate::parts::vectors;

/// Warps in a block.
pub const WARPS: usize = 8;
pub(crate) const THREADS: u32 = WARPS as u32 * LANES;
pub(crate) const SHARED_BYTES: u32 = THREADS * UNIT_VECTORS * 16;
const RUN: usize = LANES as usize * UNIT;
/// Vectors that a unit becomes.
const UNIT_VECTORS: u32 = UNIT as u32 / 8;

/// The runs of a launch.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Runs {
    /// Where they come from.
    pub weight: Weight,
    k: usize,
    per_row: Divisor<usize>,
    /// Those of all the rows.
    pub count: usize,
}

impl Runs {
    /// For `rows` of a weight with `k` columns.
    pub fn new(weight: Weight, rows: usize, k: usize) -> Self {
        Self { weight, k, per_row: Divisor::<usize>::new(k.div_ceil(RUN)), count: rows * k.div_ceil(RUN) }
    }

    /// This warp's runs, each as the number of its row and its first packed column.
    pub(crate) fn own(&self) -> impl Iterator<Item = (usize, usize)> {
        let first = thread::block() as usize * WARPS + warp::index() as usize;
        every(first, thread::blocks() as usize * WARPS, self.count).map(|item| {
            let (row, run) = self.per_row.div_rem(item);
            (row, run * RUN)
        })
    }

    /// Has the warp decode the run from `first` of the weight's `row`, or zeros if there is none. Lanes `visit` some
    /// columns with their values and their number: up to 8 from a multiple of 8, or else one.
    #[inline(always)]
    pub(crate) fn decode<T: Half>(
        &self,
        row: Option<usize>,
        first: usize,
        visit: impl Fn(usize, Vector<T>, u32),
    ) {
        let (weight, lane) = (&self.weight, warp::lane());
        // The XOR spreads each lane's vectors over the banks.
        let staged = |index: u32| {
            Shared::<Vector<T>>::base()
                .at((thread::index() - lane) * UNIT_VECTORS + (index ^ (index / 8 % 4)))
        };
        let words = row.map_or([0; UNIT / 2], |row| {
            let row = weight.row(row);
            row.encoding.decode::<T>(row.load((first / UNIT + lane as usize).min(weight.units - 1) as u32))
        });
        for (i, &words) in words.as_chunks().0.iter().enumerate() {
            staged(lane * UNIT_VECTORS + i as u32).store(Vector::from_words(words));
        }
        warp::sync();
        if !weight.order.is_some() && first + RUN <= self.k {
            for index in (0..UNIT_VECTORS).map(|pass| pass * LANES + lane) {
                visit(first + 8 * index as usize, staged(index).load(), 8);
            }
            return warp::sync();
        }
        let width = if weight.order.is_some() { 1 } else { 8 };
        for offset in every((lane * width) as usize, (LANES * width) as usize, RUN.min(self.k - first)) {
            thread::keep_rolled();
            let place = staged(offset as u32 / 8);
            let vector = match width {
                1 => vectors::assemble(|_| place.cast::<u16>().at(offset as u32 % 8).load().into()),
                _ => place.load(),
            };
            visit(weight.column(first + offset), vector, remaining(first + offset, self.k, width));
        }
        warp::sync();
    }
}
