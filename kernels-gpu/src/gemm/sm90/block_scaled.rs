//! The promotion of block-scaled FP8, which multiplies each atom's sum by its scales.

use core::array;

use ferrokern_simt::math::accumulate;
use ferrokern_simt::warp;

use super::params::Params;
use super::promoting::Promotion;
use super::store::PART_COLUMNS;
use crate::gemm::block_scales::{BlockScaling, WarpScales, b_row};
use crate::gemm::schedule::Work;

/// Fragments in a group of columns. Every tile starts at a multiple of this, so a group lies in one block.
const GROUP_TILES: usize = 4;

/// A warp's scales in one tile.
pub struct BlockScaled(WarpScales<1>);

impl Promotion for BlockScaled {
    /// The product of the scales, for each of this lane's rows.
    type Factor = [f32; 2];

    fn new<const WIDTH: usize>(params: &Params, work: Work) -> Self {
        let (epilogue, gated) = (&params.epilogue, u32::from(params.epilogue.gated));
        let row = work.origin.row as u32 + 16 * warp::index();
        let start = (row as usize, work.first_step * params.atoms);
        // A wider tile has no registers to look ahead, but its `wgmma`s last about as long as a load.
        let scales = WarpScales::new((scaling(params), epilogue), start, WIDTH <= 16, |group| {
            let column = 8 * GROUP_TILES as u32 * group;
            let part = column / PART_COLUMNS;
            let column = (part >> gated) * PART_COLUMNS + column % PART_COLUMNS;
            b_row(epilogue, work.origin.column + column as usize, part & gated == 1)
        });
        Self(scales)
    }

    fn factors<const WIDTH: usize, const N: usize>(
        &mut self,
        params: &Params,
        first: usize,
    ) -> [[f32; 2]; N] {
        let rows = [self.0.of_row(0, 0), self.0.of_row(0, 1)];
        // Pieces of whole parts start at multiples of a part, so two groups share each shuffle and product.
        let shared = if N.is_multiple_of(2 * GROUP_TILES) { 2 * GROUP_TILES } else { GROUP_TILES };
        let mut factor = [0.0; 2];
        let factors = array::from_fn(|tile| {
            if tile.is_multiple_of(shared) {
                let scale = self.0.of_group(((first + tile) / GROUP_TILES) as u32);
                factor = rows.map(|row| row * scale);
            }
            factor
        });
        if first + N == WIDTH {
            self.0.advance((scaling(params), &params.epilogue));
        }
        factors
    }

    fn add(total: f32, sum: f32, factor: [f32; 2], row: usize) -> f32 {
        accumulate(total, sum, factor[row])
    }
}

pub fn scaling(params: &Params) -> &BlockScaling {
    // SAFETY: the host puts them there for this kernel.
    unsafe { params.epilogue.function_params.get() }
}
