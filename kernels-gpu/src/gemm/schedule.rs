//! The tile walk, which numbers the tiles of a launch over the batch and the splits of K.

use crate::parts::divisor::Divisor;
use crate::parts::rows::Gather;
use crate::parts::schedule::Rasterization;

/// Units of a quantized weight in a step of its main loops: 128 bytes of a row of 4-bit values.
pub const STEP_UNITS: u32 = 8;

/// Where a tile starts in the output.
#[derive(Clone, Copy)]
pub struct TileOrigin {
    pub batch: [usize; 2],
    pub row: usize,
    pub column: usize,
}

impl TileOrigin {
    /// Tells the compiler that the row and the column fit 32 bits, as TMA's coordinates must. That saves registers.
    pub fn narrowed(self) -> Self {
        Self { row: self.row as u32 as usize, column: self.column as u32 as usize, ..self }
    }

    pub fn moved(self, rows: u32, columns: u32) -> Self {
        Self { row: self.row + rows as usize, column: self.column + columns as usize, ..self }
    }
}

/// A tile and its part of K. A scheduler gives each block these. One that loads must first wait for the inputs.
#[derive(Clone, Copy)]
pub struct Work {
    /// Each split counts as a matrix of the output, along the batch's outer axis.
    pub origin: TileOrigin,
    /// The operands' place in their batch.
    pub batch: [usize; 2],
    pub first_step: u32,
    pub steps: u32,
    /// In a grouped product, where the tile's rows end, how many it multiplies, and which of A's they are.
    pub end_row: usize,
    pub height: u32,
    pub gather: Gather,
}

/// How a launch divides a product.
#[derive(Clone, Copy, Debug)]
pub struct Partition {
    /// Rows and columns of the output in a block's tile.
    pub tile: [u32; 2],
    /// Rows and columns of blocks in a cluster.
    pub cluster: [u32; 2],
    /// Rows of clusters in a group of the rasterization.
    pub group_rows: u32,
    /// Steps of the main loop in all of K.
    pub steps: u32,
    /// Parts that K is split into, each of at least one step.
    pub splits: u32,
}

/// The tiles of a dense product. They are counted in 32 bits, since wider divisions add some 0.5 µs to a launch.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Schedule {
    /// The order of the clusters' tiles.
    pub tiles: Rasterization,
    /// Rows and columns from one cluster's tile to the next, and in a cluster of two from one block's to the other's.
    pitch: [u32; 2],
    second_block: [u32; 2],
    inner_batches: Divisor<u32>,
    splits: Divisor<u32>,
    /// Steps in all of K, and in each split but the last.
    steps: u32,
    split_steps: u32,
}

impl Schedule {
    /// For `batches` of outputs of `shape`, with fewer than 2³¹ tiles in all and as few steps.
    pub fn new(batches: [usize; 2], shape: [usize; 2], partition: Partition) -> Self {
        let Partition { tile, cluster, group_rows, steps, splits } = partition;
        let pitch = [0, 1].map(|i| tile[i] * cluster[i]);
        let [rows, columns] = [0, 1].map(|i| shape[i].div_ceil(pitch[i] as usize) as u32);
        let [outer, inner] = batches.map(|size| size as u32);
        Self {
            tiles: Rasterization::new(outer * inner * splits, rows, columns, group_rows),
            pitch,
            second_block: [0, 1].map(|i| pitch[i] - tile[i]),
            inner_batches: Divisor::<u32>::new(inner),
            splits: Divisor::<u32>::new(splits),
            steps,
            split_steps: steps.div_ceil(splits),
        }
    }

    /// Every `stride`th tile from `first`, for the block of `rank` in its cluster. Only a cluster of two may pass 1.
    pub(super) fn walk(&self, first: u32, stride: u32, rank: u32) -> impl Iterator<Item = Work> {
        let mut next = first;
        core::iter::from_fn(move || {
            let item = next;
            next += stride;
            (item < self.tiles.count).then(|| self.work(item, rank))
        })
    }

    pub(super) fn work(&self, item: u32, rank: u32) -> Work {
        let place = self.tiles.place(item);
        let (outer, inner) = self.inner_batches.div_rem(place.batch);
        let (matrix, split) = self.splits.div_rem(outer);
        let (first_step, batch) = (split * self.split_steps, [outer as usize, inner as usize]);
        let work = self.whole_tile([place.row, place.column], rank);
        let (origin, steps) =
            (TileOrigin { batch, ..work.origin }, self.split_steps.min(self.steps - first_step));
        Work { origin, batch: [matrix as usize, batch[1]], first_step, steps, ..work }
    }

    /// [`work`](Self::work) in fewer instructions, for one matrix that is not split.
    pub(super) fn work_in_matrix(&self, item: u32, rank: u32) -> Work {
        self.whole_tile(self.tiles.place_in_matrix(item), rank)
    }

    /// All of K for the cluster's tile at `place` in the first matrix.
    fn whole_tile(&self, place: [u32; 2], rank: u32) -> Work {
        let [row, column] = [0, 1].map(|i| place[i] as usize * self.pitch[i] as usize);
        let [down, across] = self.second_block.map(|offset| rank * offset);
        let (batch, steps) = ([0; 2], self.steps);
        let origin = TileOrigin { batch, row, column }.moved(down, across);
        Work { origin, batch, first_step: 0, steps, end_row: 0, height: 0, gather: Gather::default() }
    }
}
