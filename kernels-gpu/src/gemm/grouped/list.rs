//! The list of a grouped product's tiles of rows, which one kernel writes and the next reads.
//!
//! A *band* is up to [`BAND_TILES`] neighbouring tiles of one group. Blocks go down a band and then across, so those
//! that run together share both operands in L2.

use ferrokern_simt::{Address, thread};

use crate::parts::reduce::exclusive_sum;
use crate::parts::schedule::every;

/// As in a dense product's rasterization.
const BAND_TILES: u32 = 8;

/// A tile's entry. Past the last tile, entries have no rows.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct Entry {
    pub(crate) group: u32,
    /// The start and the end of its band.
    pub(crate) rows: [u32; 2],
    /// A byte each: its place in the band, the band's tiles, and their height.
    pub(crate) cut: u32,
}

impl Entry {
    fn new(group: u32, rows: [u32; 2], [index, tiles, height]: [u32; 3]) -> Self {
        Self { group, rows, cut: index | tiles << 8 | height << 16 }
    }

    /// The tile that has just this `row`.
    pub(crate) fn of_row(group: u32, row: u32) -> Self {
        Self::new(group, [row, row + 1], [0, 1, 1])
    }

    pub(super) fn cut(&self) -> [u32; 3] {
        [0, 8, 16].map(|shift| self.cut >> shift & 0xff)
    }
}

/// The tiles of all the groups, in order.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct TileList {
    /// The entries.
    pub address: Address,
    /// Their number, which is at least one, and at least that of the tiles.
    pub len: u32,
    /// The most rows of a tile, which are fewer than 256.
    pub height: u16,
    /// A power of two that divides `height`. A group's tiles are equally tall, by the least multiple of this that needs
    /// no further tile.
    pub grain: u16,
}

impl TileList {
    /// Has a block write the list. Each thread gives the first row and the `rows` of the group of its own index.
    pub(crate) fn write(&self, first: u32, rows: u32) {
        let (tiles, mask) = (rows.div_ceil(u32::from(self.height).max(1)), u32::from(self.grain) - 1);
        let ((before, total), height) = (exclusive_sum(tiles), (rows.div_ceil(tiles.max(1)) + mask) & !mask);
        for tile in 0..tiles {
            thread::keep_rolled();
            let (index, earlier) = (tile % BAND_TILES, tile / BAND_TILES * BAND_TILES);
            let (start, band) = (first + earlier * height, BAND_TILES.min(tiles - earlier));
            let rows = [start, (start + band * height).min(first + rows)];
            self.store(before + tile, Entry::new(thread::index(), rows, [index, band, height]));
        }
        for spare in every((total + thread::index()) as usize, thread::threads() as usize, self.len as usize)
        {
            self.store(spare as u32, Entry::default());
        }
    }

    pub(crate) fn store(&self, index: u32, entry: Entry) {
        self.address.of().at(index as usize).store(entry);
    }

    pub(super) fn entry(&self, index: u32) -> Entry {
        self.address.of().at(index as usize).load()
    }
}
