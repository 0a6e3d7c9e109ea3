//! The epilogue of [swapped](crate::gemm::sm90::swapped) operands. A warp has 32 columns of the output, or 16 if they
//! are gated, in every row of the tile. It turns 32 rows at a time in its buffer.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, mma, thread};

use super::{Output, choose};
use crate::gemm::epilogue::Fusion;
use crate::gemm::schedule::TileOrigin;
use crate::parts::fragment::{self, WarpTile};
use crate::parts::schedule::remaining;
use crate::parts::tile::SharedTile;
use crate::parts::vectors::{self, load_bits};

/// Fragments of each half of the accumulator that fill the buffer.
const PIECE_TILES: usize = 4;
const PIECE_ROWS: u32 = 8 * PIECE_TILES as u32;
/// The fragments of each half whose pieces share a loop.
const ROLLED_TILES: usize = 5 * PIECE_TILES;

/// The same fragments of both halves.
type Piece<const TILES: usize> = [WarpTile<TILES>; 2];
/// For each half of the accumulator, the bits of the biases of this lane's upper and lower row.
type Biases = [[u32; 2]; 2];

impl<F: Fusion> Output<'_, F> {
    /// The part of the tile at `origin` that this warp has.
    fn own_part(&self, origin: TileOrigin) -> TileOrigin {
        origin.moved(0, warp::index() * (32 >> u32::from(self.params.epilogue.gated)))
    }

    /// Before the main loop, starts loading the biases of the tile at `origin`.
    pub fn prepare_transposed(&self, origin: TileOrigin) -> Biases {
        let (epilogue, first) = (&self.params.epilogue, self.own_part(origin).column);
        let inside = |offset: usize| (first + fragment::row(0) as usize + offset).min(epilogue.columns - 1);
        let column = |second: usize, half: usize| match epilogue.gated {
            true => inside(8 * half) + second * epilogue.columns,
            false => inside(16 * half + 8 * second),
        };
        let load = |column| load_bits(epilogue.bias.of::<F::Output>().at(column), epilogue.bias.is_some());
        array::from_fn(|second| array::from_fn(|half| load(column(second, half))))
    }

    pub fn finish_transposed<const N: usize>(&self, acc: &WarpTile<N>, biases: Biases, origin: TileOrigin) {
        let (epilogue, origin) = (&self.params.epilogue, self.own_part(origin));
        let rows = remaining(origin.row, epilogue.rows, 4 * N as u32);
        const { assert!(N / 2 == ROLLED_TILES || N / 2 == ROLLED_TILES + 5, "there is code for these fragments") };
        if const { N / 2 > ROLLED_TILES } {
            // The tallest accumulator leaves too few registers for a whole piece, so its last rows go first.
            if rows > 8 * (ROLLED_TILES as u32 + 4) {
                self.finish_rows::<1, N>(acc, biases, ROLLED_TILES + 4, origin);
            }
            for pair in 0..2 {
                let first = ROLLED_TILES + 2 - 2 * pair;
                if rows > 8 * first as u32 {
                    self.finish_rows::<2, N>(acc, biases, first, origin);
                }
            }
        }
        for index in 0..thread::opaque(rows.min(8 * ROLLED_TILES as u32).div_ceil(PIECE_ROWS)) {
            thread::keep_rolled();
            let biased = |piece: usize| self.biased::<PIECE_TILES, N>(acc, biases, piece * PIECE_TILES);
            let piece = if thread::opaque(index) & 4 == 0 { choose(index, biased) } else { biased(4) };
            self.finish_piece(piece, origin.moved(index * PIECE_ROWS, 0));
        }
    }

    /// Finishes so many `TILES` of each half, from the `first`.
    fn finish_rows<const TILES: usize, const N: usize>(
        &self,
        acc: &WarpTile<N>,
        biases: Biases,
        first: usize,
        origin: TileOrigin,
    ) {
        self.finish_piece(self.biased::<TILES, N>(acc, biases, first), origin.moved(8 * first as u32, 0));
    }

    fn biased<const TILES: usize, const N: usize>(
        &self,
        acc: &WarpTile<N>,
        biases: Biases,
        first: usize,
    ) -> Piece<TILES> {
        thread::keep_branch();
        let sum = |second: usize, tile: usize, i: usize| {
            let bias = F::Output::from_word(biases[second][i / 2], 0);
            fma(acc[second * N / 2 + first + tile][i], self.params.epilogue.alpha, bias)
        };
        array::from_fn(|second| array::from_fn(|tile| array::from_fn(|i| sum(second, tile, i))))
    }

    fn finish_piece<const TILES: usize>(&self, [first, second]: Piece<TILES>, origin: TileOrigin) {
        let epilogue = &self.params.epilogue;
        let activated = |half| epilogue.activate::<F, _>(epilogue.activation, half, origin);
        let first = activated(first);
        let word = |acc: [f32; 4], half: usize| F::Output::to_word(|i| acc[2 * half + i]);
        if epilogue.gated {
            let piece = epilogue.gate::<F, _>(first, second);
            self.store_transposed::<TILES, 2>(|tile, vector| word(piece[tile], vector), origin);
        } else {
            let halves = [first, activated(second)];
            let word = |tile: usize, vector: usize| word(halves[vector % 2][tile], vector / 2);
            self.store_transposed::<TILES, 4>(word, origin);
        }
    }

    /// Stores a piece whose rows have so many `VECTORS`. `word(tile, vector)` is this lane's of the 8 × 8 matrix whose
    /// transpose is that vector of the tile's eight rows.
    fn store_transposed<const TILES: usize, const VECTORS: usize>(
        &self,
        word: impl Fn(usize, usize) -> u32,
        origin: TileOrigin,
    ) {
        let (epilogue, lane, width) = (&self.params.epilogue, fragment::opaque_lane(), VECTORS as u32);
        // The rows lie end to end, which under the swizzle spares both the stores and the loads any bank conflict.
        let (place, passes) =
            (|index: u32| self.buffers.vector(index / 8, index % 8), (TILES * VECTORS).div_ceil(4));
        warp::sync();
        for pass in 0..passes {
            let (own, matrices) = (4 * pass as u32 + lane / 8, array::from_fn(|i| 4 * pass + i));
            let index = (own / width * 8 + lane % 8) * width + own % width;
            let words = matrices.map(|matrix| word(matrix / VECTORS % TILES, matrix % VECTORS));
            mma::store_matrices::<F::Output, true>(place(index), words);
        }
        warp::sync();
        let staged: [_; VECTORS] = array::from_fn(|pass| place((pass % passes) as u32 * LANES + lane).load());
        let rows = remaining(origin.row, epilogue.rows, 8 * TILES as u32).saturating_sub(lane / width);
        let origin = origin.moved(lane / width, lane % width * 8);
        let window = epilogue.window::<F::Output>(&epilogue.output, origin, 8);
        let store_each = |vectorized: bool| {
            for (pass, row) in (0..passes).map(|pass| (pass, pass * LANES as usize / VECTORS)) {
                let count = if (row as u32) < rows { window.columns } else { 0 };
                vectors::store(window.origin.at(row * window.row_stride), staged[pass], count, vectorized);
            }
        };
        if epilogue.output.vectorized { store_each(true) } else { store_each(false) }
    }
}
