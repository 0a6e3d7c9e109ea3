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

type Piece = WarpTile<PIECE_TILES>;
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
        const { assert!(N == 2 * 5 * PIECE_TILES, "there are branches for five pieces") };
        let rows = remaining(origin.row, epilogue.rows, 4 * N as u32);
        for index in 0..thread::opaque(rows.div_ceil(PIECE_ROWS)) {
            thread::keep_rolled();
            let biased = |piece: usize| -> [Piece; 2] {
                thread::keep_branch();
                let sum = |second: usize, tile: usize, i: usize| {
                    let bias = F::Output::from_word(biases[second][i / 2], 0);
                    fma(acc[second * N / 2 + piece * PIECE_TILES + tile][i], epilogue.alpha, bias)
                };
                array::from_fn(|second| array::from_fn(|tile| array::from_fn(|i| sum(second, tile, i))))
            };
            let [first, second] =
                if thread::opaque(index) & 4 == 0 { choose(index, biased) } else { biased(4) };
            let activated = |piece| epilogue.activate::<F, _>(epilogue.activation, piece, origin);
            let (first, origin) = (activated(first), origin.moved(index * PIECE_ROWS, 0));
            let word = |acc: [f32; 4], half: usize| F::Output::to_word(|i| acc[2 * half + i]);
            if epilogue.gated {
                let piece = epilogue.gate::<F, _>(first, second);
                self.store_transposed::<2>(|tile, vector| word(piece[tile], vector), origin);
            } else {
                let pieces = [first, activated(second)];
                self.store_transposed::<4>(|tile, vector| word(pieces[vector % 2][tile], vector / 2), origin);
            }
        }
    }

    /// Stores a piece whose rows have so many `VECTORS`. `word(tile, vector)` is this lane's of the 8 × 8 matrix whose
    /// transpose is that vector of the tile's eight rows.
    fn store_transposed<const VECTORS: usize>(&self, word: impl Fn(usize, usize) -> u32, origin: TileOrigin) {
        let (epilogue, lane, width) = (&self.params.epilogue, fragment::opaque_lane(), VECTORS as u32);
        // The rows lie end to end, which under the swizzle spares both the stores and the loads any bank conflict.
        let place = |index: u32| self.buffers.vector(index / 8, index % 8);
        warp::sync();
        for pass in 0..VECTORS {
            let (own, matrices) = (4 * pass as u32 + lane / 8, array::from_fn(|i| 4 * pass + i));
            let index = (own / width * 8 + lane % 8) * width + own % width;
            let words = matrices.map(|matrix| word(matrix / VECTORS, matrix % VECTORS));
            mma::store_matrices::<F::Output, true>(place(index), words);
        }
        warp::sync();
        let staged: [_; VECTORS] = array::from_fn(|pass| place(pass as u32 * LANES + lane).load());
        let origin = origin.moved(lane / width, lane % width * 8);
        let window = epilogue.window::<F::Output>(&epilogue.output, origin, 8);
        let rows = remaining(origin.row, epilogue.rows, PIECE_ROWS);
        let store_each = |vectorized: bool| {
            for (pass, row) in (0..VECTORS).map(|pass| (pass, pass * LANES as usize / VECTORS)) {
                let count = if (row as u32) < rows { window.columns } else { 0 };
                vectors::store(window.origin.at(row * window.row_stride), staged[pass], count, vectorized);
            }
        };
        if epilogue.output.vectorized { store_each(true) } else { store_each(false) }
    }
}
