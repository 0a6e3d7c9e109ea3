//! The scales of block-scaled FP8 operands, which a main loop applies to the sum of each 128 elements of K.
//!
//! Each warp loads its own straight into registers, so they need no room in a stage and may have any strides. The four
//! lanes that share a row of an accumulator hold a *run* of four blocks of K, one each, and shuffle them out in turn.

use core::hint::select_unpredictable;

use ferrokern_simt::{thread, warp};

use super::epilogue::Epilogue;
use crate::parts::fragment;
use crate::parts::rows::{BlockScales, SCALE_BLOCK};

/// Blocks of K in a run.
const RUN: u32 = 4;

/// The scales of both operands.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct BlockScaling {
    /// For each 1 × 128 of A.
    pub a: BlockScales,
    /// For each 128 × 128 of B. In a gated product, the values start a new block.
    pub b: BlockScales,
    /// Blocks in K.
    pub blocks: u32,
}

/// The row of B's scales for the output's `column`; for a gated product's values, if they are the `second` half.
pub fn b_row(epilogue: &Epilogue, column: usize, second: bool) -> usize {
    let before = if second { epilogue.columns.div_ceil(SCALE_BLOCK) } else { 0 };
    // Columns past the edge are clamped to it, which spares a branch.
    before + column.min(epilogue.columns - 1) / SCALE_BLOCK
}

/// A lane's share of a run. Its words are only ever used one by one: a pair that moves as one value must be packed,
/// which waits for its loads.
struct Run<const M: usize> {
    a: [[u32; 2]; M],
    b: u32,
}

impl<const M: usize> Run<M> {
    const EMPTY: Self = Self { a: [[0; 2]; M], b: 0 };

    /// Starts loading the run from block `first`. Rows and blocks past the edges read the first ones instead.
    fn load(&mut self, (scaling, epilogue): Source, (row, b_row): (usize, u32), first: u32) {
        // Addresses are computed anew for each run, since no registers are free to hold them.
        let (row, b_row) = (row + fragment::row(0) as usize, thread::opaque(b_row) as usize);
        let block = first + fragment::opaque_lane() % RUN;
        let block = select_unpredictable(block < scaling.blocks, block, 0) as usize;
        for i in 0..2 * M {
            let row = select_unpredictable(row + 8 * i < epilogue.rows, row + 8 * i, 0);
            self.a[i / 2][i % 2] = scaling.a.at(row, block).cast().load();
        }
        self.b = scaling.b.at(b_row, block).cast().load();
    }
}

/// The scales, and the epilogue that knows the product's shape.
pub type Source<'a> = (&'a BlockScaling, &'a Epilogue);

/// The scales of `M` warp tiles of 16 rows, and of up to eight groups of columns. The whole warp calls each method.
pub struct WarpScales<const M: usize> {
    /// The warp's first row, and the row of B's scales for this lane's group.
    rows: (usize, u32),
    block: u32,
    current: Run<M>,
    next: Run<M>,
    /// Whether `next` is in flight, as a constant. If not, a run is loaded just when the one before it is used up.
    looks_ahead: bool,
}

impl<const M: usize> WarpScales<M> {
    /// Starts at `block` of K, which is not empty. `row` is the warp's first, and `b_row_of` gives a group's [`b_row`].
    pub fn new(
        source: Source,
        (row, block): (usize, u32),
        looks_ahead: bool,
        b_row_of: impl Fn(u32) -> usize,
    ) -> Self {
        let (rows, first) = ((row, b_row_of(fragment::opaque_lane() / RUN) as u32), block / RUN * RUN);
        let mut scales = Self { rows, block, looks_ahead, ..Self::EMPTY };
        scales.current.load(source, rows, first);
        if looks_ahead {
            scales.next.load(source, rows, first + RUN);
        }
        scales
    }

    /// For an empty K.
    pub const EMPTY: Self =
        Self { rows: (0, 0), block: 0, current: Run::EMPTY, next: Run::EMPTY, looks_ahead: true };

    /// The current block's scale of this lane's row in one `half` of warp tile `m`.
    pub fn of_row(&self, m: usize, half: usize) -> f32 {
        f32::from_bits(warp::broadcast(self.current.a[m][half], warp::lane() / RUN * RUN + self.block % RUN))
    }

    /// The current block's scale of a `group` of columns.
    pub fn of_group(&self, group: u32) -> f32 {
        f32::from_bits(warp::broadcast(self.current.b, group * RUN + self.block % RUN))
    }

    /// Moves on to the next block.
    pub fn advance(&mut self, source: Source) {
        // Without `opaque`, the loop would keep a second counter.
        self.block = thread::opaque(self.block + 1);
        if !self.block.is_multiple_of(RUN) {
            return;
        }
        if !self.looks_ahead {
            return self.current.load(source, self.rows, self.block);
        }
        // Copying before the loads lets them land in place. A copy after them would wait for them.
        for i in 0..2 * M {
            self.current.a[i / 2][i % 2] = thread::opaque(self.next.a[i / 2][i % 2]);
        }
        self.current.b = thread::opaque(self.next.b);
        self.next.load(source, self.rows, self.block + RUN);
    }
}
