//! The epilogue's first step: `alpha · row scale · column scale · acc + bias`.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::{Float, thread, warp};

use super::{Epilogue, Fusion};
use crate::gemm::schedule::TileOrigin;
use crate::parts::fragment::{self, WarpTile};
use crate::parts::vectors::load_bits;

/// The scales and biases of 32 columns, one of each in each lane. They stay raw bits until they are used, so that no
/// conversion stalls on their load.
#[derive(Clone, Copy, Default)]
pub struct ScaleAndBias {
    pub scale: u32,
    pub bias: u32,
}

/// The scales of this lane's two rows, and the terms of the columns in each half of a gated product.
pub type Terms = ([f32; 2], [ScaleAndBias; 2]);

/// Shuffles to this lane the `bits` of its two columns in each of up to four fragments.
pub fn spread<T: Float, const N: usize>(bits: u32) -> [[f32; 2]; N] {
    let first = fragment::column(0);
    array::from_fn(|tile| {
        array::from_fn(|i| T::from_word(warp::broadcast(bits, first + (8 * tile + i) as u32), 0))
    })
}

/// `alpha · acc + biases`.
pub fn add_biases<const N: usize>(alpha: f32, acc: WarpTile<N>, biases: [[f32; 2]; N]) -> WarpTile<N> {
    array::from_fn(|tile| array::from_fn(|i| fma(acc[tile][i], alpha, biases[tile][i % 2])))
}

impl Epilogue {
    /// Starts loading the scales of this lane's two rows, in the warp tile from `row`.
    pub(crate) fn row_scales<F: Fusion>(&self, row: usize) -> [f32; 2] {
        if F::IS_CONVOLUTION {
            return [1.0; 2];
        }
        // Rows and columns past the edge are clamped to it, which spares a branch.
        let place = |half| self.scales[0].at((row + fragment::row(half) as usize).min(self.rows - 1));
        [0, 1].map(|half| f32::from_bits(load_bits(place(half), F::APPLIES_SCALES && self.is_affine)))
    }

    /// Starts loading the scales and biases from the output's `column`; those of the `second` half, for a gated
    /// product.
    pub(crate) fn scale_and_bias<F: Fusion>(&self, column: usize, second: bool) -> ScaleAndBias {
        if F::IS_CONVOLUTION && F::IS_SCALED {
            return self.filter_terms::<F>(column as u32);
        }
        let column = (column + fragment::opaque_lane() as usize).min(self.columns - 1);
        let column = column + if second { self.columns } else { 0 };
        let bias = if F::IS_SCALED && self.output.is_f32 {
            load_bits(self.bias.of::<f32>().at(column), self.bias.is_some())
        } else {
            load_bits(self.bias.of::<F::Output>().at(column), self.bias.is_some())
        };
        ScaleAndBias {
            scale: load_bits(self.scales[1].at(column), F::APPLIES_SCALES && self.is_affine),
            bias,
        }
    }

    /// Starts loading the terms of the warp tile at `origin`.
    pub(crate) fn terms<F: Fusion>(&self, origin: TileOrigin) -> Terms {
        let columns = || [false, self.gated].map(|second| self.scale_and_bias::<F>(origin.column, second));
        if self.is_affine { (self.row_scales::<F>(origin.row), columns()) } else { Terms::default() }
    }

    /// Scales a warp tile of up to four fragments, and adds its biases.
    pub(crate) fn affine<F: Fusion, const N: usize>(
        &self,
        mut warp_tile: WarpTile<N>,
        rows: [f32; 2],
        ScaleAndBias { scale, bias }: ScaleAndBias,
    ) -> WarpTile<N> {
        if !F::IS_SCALED {
            return add_biases(self.alpha, warp_tile, spread::<F::Output, N>(bias));
        }
        let spread = |varies: bool, bits: u32| {
            if varies { spread::<f32, N>(bits) } else { [[f32::from_bits(bits); 2]; N] }
        };
        let bias = if self.output.is_f32 { bias } else { F::Output::from_word(bias, 0).to_bits() };
        if !F::APPLIES_SCALES {
            return add_biases(self.alpha, warp_tile, spread(self.bias.is_some(), bias));
        }
        let (scales, biases) = (spread(self.scales[1].stride > 0, scale), spread(self.bias.is_some(), bias));
        if self.has_i32_sums {
            thread::keep_branch();
            warp_tile = warp_tile.map(|acc| acc.map(|bits| bits.to_bits() as i32 as f32));
        }
        let rows = rows.map(|scale| scale * self.alpha);
        let scaled = |tile: usize, i: usize| warp_tile[tile][i] * rows[i / 2];
        array::from_fn(|t| array::from_fn(|i| fma(scaled(t, i), scales[t][i % 2], biases[t][i % 2])))
    }
}
