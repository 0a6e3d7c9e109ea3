//! The main loop for 4-bit weights and a few rows of input, where the weights' bandwidth is the limit.
//!
//! A tile has two halves of 32 columns: neighbours, or the gates and the values of a gated product. Four warps share
//! each half, and each takes a quarter of every step's K. So tiles are narrow, and most weights give every SM work
//! without split-K.

mod loader;

use core::array;

use ferrokern_simt::mma;
use ferrokern_simt::quantized::decode_nibbles;
use ferrokern_simt::tma::ROW_BYTES;
use ferrokern_simt::{Half, Shared, Vector, field, thread, warp};
pub use loader::COLUMNS;
use loader::{HALF_COLUMNS, Loader, QUARTERS, Stage, THREADS};

use super::driver::{Driver, MainLoop};
use crate::gemm::epilogue::{Epilogue, Fusion, combine};
use crate::gemm::problem::Problem;
use crate::gemm::schedule::{STEP_UNITS, TileOrigin, Work};
use crate::parts::fragment::{self, WarpTile};
use crate::parts::tile::SharedTile;

const TILES: usize = HALF_COLUMNS as usize / 8;
const WARP_UNITS: u32 = STEP_UNITS / QUARTERS;

/// Tiles of 32 rows.
pub type Rows32<T> = Driver<Decoding<T, 32, 2>, T>;
/// Tiles of 16 rows.
pub type Rows16<T> = Driver<Decoding<T, 16, 1>, T>;

/// Every warp's accumulator, for the reduction across warps. It reuses the stages' shared memory.
type Exchange<const M: usize> = [[[[Vector<f32>; 32]; TILES]; M]; 2 * QUARTERS as usize];

/// A tile has `ROWS` rows, which are `M` warp tiles.
pub struct Decoding<T, const ROWS: usize, const M: usize> {
    loader: Loader<T, ROWS>,
    /// The units of K that are left, from this warp's first in the next step.
    units: u32,
    places: [Places; WARP_UNITS as usize],
    acc: [WarpTile<TILES>; M],
}

impl<T: Half, const ROWS: usize, const M: usize> MainLoop for Decoding<T, ROWS, M> {
    const THREADS: u32 = THREADS;
    const BLOCKS_PER_SM: u32 = 2;
    /// As many as let two blocks share an A100's SM.
    const STAGES: u32 = if ROWS == 16 { 4 } else { 3 };
    const STAGE_BYTES: u32 = size_of::<Stage<T, ROWS>>() as u32;

    fn new(problem: &Problem, work: Work) -> Self {
        const { assert!(ROWS == 16 * M && size_of::<Exchange<M>>() <= 2 * size_of::<Stage<T, ROWS>>()) };
        let loader = Loader::new(problem, work);
        let (half, first_unit) = (warp::index() % 2, warp::index() / 2 * WARP_UNITS);
        let shift = problem.weight.parts[0].group.log2();
        let places = array::from_fn(|i| Places::new::<T, ROWS>(half, first_unit + i as u32, shift));
        Self { units: loader.units.saturating_sub(first_unit), loader, places, acc: [[[0.0; 4]; TILES]; M] }
    }

    fn load(&mut self, problem: &Problem, stage: Shared<u8>) {
        self.loader.advance(problem, stage.cast());
    }

    fn multiply(&mut self, _: &Problem, stage: Shared<u8>) {
        for i in 0..WARP_UNITS {
            if i < self.units {
                multiply_unit::<T, M>(&mut self.acc, stage, self.places[i as usize]);
            }
        }
        self.units = self.units.saturating_sub(STEP_UNITS);
    }

    /// Adds up the four warps' quarters of K, in order. Then a warp takes each 16 × 16 of the output.
    fn finish<F: Fusion>(self, epilogue: &Epilogue, tile: TileOrigin) {
        let (warp, exchange) = (warp::index(), Shared::<Exchange<M>>::base());
        let (warp_tile, piece) = (warp / 4, warp % 4);
        let origin = tile.moved(16 * warp_tile, 16 * piece);
        let terms = epilogue.terms::<F>(origin);
        let place = |warp: u32, warp_tile: u32, tile: u32| {
            exchange.get(warp).get(warp_tile).get(tile).get(fragment::opaque_lane())
        };
        thread::sync_block();
        for (warp_tile, tile) in (0..M * TILES).map(|index| (index / TILES, index % TILES)) {
            place(warp, warp_tile as u32, tile as u32)
                .store(Vector::from_words(self.acc[warp_tile][tile].map(f32::to_bits)));
        }
        thread::sync_block();
        let total = |second: bool| {
            let piece = piece + 2 * u32::from(second);
            let sums =
                |quarter: u32, i: u32| place(2 * quarter + piece / 2, warp_tile, piece % 2 * 2 + i).load();
            let part = |quarter| [0, 1].map(|i| sums(quarter, i).words.map(f32::from_bits));
            (0..QUARTERS).fold([[0.0; 4]; 2], |total, quarter| combine(total, part(quarter), |a, b| a + b))
        };
        if warp_tile < M as u32 && piece < 4 >> u32::from(epilogue.gated) {
            epilogue.finish::<F, 2>(total, terms, origin);
        }
    }
}

/// The offsets in a stage at which this lane reads one unit. Computing them in the loop would take as long as the
/// decoding.
#[derive(Clone, Copy)]
struct Places {
    quantized: u32,
    scale_zero: u32,
    input: [u32; 2],
}

impl Places {
    fn new<T: Half, const ROWS: usize>(half: u32, unit: u32, group_shift: u32) -> Self {
        let (lane, stage) = (fragment::opaque_lane(), Shared::<Stage<T, ROWS>>::base());
        let offset = |address: u32| thread::opaque(address - stage.address());
        let input = field!(stage => Stage<T, ROWS>, input);
        let scale_zero = field!(stage => Stage<T, ROWS>, scale_zero).get(unit >> group_shift);
        let quantized = field!(stage => Stage<T, ROWS>, quantized).vector(half * HALF_COLUMNS + lane, unit);
        let input = |later: u32| offset(input.vector(lane % 16, 4 * unit + later + lane / 16).address());
        let scale_zero = offset(scale_zero.get(half).get(lane / 4).address());
        Self { quantized: offset(quantized.address()), scale_zero, input: [0, 2].map(input) }
    }
}

fn multiply_unit<T: Half, const M: usize>(acc: &mut [WarpTile<TILES>; M], stage: Shared<u8>, places: Places) {
    let quantized = mma::load_matrices::<u32, false>(stage.bytes_on(places.quantized));
    let scale_zero: Vector<u32> = stage.bytes_on(places.scale_zero).load();
    for step in 0..2 {
        let input = |m: usize| stage.bytes_on(places.input[step as usize] + 16 * m as u32 * ROW_BYTES);
        let left: [_; M] = array::from_fn(|m| mma::load_matrices::<T, false>(input(m)));
        for tile in 0..TILES {
            let decode = |bit: u32| decode_nibbles::<T>(quantized[tile] >> bit, scale_zero.words[tile]);
            let right = [8 * step, 8 * step + 4].map(decode);
            (0..M).for_each(|m| mma::multiply::<T>(&mut acc[m][tile], left[m], right));
        }
    }
}
