//! The epilogue: from the accumulator to the output. It works on warp tiles, as [`fragment`] describes them.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::{Address, Float, thread, warp};

use crate::parts::activation::Activation;
use crate::parts::schedule::remaining;
use crate::parts::tile::Window;
use crate::parts::{fragment, vectors};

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
}

/// `output = activation(alpha · acc + bias) + addends`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Epilogue {
    pub output: Matrix,
    /// Of the output.
    pub rows: usize,
    pub columns: usize,
    /// One for each column of the accumulator, or null.
    pub bias: Address,
    /// The second is there only if the first is. One may be the output itself.
    pub addends: [Addend; 2],
    pub alpha: f32,
    pub activation: Activation,
    /// If so, the accumulator has twice the output's columns: the first half, activated, multiplies the second.
    pub gated: bool,
}

/// Where a tile starts in the output.
#[derive(Clone, Copy)]
pub(super) struct TileOrigin {
    pub batch: [usize; 2],
    pub row: usize,
    pub column: usize,
}

impl TileOrigin {
    pub fn moved(self, rows: u32, columns: u32) -> Self {
        Self { row: self.row + rows as usize, column: self.column + columns as usize, ..self }
    }
}

/// The biases of 32 columns, one in each lane. They stay raw bits until they are used, so that no conversion stalls
/// on their load.
#[derive(Clone, Copy)]
pub(super) struct Biases(pub u32);

impl Biases {
    pub const ZERO: Self = Self(0);

    /// Hides the value from the optimiser, which would turn a run-time choice of biases into an array on the stack.
    pub fn opaque(self) -> Self {
        Self(thread::opaque(self.0))
    }

    /// Shuffles to this lane the biases of its two columns in each of up to four fragments.
    pub fn spread<T: Float, const TILES: usize>(self) -> [[f32; 2]; TILES] {
        let first = fragment::column(0);
        array::from_fn(|tile| {
            array::from_fn(|i| T::from_word(warp::broadcast(self.0, first + (8 * tile + i) as u32), 0))
        })
    }
}

impl Epilogue {
    /// The epilogue that stores the accumulator unchanged.
    pub fn plain(output: Matrix, rows: usize, columns: usize) -> Self {
        let (bias, addends, activation) = (Address::NULL, Default::default(), Activation::Identity);
        Self { output, rows, columns, bias, addends, alpha: 1.0, activation, gated: false }
    }

    /// Whether there is a scale or a bias.
    pub(super) fn is_affine(&self) -> bool {
        self.bias.is_some() || self.alpha != 1.0
    }

    /// Whether an activation, a gate or an addend follows the scale and the bias.
    pub(super) fn has_tail(&self) -> bool {
        self.activation != Activation::Identity || self.gated || self.addends[0].matrix.address.is_some()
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

    /// Starts loading the biases from the output's `column`; those of the `second` half, for a gated product.
    pub(super) fn biases<T: Float>(&self, column: usize, second: bool) -> Biases {
        let column = column + warp::lane() as usize;
        let place = self.bias.of::<T>().at(column + if second { self.columns } else { 0 });
        Biases(vectors::load_bits(place, self.bias.is_some() && column < self.columns))
    }

    /// Adds the addends to the first `columns` of a warp tile.
    pub(super) fn add<T: Float, const TILES: usize>(
        &self,
        warp_tile: &mut [AccFragment; TILES],
        origin: TileOrigin,
        columns: u32,
    ) {
        for i in 0..2 {
            let Addend { matrix, scale } = self.addends[i];
            if !matrix.address.is_some() {
                break;
            }
            let terms = if size_of::<T>() == 4 || matrix.is_f32 {
                fragment::load(self.window::<f32>(&matrix, origin, columns))
            } else {
                fragment::load(self.window::<T>(&matrix, origin, columns))
            };
            combine(warp_tile, terms, |sum, term| fma(term, scale, sum));
        }
    }

    /// Prefetches into L2 the first addend under a warp tile of up to 256 `columns`. The whole warp calls this.
    pub(super) fn prefetch_addends<T>(&self, origin: TileOrigin, columns: u32) {
        let matrix = &self.addends[0].matrix;
        let window = self.window::<T>(matrix, origin, columns);
        if matrix.address.is_some() && window.rows > 0 && window.columns > 0 {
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

    /// Rounds the first `columns` of a warp tile straight into the output.
    pub(super) fn store<T: Float>(&self, warp_tile: &[AccFragment], origin: TileOrigin, columns: u32) {
        if size_of::<T>() == 4 || self.output.is_f32 {
            fragment::store(warp_tile, self.window::<f32>(&self.output, origin, columns));
        } else {
            fragment::store(warp_tile, self.window::<T>(&self.output, origin, columns));
        }
    }

    /// Applies the whole epilogue to a warp tile of up to 32 columns, and stores it. In a gated product, `second`
    /// gives the matching tile of the values.
    pub(super) fn finish<T: Float, const TILES: usize>(
        &self,
        mut warp_tile: [AccFragment; TILES],
        second: impl FnOnce() -> [AccFragment; TILES],
        biases: [Biases; 2],
        origin: TileOrigin,
    ) {
        let scaled = |warp_tile: [AccFragment; TILES], biases: Biases| {
            if self.is_affine() {
                affine(self.alpha, warp_tile, biases.spread::<T, TILES>())
            } else {
                warp_tile
            }
        };
        warp_tile = scaled(warp_tile, biases[0]);
        self.activation.apply(warp_tile.as_flattened_mut());
        if self.gated {
            thread::keep_branch();
            combine(&mut warp_tile, scaled(second(), biases[1]), |gate, value| gate * value);
        }
        self.add::<T, TILES>(&mut warp_tile, origin, 8 * TILES as u32);
        self.store::<T>(&warp_tile, origin, 8 * TILES as u32);
    }
}

/// `alpha · warp_tile + biases`.
pub(super) fn affine<const TILES: usize>(
    alpha: f32,
    warp_tile: [AccFragment; TILES],
    biases: [[f32; 2]; TILES],
) -> [AccFragment; TILES] {
    array::from_fn(|tile| array::from_fn(|i| fma(warp_tile[tile][i], alpha, biases[tile][i % 2])))
}

pub(super) fn combine<const TILES: usize>(
    warp_tile: &mut [AccFragment; TILES],
    other: [AccFragment; TILES],
    with: impl Fn(f32, f32) -> f32,
) {
    for tile in 0..TILES {
        for i in 0..4 {
            warp_tile[tile][i] = with(warp_tile[tile][i], other[tile][i]);
        }
    }
}
