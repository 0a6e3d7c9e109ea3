//! The producers: a warp for each operand, which loads it into every stage.

use core::ops::Range;

use ferrokern_simt::tma::{CachePolicy, ROW_BYTES, Tensor};
use ferrokern_simt::{cluster, thread, warp};

use super::boxes::{Axes, BoxLayout};
use super::params::{Params, Work};
use crate::parts::pipeline::Pipeline;

/// This block's boxes of one operand in one tile. A step can be as short as 200 cycles, so the coordinates of the
/// first box, which is most often the only one, are computed once for the tile.
struct Walk<'a> {
    layout: &'a BoxLayout,
    /// The operand's bytes in a stage, including those that the other block multicasts.
    bytes: u32,
    /// Bit `i` is set if the `i`th box from this block's first is loaded. In `edges`, it is set if that box is
    /// partial.
    loaded: u32,
    edges: u32,
    origin: [u32; 4],
    offset: u32,
}

impl<'a> Walk<'a> {
    fn new(layout: &'a BoxLayout, work: Work, row: u32) -> Self {
        let (mut bytes, mut loaded, mut edges) = (0, 0, 0);
        for index in 0..layout.boxes {
            thread::keep_rolled();
            let rows = layout.rows_from(row + layout.row_of(index));
            bytes += rows * layout.box_atoms * ROW_BYTES;
            (loaded, edges) =
                (loaded | u32::from(rows > 0) << index, edges | u32::from(rows < layout.box_rows) << index);
        }
        let first = cluster::rank() & layout.multicast;
        let (atoms, rows) = if layout.axes == Axes::Atoms {
            (layout.box_atoms, layout.rows_from(row))
        } else {
            (0, layout.box_rows)
        };
        let row = row + layout.row_of(first) + (first & layout.paired) * layout.rows;
        let [x, y, z] = layout.arrange(row, work.first_step * layout.step_k + first * atoms);
        let offset = layout.offset + first * rows * layout.box_atoms * ROW_BYTES;
        Self {
            layout,
            bytes,
            loaded: loaded >> first,
            edges: edges >> first,
            origin: [x, y, z + work.origin.batch[1] as u32, work.outer_batch],
            offset,
        }
    }

    /// For each of `steps`, calls `start`, and then has one lane `visit` each box with its map, its coordinates and
    /// its offset in the stage.
    fn run<S: Copy>(
        &self,
        [whole, edge]: [Tensor; 2],
        steps: Range<u32>,
        mut start: impl FnMut() -> S,
        visit: impl Fn(S, Tensor, [u32; 4], u32),
    ) {
        let moved = |[x, y, z, batch]: [u32; 4], [dx, dy, dz]: [u32; 3]| [x + dx, y + dy, z + dz, batch];
        let tensor = |index: u32| if self.edges >> index & 1 == 1 { edge } else { whole };
        let layout = self.layout;
        for step in steps {
            thread::keep_rolled();
            let (stage, origin) = (start(), moved(self.origin, layout.arrange(0, step * layout.step_k)));
            if self.loaded > 0 && warp::elect() {
                visit(stage, tensor(0), origin, self.offset);
            }
            let mut index = 1 + layout.multicast;
            while self.loaded >> index > 0 {
                thread::keep_rolled();
                let later = moved(
                    origin,
                    layout.arrange(layout.row_of(index) + (index & layout.paired) * layout.rows, 0),
                );
                if warp::elect() {
                    visit(stage, tensor(index), later, self.offset + index * layout.box_rows * ROW_BYTES);
                }
                index += 1 + layout.multicast;
            }
        }
    }
}

/// Loads B if `is_b`, and else A. The whole warp runs the loop, so that ptxas keeps its counters in uniform
/// registers.
pub fn produce(params: &Params, mut pipeline: Pipeline<u8>, tile_rows: u32, is_b: bool) {
    let (layout, maps) = if is_b { (&params.b, &params.b_maps) } else { (&params.a, &params.a_maps) };
    let tensors = [maps[0].within(params), maps[1].within(params)];
    let policy = if is_b && layout.streamed == 1 { CachePolicy::EvictFirst } else { CachePolicy::Normal };
    let mut has_started = 0;
    for work in params.own_work(tile_rows, true) {
        let walk = Walk::new(layout, work, if is_b { work.origin.column } else { work.origin.row } as u32);
        if core::mem::replace(&mut has_started, thread::opaque(1)) == 0 {
            let prefetch = |steps: Range<u32>| {
                walk.run(tensors, steps, || (), |(), tensor, origin, _| tensor.prefetch(origin))
            };
            // The first prefetch also fetches the tensor map. The others come after the barrier, so as not to delay
            // the consumers.
            prefetch(0..1);
            params.await_barrier_init();
            prefetch(1..work.steps.min(params.prefetched_steps));
            thread::await_inputs();
        }
        let acquire = || pipeline.acquire_part(walk.bytes, warp::elect);
        walk.run(tensors, 0..work.steps, acquire, |(stage, full), tensor, origin, offset| {
            if layout.multicast == 1 {
                tensor.multicast(stage.at(offset), origin, full, 0b11, policy)
            } else {
                tensor.load(stage.at(offset), origin, full, policy)
            }
        });
    }
    if layout.multicast == 1 {
        // The other block's consumers arrive at this block's barriers, so it must not exit before they have.
        pipeline.drain();
    }
}
