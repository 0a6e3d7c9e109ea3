//! The kernels for rows that are ragged, or too long for one block.
//!
//! A block goes through several rows. Its threads keep their columns, and so their weights in shared memory, while
//! `cp.async` brings the next row there. A row too long to hold is read twice, in *stretches*.

use core::array;

use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Global, Packet, Shared, cluster, copy, thread};

use super::{Deal, Exchange, RowOp, RowParams, Span, Statistic};
use crate::parts::packets;
use crate::parts::schedule::admit_and_await;

/// The most packets that a thread holds. With half as many, a row's reduction is too large a part of its time.
pub const PACKETS: usize = 8;

/// What a kernel is built for.
#[derive(Clone, Copy)]
pub(crate) struct Build {
    /// Whether each warp has just one row, and so one alignment.
    pub whole_warps: bool,
    pub clustered: bool,
}

/// One visit to one stretch of a row. A row of several stretches is visited once to measure, and once to write.
#[derive(Clone, Copy)]
struct Step {
    /// The block's first row.
    row: usize,
    visit: u32,
}

/// A step whose input and addend are on their way.
#[derive(Clone, Copy)]
struct Started<T, const N: usize> {
    step: Step,
    span: Span<T, N>,
    /// For each: the elements before the span in its first packet, and this thread's element of the rim.
    operands: [(u32, Packet<T>); 2],
}

/// This thread's way through the rows.
#[derive(Clone, Copy)]
struct Route<'a, const N: usize> {
    rows: &'a RowParams,
    build: Build,
    rank: u32,
    /// A thread of this one's span: the same for a whole warp, so that all that follows from it is in uniform registers.
    leader: u32,
}

impl<const N: usize> Route<'_, N> {
    fn after(&self, Step { row, visit }: Step) -> Step {
        let Deal { stretches, rows_ahead, .. } = self.rows.deal;
        if stretches > 1 && visit + 1 < 2 * stretches {
            return Step { row, visit: visit + 1 };
        }
        Step { row: row + rows_ahead as usize, visit: 0 }
    }

    fn row(&self, step: Step) -> usize {
        step.row + (self.leader >> self.rows.deal.row_threads_log2) as usize
    }

    /// This thread's columns at `step`, in a row at `input`. Past the last row there are none.
    fn span<T: Float>(&self, step: Step, input: Global<T>) -> Span<T, N> {
        let (rows, Deal { row_threads_log2, warps, packets, cluster, stretches, .. }) =
            (self.rows, self.rows.deal);
        let stretch = if step.visit < stretches { step.visit } else { step.visit - stretches };
        let warp = (stretch * cluster + self.rank) * warps + self.leader % (1 << row_threads_log2) / LANES;
        let span = if rows.wide {
            Span::with_rim(
                warp * LANES,
                LANES,
                packets,
                rows.columns as u32,
                packets::head(input),
                N - PACKETS,
            )
        } else if self.build.whole_warps {
            Span::new(warp as usize * LANES as usize, LANES, packets, rows.columns, false)
        } else {
            Span::new(0, 1 << row_threads_log2, packets, rows.columns, false)
        };
        span.only_if(self.row(step) < rows.space.count)
    }

    /// The shared memory of this thread's span: a slot for each operand, and then the weights.
    fn room<T>(&self, vectors: usize) -> Shared<Packet<T>> {
        let lanes_log2 = if self.build.whole_warps { LANES.ilog2() } else { self.rows.lanes_log2() };
        let start = Shared::<u8>::base().bytes_on::<Packet<T>>(Exchange::bytes(self.build.clustered));
        start.at((self.leader >> lanes_log2) * self.rows.span_packets(vectors))
    }

    /// What `load` gives, in the few threads that have an element of the rim.
    fn of_rim<T: Float, U>(span: Span<T, N>, otherwise: U, load: impl FnOnce() -> U) -> U {
        if N == PACKETS || !span.has(PACKETS) {
            return otherwise;
        }
        thread::keep_branch();
        load()
    }

    fn start<T: Float>(&self, step: Step, room: Shared<Packet<T>>) -> Started<T, N> {
        let (rows, row) = (self.rows, self.row(step));
        let index = rows.space.index(row);
        let input = rows.input.row(index);
        let span = self.span(step, input);
        let start = |operand: Global<T>, slot: Shared<Packet<T>>, packed: bool| {
            let lead = span.start_load(operand, slot, packed && row > 0);
            (lead, Self::of_rim(span, Packet::ZERO, || span.load(operand, PACKETS)))
        };
        let mut operands = [start(input, room, rows.packed[0]), (0, Packet::ZERO)];
        if rows.addend.address.is_some() {
            thread::keep_branch();
            operands[1] = start(rows.addend.row(index), room.at(rows.slot_packets()), rows.packed[1]);
        }
        copy::commit();
        Started { step, span, operands }
    }

    fn take<T: Float, O: RowOp<T>>(
        &self,
        op: &O,
        Started { span, operands, .. }: Started<T, N>,
        room: Shared<Packet<T>>,
    ) -> [O::Part; N] {
        let take = |slot: Shared<Packet<T>>, (lead, rim): (u32, Packet<T>)| -> [_; N] {
            let taken = span.take(slot, self.rows.deal.packets, lead);
            array::from_fn(|i| if i < PACKETS { taken[i] } else { rim })
        };
        copy::wait::<0>();
        let addends = || take(room.at(self.rows.slot_packets()), operands[1]);
        op.add_all(take(room, operands[0]), self.rows.addend.address.is_some(), addends)
    }
}

/// `N` is [`PACKETS`], and for wide rows one more, for a rim.
pub(crate) fn run<T: Float, O: RowOp<T>, const N: usize>(rows: &RowParams, op: &O, build: Build) {
    let cluster = if build.clustered { rows.deal.cluster } else { 1 };
    let stretches = if build.whole_warps { rows.deal.stretches } else { 1 };
    let warps = if build.whole_warps { rows.deal.warps } else { 1 };
    let rows =
        &RowParams { wide: N > PACKETS, deal: Deal { cluster, stretches, warps, ..rows.deal }, ..*rows };
    let leader = if build.whole_warps { warp::index() * LANES } else { thread::index() };
    let route = Route::<N> { rows, build, rank: if cluster > 1 { cluster::rank() } else { 0 }, leader };
    let mut exchange = Exchange::new(&rows.deal, build.clustered);

    let first =
        Step { row: (thread::block() / cluster) as usize * rows.deal.block_rows() as usize, visit: 0 };
    let index = rows.space.index(route.row(first));
    rows.prefetch::<T, O, N>(route.span(first, rows.input.row(index)), index);
    admit_and_await();

    let room = route.room(O::VECTORS);
    let kept_weight = |span: Span<T, N>, i: usize, vector: usize| {
        span.own_packet(room.at(rows.operand_packets()), i * O::VECTORS + vector)
    };
    // The kept weights are those for rows with `kept_head`.
    let (mut started, mut whole, mut kept_head) = (route.start(first, room), O::Statistic::EMPTY, u32::MAX);
    while started.step.row < rows.space.count {
        let Started { step, span, .. } = started;
        let writes = stretches == 1 || step.visit >= stretches;
        if writes && O::VECTORS > 0 && kept_head != span.head() {
            thread::keep_branch();
            let weights: [_; PACKETS] = array::from_fn(|i| rows.weights::<T, O, N>(span, i));
            for i in 0..PACKETS {
                if span.has(i) {
                    (0..O::VECTORS).for_each(|vector| kept_weight(span, i, vector).store(weights[i][vector]));
                }
            }
            kept_head = thread::opaque(if stretches == 1 { span.head() } else { u32::MAX });
        }
        let mut parts = route.take(op, started, room);
        started = route.start(route.after(step), room);

        let rim_weights = Route::of_rim(span, [Packet::ZERO; 2], || rows.weights::<T, O, N>(span, PACKETS));
        let span = if rows.wide { span } else { span.anew() };
        let own = op.measure(span, &mut parts);
        if step.visit < stretches {
            whole = if step.visit == 0 { own } else { whole.merge(own) };
        }
        if step.visit == stretches - 1 {
            whole = exchange.reduce(whole, span.lanes);
        }
        if writes {
            let kept = |i, vector| {
                if vector < O::VECTORS { kept_weight(span, i, vector).load() } else { Packet::ZERO }
            };
            let weights =
                |i: usize| if i < PACKETS { array::from_fn(|vector| kept(i, vector)) } else { rim_weights };
            op.write(span, rows.space.index(route.row(step)), &parts, weights, [own, whole]);
        }
    }
}
