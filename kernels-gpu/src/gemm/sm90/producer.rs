//! The producers: a warp for each operand, which loads it into every stage.

use core::marker::PhantomData;

use ferrokern_simt::tma::{CachePolicy, ROW_BYTES, Tensor};
use ferrokern_simt::{Mbarrier, Shared, cluster, thread, warp};

use super::boxes::{Axes, BoxLayout};
use super::params::Params;
use crate::gemm::schedule::Work;
use crate::parts::pipeline::Pipeline;

/// Brings one operand of one tile into the stages. A whole warp makes each call. Steps count from the tile's first.
pub trait Loader {
    /// The warps that it takes, each of which arrives at a stage's full barrier.
    const WARPS: u32 = 1;
    /// What it needs besides the parameters that every kernel has.
    type Source;

    fn new(params: &Params, source: &Self::Source, work: Work) -> Self;
    fn prefetch(&self, params: &Params, step: u32);
    /// For each of `steps`, acquires a stage and starts filling its part of it. It first waits for the previous
    /// kernel, unless it loads a settled B. A tile that `IS_THIN` has one consumer, and so the shortest steps.
    fn load<const IS_THIN: bool>(&self, params: &Params, steps: u32, pipeline: &mut Pipeline<u8>);
}

/// For an operand that the consumers load themselves, from an `S`.
pub struct Absent<S>(PhantomData<S>);

impl<S> Loader for Absent<S> {
    const WARPS: u32 = 0;

    type Source = S;

    fn new(_: &Params, _: &S, _: Work) -> Self {
        Self(PhantomData)
    }

    fn prefetch(&self, _: &Params, _: u32) {}

    fn load<const IS_THIN: bool>(&self, _: &Params, _: u32, _: &mut Pipeline<u8>) {}
}

/// The whole warp runs the loop, so that ptxas keeps its counters in uniform registers.
pub fn produce<L: Loader, const CONSUMERS: u32, const IS_B: bool>(
    params: &Params,
    source: &L::Source,
    mut pipeline: Pipeline<u8>,
    tiles: impl Iterator<Item = Work>,
) {
    let mut has_started = 0;
    for work in tiles {
        let (loader, steps) = (L::new(params, source, work), work.steps);
        if core::mem::replace(&mut has_started, thread::opaque(1)) == 0 {
            // The first prefetch also fetches the tensor map. The others come after the barrier, so as not to delay
            // the consumers.
            loader.prefetch(params, 0);
            params.await_barrier_init();
            for step in 1..steps.min(params.prefetched_steps) {
                thread::keep_rolled();
                loader.prefetch(params, step);
            }
        }
        if const { CONSUMERS == 1 } {
            loader.load::<true>(params, steps, &mut pipeline)
        } else {
            loader.load::<false>(params, steps, &mut pipeline)
        }
    }
    if has_started == 0 {
        return params.await_barrier_init();
    }
    if IS_B {
        params.next_weight.prefetch(&pipeline);
    }
    if params.cluster() > 1 {
        // The other blocks' consumers arrive at this block's barriers, so it must not exit before they have.
        pipeline.drain();
    }
}

/// This block's boxes of a strided operand in one tile. A step can be as short as 200 cycles, so the coordinates of
/// the first box, which is most often the only one, are computed once for the tile.
pub struct Strided<const IS_B: bool> {
    /// For whole boxes, and for partial ones.
    tensors: [Tensor; 2],
    /// The operand's bytes in a stage, including those that other blocks multicast.
    pub(super) bytes: u32,
    /// Bit `i` is set if the `i`th box from this block's first is loaded. In `edges`, it is set if that box is
    /// partial.
    loaded: u32,
    edges: u32,
    origin: [u32; 4],
    /// From one step's origin to the next.
    pitch: [u32; 3],
    offset: u32,
}

impl<const IS_B: bool> Loader for Strided<IS_B> {
    type Source = ();

    fn new(params: &Params, (): &(), work: Work) -> Self {
        let (layout, maps) = (Self::layout(params), if IS_B { &params.b_maps } else { &params.a_maps });
        let row = if IS_B { work.origin.column } else { work.origin.row } as u32;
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
        let origin = [x, y, z + work.batch[1] as u32, work.batch[0] as u32];
        let (tensors, pitch) =
            ([maps[0].within(params), maps[1].within(params)], layout.arrange(0, layout.step_k));
        Self { tensors, bytes, loaded: loaded >> first, edges: edges >> first, origin, pitch, offset }
    }

    fn prefetch(&self, params: &Params, step: u32) {
        self.for_each::<false>(Self::layout(params), step, |tensor, origin, _| tensor.prefetch(origin));
    }

    fn load<const IS_THIN: bool>(&self, params: &Params, steps: u32, pipeline: &mut Pipeline<u8>) {
        let layout = Self::layout(params);
        let policy = if IS_B { layout.policy() } else { CachePolicy::Normal };
        let is_settled = IS_B && params.has_settled_b;
        let mut run = |boxes: &Self, load: &dyn Fn(Tensor, Shared<u8>, [u32; 4], Shared<Mbarrier>)| {
            for step in 0..steps {
                thread::keep_rolled();
                let (stage, full) = pipeline.acquire_part(self.bytes, warp::elect);
                boxes.for_each::<IS_THIN>(layout, step, |tensor, origin, offset| {
                    thread::ahead_of_inputs_if(is_settled, || load(tensor, stage.at(offset), origin, full))
                });
            }
        };
        // This loop limits a product of few rows, so their usual single box gets a copy of it that has no branches. With
        // many rows, which L2 limits, that copy is up to 4% slower on an H200.
        if (self.loaded, layout.multicast, params.b.streamed) == (1, 0, 1) {
            run(&Self { loaded: 1, ..*self }, &|tensor, target, origin, full| {
                // Waiting here, not before the loop, keeps all the set-up ahead of the wait.
                if !is_settled {
                    thread::await_previous_kernel();
                }
                tensor.load(target, origin, full, if IS_B { CachePolicy::EvictFirst } else { policy });
                thread::admit_next_kernel();
            });
            return;
        }
        if !is_settled {
            thread::await_previous_kernel();
        }
        thread::admit_next_kernel();
        run(self, &|tensor, target, origin, full| match layout.multicast {
            1 => tensor.multicast(target, origin, full, 0b11, policy),
            _ => tensor.load(target, origin, full, policy),
        });
    }
}

impl<const IS_B: bool> Strided<IS_B> {
    fn layout(params: &Params) -> &BoxLayout {
        if IS_B { &params.b } else { &params.a }
    }

    /// Has one lane `visit` each box of a step, with its map, its coordinates and its offset in the stage.
    ///
    /// The short cuts for a thin tile shorten each step, but would cost a tall one 0.1 µs at its start.
    pub(super) fn for_each<const IS_THIN: bool>(
        &self,
        layout: &BoxLayout,
        step: u32,
        visit: impl Fn(Tensor, [u32; 4], u32),
    ) {
        let shift =
            if IS_THIN { self.pitch.map(|it| step * it) } else { layout.arrange(0, step * layout.step_k) };
        let moved = |[x, y, z, batch]: [u32; 4], [dx, dy, dz]: [u32; 3]| [x + dx, y + dy, z + dz, batch];
        let ([whole, edge], origin) = (self.tensors, moved(self.origin, shift));
        let tensor = |index: u32| if self.edges >> index & 1 == 1 { edge } else { whole };
        if self.loaded > 0 && warp::elect() {
            visit(tensor(0), origin, self.offset);
        }
        let mut index = 1 + layout.multicast;
        while (!IS_THIN || self.loaded > 1) && self.loaded >> index > 0 {
            thread::keep_rolled();
            let row = layout.row_of(index) + (index & layout.paired) * layout.rows;
            let later = moved(origin, layout.arrange(row, 0));
            if warp::elect() {
                visit(tensor(index), later, self.offset + index * layout.box_rows * ROW_BYTES);
            }
            index += 1 + layout.multicast;
        }
    }
}
