//! Fills one operand's panels.

use ferrokern_simt::{Shared, thread};

use super::engine::{Cursor, Engine, PANEL_ROWS, STEP_BYTES, Side, Source};
use crate::gemm::problem::Problem;
use crate::gemm::schedule::Work;
use crate::parts::schedule::remaining;

/// Brings one operand of one tile into the stages. The whole block makes each call.
pub trait Loader {
    fn new(problem: &Problem, side: Side, work: Work) -> Self;
    /// Starts filling the operand's `panels`, from `first`, with the next step.
    fn load(&mut self, problem: &Problem, side: Side, first: Shared<u8>, panels: u32);
}

/// For a strided operand, in the layout of the engine `E`.
pub struct Strided<E: Engine> {
    work: Work,
    /// The K of the next step.
    start: usize,
    cursors: [Cursor<E::Element>; 2],
}

impl<E: Engine> Strided<E> {
    pub(super) const STEP_K: usize = STEP_BYTES / size_of::<E::Element>();

    /// The `panel` of the tile of `work`, at the step from `start`.
    pub(super) fn source(
        problem: &Problem,
        side: Side,
        work: Work,
        panel: u32,
        start: usize,
    ) -> Source<E::Element> {
        let (operand, epilogue) = (side.operand, &problem.epilogue);
        let gap = if !side.is_a && epilogue.gated { epilogue.columns } else { PANEL_ROWS as usize };
        let row = if side.is_a { work.origin.row } else { work.origin.column } + panel as usize * gap;
        let k = remaining(start, problem.k, Self::STEP_K as u32);
        Source {
            origin: operand.at(work.batch, row, start),
            rows: remaining(row, operand.rows, PANEL_ROWS),
            k,
        }
    }
}

impl<E: Engine> Loader for Strided<E> {
    fn new(problem: &Problem, side: Side, work: Work) -> Self {
        let start = work.first_step as usize * Self::STEP_K;
        let cursor = |panel| E::cursor(side, Self::source(problem, side, work, panel, start));
        Self { work, start, cursors: [cursor(0), cursor(1)] }
    }

    fn load(&mut self, problem: &Problem, side: Side, first: Shared<u8>, panels: u32) {
        let panel = |index: u32| first.at(index * (side.rows * STEP_BYTES as u32 + E::PADDING_BYTES));
        if self.start + Self::STEP_K <= problem.k && E::has_cursors(side.operand) {
            for index in 0..panels {
                let cursor = &mut self.cursors[index as usize];
                E::fill_from_cursor(
                    side,
                    panel(index),
                    Cursor { passes: thread::opaque(cursor.passes), ..*cursor },
                );
                cursor.first = cursor.first.at(Self::STEP_K * side.operand.k_stride);
            }
        } else {
            for index in 0..thread::opaque(panels) {
                thread::keep_rolled();
                E::fill(
                    side,
                    panel(index),
                    Self::source(problem, side, self.work, thread::opaque(index), self.start),
                );
            }
        }
        self.start += Self::STEP_K;
    }
}
