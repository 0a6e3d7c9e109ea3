//! The epilogue: from the accumulator to the output. It works on warp tiles, as [`fragment`] describes them.

mod affine;
mod convolution;
mod fusion;

use core::array;

pub(super) use affine::{ScaleAndBias, Terms, add_biases, spread};
use ferrokern_simt::math::fma;
use ferrokern_simt::{Address, thread};
pub use fusion::{Convolving, Function, FunctionParams, Fusion, Grouped, Prescaled, Scaled};

use super::schedule::TileOrigin;
use crate::parts::activation::{Activation, clamped_gate, clamped_value};
use crate::parts::fragment::{self, WarpTile};
use crate::parts::rows::Scales;
use crate::parts::schedule::remaining;
use crate::parts::tile::Window;

/// A batch of row-major matrices of the output's shape. Strides are in elements.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Matrix {
    /// Null for one that was left out.
    pub address: Address,
    pub row_stride: usize,
    pub batch_strides: [usize; 2],
    /// Whether every row starts at a multiple of two elements.
    pub paired: bool,
    /// Whether it holds `f32`, whatever the operands' type.
    pub is_f32: bool,
    /// Whether it is there and every row is whole, aligned vectors. It is set only for the kernels that ask.
    pub vectorized: bool,
}

pub(super) fn batch_offset(batch: [usize; 2], strides: [usize; 2]) -> usize {
    batch[0] * strides[0] + batch[1] * strides[1]
}

/// A matrix that the epilogue adds, times `scale`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Addend {
    pub matrix: Matrix,
    pub scale: f32,
    /// In a convolution: whether it is added before the activation, and whether it holds `i8`.
    pub is_early: bool,
    pub is_i8: bool,
}

/// `output = activation(alpha · row scale · column scale · acc + bias) + addends`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Epilogue {
    pub output: Matrix,
    /// Of the output.
    pub rows: usize,
    pub columns: usize,
    /// One for each column of the accumulator, or null.
    pub bias: Address,
    pub alpha: f32,
    pub activation: Activation,
    /// If so, the accumulator has twice the output's columns: the first half, activated, multiplies the second.
    pub gated: bool,
    /// Whether there is a scale, a bias or an alpha. Without any, the sums of a split are stored bit for bit.
    pub is_affine: bool,
    pub has_i32_sums: bool,
    /// It spares a short kernel the cache miss of reading `addends`.
    pub has_addends: bool,
    /// If it is above 0, a grouped product's gate is gpt-oss's, clamped to this, and there is no activation.
    pub gate_limit: f32,
    /// The second is there only if the first is. One may be the output itself.
    pub addends: [Addend; 2],
    /// Of the rows and of the accumulator's columns, for 8-bit operands.
    pub scales: [Scales; 2],
    pub function_params: FunctionParams,
    /// What the function is told the first row is, since a launch may have only part of a call's rows.
    pub first_row: usize,
    /// If it is above 0, a convolution's results are multiplied by this, and stored as `i8`.
    pub output_factor: f32,
    /// Whether Hopper's kernels may fold that into the scales and biases, which changes the rounding.
    pub folds_factor: bool,
}

impl Epilogue {
    /// The epilogue that stores the accumulator unchanged.
    pub fn plain(output: Matrix, rows: usize, columns: usize) -> Self {
        Self { output, rows, columns, alpha: 1.0, ..Self::default() }
    }

    /// The part of `matrix` that lies under a warp tile of `columns`.
    pub(super) fn window<T>(&self, matrix: &Matrix, origin: TileOrigin, columns: u32) -> Window<T> {
        let TileOrigin { batch, row, column } = origin;
        let start = batch_offset(batch, matrix.batch_strides);
        Window {
            origin: matrix.address.of().at(start + row * matrix.row_stride + column),
            row_stride: matrix.row_stride,
            rows: remaining(row, self.rows, 16),
            columns: remaining(column, self.columns, columns),
            aligned: matrix.paired,
        }
    }

    /// Prefetches into L2 the first addend under a warp tile of up to 256 `columns`. The whole warp calls this.
    pub(super) fn prefetch_addends<T>(&self, origin: TileOrigin, columns: u32) {
        let matrix = &self.addends[0].matrix;
        let window = self.window::<T>(matrix, origin, columns);
        if self.has_addends && window.rows > 0 && window.columns > 0 {
            let (lane, wide) = (fragment::opaque_lane(), self.window::<f32>(matrix, origin, columns).origin);
            for pass in 0..4 {
                // Lanes past the edge are clamped to it. With a branch, ptxas uses no uniform registers in the main
                // loop.
                let (row, column) =
                    ((lane % 16).min(window.rows - 1), (64 * pass + lane / 16 * 32).min(window.columns - 1));
                let offset = row as usize * matrix.row_stride + column as usize;
                if matrix.is_f32 { wide.at(offset).cast() } else { window.origin.at(offset) }.prefetch();
            }
        }
    }

    /// Applies the whole epilogue to a warp tile of up to 32 columns, and stores it straight from the registers.
    /// `acc(false)` gives the tile, and in a gated product `acc(true)` the matching one of the values.
    pub(super) fn finish<F: Fusion, const N: usize>(
        &self,
        acc: impl Fn(bool) -> WarpTile<N>,
        (rows, columns): affine::Terms,
        origin: TileOrigin,
    ) {
        let width = 8 * N as u32;
        let scaled = |second: bool| {
            let (tile, columns) = (acc(second), columns[usize::from(second)]);
            if self.is_affine { self.affine::<F, _>(tile, rows, columns) } else { tile }
        };
        let warp_tile = self.after_affine::<F, N>(scaled, origin, width);
        if self.quantizes::<F>() {
            self.store_quantized(&warp_tile, origin, width);
        } else if size_of::<F::Output>() == 4 || self.output.is_f32 {
            fragment::store(&warp_tile, self.window::<f32>(&self.output, origin, width));
        } else {
            fragment::store(&warp_tile, self.window::<F::Output>(&self.output, origin, width));
        }
    }

    /// Applies the activation, the gate and the addends to the first `width` columns of what `scaled` gives.
    pub(super) fn after_affine<F: Fusion, const N: usize>(
        &self,
        scaled: impl Fn(bool) -> WarpTile<N>,
        origin: TileOrigin,
        width: u32,
    ) -> WarpTile<N> {
        if F::IS_CONVOLUTION {
            return self
                .activate_with_residual::<F, N>(scaled(false), || self.residual::<F, N>(origin, width));
        }
        let mut warp_tile = self.activate::<F, N>(self.activation, scaled(false), origin);
        if self.gated {
            thread::keep_branch();
            warp_tile = self.gate::<F, N>(warp_tile, scaled(true));
        }
        for i in 0..2 {
            let Addend { matrix, scale, .. } = self.addends[i];
            if !self.has_addends || !matrix.address.is_some() {
                break;
            }
            let terms = if size_of::<F::Output>() == 4 || matrix.is_f32 {
                fragment::load(self.window::<f32>(&matrix, origin, width))
            } else {
                fragment::load(self.window::<F::Output>(&matrix, origin, width))
            };
            warp_tile = combine(warp_tile, terms, |sum, term| fma(term, scale, sum));
        }
        warp_tile
    }

    /// Multiplies activated `gates` by their `values`.
    pub(super) fn gate<F: Fusion, const N: usize>(
        &self,
        gates: WarpTile<N>,
        values: WarpTile<N>,
    ) -> WarpTile<N> {
        let limit = self.gate_limit;
        if F::IS_GROUPED && limit > 0.0 {
            thread::keep_branch();
            combine(gates, values, |gate, value| clamped_gate(gate, limit) * clamped_value(value, limit))
        } else {
            combine(gates, values, |gate, value| gate * value)
        }
    }

    /// Applies `activation`, or the kernel's own function.
    pub(super) fn activate<F: Fusion, const N: usize>(
        &self,
        activation: Activation,
        mut warp_tile: WarpTile<N>,
        origin: TileOrigin,
    ) -> WarpTile<N> {
        let values = warp_tile.as_flattened_mut();
        match F::FUNCTION {
            // Hopper's wide tiles are limited by the special function unit. The 16-bit grouped kernels hold different
            // pairs, and must round alike.
            None if N > 4 && (F::IS_SCALED || !F::IS_GROUPED) => activation.apply_in_pairs(values),
            None => activation.apply(values),
            Some(function) => {
                let first = origin.moved(fragment::row(0), fragment::column(0));
                for i in 0..4 * N {
                    // The function may load by row and column, so these stay inside the output.
                    let row = self.first_row + (first.row + i / 2 % 2 * 8).min(self.rows - 1);
                    let column = (first.column + i / 4 * 8 + i % 2).min(self.columns - 1);
                    values[i] = function(&self.function_params, values[i], row, column);
                }
            }
        }
        warp_tile
    }
}

pub fn combine<const N: usize>(a: WarpTile<N>, b: WarpTile<N>, f: impl Fn(f32, f32) -> f32) -> WarpTile<N> {
    array::from_fn(|tile| array::from_fn(|i| f(a[tile][i], b[tile][i])))
}
