//! `output = activation(a · bᵀ + bias)`, for a batch of matrices whose rows run along the depth.

mod epilogue;
mod fma;
mod naive;
pub mod sm80;
pub mod sm90;

use ferrokern_simt::{Address, bf16, f16, kernels};
pub use fma::SIDE as FMA_SIDE;

use crate::parts::activation::Activation;
use crate::parts::divisor::Divisor;
use crate::parts::schedule::{BandOrder, NAIVE_THREADS, remaining};
use crate::parts::tile::Window;

/// A batch of row-major matrices. Strides are in elements.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Matrix {
    pub address: Address,
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub batch_stride: usize,
    /// Whether every row starts at a multiple of 16 bytes.
    pub aligned: bool,
}

impl Matrix {
    /// The rectangle of `size` rows and columns at `row` and `column`.
    pub(crate) fn window<T>(&self, batch: usize, row: usize, column: usize, size: [u32; 2]) -> Window<T> {
        Window {
            corner: self.address.of().at(batch * self.batch_stride + row * self.row_stride + column),
            row_stride: self.row_stride,
            rows: remaining(row, self.rows, size[0]),
            columns: remaining(column, self.columns, size[1]),
            aligned: self.aligned,
        }
    }
}

/// What to compute.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Problem {
    /// M × K.
    pub a: Matrix,
    /// N × K.
    pub b: Matrix,
    /// M × N.
    pub output: Matrix,
    /// Matrices in the batch.
    pub batches: usize,
    /// One for each column, or null.
    pub bias: Address,
    /// Applied last.
    pub activation: Activation,
}

/// The parameters of the portable kernels.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub problem: Problem,
    pub tiles: BandOrder,
}

/// The parameters of the naive kernel, whose output is `f32` and gets no bias or activation.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct NaiveParams {
    pub problem: Problem,
    pub rows: Divisor<usize>,
    pub columns: Divisor<usize>,
}

kernels! {
    /// TMA and `wgmma`, in tiles of 128 × 256.
    pub static SM90: sm90::Params = gemm_sm90<T in [f16, bf16]> {
        body: sm90::run::<T>, targets: Hopper, threads: sm90::THREADS, blocks_per_sm: 1, cluster: 2,
        shared_bytes: size_of::<sm90::Storage<T>>(),
    }
    /// `cp.async` and `mma`, in tiles of 128 × 128.
    pub static SM80: Params = gemm_sm80<T in [f16, bf16]> {
        body: sm80::run::<T>, targets: Portable, threads: sm80::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<sm80::Storage<T>>(),
    }
    /// Exact `f32`, in tiles of 128 × 128.
    pub static FMA: Params = gemm_fma<T in [f32]> {
        body: fma::run, targets: Portable, threads: fma::THREADS, blocks_per_sm: 2,
        shared_bytes: size_of::<fma::Storage>(),
    }
    /// A thread for each element.
    pub static NAIVE: NaiveParams = gemm_naive<T in [f16, bf16, f32]> {
        body: naive::run::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
