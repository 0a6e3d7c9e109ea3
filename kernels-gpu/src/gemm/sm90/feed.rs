//! The producers: a thread for each operand, which loads it into every stage.

use ferrokern_simt::tma::Tensor;
use ferrokern_simt::{cluster, thread};

use super::{Params, Work};
use crate::parts::pipeline::Ring;

/// The first three axes of an operand's tensor map. The fourth is the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Axes {
    /// The depth, then the rows.
    AlongDepth,
    /// The rows, then the depth.
    AcrossDepth,
    /// A slab's depth, the rows, then the slabs, so that one box can hold several.
    Slabs,
}

/// How an operand's part of a stage is cut into boxes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Feed {
    /// Where the part starts in its stage.
    pub offset: u32,
    /// From one of its slabs to the next.
    pub slab_bytes: u32,
    /// How many there are: at least one for each block that loads them.
    pub boxes: u32,
    /// The size of each.
    pub box_bytes: u32,
    /// Rows from one box to the next.
    pub box_rows: u32,
    /// Slabs from one box to the next.
    pub box_slabs: u32,
    /// If not zero, boxes come in pairs whose second lies this many rows after the first.
    pub pair_gap: u32,
    /// From one step to the next, along the map's axis of depth or of slabs.
    pub step_depth: u32,
    /// What the map's axes are.
    pub axes: Axes,
    /// Whether the two blocks of a cluster need the same boxes, and each loads every other one for both.
    pub multicast: bool,
}

impl Feed {
    fn row_of(&self, index: u32) -> u32 {
        let paired = u32::from(self.pair_gap > 0);
        (index >> paired) * self.box_rows + (index & paired) * self.pair_gap
    }

    /// A move by `rows` and `depth`, along the map's axes.
    fn arrange(&self, rows: u32, depth: u32) -> [u32; 3] {
        match self.axes {
            Axes::AlongDepth => [depth, rows, 0],
            Axes::AcrossDepth => [rows, depth, 0],
            Axes::Slabs => [0, rows, depth],
        }
    }

    /// Calls `start` for each of a tile's first `steps`, then `visit` for each of this block's boxes in it, with
    /// the box's place in the stage. A step can be as short as 200 cycles, so little is left to do in the loop.
    fn walk<S: Copy>(
        &self,
        work: Work,
        row: usize,
        steps: u32,
        mut start: impl FnMut() -> S,
        visit: impl Fn(S, [u32; 4], u32),
    ) {
        let (first, skip) = if self.multicast { (cluster::rank(), 2) } else { (0, 1) };
        let moved = |[x, y, z, batch]: [u32; 4], [dx, dy, dz]: [u32; 3]| [x + dx, y + dy, z + dz, batch];
        let depth = work.first_step * self.step_depth + first * self.box_slabs;
        let mut corner = moved([0, 0, 0, work.batch], self.arrange(row as u32 + self.row_of(first), depth));
        let (offset, step) = (self.offset + first * self.box_bytes, self.arrange(0, self.step_depth));
        for _ in 0..steps {
            thread::keep_rolled();
            let (stage, mut index) = (start(), skip);
            visit(stage, corner, offset);
            while first + index < self.boxes {
                thread::keep_rolled();
                visit(
                    stage,
                    moved(corner, self.arrange(self.row_of(index), 0)),
                    offset + index * self.box_bytes,
                );
                index += skip;
            }
            corner = moved(corner, step);
        }
    }
}

/// Loads B if `is_b`, and else A. B's producer announces the bytes of both.
pub fn produce(params: &Params, mut ring: Ring<u8>, tile_rows: u32, is_b: bool) {
    let (feed, tensor): (&Feed, Tensor) = if is_b {
        (&params.b, params.b_map.within(params))
    } else {
        (&params.a, params.a_map.within(params))
    };
    let row = |work: Work| if is_b { work.corner.column } else { work.corner.row };
    tensor.prepare();
    if let Some(work) = params.own_items().next().map(|item| params.work(item, tile_rows)) {
        feed.walk(
            work,
            row(work),
            work.steps.min(params.prefetched_steps),
            || (),
            |(), corner, _| tensor.prefetch(corner),
        );
    }
    thread::await_previous_kernel();
    for work in params.own_items().map(|item| params.work(item, tile_rows)) {
        let acquire = || if is_b { ring.acquire() } else { ring.join() };
        feed.walk(work, row(work), work.steps, acquire, |(stage, full), corner, offset| {
            if feed.multicast {
                tensor.multicast(stage.at(offset), corner, full, 0b11)
            } else {
                tensor.load(stage.at(offset), corner, full)
            }
        });
    }
    // Only now, so that the next kernel's prefetches fill the gap between the two rather than delay these loads.
    thread::admit_next_kernel();
}
