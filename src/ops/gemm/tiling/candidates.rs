//! The tilings that the cost model chooses among.

use std::ops::Range;

use ferrokern_kernels::gemm::sm90;

use super::cluster::Cluster;
use super::shape::Shape;
use super::swapped;
use super::tiles::Tiling;

/// Past this, adding up the parts costs more than the SMs that they fill gain.
const MAX_SPLITS: u32 = 16;

/// Calls `visit` with every tiling worth costing.
pub fn for_each(shape: &Shape, visit: &mut dyn FnMut(Tiling)) {
    let mut offer = |tiling: Tiling| {
        if tiling.fits(shape) {
            visit(tiling);
        }
    };
    for rows in [16, 64, 96, 128] {
        for tile in (1..17).map(|steps| [rows, steps * sm90::WIDTH_STEP]) {
            for cluster in Cluster::SMALL {
                for splits in splits(shape, tile) {
                    offer(Tiling::new(shape, tile, splits, cluster));
                }
            }
        }
    }
    // The tensor cores do not limit a product of one consumer's rows.
    if !shape.has_plain_boxes || shape.rows <= sm90::CONSUMER_ROWS as usize {
        return;
    }
    for cluster in swapped::clusters() {
        for tile in swapped::tiles(shape, cluster) {
            // Splits and large clusters gain little in several waves, and costing them would delay the first launch.
            let is_simple = |tiling: &Tiling| tiling.splits == 1 && cluster.blocks() <= 2;
            let tilings = splits(shape, tile).map(|splits| Tiling::swapped(shape, tile, splits, cluster));
            tilings.take_while(|tiling| is_simple(tiling) || tiling.has_one_wave(shape)).for_each(&mut offer);
        }
    }
}

fn splits(shape: &Shape, [rows, width]: [u32; 2]) -> Range<u32> {
    let blocks =
        shape.matrices() * shape.rows.div_ceil(rows as usize) * shape.columns.div_ceil(width as usize);
    // Splitting pays only while it fills idle SMs or evens out the first few waves.
    let most = (4 * shape.sm_count as usize / blocks).clamp(1, MAX_SPLITS as usize) as u32;
    shape.fixed_splits.map_or(1..most + 1, |splits| splits..splits + 1)
}
