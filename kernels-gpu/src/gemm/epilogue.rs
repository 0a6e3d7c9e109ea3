//! What happens to sums on their way to the output. It works on strips, as [`fragment`] describes them.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::mma::Sums;
use ferrokern_simt::{Address, Float, thread, warp};

use super::batch_offset;
use crate::parts::activation::Activation;
use crate::parts::schedule::remaining;
use crate::parts::tile::Window;
use crate::parts::{fragment, packets};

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

/// A multiple of a matrix.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Addend {
    pub matrix: Matrix,
    pub scale: f32,
}

/// `output = activation(alpha · sums + bias) + addends`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Epilogue {
    pub output: Matrix,
    /// Of the output.
    pub rows: usize,
    pub columns: usize,
    /// One for each column of the sums, or null.
    pub bias: Address,
    /// The second is there only if the first is. One may be the output itself.
    pub addends: [Addend; 2],
    pub alpha: f32,
    pub activation: Activation,
    /// If so, the sums have twice the output's columns: the first half, activated, multiplies the second.
    pub gated: bool,
}

/// Where a strip starts in the output.
#[derive(Clone, Copy)]
pub(super) struct Corner {
    pub batch: [usize; 2],
    pub row: usize,
    pub column: usize,
}

impl Corner {
    pub fn moved(self, rows: u32, columns: u32) -> Self {
        Self { row: self.row + rows as usize, column: self.column + columns as usize, ..self }
    }
}

/// The biases of 32 columns, one in each lane. They stay raw bits, so that nothing waits for their load.
#[derive(Clone, Copy)]
pub(super) struct Biases(pub u32);

impl Biases {
    pub const ZERO: Self = Self(0);

    /// Keeps a choice among several from becoming an index into the stack.
    pub fn opaque(self) -> Self {
        Self(thread::opaque(self.0))
    }

    /// Those of this lane's two columns in each of up to four tiles.
    pub fn spread<T: Float, const TILES: usize>(self) -> [[f32; 2]; TILES] {
        let first = fragment::column(0);
        array::from_fn(|tile| {
            array::from_fn(|i| T::from_word(warp::broadcast(self.0, first + (8 * tile + i) as u32), 0))
        })
    }
}

impl Epilogue {
    /// Stores the sums as they are.
    pub fn plain(output: Matrix, rows: usize, columns: usize) -> Self {
        let (bias, addends, activation) = (Address::NULL, Default::default(), Activation::Identity);
        Self { output, rows, columns, bias, addends, alpha: 1.0, activation, gated: false }
    }

    /// Whether there is a scale or a bias.
    pub(super) fn is_affine(&self) -> bool {
        self.bias.is_some() || self.alpha != 1.0
    }

    /// Whether anything follows the scale and the bias.
    pub(super) fn has_tail(&self) -> bool {
        self.activation != Activation::Identity || self.gated || self.addends[0].matrix.address.is_some()
    }

    /// The part of `matrix` that lies under a strip of `columns`.
    pub(super) fn window<T>(&self, matrix: &Matrix, corner: Corner, columns: u32) -> Window<T> {
        let Corner { batch, row, column } = corner;
        let start = batch_offset(batch, matrix.batch_strides);
        Window {
            corner: matrix.address.of().at(start + row * matrix.row_stride + column),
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
        Biases(packets::load_bits(place, self.bias.is_some() && column < self.columns))
    }

    /// Adds the addends to the first `columns` of a strip.
    pub(super) fn add<T: Float, const TILES: usize>(
        &self,
        strip: &mut [Sums; TILES],
        corner: Corner,
        columns: u32,
    ) {
        for i in 0..2 {
            let Addend { matrix, scale } = self.addends[i];
            if !matrix.address.is_some() {
                break;
            }
            let terms = if size_of::<T>() == 4 || matrix.is_f32 {
                fragment::load(self.window::<f32>(&matrix, corner, columns))
            } else {
                fragment::load(self.window::<T>(&matrix, corner, columns))
            };
            combine(strip, terms, |sum, term| fma(term, scale, sum));
        }
    }

    /// Has a warp ask L2 for what [`add`](Self::add) will read under a strip of up to 256 `columns`.
    pub(super) fn prefetch_addends<T>(&self, corner: Corner, columns: u32) {
        let matrix = &self.addends[0].matrix;
        let window = self.window::<T>(matrix, corner, columns);
        if matrix.address.is_some() && window.rows > 0 && window.columns > 0 {
            let (lane, wide) = (fragment::late_lane(), self.window::<f32>(matrix, corner, columns).corner);
            for pass in 0..4 {
                // Lanes past the edge repeat it. A branch would cost the main loop its uniform registers.
                let (row, column) =
                    ((lane % 16).min(window.rows - 1), (64 * pass + lane / 16 * 32).min(window.columns - 1));
                let offset = row as usize * matrix.row_stride + column as usize;
                if matrix.is_f32 { wide.at(offset).cast() } else { window.corner.at(offset) }.prefetch();
            }
        }
    }

    /// Rounds the first `columns` of a strip straight into the output.
    pub(super) fn store<T: Float>(&self, strip: &[Sums], corner: Corner, columns: u32) {
        if size_of::<T>() == 4 || self.output.is_f32 {
            fragment::store(strip, self.window::<f32>(&self.output, corner, columns));
        } else {
            fragment::store(strip, self.window::<T>(&self.output, corner, columns));
        }
    }

    /// Everything, for a strip of up to 32 columns and the `second` half of its sums.
    pub(super) fn finish<T: Float, const TILES: usize>(
        &self,
        mut strip: [Sums; TILES],
        second: impl FnOnce() -> [Sums; TILES],
        biases: [Biases; 2],
        corner: Corner,
    ) {
        let scaled = |strip: [Sums; TILES], biases: Biases| {
            if self.is_affine() { affine(self.alpha, strip, biases.spread::<T, TILES>()) } else { strip }
        };
        strip = scaled(strip, biases[0]);
        self.activation.apply(strip.as_flattened_mut());
        if self.gated {
            thread::keep_branch();
            combine(&mut strip, scaled(second(), biases[1]), |gate, value| gate * value);
        }
        self.add::<T, TILES>(&mut strip, corner, 8 * TILES as u32);
        self.store::<T>(&strip, corner, 8 * TILES as u32);
    }
}

/// `alpha · strip + biases`.
pub(super) fn affine<const TILES: usize>(
    alpha: f32,
    strip: [Sums; TILES],
    biases: [[f32; 2]; TILES],
) -> [Sums; TILES] {
    array::from_fn(|tile| array::from_fn(|i| fma(strip[tile][i], alpha, biases[tile][i % 2])))
}

pub(super) fn combine<const TILES: usize>(
    strip: &mut [Sums; TILES],
    other: [Sums; TILES],
    with: impl Fn(f32, f32) -> f32,
) {
    for tile in 0..TILES {
        for i in 0..4 {
            strip[tile][i] = with(strip[tile][i], other[tile][i]);
        }
    }
}
