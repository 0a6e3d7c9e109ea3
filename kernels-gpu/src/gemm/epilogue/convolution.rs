//! The steps that only a convolution's epilogue has.

use ferrokern_simt::math::fma;
use ferrokern_simt::thread;

use super::{Addend, Epilogue, Fusion, ScaleAndBias, combine};
use crate::gemm::schedule::TileOrigin;
use crate::parts::fragment::{self, WarpTile};
use crate::parts::vectors::load_bits;

impl Epilogue {
    pub(in crate::gemm) fn quantizes<F: Fusion>(&self) -> bool {
        F::IS_CONVOLUTION && F::IS_SCALED && self.output_factor > 0.0
    }

    pub(in crate::gemm) fn has_i8_residual<F: Fusion>(&self) -> bool {
        F::IS_CONVOLUTION && F::IS_SCALED && self.addends[0].is_i8
    }

    /// Starts loading the scales and biases from the filter `first`. A short tile of `i8` feels each instruction, so
    /// this counts in 32 bits.
    pub(super) fn filter_terms<F: Fusion>(&self, first: u32) -> ScaleAndBias {
        let filter = (first + fragment::opaque_lane()).min(self.columns as u32 - 1);
        let scale = self.scales[1].at(filter as usize);
        ScaleAndBias {
            scale: load_bits(scale, self.is_affine),
            bias: load_bits(self.bias.of::<F::Output>().at(filter as usize), self.bias.is_some()),
        }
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

    /// The residual under a warp tile.
    pub(in crate::gemm) fn residual<F: Fusion, const N: usize>(
        &self,
        origin: TileOrigin,
        width: u32,
    ) -> WarpTile<N> {
        let matrix = &self.addends[0].matrix;
        match self.has_i8_residual::<F>() {
            true => fragment::load(self.window::<i8>(matrix, origin, width)),
            false => fragment::load(self.window::<F::Output>(matrix, origin, width)),
        }
    }

    /// Applies the activation and the residual, in either order.
    pub(in crate::gemm) fn activate_with_residual<F: Fusion, const N: usize>(
        &self,
        tile: WarpTile<N>,
        residual: impl Fn() -> WarpTile<N>,
    ) -> WarpTile<N> {
        let Addend { scale, is_early, .. } = self.addends[0];
        let add = |tile: WarpTile<N>, is_due: bool| {
            if !(self.has_addends && is_due) {
                return tile;
            }
            thread::keep_branch();
            combine(tile, residual(), |sum, term| fma(term, scale, sum))
        };
        let mut tile = add(tile, is_early);
        // Sums of `i8` are exact, so batch invariance lets any kernel take them. All must then round alike.
        match F::IS_SCALED || N <= 4 {
            true => self.activation.apply(tile.as_flattened_mut()),
            false => self.activation.apply_in_pairs(tile.as_flattened_mut()),
        }
        add(tile, !is_early)
    }
}
