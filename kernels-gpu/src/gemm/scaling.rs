//! Dequantizes the accumulator of an 8-bit product, ahead of the epilogue.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::{Address, Float, thread};

use super::epilogue::{Biases, Epilogue};
use crate::parts::rows::Scales;
use crate::parts::{fragment, vectors};

/// The operands' type, and how their products are accumulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Format {
    /// Exactly, in `i32`.
    I8,
    /// In `f32`. Hopper accumulates each 128 elements of K in 14 bits, and then promotes that sum.
    E4m3,
    /// Hopper accumulates all of K in 14 bits.
    E4m3FastAccumulation,
}

/// `alpha · row scale · column scale · acc + bias`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Scaling {
    pub rows: Scales,
    pub columns: Scales,
    /// Of the output's type, or null.
    pub bias: Address,
    pub has_f32_bias: bool,
    /// Whether the kernel computes splits. It then stores them unscaled, and the reduction scales their total.
    pub is_deferred: bool,
    pub alpha: f32,
    pub format: Format,
}

/// The parameters of a 16-bit kernel, for 8-bit operands. `scaling` applies alpha and the bias, so the epilogue in
/// `plain` has neither.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Scaled<P> {
    /// It comes first, since a tensor map's address is computed from its offset in `P`.
    pub plain: P,
    pub scaling: Scaling,
}

/// The scales and biases of 32 columns, one of each in each lane.
#[derive(Clone, Copy)]
pub(super) struct ScaleAndBias {
    scale: u32,
    bias: u32,
}

impl Scaling {
    /// The scaling for the kernel that computes the splits. It reads no scale or bias for each column, since a
    /// split's columns are padded to an even number.
    pub fn deferred(self) -> Self {
        Self { columns: Scales { stride: 0, ..self.columns }, bias: Address::NULL, is_deferred: true, ..self }
    }

    pub(super) fn varies_by_column(&self) -> bool {
        self.columns.stride > 0 || self.bias.is_some()
    }

    /// Starts loading the scales of this lane's two rows, in the warp tile from `row`.
    pub(super) fn row_scales(&self, epilogue: &Epilogue, row: usize) -> [f32; 2] {
        // Rows past the edge are clamped to it, which spares a branch.
        [0, 1].map(|half| self.rows.at((row + fragment::row(half) as usize).min(epilogue.rows - 1)).load())
    }

    /// Starts loading the scales and biases from the output's `column`; those of the `second` half, for a gated
    /// product.
    pub(super) fn scale_and_bias<T: Float>(
        &self,
        epilogue: &Epilogue,
        column: usize,
        second: bool,
    ) -> ScaleAndBias {
        let column = (column + fragment::opaque_lane() as usize).min(epilogue.columns - 1);
        let column = column + if second { epilogue.columns } else { 0 };
        let bias = if self.has_f32_bias {
            vectors::load_bits(self.bias.of::<f32>().at(column), self.bias.is_some())
        } else {
            vectors::load_bits(self.bias.of::<T>().at(column), self.bias.is_some())
        };
        ScaleAndBias { scale: self.columns.at(column).cast().load(), bias }
    }

    /// Scales a warp tile of up to four fragments, and adds its biases.
    pub(super) fn apply<T: Float, const TILES: usize>(
        &self,
        warp_tile: &mut [AccFragment; TILES],
        rows: [f32; 2],
        ScaleAndBias { scale, bias }: ScaleAndBias,
    ) {
        let spread = |varies: bool, bits: u32| {
            if varies { Biases(bits).spread::<f32, TILES>() } else { [[f32::from_bits(bits); 2]; TILES] }
        };
        let bias = if self.has_f32_bias { bias } else { T::from_word(bias, 0).to_bits() };
        let (scales, biases) = (spread(self.columns.stride > 0, scale), spread(self.bias.is_some(), bias));
        if self.format == Format::I8 {
            thread::keep_branch();
            *warp_tile = warp_tile.map(|acc| acc.map(|bits| bits.to_bits() as i32 as f32));
        }
        let rows = rows.map(|scale| scale * self.alpha);
        *warp_tile = array::from_fn(|tile| {
            array::from_fn(|i| {
                fma(warp_tile[tile][i] * rows[i / 2], scales[tile][i % 2], biases[tile][i % 2])
            })
        });
    }
}
