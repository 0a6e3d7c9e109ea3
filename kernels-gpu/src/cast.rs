//! Copies rows: bit for bit, or from one floating-point type to another.

use ferrokern_simt::{Float, Packet, Scalar, bf16, f16, kernels};

use crate::parts::rows::Rows;
use crate::parts::schedule::NAIVE_THREADS;
use crate::parts::sweep::{Piece, Sweep, THREADS};

/// Pieces that a thread has in flight.
pub const PIECES: usize = 2;

/// The parameters of every kernel here.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub sweep: Sweep,
    pub input: Rows,
}

fn copy<T: Scalar>(Params { sweep, input }: &Params) {
    let start = |piece: Piece| piece.fetch(input.row::<T>(piece.index));
    sweep.run_any::<T, _, PIECES>(start, |_, fetch| fetch.packet());
}

fn convert<In: Float, Out: Float>(Params { sweep, input }: &Params) {
    let start = |piece: Piece| {
        let (row, rest) = (input.row::<In>(piece.index), piece.skip(In::PER_PACKET as u32));
        (piece.fetch(row), (In::PER_PACKET < Out::PER_PACKET).then(|| rest.fetch(row)))
    };
    sweep.run_any::<Out, _, PIECES>(start, |_, (first, second)| {
        let packets = [first.packet(), second.map_or(Packet::ZERO, |second| second.packet())];
        Packet::from_fn(|i| packets[i / In::PER_PACKET].get(i % In::PER_PACKET))
    });
}

fn naive<In: Scalar, Out: Scalar>(Params { sweep, input }: &Params, change: impl Fn(In) -> Out) {
    sweep.run_naive(|_, index, column| change(input.row(index).at(column).load()));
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
