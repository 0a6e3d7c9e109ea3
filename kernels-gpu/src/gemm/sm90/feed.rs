//! The producers: a warp for each operand, which loads it into every stage.

use core::ops::Range;

use ferrokern_simt::tma::{ROW_BYTES, Retention, Tensor};
use ferrokern_simt::{cluster, thread, warp};

use super::{Params, Work};
use crate::parts::pipeline::Ring;

/// The first three axes of an operand's tensor map. The fourth is the batch's outer axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Axes {
    /// The depth, the rows, then the batch's inner axis.
    AlongDepth,
    /// The rows, the depth, then the batch's inner axis.
    AcrossDepth,
    /// A slab's depth, the rows, then the slabs, so that one box can hold several. The batch has one axis.
    Slabs,
}

/// How an operand's part of a stage is cut into boxes.
///
/// TMA takes several times longer over a row outside the tensor than over one inside. So the box that holds an
/// operand's last rows has a map of its own, of just that height, and boxes past it are left out. The tensor
/// cores then read stale rows, into sums that are never stored.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Feed {
    /// Where the part starts in its stage.
    pub offset: u32,
    /// Of the operand; of each half, if boxes come in pairs.
    pub rows: u32,
    /// How many there are.
    pub boxes: u32,
    /// Rows in a whole box.
    pub box_rows: u32,
    /// Slabs in a box. With [`Axes::Slabs`], each box has all the tile's rows.
    pub box_slabs: u32,
    /// From one step to the next, along the map's axis of depth or of slabs.
    pub step_depth: u32,
    /// What the map's axes are.
    pub axes: Axes,
    /// 1 if boxes come in pairs, one from each half of the operand; else 0.
    pub paired: u32,
    /// 1 if the two blocks of a cluster need the same boxes, and each loads every other one for both; else 0.
    pub multicast: u32,
    /// For B: 1 if it is read only about once, so that L2 need not keep it; else 0.
    pub streamed: u32,
}

impl Feed {
    /// The rows that a box from `row` brings.
    fn rows_from(&self, row: u32) -> u32 {
        let inside = self.rows.saturating_sub(row).min(self.box_rows);
        if self.axes == Axes::AcrossDepth && inside > 0 { self.box_rows } else { inside }
    }

    /// From one slab to the next, in the tile that starts at `row`.
    pub(super) fn slab_bytes(&self, row: u32) -> u32 {
        self.rows_from(row) * ROW_BYTES
    }

    /// A move by `rows` and `depth`, along the map's axes.
    fn arrange(&self, rows: u32, depth: u32) -> [u32; 3] {
        match self.axes {
            Axes::AlongDepth => [depth, rows, 0],
            Axes::AcrossDepth => [rows, depth, 0],
            Axes::Slabs => [0, rows, depth],
        }
    }

    /// Rows from the first box to box `index`, within a half.
    fn row_of(&self, index: u32) -> u32 {
        if self.axes == Axes::Slabs { 0 } else { (index >> self.paired) * self.box_rows }
    }
}

/// This block's boxes of one operand in one tile. A step can be as short as 200 cycles, so all is worked out
/// ahead for the first box, which is most often the only one.
struct Walk<'a> {
    feed: &'a Feed,
    /// What both blocks of a cluster bring to a stage.
    bytes: u32,
    /// A bit for each box, from this block's first on, that is loaded; and for each that is at the edge.
    loaded: u32,
    edges: u32,
    corner: [u32; 4],
    offset: u32,
}

impl<'a> Walk<'a> {
    fn new(feed: &'a Feed, work: Work, row: u32) -> Self {
        let (mut bytes, mut loaded, mut edges) = (0, 0, 0);
        for index in 0..feed.boxes {
            thread::keep_rolled();
            let rows = feed.rows_from(row + feed.row_of(index));
            bytes += rows * feed.box_slabs * ROW_BYTES;
            (loaded, edges) =
                (loaded | u32::from(rows > 0) << index, edges | u32::from(rows < feed.box_rows) << index);
        }
        let first = cluster::rank() & feed.multicast;
        let (slabs, rows) =
            if feed.axes == Axes::Slabs { (feed.box_slabs, feed.rows_from(row)) } else { (0, feed.box_rows) };
        let row = row + feed.row_of(first) + (first & feed.paired) * feed.rows;
        let [x, y, z] = feed.arrange(row, work.first_step * feed.step_depth + first * slabs);
        let offset = feed.offset + first * rows * feed.box_slabs * ROW_BYTES;
        Self {
            feed,
            bytes,
            loaded: loaded >> first,
            edges: edges >> first,
            corner: [x, y, z + work.corner.batch[1] as u32, work.outer_batch],
            offset,
        }
    }

    /// Calls `start` for each of `steps`, then in one lane `visit` for each box, with its map and its place in the stage.
    fn run<S: Copy>(
        &self,
        [whole, edge]: [Tensor; 2],
        steps: Range<u32>,
        mut start: impl FnMut() -> S,
        visit: impl Fn(S, Tensor, [u32; 4], u32),
    ) {
        let moved = |[x, y, z, batch]: [u32; 4], [dx, dy, dz]: [u32; 3]| [x + dx, y + dy, z + dz, batch];
        let tensor = |index: u32| if self.edges >> index & 1 == 1 { edge } else { whole };
        let feed = self.feed;
        for step in steps {
            thread::keep_rolled();
            let (stage, corner) = (start(), moved(self.corner, feed.arrange(0, step * feed.step_depth)));
            if self.loaded > 0 && warp::elect() {
                visit(stage, tensor(0), corner, self.offset);
            }
            let mut index = 1 + feed.multicast;
            while self.loaded >> index > 0 {
                thread::keep_rolled();
                let later =
                    moved(corner, feed.arrange(feed.row_of(index) + (index & feed.paired) * feed.rows, 0));
                if warp::elect() {
                    visit(stage, tensor(index), later, self.offset + index * feed.box_rows * ROW_BYTES);
                }
                index += 1 + feed.multicast;
            }
        }
    }
}

/// A warp loads B if `is_b`, and else A. All its lanes keep count, which puts that in uniform registers.
pub fn produce(params: &Params, mut ring: Ring<u8>, tile_rows: u32, is_b: bool) {
    let (feed, maps) = if is_b { (&params.b, &params.b_maps) } else { (&params.a, &params.a_maps) };
    let tensors = [maps[0].within(params), maps[1].within(params)];
    let retention = if is_b && feed.streamed == 1 { Retention::Streamed } else { Retention::Normal };
    let mut has_started = 0;
    for work in params.own_work(tile_rows, true) {
        let walk = Walk::new(feed, work, if is_b { work.corner.column } else { work.corner.row } as u32);
        if core::mem::replace(&mut has_started, thread::opaque(1)) == 0 {
            let prefetch = |steps: Range<u32>| {
                walk.run(tensors, steps, || (), |(), tensor, corner, _| tensor.prefetch(corner))
            };
            // The first also fetches the tensor map. The consumers wait at the gates, so the rest come after.
            prefetch(0..1);
            params.await_gates();
            prefetch(1..work.steps.min(params.prefetched_steps));
            thread::await_inputs();
        }
        let acquire = || ring.acquire_part(walk.bytes, warp::elect);
        walk.run(tensors, 0..work.steps, acquire, |(stage, full), tensor, corner, offset| {
            if feed.multicast == 1 {
                tensor.multicast(stage.at(offset), corner, full, 0b11, retention)
            } else {
                tensor.load(stage.at(offset), corner, full, retention)
            }
        });
    }
    if feed.multicast == 1 {
        // A block must outlive its partner's last arrival at its barriers.
        ring.drain();
    }
}
