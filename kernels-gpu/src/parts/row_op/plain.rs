//! The kernels for vectorized rows that one block or one cluster holds, where the row space [is
//! small](crate::parts::rows::RowSpace::is_small). They read each row once, straight into registers.
//!
//! Short-lived blocks go through memory in order, and need few enough instructions that memory stays the limit.

use core::array;

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Float, Vector, cluster, thread};

use super::{LONG_THREADS, Reducer, RowOp, RowParams, Span, ThreadMapping};
use crate::parts::schedule::{EARLY_BLOCKS, admit_and_await};
use crate::parts::vectors;

/// Vectors of an addend that are in flight together. More do not fit the registers beside softmax's row.
const BATCH: usize = 2;

/// The threads that an SM has registers for.
pub const SM_THREADS: u32 = 2 * LONG_THREADS;

/// Peeled elements that a thread takes. A head and a tail are each under a vector, so a row needs as many threads as
/// a vector has elements.
pub const PEEL_SLOTS: usize = 2;

/// `N` includes the `peel_slots`. If it is `clustered`, a cluster takes one row.
pub(crate) fn run<T: Float, O: RowOp<T>, const N: usize>(
    rows: &RowParams,
    op: &O,
    peel_slots: usize,
    clustered: bool,
) {
    let ThreadMapping { row_threads_log2, vectors, rows_ahead, .. } = rows.mapping;
    let (row_threads, count, columns) = (1 << row_threads_log2, rows.space.count as u32, rows.columns as u32);
    let row = if clustered {
        thread::block() / rows.mapping.cluster
    } else {
        thread::block() * rows.mapping.block_rows() + (thread::index() >> row_threads_log2)
    };
    let (index, lanes) = (rows.space.small_index(row), LANES.min(row_threads));
    let (input, first_thread) = (rows.input.row::<T>(index), thread::index() & (row_threads - lanes));
    let first_thread =
        first_thread + if clustered { cluster::rank() * rows.mapping.warps * LANES } else { 0 };
    let span = match peel_slots {
        0 => Span::<T, N>::in_short_row(first_thread, lanes, vectors, columns),
        slots => Span::with_peel(first_thread, lanes, vectors, columns, vectors::head(input), slots),
    }
    .only_if(row < count);
    if thread::block() < EARLY_BLOCKS {
        thread::keep_branch();
        rows.prefetch::<T, O, N>(span, index);
    }
    admit_and_await();

    let gathers_addend = O::CAN_GATHER_ADDEND && peel_slots > 0 && rows.gathers_addend;
    let loaded: [_; N] = array::from_fn(|i| span.load(input, i));
    // A weight without a bias fits the registers from the start, which hides its latency.
    let early: Option<[_; N]> = (O::AFFINE_COUNT < 2 && peel_slots == 0)
        .then(|| array::from_fn(|i| rows.weights::<T, O, N>(span, i)));
    if rows_ahead > 0 {
        // The loads in flight are too few bytes to cover DRAM's latency, but enough for L2's. So prefetch a later
        // block's row.
        let (span, index) =
            (span.only_if(row + rows_ahead < count), rows.space.small_index(row + rows_ahead));
        span.prefetch(rows.input.row(index));
        if rows.addend.address.is_some() && !gathers_addend {
            span.prefetch(rows.addend.row(index));
        }
    }
    let mut reducer = Reducer::new(&rows.mapping, clustered);
    let mut parts: [_; N] = if gathers_addend {
        thread::keep_branch();
        let (span, addend) = (span.recomputed(), rows.addend.row(index));
        let mut parts = loaded.map(|vector| op.hold(vector));
        span.for_each(|i| parts[i] = op.add(parts[i], Some(span.gather(addend, i))));
        parts
    } else if rows.addend.address.is_some() {
        thread::keep_branch();
        let (span, batch) =
            (span.recomputed(), if size_of::<O::Part>() > size_of::<Vector<T>>() { BATCH } else { N });
        let (addend, mut parts) = (rows.addend.row(index), loaded.map(|vector| op.hold(vector)));
        for first in (0..N.div_ceil(batch)).map(|index| index * batch) {
            if first == 0 || span.has(first) {
                let batch = batch.min(N - first);
                thread::keep_branch();
                let addends: [_; N] =
                    array::from_fn(|i| span.only_if(i < batch).load(addend, (first + i) % N));
                (0..batch).for_each(|i| parts[first + i] = op.add(parts[first + i], Some(addends[i])));
            }
        }
        parts
    } else {
        array::from_fn(|i| op.add(op.hold(loaded[i]), None))
    };
    let span = span.recomputed();
    let own = op.measure(span, &mut parts);
    let whole = reducer.reduce(own, lanes);
    op.write(
        span,
        rows.space.small_index(thread::opaque(row)),
        &parts,
        |i| early.map_or_else(|| rows.weights::<T, O, N>(span, i), |early| early[i]),
        [own, whole],
    );
}
