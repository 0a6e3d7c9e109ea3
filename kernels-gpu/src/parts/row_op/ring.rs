//! The kernels for rows that are ragged, or too long for one block.
//!
//! A block goes through several rows. Its threads keep their columns, and so their weights, while `cp.async` fills
//! a ring in shared memory with the rows to come. A row too long to hold is read twice, in *stretches*.

use ferrokern_simt::{Float, Packet, Shared, cluster, copy, thread};

use super::{Deal, Exchange, LONG_THREADS, MAX_STAGES, RowOp, RowParams, Span, Statistic, late_index};
use crate::parts::schedule::admit_and_await;

/// One visit to one stretch of a row. A row of several stretches is visited once to measure, and once to write.
#[derive(Clone, Copy)]
struct Step {
    /// The block's first row.
    row: usize,
    visit: u32,
}

/// This thread's way through the rows.
#[derive(Clone, Copy)]
struct Route<'a, const N: usize> {
    rows: &'a RowParams,
    threads: u32,
    stretches: u32,
    cluster_log2: u32,
}

impl<const N: usize> Route<'_, N> {
    fn block_rows(&self) -> u32 {
        self.threads >> self.rows.deal.row_threads_log2
    }

    fn first(&self) -> Step {
        Step { row: (thread::block() >> self.cluster_log2) as usize * self.block_rows() as usize, visit: 0 }
    }

    fn after(&self, Step { row, visit }: Step) -> Step {
        if self.stretches > 1 && visit + 1 < 2 * self.stretches {
            return Step { row, visit: visit + 1 };
        }
        Step {
            row: row + (thread::blocks() >> self.cluster_log2) as usize * self.block_rows() as usize,
            visit: 0,
        }
    }

    /// This thread's row at `step`, and its columns. Past the last row there are none.
    fn place<T: Float>(&self, step: Step) -> (usize, Span<T, N>) {
        let (rows, Deal { row_threads_log2, packets, .. }) = (self.rows, self.rows.deal);
        let row = step.row + (thread::index() >> row_threads_log2) as usize;
        let stretch = if step.visit < self.stretches { step.visit } else { step.visit - self.stretches };
        let rank = if self.cluster_log2 > 0 { cluster::rank() } else { 0 };
        let lanes = 1 << rows.lanes_log2();
        let in_block = thread::index() & ((1 << row_threads_log2) - lanes);
        let first_thread = ((((stretch as usize) << self.cluster_log2) + rank as usize) << row_threads_log2)
            + in_block as usize;
        let span = Span::new(first_thread, lanes, packets, rows.columns, rows.wide);
        (row, span.only_if(row < rows.space.count))
    }

    /// Where the input and the addend of this thread's span wait in a stage.
    fn slots<T>(&self, stage: u32) -> [Shared<Packet<T>>; 2] {
        let (rows, ring) =
            (self.rows, Shared::<u8>::base().bytes_on::<Packet<T>>(Exchange::bytes(self.threads)));
        let own = (late_index() >> rows.lanes_log2()) * rows.slot_packets();
        let input = ring.at(stage * rows.stage_packets(self.threads) + own);
        [input, input.at(rows.operand_packets(self.threads))]
    }

    fn start_loads<T: Float>(&self, step: Step, stage: u32) {
        if step.row < self.rows.space.count {
            let ((row, span), slots) = (self.place::<T>(step), self.slots(stage));
            let index = self.rows.space.index(row);
            span.start_load(self.rows.input.row(index), slots[0]);
            if self.rows.addend.address.is_some() {
                thread::keep_branch();
                span.start_load(self.rows.addend.row(index), slots[1]);
            }
        }
        copy::commit();
    }

    /// Waits for the oldest stage, and empties it.
    fn take<T: Float, O: RowOp<T, N>>(
        &self,
        op: &O,
        row: usize,
        span: Span<T, N>,
        stage: u32,
    ) -> [O::Part; N] {
        let (rows, slots) = (self.rows, self.slots(stage));
        match rows.deal.stages {
            1 => copy::wait::<0>(),
            2 => copy::wait::<1>(),
            3 => copy::wait::<2>(),
            _ => copy::wait::<{ MAX_STAGES as usize - 1 }>(),
        }
        let (mut parts, index) = ([op.hold(Packet::ZERO); N], || rows.space.index(row));
        span.take(|| rows.input.row(index()), slots[0], |i, input| parts[i] = op.hold(input()));
        if !rows.addend.address.is_some() {
            return core::array::from_fn(|i| op.add(parts[i], None));
        }
        span.take(
            || rows.addend.row(index()),
            slots[1],
            |i, addend| {
                // Without the branch, more loads would start at once than fit the registers.
                if span.has(i) {
                    thread::keep_branch();
                    parts[i] = op.add(parts[i], Some(addend()));
                }
            },
        );
        parts
    }
}

/// The body of a kernel with blocks of `THREADS`. Only Hopper's can be `CLUSTERED`. `WIDE` is the rows' own flag.
pub(crate) fn run<
    T: Float,
    O: RowOp<T, N>,
    const N: usize,
    const THREADS: u32,
    const CLUSTERED: bool,
    const WIDE: bool,
>(
    rows: &RowParams,
    op: &O,
) {
    let rows = &RowParams { wide: WIDE, ..*rows };
    let stretches = if THREADS == LONG_THREADS { rows.deal.stretches } else { 1 };
    let cluster_log2 = if CLUSTERED { rows.deal.cluster_log2 } else { 0 };
    let route = Route::<N> { rows, threads: THREADS, stretches, cluster_log2 };
    let mut exchange = Exchange::new(THREADS, 1 << rows.deal.row_threads_log2, cluster_log2);

    let (mut step, (row, span)) = (route.first(), route.place::<T>(route.first()));
    let index = rows.space.index(row);
    span.prefetch(rows.input.row(index));
    if rows.addend.address.is_some() {
        span.prefetch(rows.addend.row(index));
    }
    op.prefetch(span);
    admit_and_await();

    let mut ahead = step;
    for stage in 0..rows.deal.stages {
        route.start_loads::<T>(ahead, stage);
        ahead = route.after(ahead);
    }
    let all_weights = |span| core::array::from_fn::<_, N, _>(|i| op.weights(span, i));
    let (mut weights, mut stage, mut whole) = (all_weights(span), 0, O::Statistic::EMPTY);
    while step.row < rows.space.count {
        // Ragged rows leave no registers for what follows from the deal, so it is worked out again.
        let [row_threads_log2, packets] =
            [rows.deal.row_threads_log2, rows.deal.packets].map(|n| if WIDE { n } else { thread::opaque(n) });
        let rows = &RowParams { deal: Deal { row_threads_log2, packets, ..rows.deal }, ..*rows };
        let route = Route::<N> { rows, ..route };

        let (row, span) = route.place::<T>(step);
        let mut parts = route.take(op, row, span, stage);
        route.start_loads::<T>(ahead, stage);

        let own = op.measure(span, &mut parts);
        if step.visit < stretches {
            whole = if step.visit == 0 { own } else { whole.merge(own) };
        }
        if step.visit == stretches - 1 {
            whole = exchange.reduce(whole);
        }
        if step.visit >= stretches {
            weights = all_weights(span);
        }
        if stretches == 1 || step.visit >= stretches {
            op.write(span, rows.space.index(row), &parts, |i| weights[i], [own, whole]);
        }
        (step, ahead) = (route.after(step), route.after(ahead));
        stage = if stage + 1 < rows.deal.stages { stage + 1 } else { 0 };
    }
}
