//! The kernels for wide rows that one block holds, in a small space. They take each row once, straight into registers.
//!
//! Short-lived blocks go through memory in order, and need few enough instructions that memory stays the limit.

use core::array;

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Float, Packet, thread};

use super::{Deal, Exchange, RowOp, RowParams, Span};
use crate::parts::packets;
use crate::parts::schedule::admit_and_await;

/// Only about so many blocks start while the previous kernel runs. If all the others asked for the weights too,
/// they would queue at one slice of L2.
const EARLY_BLOCKS: u32 = 256;
/// Packets of an addend that are in flight together. More do not fit the registers beside softmax's row.
const BATCH: usize = 2;

/// The elements of a rim that a thread takes. So a row needs as many threads as a packet has elements.
pub const RIM_SLOTS: usize = 2;

/// `N` counts the `rim_slots`.
pub(crate) fn run<T: Float, O: RowOp<T>, const N: usize>(rows: &RowParams, op: &O, rim_slots: usize) {
    let Deal { row_threads_log2, packets, rows_ahead, .. } = rows.deal;
    let (row_threads, count, columns) = (1 << row_threads_log2, rows.space.count as u32, rows.columns as u32);
    let row = thread::block() * rows.deal.block_rows() + (thread::index() >> row_threads_log2);
    let (index, lanes) = (rows.space.small_index(row), LANES.min(row_threads));
    let (input, first_thread) = (rows.input.row::<T>(index), thread::index() & (row_threads - lanes));
    let span = match rim_slots {
        0 => Span::<T, N>::in_short_row(first_thread, lanes, packets, columns),
        slots => Span::with_rim(first_thread, lanes, packets, columns, packets::head(input), slots),
    }
    .only_if(row < count);
    if thread::block() < EARLY_BLOCKS {
        thread::keep_branch();
        rows.prefetch::<T, O, N>(span, index);
    }
    admit_and_await();

    let loaded: [_; N] = array::from_fn(|i| span.load(input, i));
    // One vector fits the registers from the start, which hides its latency.
    let early: Option<[_; N]> =
        (O::VECTORS < 2 && rim_slots == 0).then(|| array::from_fn(|i| rows.weights::<T, O, N>(span, i)));
    if rows_ahead > 0 {
        // The registers hold too few bytes to cover the latency of memory, but enough for that of L2.
        let (span, index) =
            (span.only_if(row + rows_ahead < count), rows.space.small_index(row + rows_ahead));
        span.prefetch(rows.input.row(index));
        if rows.addend.address.is_some() {
            span.prefetch(rows.addend.row(index));
        }
    }
    let mut parts: [_; N] = if rows.addend.address.is_some() {
        thread::keep_branch();
        let (span, batch) =
            (span.anew(), if size_of::<O::Part>() > size_of::<Packet<T>>() { BATCH } else { N });
        let (addend, mut parts) = (rows.addend.row(index), loaded.map(|packet| op.hold(packet)));
        for first in (0..N / batch).map(|index| index * batch) {
            if first == 0 || span.has(first) {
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
    let span = span.anew();
    let own = op.measure(span, &mut parts);
    let whole = Exchange::new(&rows.deal, false).reduce(own, lanes);
    op.write(
        span,
        rows.space.small_index(thread::opaque(row)),
        &parts,
        |i| early.map_or_else(|| rows.weights::<T, O, N>(span, i), |early| early[i]),
        [own, whole],
    );
}
