//! `a · bᵀ` and an epilogue, for a batch of matrices.
//!
//! The kernels share one view of the operands: `a` is M × K and `b` is N × K, whichever way they are stored.
//! A batch has two axes, the outer one first. If it needs only one, the inner axis has size 1.
//! A product that is split along K is a batch of shorter ones into scratch memory, which [`SPLIT_K_REDUCE`] adds up.

mod epilogue;
pub mod gemv;
pub mod int4;
pub mod naive;
pub mod portable;
pub mod scaled;
pub mod sm90;
pub mod split_k;

pub use epilogue::{Addend, Epilogue, Matrix};
use ferrokern_simt::{Address, Global, bf16, f16, kernels};
use portable::{Fma, TensorCores};

use crate::parts::divisor::Divisor;
use crate::parts::schedule::{NAIVE_THREADS, Rasterization};

/// How a portable kernel brings an operand into shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Access {
    /// In aligned vectors that run along K.
    KMajor,
    /// In aligned vectors of 16-bit elements that run across it.
    MnMajor,
    /// Element by element.
    Gathered,
}

/// A batch of operands, each of `rows` by K. Strides are in elements.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Operand {
    pub address: Address,
    pub rows: usize,
    pub row_stride: usize,
    pub k_stride: usize,
    pub batch_strides: [usize; 2],
    pub access: Access,
}

impl Operand {
    fn at<T>(&self, batch: [usize; 2], row: usize, k: usize) -> Global<T> {
        let matrix = batch_offset(batch, self.batch_strides);
        self.address.of().at(matrix + row * self.row_stride + k * self.k_stride)
    }
}

fn batch_offset(batch: [usize; 2], strides: [usize; 2]) -> usize {
    batch[0] * strides[0] + batch[1] * strides[1]
}

/// What to compute.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Problem {
    /// M × K.
    pub a: Operand,
    /// N × K; 2N × K if the epilogue is gated.
    pub b: Operand,
    /// K.
    pub k: usize,
    /// The sizes of the batch's axes.
    pub batches: [usize; 2],
    /// What becomes of the sums.
    pub epilogue: Epilogue,
}

impl Problem {
    /// Matrices in the batch.
    pub fn matrices(&self) -> usize {
        self.batches[0] * self.batches[1]
    }
}

/// The tiles of a launch, counted in `U`s.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Schedule<U> {
    /// Its matrices are the output's: one for each split of each product. Splits lengthen the batch's outer axis.
    pub tiles: Rasterization<U>,
    splits: Divisor<U>,
    /// Steps of a kernel's main loop in all of K.
    steps: U,
    /// Steps in each split but the last.
    split_steps: U,
}

/// What a [`Schedule`] is made from.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Counts {
    pub batches: usize,
    /// Parts that K is split into, each of at least one step.
    pub splits: usize,
    /// Rows and columns of tiles in a matrix.
    pub grid: [usize; 2],
    pub group_rows: usize,
    pub steps: usize,
}

macro_rules! schedules {
    ($($unsigned:ty),+) => {$(
        impl Schedule<$unsigned> {
            /// The number of tiles in all must leave the type's top bit clear.
            pub fn new(Counts { batches, splits, grid: [rows, columns], group_rows, steps }: Counts) -> Self {
                let [batches, splits, rows, columns, group_rows, steps] =
                    [batches, splits, rows, columns, group_rows, steps].map(|count| count as $unsigned);
                let tiles = Rasterization::<$unsigned>::new(batches * splits, rows, columns, group_rows);
                Self { tiles, splits: Divisor::<$unsigned>::new(splits), steps, split_steps: steps.div_ceil(splits) }
            }

            /// For the output's `index` along the outer axis: that of the operands, the first step, and the number of steps.
            fn split(&self, index: $unsigned) -> ($unsigned, $unsigned, $unsigned) {
                let (batch, split) = self.splits.div_rem(index);
                let first = split * self.split_steps;
                (batch, first, self.split_steps.min(self.steps - first))
            }
        }
    )+};
}
schedules!(u32, usize);

kernels! {
    /// TMA and `wgmma`, in tiles of 128 rows. For `f32` the products are in TF32.
    pub static SM90_128: sm90::Params = gemm_sm90_m128<T in [f16, bf16, f32]> {
        body: sm90::run::<T, 2, 32>, targets: Hopper, threads: sm90::threads(2), blocks_per_sm: 1, cluster: 2,
        shared_bytes: ferrokern_simt::Variant::HOPPER_SHARED_BYTES,
    }
    /// TMA and `wgmma`, in tiles of 64 rows. It leaves room on its SM for the next kernel to start.
    pub static SM90_64: sm90::Params = gemm_sm90_m64<T in [f16, bf16, f32]> {
        body: sm90::run::<T, 1, 16>, targets: Hopper, threads: sm90::threads(1), blocks_per_sm: 2, cluster: 2,
        shared_bytes: ferrokern_simt::Variant::HOPPER_SHARED_BYTES,
    }
    /// `cp.async` and `mma`, in tiles of 128 rows. For `f32` the products are in TF32.
    pub static SM80_128: portable::Params = gemm_sm80_m128<T in [f16, bf16, f32]> {
        body: portable::run::<TensorCores<T>, 4, 4, 3>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 3 * TensorCores::<T>::stage_bytes(128),
    }
    /// [`SM80_128`] in tiles of 64 rows.
    pub static SM80_64: portable::Params = gemm_sm80_m64<T in [f16, bf16, f32]> {
        body: portable::run::<TensorCores<T>, 2, 4, 3>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 3 * TensorCores::<T>::stage_bytes(64),
    }
    /// [`SM80_128`] in tiles of 16 rows. It cannot take `a` across K.
    pub static SM80_16: portable::Params = gemm_sm80_m16<T in [f16, bf16, f32]> {
        body: portable::run::<TensorCores<T>, 1, 2, 4>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 3, shared_bytes: 4 * TensorCores::<T>::stage_bytes(16),
    }
    /// Exact `f32`, in tiles of 128 rows.
    pub static FMA_128: portable::Params = gemm_fma_m128<T in [f32]> {
        body: portable::run::<Fma, 4, 4, 2>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 2 * Fma::stage_bytes(128),
    }
    /// Exact `f32`, in tiles of 64 rows.
    pub static FMA_64: portable::Params = gemm_fma_m64<T in [f32]> {
        body: portable::run::<Fma, 2, 4, 2>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 2 * Fma::stage_bytes(64),
    }
    /// Exact `f32`, in tiles of 16 rows.
    pub static FMA_16: portable::Params = gemm_fma_m16<T in [f32]> {
        body: portable::run::<Fma, 1, 2, 3>, targets: Portable, threads: portable::THREADS,
        blocks_per_sm: 2, shared_bytes: 3 * Fma::stage_bytes(16),
    }
    /// One row, by FMA.
    pub static GEMV: gemv::Params = gemv<T in [f16, bf16, f32]> {
        body: gemv::run::<T>, targets: Both, threads: gemv::THREADS, blocks_per_sm: 4,
        shared_bytes: gemv::SHARED_BYTES,
    }
    /// Adds up the splits of a product, in order, and applies the epilogue.
    pub static SPLIT_K_REDUCE: split_k::Params = gemm_split_k_reduce<T in [f16, bf16, f32]> {
        body: split_k::run::<T>, targets: Both, threads: split_k::THREADS, blocks_per_sm: 5, shared_bytes: 0,
    }
    /// Stores the sums as `f32`, with a thread for each.
    pub static NAIVE_PRODUCT: naive::Params = gemm_naive_product<T in [f16, bf16, f32]> {
        body: naive::product::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Applies the epilogue to stored sums, with a thread for each element of the output.
    pub static NAIVE_EPILOGUE: naive::Params = gemm_naive_epilogue<T in [f16, bf16, f32]> {
        body: naive::epilogue::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
