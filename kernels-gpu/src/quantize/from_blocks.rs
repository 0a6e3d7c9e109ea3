//! Dequantization with a scale for each block of a row.

use ferrokern_simt::{Float, Vector, bf16, e4m3, f16, kernels, thread};

use super::DEQUANTIZE_PIECES;
use super::scale::Encoding;
use crate::parts::elementwise::{Elementwise, Piece, THREADS};
use crate::parts::rows::{BlockScales, Rows, SCALE_BLOCK};
use crate::parts::schedule::NAIVE_THREADS;

/// The parameters of both kernels.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub elementwise: Elementwise,
    pub input: Rows,
    pub scales: BlockScales,
    pub encoding: Encoding,
}

fn run<T: Float>(params: &Params) {
    let run = |plain: bool| {
        let start = |piece: Piece| {
            // An empty piece may lie past the last row.
            let scale = |column: usize| {
                if piece.count > 0 { params.scales.at(piece.row, column / SCALE_BLOCK).load() } else { 1.0 }
            };
            let first = scale(piece.column);
            // After a peeled head, a piece may end in the next block.
            let last =
                if plain { first } else { scale(piece.column + piece.count.saturating_sub(1) as usize) };
            (piece.fetch(params.input.row::<i8>(piece.index)), [first, last])
        };
        params.elementwise.run::<T, _, DEQUANTIZE_PIECES>(plain, start, |piece, (fetch, [first, last])| {
            let (bytes, in_first) = (fetch.vector(), SCALE_BLOCK - piece.column % SCALE_BLOCK);
            let scale = |i: usize| if i < in_first { first } else { last };
            if params.encoding == Encoding::I8 {
                thread::keep_branch();
                return Vector::from_fn(|i| bytes.get(i) * scale(i));
            }
            Vector::from_fn(|i| Vector::<e4m3>::from_words(bytes.words).get(i) * scale(i))
        })
    };
    // The plain path reads at least 8 bytes, but a vector of `f32` needs only 4.
    if size_of::<T>() == 2 && params.elementwise.plain { run(true) } else { run(false) }
}

fn naive<T: Float>(Params { elementwise, input, scales, encoding }: &Params) {
    elementwise.run_naive(|row, index, column| {
        let byte = input.row::<i8>(index).at(column).load();
        let value = if *encoding == Encoding::I8 { byte.to_f32() } else { e4m3(byte as u8).to_f32() };
        T::from_f32(value * scales.at(row, column / SCALE_BLOCK).load())
    });
}

kernels! {
    /// To `T`.
    pub static TUNED: Params = dequantize_blocks<T in [f16, bf16, f32]> {
        body: run::<T>, targets: Both, threads: THREADS, blocks_per_sm: 6, shared_bytes: 0,
    }
    /// A thread for each element.
    pub static NAIVE: Params = dequantize_blocks_naive<T in [f16, bf16, f32]> {
        body: naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
