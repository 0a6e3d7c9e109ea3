//! A power of two of threads share each row, and make three passes over it: the mean, the deviations from
//! it, and the output. Summing squares in one pass would cancel when the mean is large.

use ferrokern_simt::math::{fma, max_or_nan, reciprocal_sqrt};
use ferrokern_simt::{Float, Global, Packet, Shared, field, thread};

use super::Params;
use crate::parts::packets;
use crate::parts::reduce::{Partials, sum_across_threads};
use crate::parts::rows::RowIndex;
use crate::parts::schedule::{block_items, every, remaining};

/// Elements of a row that a thread holds at once.
pub const THREAD_COLUMNS: usize = 32;
const MAX_PACKETS: usize = THREAD_COLUMNS / 4;

#[repr(C)]
pub struct Storage {
    sums: Partials<1>,
    moments: Partials<2>,
}

/// If `HELD`, a row fits its threads' registers. A kernel in which `wide` is a constant needs fewer of them.
pub fn run<T: Float, const THREADS: u32, const HELD: bool>(params: &Params, wide: bool) {
    thread::await_inputs();
    let block_rows_log2 = THREADS.ilog2() - params.row_threads_log2;
    for group in block_items((params.space.count + (1 << block_rows_log2) - 1) >> block_rows_log2) {
        let row = (group << block_rows_log2) + (thread::index() >> params.row_threads_log2) as usize;
        if wide { normalize::<T, HELD>(params, row, true) } else { normalize::<T, HELD>(params, row, false) }
    }
}

/// A thread's packets from one stretch of a row.
#[derive(Clone, Copy)]
struct Share<T> {
    packets: [Packet<T>; MAX_PACKETS],
    /// The first packet's column, and the columns from one packet to the next.
    column: usize,
    step: u32,
    /// Columns from the first packet to the end of the row.
    left: u32,
    wide: bool,
}

impl<T: Float> Share<T> {
    const PACKETS: usize = THREAD_COLUMNS / T::PER_PACKET;

    fn load(params: &Params, index: RowIndex, column: usize, columns: usize, wide: bool) -> Self {
        let step = thread::opaque((T::PER_PACKET as u32) << params.row_threads_log2);
        let left = remaining(column, columns, 1 << 30);
        let mut share = Self { packets: [Packet::ZERO; MAX_PACKETS], column, step, left, wide };
        for i in 0..Self::PACKETS {
            share.packets[i] = share.fetch(params.input.row(index), i);
        }
        if params.residual.address.is_some() {
            let mut residual = [Packet::ZERO; MAX_PACKETS];
            for i in 0..Self::PACKETS {
                residual[i] = share.fetch(params.residual.row(index), i);
            }
            for i in 0..Self::PACKETS {
                share.packets[i] = Packet::from_fn(|j| share.packets[i].get(j) + residual[i].get(j));
            }
        }
        share
    }

    /// How many elements of packet `i` exist.
    fn count(&self, i: usize) -> u32 {
        let start = i as u32 * self.step;
        if self.wide && start < self.left { T::PER_PACKET as u32 } else { self.left.saturating_sub(start) }
    }

    fn place(&self, row: Global<T>, i: usize) -> Global<T> {
        row.at(self.column).at((i as u32 * self.step) as usize)
    }

    fn fetch(&self, row: Global<T>, i: usize) -> Packet<T> {
        packets::load(self.place(row, i), self.count(i), self.wide)
    }

    /// Visits each element that exists.
    fn for_each(&self, mut visit: impl FnMut(f32)) {
        for i in 0..Self::PACKETS {
            let (packet, count) = (self.packets[i].opaque(), self.count(i));
            for j in 0..T::PER_PACKET {
                if count > if self.wide { 0 } else { j as u32 } {
                    visit(packet.get(j));
                }
            }
        }
    }
}

fn normalize<T: Float, const HELD: bool>(params: &Params, row: usize, wide: bool) {
    let (storage, threads) = (Shared::<Storage>::base(), 1 << params.row_threads_log2);
    // Threads past the last row still take part in the reductions.
    let columns = if row < params.space.count { params.columns } else { 0 };
    let (index, first) =
        (params.space.index(row), (thread::index() & (threads - 1)) as usize * T::PER_PACKET);
    let load = |column| Share::<T>::load(params, index, column, columns, wide);
    let held = HELD.then(|| load(first));
    let pass = |visit: &mut dyn FnMut(Share<T>)| match held {
        Some(share) => visit(share),
        None => {
            every(first, threads as usize * THREAD_COLUMNS, columns).for_each(|column| visit(load(column)))
        }
    };

    let mut sum = 0.0;
    pass(&mut |share| share.for_each(|x| sum += x));
    let mean =
        sum_across_threads([sum], threads, field!(storage => Storage, sums))[0] * params.inverse_columns;

    // The deviations' own mean is the rounding error of `mean`; without it a constant row would not give zero.
    let mut moments = [0.0; 2];
    pass(&mut |share| {
        share.for_each(|x| moments = [moments[0] + (x - mean), fma(x - mean, x - mean, moments[1])])
    });
    let moments = sum_across_threads(moments, threads, field!(storage => Storage, moments));
    let [error, square] = moments.map(|moment| moment * params.inverse_columns);
    let scale = reciprocal_sqrt(max_or_nan(fma(-error, error, square), 0.0) + params.epsilon);
    let shift = -error * scale;

    pass(&mut |share| {
        for i in 0..Share::<T>::PACKETS {
            let (x, weight) = (share.packets[i].opaque(), share.fetch(params.weight.of(), i));
            let bias = if params.bias.is_some() { share.fetch(params.bias.of(), i) } else { Packet::ZERO };
            let result =
                Packet::from_fn(|j| fma(fma(x.get(j) - mean, scale, shift), weight.get(j), bias.get(j)));
            packets::store(share.place(params.output.row(index), i), result, share.count(i), wide);
        }
    });
}
