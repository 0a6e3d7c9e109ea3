//! The tilings that the cost model chooses among.

use std::ops::Range;

use ferrokern_kernels::gemm::sm90::{self, swapped};

use super::shape::Shape;
use super::tiles::{Cluster, Tiling};

/// Past this, adding up the parts costs more than the SMs that they fill gain.
const MAX_SPLITS: u32 = 16;

const CLUSTERS: [Cluster; 3] = [Cluster::Single, Cluster::SharingB, Cluster::SharingA];

/// Calls `visit` with every tiling worth costing.
pub fn for_each(shape: &Shape, visit: &mut dyn FnMut(Tiling)) {
    let mut offer = |tiling: Tiling| {
        if tiling.fits(shape) {
            visit(tiling);
        }
    };
    for rows in [16, 64, 96, 128] {
        for tile in (1..17).map(|steps| [rows, steps * sm90::WIDTH_STEP]) {
            for cluster in CLUSTERS {
                for splits in splits(shape, tile) {
                    offer(Tiling::new(shape, tile, splits, cluster));
                }
            }
        }
    }
    // The tensor cores do not limit a product of one consumer's rows.
    if shape.rows <= sm90::CONSUMER_ROWS as usize {
        return;
    }
    // The tallest takes boxes of the next multiple of 16 rows if its clusters share A.
    let tallest = swapped::MOST_DENSE_ROWS.next_multiple_of(16);
    for grains in swapped::LEAST_DENSE_ROWS / swapped::GRAIN..tallest / swapped::GRAIN + 1 {
        for cluster in CLUSTERS {
            offer(Tiling::swapped(shape, grains * swapped::GRAIN, cluster));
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
