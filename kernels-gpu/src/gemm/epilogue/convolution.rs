//! The steps that only a convolution's epilogue has.

use ferrokern_simt::math::fma;

use super::{Addend, Epilogue, Fusion, combine};
use crate::gemm::schedule::TileOrigin;
use crate::parts::fragment::{self, WarpTile};

impl Epilogue {
    pub(in crate::gemm) fn quantizes<F: Fusion>(&self) -> bool {
        F::IS_CONVOLUTION && F::IS_SCALED && self.output_factor > 0.0
    }

    pub(in crate::gemm) fn has_i8_residual<F: Fusion>(&self) -> bool {
        F::IS_CONVOLUTION && F::IS_SCALED && self.addends[0].is_i8
    }

    pub(in crate::gemm) fn store_quantized<const N: usize>(
        &self,
        tile: &WarpTile<N>,
        origin: TileOrigin,
        width: u32,
    ) {
        let scaled = tile.map(|acc| acc.map(|value| value * self.output_factor));
        fragment::store(&scaled, self.window::<i8>(&self.output, origin, width));
    }

    /// Applies the activation and the residual, in either order.
    pub(super) fn activate_with_residual<F: Fusion, const N: usize>(
        &self,
        tile: WarpTile<N>,
        origin: TileOrigin,
        width: u32,
    ) -> WarpTile<N> {
        let Addend { matrix, scale, is_early, .. } = self.addends[0];
        let add = |tile: WarpTile<N>, is_due: bool| {
            if !(self.has_addends && is_due) {
                return tile;
            }
            let terms = if self.has_i8_residual::<F>() {
                fragment::load(self.window::<i8>(&matrix, origin, width))
            } else {
                fragment::load(self.window::<F::Output>(&matrix, origin, width))
            };
            combine(tile, terms, |sum, term| fma(term, scale, sum))
        };
        add(self.activate::<F, N>(self.activation, add(tile, is_early), origin), !is_early)
    }
}
