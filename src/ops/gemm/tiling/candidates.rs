//! The tilings that the cost model chooses among.

use ferrokern_kernels::gemm::sm90::{self, swapped};

use super::shape::Shape;
use super::tiles::{Cluster, Tiling};

/// Past this, adding up the parts costs more than the SMs that they fill gain.
const MAX_SPLITS: u32 = 16;

/// Every tiling worth costing.
pub fn candidates(shape: &Shape) -> impl Iterator<Item = Tiling> {
    let tiles =
        [16, 64, 96, 128].into_iter().flat_map(|rows| (1..=16).map(move |i| [rows, i * sm90::WIDTH_STEP]));
    let clusters = [Cluster::Single, Cluster::SharingB, Cluster::SharingA];
    let unsplit = tiles.flat_map(move |tile| clusters.map(|cluster| (tile, cluster)));
    let splits = move |[rows, width]: [u32; 2]| {
        let blocks =
            shape.matrices() * shape.rows.div_ceil(rows as usize) * shape.columns.div_ceil(width as usize);
        // Splitting pays only while it fills idle SMs or evens out the first few waves.
        let most = (4 * shape.sm_count as usize / blocks).clamp(1, MAX_SPLITS as usize) as u32;
        shape.fixed_splits.map_or(1..=most, |splits| splits..=splits)
    };
    let all = unsplit.flat_map(move |(tile, cluster)| {
        splits(tile).map(move |splits| Tiling::new(shape, tile, splits, cluster))
    });
    let all = all.chain(swapped_heights(shape.rows).flat_map(move |rows| {
        splits([rows, swapped::WIDTH]).map(move |splits| Tiling::swapped(shape, rows, splits))
    }));
    all.filter(|tiling| tiling.fits(shape))
}

/// The heights that share out so many `rows` evenly among the fewest swapped tiles, or among up to two more. Shorter
/// tiles than the others' shortest gain nothing, since memory limits those.
fn swapped_heights(rows: usize) -> impl Iterator<Item = u32> {
    let fewest = rows.div_ceil(swapped::ROWS as usize);
    let heights =
        (fewest..fewest + 3).map(move |tiles| (rows.div_ceil(tiles) as u32).next_multiple_of(swapped::GRAIN));
    heights.filter(|&height| height > sm90::CONSUMER_ROWS)
}
