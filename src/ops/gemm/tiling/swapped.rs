//! The tilings whose weight is `wgmma`'s A operand.

use ferrokern_kernels::gemm::sm90::swapped::{
    GRAIN, LEAST_DENSE_ROWS, MOST_DENSE_ROWS, NARROW_WIDTHS, WIDTH,
};
use ferrokern_kernels::gemm::{self, sm90};
use ferrokern_simt::Kernel;

use super::cluster::Cluster;
use super::shape::Shape;
use super::tiles::Tiling;

/// On an H100, where L2 limits a wave of narrow tiles, these gain up to 17%. One of 8 × 1 gained nothing more.
const LARGE_CLUSTERS: [[u32; 2]; 6] = [[1, 4], [2, 2], [4, 1], [1, 8], [2, 4], [4, 2]];

impl Tiling {
    /// [`new`](Self::new), with swapped operands.
    pub fn swapped(shape: &Shape, tile: [u32; 2], splits: u32, cluster: Cluster) -> Self {
        let tiling = Self { is_swapped: true, ..Self::plain(shape, tile, splits, cluster) };
        // A block's only tile is staged in the pipeline, which can leave room for another stage.
        let buffers = u32::from(!tiling.has_one_wave(shape));
        Self { buffers, group_rows: tiling.best_group_rows(shape), ..tiling }
    }

    pub(crate) fn swapped_kernel(&self) -> &'static Kernel<sm90::Params> {
        if self.width == WIDTH { &gemm::SWAPPED_SM90 } else { &gemm::NARROW_SWAPPED_SM90 }
    }
}

/// Whether a kernel has the swapped `tiling`'s tile, and `shape`'s epilogue.
pub(super) fn has_kernel(shape: &Shape, tiling: &Tiling) -> bool {
    let has_width = tiling.width == WIDTH || NARROW_WIDTHS.contains(&tiling.width);
    // A split leaves the epilogue to its reduction.
    let has_epilogue = tiling.splits > 1 || !shape.has_addends && (!shape.gated || tiling.width == WIDTH);
    // The epilogue rounds an activation otherwise than the rest, so batch invariance rules it out.
    shape.has_plain_boxes
        && shape.fixed_splits.is_none()
        && has_width
        && has_epilogue
        && clusters().any(|cluster| cluster == tiling.cluster)
        && (LEAST_DENSE_ROWS..=MOST_DENSE_ROWS).contains(&tiling.rows)
        && tiling.rows.is_multiple_of(GRAIN)
        && tiling.atoms == 1
        && tiling.buffers == u32::from(!tiling.has_one_wave(shape))
}

pub(super) fn clusters() -> impl Iterator<Item = Cluster> {
    Cluster::SMALL.into_iter().chain(LARGE_CLUSTERS.map(Cluster::Large))
}

/// The warps that store a tile of `width`.
pub(super) fn warps(width: u32) -> u32 {
    if width == WIDTH { WIDTH / 32 } else { width / 16 }
}

/// Each width of the tiles that are the shortest to cover the rows in their number of clusters.
pub(super) fn tiles(shape: &Shape, cluster: Cluster) -> impl Iterator<Item = [u32; 2]> {
    let (rows, down) = (shape.rows, cluster.shape()[0]);
    let needed = move |height: u32| rows.div_ceil((height * down) as usize);
    let is_shortest = move |&height: &u32| {
        let shorter = height - GRAIN;
        shorter < LEAST_DENSE_ROWS || needed(shorter) > needed(height)
    };
    let heights = (LEAST_DENSE_ROWS..=MOST_DENSE_ROWS).step_by(GRAIN as usize).filter(is_shortest);
    heights.flat_map(|height| NARROW_WIDTHS.into_iter().chain([WIDTH]).map(move |width| [height, width]))
}
