//! The tilings that the cost model chooses among.

use ferrokern_kernels::gemm::sm90;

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
    let all = unsplit.flat_map(move |(tile @ [rows, width], cluster)| {
        let blocks =
            shape.matrices() * shape.rows.div_ceil(rows as usize) * shape.columns.div_ceil(width as usize);
        // Splitting pays only while it fills idle SMs or evens out the first few waves.
        let most = (4 * shape.sm_count as usize / blocks).clamp(1, MAX_SPLITS as usize) as u32;
        shape
            .fixed_splits
            .map_or(1..=most, |splits| splits..=splits)
            .map(move |splits| Tiling::new(shape, tile, splits, cluster))
    });
    let heights =
        (sm90::swapped::LEAST_DENSE_ROWS..=sm90::swapped::ROWS).step_by(sm90::swapped::GRAIN as usize);
    // The tensor cores do not limit a product of one consumer's rows.
    let heights = heights.filter(|_| shape.rows > sm90::CONSUMER_ROWS as usize);
    let swapped = heights.flat_map(move |rows| clusters.map(|cluster| Tiling::swapped(shape, rows, cluster)));
    all.chain(swapped).filter(|tiling| tiling.fits(shape))
}
