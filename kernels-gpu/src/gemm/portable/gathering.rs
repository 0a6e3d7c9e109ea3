//! The loader of a grouped product's 16-bit input, whose rows may lie anywhere.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::{Half, Shared, copy, thread};

use super::driver::Driver;
use super::engine::{PANEL_ROWS, STEP_BYTES, Side};
use super::loader::Loader;
use super::panels::Panels;
use super::tensor_cores::{PASS_ROWS, TensorCores, VECTORS, own_place};
use crate::gemm::epilogue::Grouped;
use crate::gemm::problem::{Access, Problem};
use crate::gemm::schedule::Work;
use crate::parts::tile::{SharedTile, Tile};

/// Tiles of 16 × `PASSES` rows, with `M` and `N` as in [`Panels`].
pub type Gathered<T, const PASSES: usize, const M: usize, const N: usize> =
    Driver<Panels<TensorCores<T>, M, N, Gathering<T, PASSES>>, Grouped<T>>;

/// Stands for the source of a row past the tile's last.
const NONE: u32 = u32::MAX;

pub struct Gathering<T, const PASSES: usize> {
    /// Those of the rows that this thread copies a vector of.
    sources: [u32; PASSES],
    work: Work,
    /// The K of the next step.
    start: usize,
    element: PhantomData<T>,
}

impl<T: Half, const PASSES: usize> Loader for Gathering<T, PASSES> {
    fn new(_: &Problem, side: Side, work: Work) -> Self {
        let first = work.origin.row + own_place(side).0 as usize;
        let sources = array::from_fn(|pass| match first + pass * PASS_ROWS as usize {
            row if row < work.end_row => work.gather.source(row) as u32,
            _ => NONE,
        });
        Self { sources, work, start: 0, element: PhantomData }
    }

    /// The panels follow each other with no gap, so they are filled as one.
    fn load(&mut self, Problem { a, k, .. }: &Problem, side: Side, first: Shared<u8>, _: u32) {
        let ((line, vector, _), step_k) = (own_place(side), STEP_BYTES / size_of::<T>());
        let own = first.cast::<Tile<T, { PANEL_ROWS as usize }>>().vector(line, vector);
        let (target, column) =
            (|pass: u32| own.at(pass * PASS_ROWS * VECTORS), self.start + vector as usize * T::PER_VECTOR);
        if a.access == Access::KMajor && self.start + step_k <= *k {
            let place = a.address.of::<T>().at(column);
            for pass in 0..PASSES {
                let source = thread::opaque(self.sources[pass]);
                copy::start_if(target(pass as u32), a.rows_on(place, source), source != NONE);
            }
        } else {
            let rows = (self.work.end_row - self.work.origin.row) as u32;
            for pass in 0..rows.saturating_sub(line).div_ceil(PASS_ROWS) {
                thread::keep_rolled();
                let row = self.work.origin.row + (line + pass * PASS_ROWS) as usize;
                target(pass).store(a.unaligned(self.work.gather.source(row), [column, *k]));
            }
        }
        self.start += step_k;
    }
}
