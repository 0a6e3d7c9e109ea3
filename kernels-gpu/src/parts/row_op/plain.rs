//! The kernel for wide rows that one block holds, in a small space. It takes each row once, straight into registers.
//!
//! A block has [`SHORT_THREADS`], or as many as a row takes. Short-lived blocks go through memory in order, and
//! need few enough instructions that memory stays the limit.

use core::array;

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Float, thread};

use super::{Deal, Exchange, LONG_THREADS, RowOp, RowParams, SHORT_THREADS, Span};
use crate::parts::schedule::admit_and_await;

/// Only about so many blocks start while the previous kernel runs. If all the others asked for the weights too,
/// they would queue at one slice of L2.
const EARLY_BLOCKS: u32 = 256;
/// Packets of an addend that are in flight together. More do not fit the registers beside softmax's row.
const BATCH: usize = 2;

pub(crate) fn run<T: Float, O: RowOp<T, N>, const N: usize>(rows: &RowParams, op: &O) {
    let Deal { row_threads_log2, packets, .. } = rows.deal;
    let (row_threads, block_rows) = (1 << row_threads_log2, (SHORT_THREADS >> row_threads_log2).max(1));
    let (row, lanes) =
        (thread::block() * block_rows + (thread::index() >> row_threads_log2), LANES.min(row_threads));
    let span = Span::<T, N>::in_short_row(
        thread::index() & (row_threads - lanes),
        lanes,
        packets,
        rows.columns as u32,
    )
    .only_if(row < rows.space.count as u32);
    let index = rows.space.small_index(row);
    let (input, addend) = (rows.input.row(index), || rows.addend.row(index));
    if thread::block() < EARLY_BLOCKS {
        thread::keep_branch();
        span.prefetch(input);
        span.only_if(rows.addend.address.is_some()).prefetch(addend());
        op.prefetch(span);
    }
    admit_and_await();

    let loaded: [_; N] = array::from_fn(|i| span.load(input, i));
    let early: Option<[_; N]> = O::LIGHT.then(|| array::from_fn(|i| op.weights(span, i)));
    let mut parts: [_; N] = if rows.addend.address.is_some() {
        thread::keep_branch();
        let (span, batch) = (span.anew(), if size_of::<[O::Part; N]>() > 64 { BATCH } else { N });
        let (addend, mut parts) = (addend(), loaded.map(|packet| op.hold(packet)));
        for first in (0..N / batch).map(|index| index * batch) {
            if first == 0 || span.has(first) {
                thread::keep_branch();
                let loaded: [_; N] = array::from_fn(|i| span.only_if(i < batch).load(addend, first + i));
                (0..batch).for_each(|i| parts[first + i] = op.add(parts[first + i], Some(loaded[i])));
            }
        }
        parts
    } else {
        array::from_fn(|i| op.add(op.hold(loaded[i]), None))
    };
    let span = span.anew();
    let own = op.measure(span, &mut parts);
    let whole = Exchange::new(LONG_THREADS, row_threads, 0).reduce(own);
    op.write(
        span,
        rows.space.small_index(thread::opaque(row)),
        &parts,
        |i| early.map_or_else(|| op.weights(span, i), |early| early[i]),
        [own, whole],
    );
}
