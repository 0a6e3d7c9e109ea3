//! The producer. TMA fills what lies past the end of K with zeros, which add nothing to the accumulator.

use ferrokern_simt::tma::{self, CachePolicy, ROW_BYTES, Tensor};
use ferrokern_simt::{thread, warp};

use super::params::{
    ATOMS, HALF_COLUMNS, INPUT_OFFSET, Params, SCALE_ZERO_BOX_BYTES, SCALE_ZERO_BOX_COLUMNS,
    SCALE_ZERO_OFFSET, Work,
};
use crate::gemm::int4::weight::STEP_UNITS;
use crate::parts::pipeline::Pipeline;

const HALF_SCALE_ZERO_BOXES: u32 = HALF_COLUMNS / SCALE_ZERO_BOX_COLUMNS;

/// A tile's boxes of the weight. Those wholly outside it are left out.
struct Boxes {
    quantized: Tensor,
    scale_zero: Tensor,
    /// The first row of each half of the tile.
    starts: [u32; 2],
    end: u32,
    step_groups: u32,
}

impl Boxes {
    fn new(params: &Params, work: Work) -> Self {
        let gap = if params.epilogue.gated { params.epilogue.columns as u32 } else { HALF_COLUMNS };
        Self {
            quantized: params.quantized.within(params),
            scale_zero: params.scale_zero.within(params),
            starts: [0, gap].map(|offset| work.origin.column as u32 + offset),
            end: params.weight_rows,
            step_groups: STEP_UNITS >> params.group_shift,
        }
    }

    /// Calls `visit` with each box of `step`: its tensor, its origin, its place in the stage and its size.
    fn for_each(&self, step: u32, mut visit: impl FnMut(Tensor, [u32; 4], u32, u32)) {
        for half in 0..2 {
            let (start, bytes) = (self.starts[half as usize], HALF_COLUMNS * ROW_BYTES);
            if start < self.end {
                visit(self.quantized, [step * ROW_BYTES / 4, start, 0, 0], half * bytes, bytes);
            }
            for index in 0..HALF_SCALE_ZERO_BOXES {
                let row = start + index * SCALE_ZERO_BOX_COLUMNS;
                let offset =
                    SCALE_ZERO_OFFSET + (half * HALF_SCALE_ZERO_BOXES + index) * SCALE_ZERO_BOX_BYTES;
                if row < self.end {
                    visit(
                        self.scale_zero,
                        [row, step * self.step_groups, 0, 0],
                        offset,
                        self.step_groups * ROW_BYTES,
                    );
                }
            }
        }
    }
}

pub fn produce(params: &Params, mut pipeline: Pipeline<u8>) {
    let policy = if params.streamed { CachePolicy::EvictFirst } else { CachePolicy::Normal };
    let mut has_started = 0;
    for work in params.own_work() {
        let (boxes, row) = (Boxes::new(params, work), work.origin.row as u32);
        let rows = (params.epilogue.rows as u32 - row).min(params.tile_rows);
        let [whole, edge] = [0, 1].map(|index| params.input[index].within(params));
        let input = if rows == params.tile_rows { whole } else { edge };
        if core::mem::replace(&mut has_started, thread::opaque(1)) == 0 {
            // Prefetch the first step, which fetches the tensor maps too. Eight steps are 5 to 9% slower on an H200.
            if warp::elect() {
                boxes.for_each(work.first_step, |tensor, origin, _, _| tensor.prefetch(origin));
            }
            input.prefetch_descriptor();
            thread::sync_roles();
            thread::await_inputs();
        }

        let mut bytes = ATOMS * rows * ROW_BYTES;
        boxes.for_each(0, |_, _, _, size| bytes += size);
        for step in work.first_step..work.first_step + work.steps {
            thread::keep_rolled();
            let (stage, full) = pipeline.acquire_part(bytes, warp::elect);
            // The consumers read this stage's weights with ordinary loads, which TMA must not overtake.
            tma::order_after_reads();
            if warp::elect() {
                boxes.for_each(step, |tensor, origin, offset, _| {
                    tensor.load(stage.at(offset), origin, full, policy)
                });
                for atom in 0..ATOMS {
                    let target = stage.at(INPUT_OFFSET + atom * params.tile_rows * ROW_BYTES);
                    input.load(
                        target,
                        [(step * ATOMS + atom) * ROW_BYTES / 2, row, 0, 0],
                        full,
                        CachePolicy::Normal,
                    );
                }
            }
        }
    }
}
