//! Copies rows: bit for bit, or from one floating-point type to another.

use ferrokern_simt::{Float, Scalar, Vector, bf16, f16, kernels};

use crate::parts::elementwise::{Elementwise, Piece, THREADS};
use crate::parts::rows::Rows;
use crate::parts::schedule::NAIVE_THREADS;

/// Pieces that a thread has in flight.
pub const PIECES: usize = 2;

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub elementwise: Elementwise,
    pub input: Rows,
}

fn copy<T: Scalar>(Params { elementwise, input }: &Params) {
    let start = |piece: Piece| piece.fetch(input.row::<T>(piece.index));
    elementwise.run_any::<T, _, PIECES>(start, |_, fetch| fetch.vector());
}

fn convert<In: Float, Out: Float>(Params { elementwise, input }: &Params) {
    let start = |piece: Piece| {
        let (row, rest) = (input.row::<In>(piece.index), piece.skip(In::PER_VECTOR as u32));
        (piece.fetch(row), (In::PER_VECTOR < Out::PER_VECTOR).then(|| rest.fetch(row)))
    };
    elementwise.run_any::<Out, _, PIECES>(start, |_, (first, second)| {
        let vectors = [first.vector(), second.map_or(Vector::ZERO, |second| second.vector())];
        Vector::from_fn(|i| vectors[i / In::PER_VECTOR].get(i % In::PER_VECTOR))
    });
}

fn naive<In: Scalar, Out: Scalar>(Params { elementwise, input }: &Params, change: impl Fn(In) -> Out) {
    elementwise.run_naive(|_, index, column| change(input.row(index).at(column).load()));
}

kernels! {
    /// Keeps the bits, so it is built for element sizes.
    pub static COPY: Params = copy<T in [u8, u16, u32]> {
        body: copy::<T>, targets: Both, threads: THREADS, blocks_per_sm: 8, shared_bytes: 0,
    }
    /// From `T`.
    pub static TO_F16: Params = cast_to_f16<T in [bf16, f32]> {
        body: convert::<T, f16>, targets: Both, threads: THREADS, blocks_per_sm: 7, shared_bytes: 0,
    }
    /// From `T`.
    pub static TO_BF16: Params = cast_to_bf16<T in [f16, f32]> {
        body: convert::<T, bf16>, targets: Both, threads: THREADS, blocks_per_sm: 7, shared_bytes: 0,
    }
    /// From `T`.
    pub static TO_F32: Params = cast_to_f32<T in [f16, bf16]> {
        body: convert::<T, f32>, targets: Both, threads: THREADS, blocks_per_sm: 8, shared_bytes: 0,
    }
    /// A thread for each element.
    pub static NAIVE_COPY: Params = copy_naive<T in [u8, u16, u32]> {
        body: |params| naive(params, |x: T| x), targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1,
        shared_bytes: 0,
    }
    /// A thread for each element.
    pub static NAIVE_TO_F16: Params = cast_naive_to_f16<T in [bf16, f32]> {
        body: |params| naive(params, |x: T| <f16 as Float>::from_f32(Float::to_f32(x))), targets: Portable,
        threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// A thread for each element.
    pub static NAIVE_TO_BF16: Params = cast_naive_to_bf16<T in [f16, f32]> {
        body: |params| naive(params, |x: T| <bf16 as Float>::from_f32(Float::to_f32(x))), targets: Portable,
        threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// A thread for each element.
    pub static NAIVE_TO_F32: Params = cast_naive_to_f32<T in [f16, bf16]> {
        body: |params| naive(params, <T as Float>::to_f32), targets: Portable, threads: NAIVE_THREADS,
        blocks_per_sm: 1, shared_bytes: 0,
    }
}
