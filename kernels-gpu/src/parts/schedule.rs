//! Deals work out to blocks and threads.

use ferrokern_simt::thread;

use super::divisor::Divisor;

/// `first`, `first + step` and so on below `end`. Unlike `step_by`, it costs no division.
pub(crate) fn every(first: usize, step: usize, end: usize) -> impl Iterator<Item = usize> + Clone {
    let mut next = first;
    core::iter::from_fn(move || {
        let item = next;
        next += step;
        (item < end).then_some(item)
    })
}

/// This block's share of `count` items. A grid may have fewer blocks than there are items.
pub(crate) fn block_items(count: usize) -> impl Iterator<Item = usize> {
    every(thread::block() as usize, thread::blocks() as usize, count)
}

/// [`thread::await_inputs`] for a short kernel. The next one is let in first, so that its launch is over by
/// the time this one ends. It still waits for this one, which waits for the one before.
pub(crate) fn admit_and_await() {
    thread::admit_next_kernel();
    thread::await_previous_kernel();
}

/// Threads in a block of a naive kernel.
pub const NAIVE_THREADS: u32 = 256;

/// This thread's share of `count` items, in a naive kernel.
pub(crate) fn thread_items(count: usize) -> impl Iterator<Item = usize> {
    let threads = NAIVE_THREADS as usize;
    every(
        thread::block() as usize * threads + thread::index() as usize,
        thread::blocks() as usize * threads,
        count,
    )
}

/// How many of the `wanted` places from `start` lie before `end`.
pub(crate) fn remaining(start: usize, end: usize, wanted: u32) -> u32 {
    end.saturating_sub(start).min(wanted as usize) as u32
}

/// An order of a batch of tiled matrices: down a band of a few rows of tiles, then across. Tiles that run
/// at the same time then share both their operands in L2.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BandOrder<U> {
    /// Tiles in all.
    pub count: U,
    per_matrix: Divisor<U>,
    per_band: Divisor<U>,
    band_rows: Divisor<U>,
    last_band_rows: Divisor<U>,
    full_bands: U,
}

/// A tile's place, in tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TilePlace<U> {
    pub batch: U,
    pub row: U,
    pub column: U,
}

macro_rules! band_orders {
    ($($unsigned:ty),+) => {$(
        impl BandOrder<$unsigned> {
            /// The order of `batches` matrices of `rows` by `columns` tiles, in bands of `band_rows`.
            pub fn new(batches: $unsigned, rows: $unsigned, columns: $unsigned, band_rows: $unsigned) -> Self {
                let divisor = Divisor::<$unsigned>::new;
                Self {
                    count: batches * rows * columns,
                    per_matrix: divisor(rows * columns),
                    per_band: divisor(band_rows.min(rows) * columns),
                    band_rows: divisor(band_rows),
                    last_band_rows: divisor(rows % band_rows),
                    full_bands: rows / band_rows,
                }
            }

            pub(crate) fn place(&self, index: $unsigned) -> TilePlace<$unsigned> {
                let (batch, index) = self.per_matrix.split(index);
                let (band, index) = self.per_band.split(index);
                let (full, last) = (self.band_rows.split(index), self.last_band_rows.split(index));
                let (column, row) = if band < self.full_bands { full } else { last };
                TilePlace { batch, row: band * self.band_rows.value() + row, column }
            }
        }
    )+};
}
band_orders!(u32, usize);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bands_visit_every_tile_once() {
        for (rows, band_rows) in [(1, 8), (7, 3), (8, 4), (5, 1)] {
            let (order, mut seen) = (BandOrder::<usize>::new(2, rows, 3, band_rows), 0u64);
            for index in 0..order.count {
                let TilePlace { batch, row, column } = order.place(index);
                assert!(batch < 2 && row < rows && column < 3);
                seen |= 1 << ((batch * rows + row) * 3 + column);
            }
            assert_eq!(seen, (1 << (6 * rows)) - 1);
        }
    }
}
