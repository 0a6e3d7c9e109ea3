//! The persistent kernels, for rows that are ragged or too long for the plain ones.
//!
//! A block loops over several rows. Its threads keep the same columns, so their weights stay in shared memory, while
//! `cp.async` brings the next row there. A row too long for the registers is read twice, in chunks.
//!
//! - No warp is specialised. Each stages its own columns in shared memory that no other warp touches, so `cp.async`'s
//!   wait and a warp barrier guard it.
//! - On Hopper, up to eight blocks of a cluster share a row. Each warp sends its partial statistic to every block
//!   with `st.async`, and each block waits at its own mbarrier for the bytes of them all. Two mbarriers alternate
//!   from row to row. One cluster barrier, after their initialisation, is the only other.
//! - Without a cluster, the warps of a row exchange their statistics through shared memory, around one block barrier.

use core::array;

use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Global, Shared, Vector, cluster, copy, thread};

use super::{Reducer, RowOp, RowParams, Span, Statistic, ThreadMapping};
use crate::parts::schedule::admit_and_await;
use crate::parts::vectors;

/// The most vectors that a thread holds. With half as many, a row's reduction is too large a part of its time.
pub const VECTORS: usize = 8;

/// What a kernel is built for.
#[derive(Clone, Copy)]
pub(crate) struct Build {
    /// Whether each warp has just one row, and so one alignment.
    pub whole_warps: bool,
    pub clustered: bool,
}

/// One visit to one chunk of a row. If a row has several chunks, each is visited once for the statistic, and once
/// more for the output.
#[derive(Clone, Copy)]
struct Step {
    /// The block's first row.
    row: usize,
    visit: u32,
}

/// A step whose input and addend are being copied.
#[derive(Clone, Copy)]
struct Started<T, const N: usize> {
    step: Step,
    span: Span<T, N>,
    /// For the input and the addend: the span's misalignment in elements, and this thread's peeled element.
    operands: [(u32, Vector<T>); 2],
}

/// Gives this thread its rows and columns.
#[derive(Clone, Copy)]
struct Scheduler<'a, const N: usize> {
    rows: &'a RowParams,
    build: Build,
    rank: u32,
    /// The index of a thread in this one's span. If whole warps share a row it is warp-uniform, so that all that
    /// derives from it is in uniform registers.
    leader: u32,
}

impl<const N: usize> Scheduler<'_, N> {
    fn after(&self, Step { row, visit }: Step) -> Step {
        let ThreadMapping { chunks, rows_ahead, .. } = self.rows.mapping;
        if chunks > 1 && visit + 1 < 2 * chunks {
            return Step { row, visit: visit + 1 };
        }
        Step { row: row + rows_ahead as usize, visit: 0 }
    }

    fn row(&self, step: Step) -> usize {
        step.row + (self.leader >> self.rows.mapping.row_threads_log2) as usize
    }

    /// This thread's columns at `step`, in a row at `input`. Past the last row there are none.
    fn span<T: Float>(&self, step: Step, input: Global<T>) -> Span<T, N> {
        let (rows, ThreadMapping { row_threads_log2, warps, vectors, cluster, chunks, .. }) =
            (self.rows, self.rows.mapping);
        let chunk = if step.visit < chunks { step.visit } else { step.visit - chunks };
        let warp = (chunk * cluster + self.rank) * warps + self.leader % (1 << row_threads_log2) / LANES;
        let span = if rows.vectorized {
            Span::with_peel(
                warp * LANES,
                LANES,
                vectors,
                rows.columns as u32,
                vectors::head(input),
                N - VECTORS,
            )
        } else if self.build.whole_warps {
            Span::new(warp as usize * LANES as usize, LANES, vectors, rows.columns, false)
        } else {
            Span::new(0, 1 << row_threads_log2, vectors, rows.columns, false)
        };
        span.only_if(self.row(step) < rows.space.count)
    }

    /// The shared memory of this thread's span: a slot for each operand, and then the weights.
    fn room<T>(&self, affine: usize) -> Shared<Vector<T>> {
        let lanes_log2 = if self.build.whole_warps { LANES.ilog2() } else { self.rows.lanes_log2() };
        let start = Shared::<u8>::base().bytes_on::<Vector<T>>(Reducer::bytes(self.build.clustered));
        start.at((self.leader >> lanes_log2) * self.rows.span_vectors(affine))
    }

    /// Calls `load` in the few threads that have a peeled element, and returns `otherwise` in the rest.
    fn of_peel<T: Float, U>(span: Span<T, N>, otherwise: U, load: impl FnOnce() -> U) -> U {
        if N == VECTORS || !span.has(VECTORS) {
            return otherwise;
        }
        thread::keep_branch();
        load()
    }

    fn start<T: Float>(&self, step: Step, room: Shared<Vector<T>>) -> Started<T, N> {
        let (rows, row) = (self.rows, self.row(step));
        let index = rows.space.index(row);
        let input = rows.input.row(index);
        let span = self.span(step, input);
        let start = |operand: Global<T>, slot: Shared<Vector<T>>, packed: bool| {
            let misalignment = span.start_load(operand, slot, packed && row > 0);
            (misalignment, Self::of_peel(span, Vector::ZERO, || span.load(operand, VECTORS)))
        };
        let mut operands = [start(input, room, rows.packed[0]), (0, Vector::ZERO)];
        if rows.addend.address.is_some() {
            thread::keep_branch();
            operands[1] = start(rows.addend.row(index), room.at(rows.slot_vectors()), rows.packed[1]);
        }
        copy::commit();
        Started { step, span, operands }
    }

    fn take<T: Float, O: RowOp<T>>(
        &self,
        op: &O,
        Started { span, operands, .. }: Started<T, N>,
        room: Shared<Vector<T>>,
    ) -> [O::Part; N] {
        let take = |slot: Shared<Vector<T>>, (misalignment, peel): (u32, Vector<T>)| -> [_; N] {
            let taken = span.take(slot, self.rows.mapping.vectors, misalignment);
            array::from_fn(|i| if i < VECTORS { taken[i] } else { peel })
        };
        copy::wait::<0>();
        let addends = || take(room.at(self.rows.slot_vectors()), operands[1]);
        op.add_all(take(room, operands[0]), self.rows.addend.address.is_some(), addends)
    }
}

/// `N` is [`VECTORS`], or for vectorized rows one more, which holds a peeled element.
pub(crate) fn run<T: Float, O: RowOp<T>, const N: usize>(rows: &RowParams, op: &O, build: Build) {
    let cluster = if build.clustered { rows.mapping.cluster } else { 1 };
    let chunks = if build.whole_warps { rows.mapping.chunks } else { 1 };
    let warps = if build.whole_warps { rows.mapping.warps } else { 1 };
    let rows = &RowParams {
        vectorized: N > VECTORS,
        mapping: ThreadMapping { cluster, chunks, warps, ..rows.mapping },
        ..*rows
    };
    let leader = if build.whole_warps { warp::index() * LANES } else { thread::index() };
    let scheduler =
        Scheduler::<N> { rows, build, rank: if cluster > 1 { cluster::rank() } else { 0 }, leader };
    let mut reducer = Reducer::new(&rows.mapping, build.clustered);

    let first =
        Step { row: (thread::block() / cluster) as usize * rows.mapping.block_rows() as usize, visit: 0 };
    let index = rows.space.index(scheduler.row(first));
    rows.prefetch::<T, O, N>(scheduler.span(first, rows.input.row(index)), index);
    admit_and_await();

    let room = scheduler.room(O::AFFINE_COUNT);
    let kept_weight = |span: Span<T, N>, i: usize, param: usize| {
        span.own_vector(room.at(rows.operand_vectors()), i * O::AFFINE_COUNT + param)
    };
    // The weights in shared memory are those for rows whose head has `kept_head` elements.
    let (mut started, mut whole, mut kept_head) =
        (scheduler.start(first, room), O::Statistic::EMPTY, u32::MAX);
    while started.step.row < rows.space.count {
        let Started { step, span, .. } = started;
        let writes = chunks == 1 || step.visit >= chunks;
        if writes && O::AFFINE_COUNT > 0 && kept_head != span.head() {
            thread::keep_branch();
            let weights: [_; VECTORS] = array::from_fn(|i| rows.weights::<T, O, N>(span, i));
            for i in 0..VECTORS {
                if span.has(i) {
                    (0..O::AFFINE_COUNT)
                        .for_each(|param| kept_weight(span, i, param).store(weights[i][param]));
                }
            }
            kept_head = thread::opaque(if chunks == 1 { span.head() } else { u32::MAX });
        }
        let mut parts = scheduler.take(op, started, room);
        started = scheduler.start(scheduler.after(step), room);

        let peel_weights =
            Scheduler::of_peel(span, [Vector::ZERO; 2], || rows.weights::<T, O, N>(span, VECTORS));
        let span = if rows.vectorized { span } else { span.recomputed() };
        let own = op.measure(span, &mut parts);
        if step.visit < chunks {
            whole = if step.visit == 0 { own } else { whole.merge(own) };
        }
        if step.visit == chunks - 1 {
            whole = reducer.reduce(whole, span.lanes);
        }
        if writes {
            let kept = |i, param| {
                if param < O::AFFINE_COUNT { kept_weight(span, i, param).load() } else { Vector::ZERO }
            };
            let weights =
                |i: usize| if i < VECTORS { array::from_fn(|param| kept(i, param)) } else { peel_weights };
            op.write(span, rows.space.index(scheduler.row(step)), &parts, weights, [own, whole]);
        }
    }
}
