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
    /// Its place in the band.
    pub(crate) index: u32,
}

/// The tiles of all the groups, in order.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct TileList {
    /// The entries.
    pub address: Address,
    /// Their number, which is at least one, and at least that of the tiles.
    pub len: u32,
    /// The base-2 logarithm of a tile's rows.
    pub shift: u32,
}

impl TileList {
    /// Has a block write the list. Each thread gives the first row and the `rows` of the group of its own index.
    pub(crate) fn write(&self, first: u32, rows: u32) {
        let (entries, tiles) = (self.address.of::<Entry>(), self.tiles_in(rows));
        let (before, total) = exclusive_sum(tiles);
        for tile in 0..tiles {
            thread::keep_rolled();
            let start = first + ((tile / BAND_TILES * BAND_TILES) << self.shift);
            let rows = [start, (start + (BAND_TILES << self.shift)).min(first + rows)];
            entries.at((before + tile) as usize).store(Entry {
                group: thread::index(),
                rows,
                index: tile % BAND_TILES,
            });
        }
        for spare in every((total + thread::index()) as usize, thread::threads() as usize, self.len as usize)
        {
            entries.at(spare).store(Entry::default());
        }
    }

    pub(super) fn tiles_in(&self, rows: u32) -> u32 {
        rows.wrapping_add((1 << self.shift) - 1) >> self.shift
    }

    pub(super) fn entry(&self, index: u32) -> Entry {
        self.address.of().at(index as usize).load()
    }
}
