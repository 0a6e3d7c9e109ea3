//! The epilogue of [swapped](crate::gemm::sm90::swapped) operands. A warp has 32 columns of the output, or 16 if they
//! are gated or the tile is narrow, in every row of the tile. It turns 32 rows at a time in its buffer.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::tma::ROW_BYTES;
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Shared, mma, thread};

use super::{BARRIER_BYTES, Output, choose};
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

/// The same fragments of each half.
type Piece<const TILES: usize, const HALVES: usize> = [WarpTile<TILES>; HALVES];
/// For each half of the accumulator, the bits of the biases of this lane's upper and lower row.
type Biases<const HALVES: usize> = [[u32; 2]; HALVES];

impl<F: Fusion> Output<'_, F> {
    /// The part of the tile at `origin` that this warp has.
    fn own_part<const HALVES: usize>(&self, origin: TileOrigin) -> TileOrigin {
        origin.moved(0, warp::index() * self.own_columns::<HALVES>())
    }

    fn own_columns<const HALVES: usize>(&self) -> u32 {
        (16 * HALVES as u32) >> u32::from(self.params.epilogue.gated)
    }

    /// For a block with one tile: has the warp's buffer be its own rows of the weight in the first stage, which nothing
    /// reads or loads once its main loop has ended.
    pub fn move_into_weight<const HALVES: usize>(&mut self) {
        let warp = warp::index();
        let row = warp / 4 * 64 * HALVES as u32 + warp % 4 * self.own_columns::<HALVES>();
        self.buffers = Shared::<u8>::base().bytes_on(BARRIER_BYTES + self.params.b.offset + row * ROW_BYTES);
    }

    /// Before the main loop, starts loading the biases of the tile at `origin`.
    pub fn prepare_transposed<const HALVES: usize>(&self, origin: TileOrigin) -> Biases<HALVES> {
        let (epilogue, first) = (&self.params.epilogue, self.own_part::<HALVES>(origin).column);
        let inside = |offset: usize| (first + fragment::row(0) as usize + offset).min(epilogue.columns - 1);
        let column = |second: usize, half: usize| match epilogue.gated || HALVES == 1 {
            true => inside(8 * half) + second * epilogue.columns,
            false => inside(16 * half + 8 * second),
        };
        let load = |column| load_bits(epilogue.bias.of::<F::Output>().at(column), epilogue.bias.is_some());
        array::from_fn(|second| array::from_fn(|half| load(column(second, half))))
    }

    pub fn finish_transposed<const N: usize, const HALVES: usize>(
        &self,
        acc: &WarpTile<N>,
        biases: Biases<HALVES>,
        origin: TileOrigin,
    ) {
        let (epilogue, origin) = (&self.params.epilogue, self.own_part::<HALVES>(origin));
        let rows = remaining(origin.row, epilogue.rows, (8 * N / HALVES) as u32);
        const { assert!(matches!(N / HALVES - ROLLED_TILES, 0 | 5), "there is code for these fragments") };
        if const { N / HALVES > ROLLED_TILES } {
            // The tallest accumulator leaves too few registers for a whole piece, so its last rows go first.
            if rows > 8 * (ROLLED_TILES as u32 + 4) {
                self.finish_rows::<1, N, HALVES>(acc, biases, ROLLED_TILES + 4, origin);
            }
            for pair in 0..2 {
                let first = ROLLED_TILES + 2 - 2 * pair;
                if rows > 8 * first as u32 {
                    self.finish_rows::<2, N, HALVES>(acc, biases, first, origin);
                }
            }
        }
        for index in 0..thread::opaque(rows.min(8 * ROLLED_TILES as u32).div_ceil(PIECE_ROWS)) {
            thread::keep_rolled();
            let biased =
                |piece: usize| self.biased::<PIECE_TILES, N, HALVES>(acc, biases, piece * PIECE_TILES);
            let piece = if thread::opaque(index) & 4 == 0 { choose(index, biased) } else { biased(4) };
            self.finish_piece(piece, origin.moved(index * PIECE_ROWS, 0));
        }
    }

    /// Finishes so many `TILES` of each half, from the `first`.
    fn finish_rows<const TILES: usize, const N: usize, const HALVES: usize>(
        &self,
        acc: &WarpTile<N>,
        biases: Biases<HALVES>,
        first: usize,
        origin: TileOrigin,
    ) {
        self.finish_piece(
            self.biased::<TILES, N, HALVES>(acc, biases, first),
            origin.moved(8 * first as u32, 0),
        );
    }

    fn biased<const TILES: usize, const N: usize, const HALVES: usize>(
        &self,
        acc: &WarpTile<N>,
        biases: Biases<HALVES>,
        first: usize,
    ) -> Piece<TILES, HALVES> {
        thread::keep_branch();
        let sum = |second: usize, tile: usize, i: usize| {
            let bias = F::Output::from_word(biases[second][i / 2], 0);
            fma(acc[second * N / HALVES + first + tile][i], self.params.epilogue.alpha, bias)
        };
        array::from_fn(|second| array::from_fn(|tile| array::from_fn(|i| sum(second, tile, i))))
    }

    fn finish_piece<const TILES: usize, const HALVES: usize>(
        &self,
        piece: Piece<TILES, HALVES>,
        origin: TileOrigin,
    ) {
        let (epilogue, first, second) = (&self.params.epilogue, piece[0], piece[HALVES - 1]);
        if !F::IS_GROUPED && epilogue.output.is_f32 {
            return self.store_sums(piece, origin);
        }
        let activated = |half| epilogue.activate::<F, _>(epilogue.activation, half, origin);
        let first = activated(first);
        let word = |acc: [f32; 4], half: usize| F::Output::to_word(|i| acc[2 * half + i]);
        if epilogue.gated || HALVES == 1 {
            let piece = if HALVES == 1 { first } else { epilogue.gate::<F, _>(first, second) };
            self.store_transposed::<TILES, 2>(|tile, vector| word(piece[tile], vector), origin);
        } else {
            let halves = [first, activated(second)];
            let word = |tile: usize, vector: usize| word(halves[vector % 2][tile], vector / 2);
            self.store_transposed::<TILES, 4>(word, origin);
        }
    }

    /// Stores a piece of a split's partial product from the registers. Eight lanes fill a sector.
    fn store_sums<const TILES: usize, const HALVES: usize>(
        &self,
        piece: Piece<TILES, HALVES>,
        origin: TileOrigin,
    ) {
        let epilogue = &self.params.epilogue;
        let origin = origin.moved(fragment::column(0), fragment::row(0));
        let rows = remaining(origin.row, epilogue.rows, 8 * TILES as u32);
        let window = epilogue.window::<f32>(&epilogue.output, origin, 16 * HALVES as u32);
        for (tile, odd) in (0..2 * TILES).map(|index| (index / 2, index % 2)) {
            let row = 8 * tile + odd;
            let (start, columns) = (
                window.origin.at(row * window.row_stride),
                if (row as u32) < rows { window.columns } else { 0 },
            );
            for group in 0..2 * HALVES {
                if 8 * (group as u32) < columns {
                    start.at(8 * group).store(piece[group % HALVES][tile][group / HALVES * 2 + odd]);
                }
            }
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
