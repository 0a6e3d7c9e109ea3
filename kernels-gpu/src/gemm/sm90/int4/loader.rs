//! The loader of a 4-bit weight. TMA fills what lies past the end of K with zeros, which add nothing to a sum.

use ferrokern_simt::tma::{self, ROW_BYTES, Tensor};
use ferrokern_simt::{thread, warp};

use crate::gemm::schedule::{STEP_UNITS, Work};
use crate::gemm::sm90::params::Params;
use crate::gemm::sm90::producer::Loader;
use crate::gemm::sm90::transposed::COLUMNS;
use crate::parts::pipeline::Pipeline;

/// Rows of the weight in a box of 4-bit values. A tile has two: neighbours, or a gated product's gates and values.
pub const HALF_COLUMNS: u32 = COLUMNS / 2;
/// A box of scales and zero points has a row of 32 words for each group of the step. They follow the 4-bit values.
pub const SCALE_ZERO_BOXES: u32 = COLUMNS / 32;
/// The rows of 128 bytes that the weight takes in a stage.
pub const STAGE_ROWS: u32 = COLUMNS + SCALE_ZERO_BOXES * STEP_UNITS;

/// A tile's boxes of the weight. Those wholly outside it are left out.
pub struct Boxes {
    tensors: [Tensor; 2],
    /// The first row of each half of the tile.
    starts: [u32; 2],
    first_step: u32,
    bytes: u32,
}

impl Boxes {
    /// Calls `visit` with each box of `step`: its tensor, its origin, and its first row and its rows in the stage.
    fn for_each(&self, params: &Params, step: u32, mut visit: impl FnMut(Tensor, [u32; 4], u32, u32)) {
        let (step, groups) = (self.first_step + step, STEP_UNITS >> params.group_shift);
        let [values, scale_zero] = self.tensors;
        for index in 0..SCALE_ZERO_BOXES {
            let row = self.starts[index as usize / 2] + index % 2 * HALF_COLUMNS / 2;
            if row < params.b.rows {
                if index % 2 == 0 {
                    visit(values, [step * ROW_BYTES / 4, row, 0, 0], index / 2 * HALF_COLUMNS, HALF_COLUMNS);
                }
                visit(scale_zero, [row, step * groups, 0, 0], COLUMNS + index * STEP_UNITS, groups);
            }
        }
    }
}

impl Loader for Boxes {
    type Source = ();

    fn new(params: &Params, (): &(), work: Work) -> Self {
        let gap = if params.epilogue.gated { params.epilogue.columns as u32 } else { HALF_COLUMNS };
        let tensors = [0, 1].map(|index| params.b_maps[index].within(params));
        let starts = [0, gap].map(|offset| work.origin.column as u32 + offset);
        let (boxes, mut bytes) = (Self { tensors, starts, first_step: work.first_step, bytes: 0 }, 0);
        boxes.for_each(params, 0, |_, _, _, rows| bytes += rows * ROW_BYTES);
        Self { bytes, ..boxes }
    }

    fn prefetch(&self, params: &Params, step: u32) {
        if warp::elect() {
            self.for_each(params, step, |tensor, origin, _, _| tensor.prefetch(origin));
        }
    }

    fn load<const IS_THIN: bool>(&self, params: &Params, steps: u32, pipeline: &mut Pipeline<u8>) {
        for step in 0..steps {
            thread::keep_rolled();
            let (stage, full) = pipeline.acquire_part(self.bytes, warp::elect);
            // The consumers read this stage's weights with ordinary loads, which TMA must not overtake.
            tma::order_after_reads();
            if warp::elect() {
                self.for_each(params, step, |tensor, origin, row, _| {
                    let target = stage.at(params.b.offset + row * ROW_BYTES);
                    // No launch writes a weight.
                    thread::ahead_of_inputs(|| tensor.load(target, origin, full, params.b.policy()))
                });
            }
        }
    }
}
