//! Assigns work to blocks and threads.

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

/// [`thread::await_inputs`] for a short kernel. It admits the next kernel before it waits, so that the next launch is
/// complete by the time this kernel ends. Order still holds, since each kernel waits for the one before.
pub(crate) fn admit_and_await() {
    thread::admit_next_kernel();
    thread::await_previous_kernel();
}

/// The blocks that prefetch before they wait, which is about as many as start while the previous kernel runs. If all
/// blocks prefetched the weights, they would queue at one slice of L2.
pub(crate) const EARLY_BLOCKS: u32 = 256;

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

/// Grouped rasterization of a batch of tiled matrices: down a group of a few rows of tiles, then across. Tiles that
/// run at the same time then share both their operands in L2.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Rasterization {
    /// The number of tiles.
    pub count: u32,
    per_matrix: Divisor<u32>,
    per_group: Divisor<u32>,
    group_rows: Divisor<u32>,
    last_group_rows: Divisor<u32>,
    full_groups: u32,
}

/// A tile's place, in tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TilePlace {
    pub batch: u32,
    pub row: u32,
    pub column: u32,
}

impl Rasterization {
    /// The order of `batches` matrices of `rows` by `columns` tiles, in groups of `group_rows` rows.
    pub fn new(batches: u32, rows: u32, columns: u32, group_rows: u32) -> Self {
        let divisor = Divisor::<u32>::new;
        Self {
            count: batches * rows * columns,
            per_matrix: divisor(rows * columns),
            per_group: divisor(group_rows.min(rows) * columns),
            group_rows: divisor(group_rows),
            last_group_rows: divisor(rows % group_rows),
            full_groups: rows / group_rows,
        }
    }

    pub(crate) fn place(&self, index: u32) -> TilePlace {
        let (batch, index) = self.per_matrix.div_rem(index);
        let [row, column] = self.place_in_matrix(index);
        TilePlace { batch, row, column }
    }

    /// The row and the column of one of the first matrix's tiles.
    pub(crate) fn place_in_matrix(&self, index: u32) -> [u32; 2] {
        let (group, index) = self.per_group.div_rem(index);
        let (full, last) = (self.group_rows.div_rem(index), self.last_group_rows.div_rem(index));
        let (column, row) = if group < self.full_groups { full } else { last };
        [group * self.group_rows.value() + row, column]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rasterization_visits_every_tile_once() {
        for (rows, group_rows) in [(1, 8), (7, 3), (8, 4), (5, 1)] {
            let (order, mut seen) = (Rasterization::new(2, rows, 3, group_rows), 0u64);
            for index in 0..order.count {
                let TilePlace { batch, row, column } = order.place(index);
                assert!(batch < 2 && row < rows && column < 3);
                seen |= 1 << ((batch * rows + row) * 3 + column);
            }
            assert_eq!(seen, (1 << (6 * rows)) - 1);
        }
    }
}
