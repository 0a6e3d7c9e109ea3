//! The main loop for a weight in any format and a few rows of input, on both targets.
//!
//! The weight is `mma`'s A operand. A sum may take K in any order that both operands share, so each lane supplies a
//! whole unit of two rows, and decodes their scales just once. A warp thus takes 16 columns of the tile over half a
//! step. A tile has two halves of 32 columns: neighbours, or the gates and the values of a gated product.

mod loader;

use core::array;

use ferrokern_simt::mma::{self, AccFragment};
use ferrokern_simt::{Half, Shared, thread, warp};
use loader::{Loader, Stage};

use super::driver::{Driver, MainLoop};
use super::int4::COLUMNS;
use crate::gemm::epilogue::{Epilogue, Fusion};
use crate::gemm::problem::Problem;
use crate::gemm::schedule::{STEP_UNITS, TileOrigin, Work};
use crate::parts::fragment;
use crate::parts::weight::UNIT;

const THREADS: u32 = 2 * COLUMNS / 16 * warp::LANES;
/// The `f32`s from one row of the accumulator to the next in shared memory. The padding spreads them over the banks.
const EXCHANGE_ROW: u32 = COLUMNS + 4;

/// Tiles of 32 rows.
pub type Rows32<T, F = T> = Driver<Decoding<T, 4>, F>;
/// Tiles of 16 rows.
pub type Rows16<T> = Driver<Decoding<T, 2>, T>;

/// A tile has 8 × `TILES` rows.
pub struct Decoding<T, const TILES: usize> {
    loader: Loader<T>,
    /// This lane's unit in the next step to be multiplied.
    unit: u32,
    /// Transposed.
    acc: [AccFragment; TILES],
}

impl<T: Half, const TILES: usize> MainLoop for Decoding<T, TILES> {
    const THREADS: u32 = THREADS;
    const BLOCKS_PER_SM: u32 = 2;
    /// As many as fit the 99 KB of every GPU.
    const STAGES: u32 = if TILES == 2 { 3 } else { 2 };
    const STAGE_BYTES: u32 = size_of::<Stage<TILES>>() as u32;
    const RECOMPUTES_ORIGIN: bool = TILES > 2;

    fn new(problem: &Problem, work: Work) -> Self {
        let loader = Loader::new(problem, work);
        thread::await_inputs();
        Self { unit: loader.unit, loader, acc: [[0.0; 4]; TILES] }
    }

    fn load(&mut self, problem: &Problem, stage: Shared<u8>) {
        self.loader.advance::<TILES>(problem, stage.cast());
    }

    fn multiply(&mut self, problem: &Problem, stage: Shared<u8>) {
        let (stage, half) = (stage.cast::<Stage<TILES>>(), thread::index() / warp::LANES % 2);
        // Without `opaque`, each field of an encoding would keep a register of its own.
        let decode = |index: usize| {
            thread::opaque(self.loader.rows[index].encoding).decode::<T>(self.loader.staged(stage, index))
        };
        let [upper, lower] = if (self.unit as usize) < problem.weight.units {
            [decode(0), decode(1)]
        } else {
            [[0; UNIT / 2]; 2]
        };
        for vector in 0..UNIT / 8 {
            for tile in 0..TILES {
                let input =
                    loader::input(stage, tile as u32, half, vector as u32).get(warp::lane()).load().words;
                for pair in (0..2).map(|step| 2 * step) {
                    let first = 4 * vector + pair;
                    let weights = [upper[first], lower[first], upper[first + 1], lower[first + 1]];
                    mma::multiply::<T>(&mut self.acc[tile], weights, [input[pair], input[pair + 1]]);
                }
            }
        }
        self.unit += STEP_UNITS;
    }

    /// Transposes the accumulator in shared memory, and adds up its two halves of K. Then a warp takes each 16 × 16 of
    /// the output.
    fn finish<F: Fusion>(self, epilogue: &Epilogue, tile: TileOrigin) {
        let warp = warp::index();
        let (warp_tile, piece) = (warp / 4, warp % 4);
        let origin = tile.moved(16 * warp_tile, 16 * piece);
        let terms = epilogue.terms::<F>(origin);
        let place = |half: u32, row: u32, column: u32| {
            Shared::<f32>::base().at((half * 8 * TILES as u32 + row) * EXCHANGE_ROW + column)
        };
        thread::sync_block();
        for (tile, i) in (0..4 * TILES).map(|index| (index / 4, index % 4)) {
            let row = 8 * tile as u32 + fragment::column(0) + i as u32 % 2;
            place(warp % 2, row, warp / 2 * 16 + fragment::row(i / 2)).store(self.acc[tile][i]);
        }
        thread::sync_block();
        let total = |second: bool| {
            let first = 16 * (piece + 2 * u32::from(second)) + fragment::column(0);
            array::from_fn(|tile| {
                let sum = |half, i: usize| {
                    place(half, 16 * warp_tile + fragment::row(i / 2), first + (8 * tile + i % 2) as u32)
                        .load()
                };
                array::from_fn(|i| sum(0, i) + sum(1, i))
            })
        };
        if warp_tile < TILES as u32 / 2 && piece < 4 >> u32::from(epilogue.gated) {
            epilogue.finish::<F, 2>(total, terms, origin);
        }
    }
}
