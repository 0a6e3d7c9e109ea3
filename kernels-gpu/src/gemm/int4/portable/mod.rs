//! The portable kernels, for a few rows of input, where the weights' bandwidth is the limit.
//!
//! A tile has two halves of 32 columns: neighbours, or the gates and the values of a gated product. Four warps share
//! each half, and each takes a quarter of every step's K. So tiles are narrow, and most weights give every SM work
//! without split-K.

mod loader;
mod params;

use core::array;

use ferrokern_simt::mma::{self, AccFragment};
use ferrokern_simt::quantized::decode_nibbles;
use ferrokern_simt::tma::ROW_BYTES;
use ferrokern_simt::{Half, Shared, Vector, copy, field, thread, warp};

use self::loader::Loader;
pub(super) use self::loader::Stage;
pub(super) use self::params::THREADS;
pub use self::params::{COLUMNS, Params};
use self::params::{HALF_COLUMNS, QUARTERS, TILES};
use super::weight::STEP_UNITS;
use crate::gemm::epilogue::{Epilogue, TileOrigin, combine};
use crate::parts::fragment;
use crate::parts::schedule::{block_items, remaining};
use crate::parts::tile::SharedTile;

const WARP_UNITS: u32 = STEP_UNITS / QUARTERS;

/// Every warp's accumulator, for the reduction across warps. It reuses the stages' shared memory.
type Exchange<const WARP_TILES: usize> = [[[[Vector<f32>; 32]; TILES]; WARP_TILES]; 2 * QUARTERS as usize];

/// A tile has `ROWS` rows, which are `WARP_TILES` warp tiles.
pub(super) fn run<T: Half, const ROWS: usize, const WARP_TILES: usize, const STAGES: u32>(params: &Params) {
    const {
        assert!(
            ROWS == 16 * WARP_TILES && size_of::<Exchange<WARP_TILES>>() <= 2 * size_of::<Stage<T, ROWS>>()
        )
    };
    let gated = params.epilogue.gated;
    for item in block_items(params.schedule.tiles.count as usize) {
        let place = params.schedule.tiles.place(item as u32);
        let column = place.column as usize * (COLUMNS >> u32::from(gated)) as usize;
        let tile = TileOrigin { batch: [place.batch as usize, 0], row: place.row as usize * ROWS, column };
        let acc = multiply::<T, ROWS, WARP_TILES, STAGES>(params, tile);
        finish::<T, WARP_TILES>(&params.epilogue, acc, tile);
    }
}

fn multiply<T: Half, const ROWS: usize, const WARP_TILES: usize, const STAGES: u32>(
    params: &Params,
    tile: TileOrigin,
) -> [[AccFragment; TILES]; WARP_TILES] {
    let (_, first_step, steps) = params.schedule.split(tile.batch[0] as u32);
    let first_unit = first_step as usize * STEP_UNITS as usize;
    let mut units = remaining(first_unit, params.weight.units, steps * STEP_UNITS);
    let mut loader = Loader::<T>::new(params, tile, ROWS as u32, first_unit, units);

    let stage = |index: u32| Shared::<Stage<T, ROWS>>::base().at(index);
    let (half, quarter) = (warp::index() % 2, warp::index() / 2);
    let places: [_; WARP_UNITS as usize] = array::from_fn(|i| {
        Places::new::<T, ROWS>(half, quarter * WARP_UNITS + i as u32, params.weight.group_shift)
    });
    let (mut acc, mut filling) = ([[[0.0; 4]; TILES]; WARP_TILES], 0);
    // The first rounds only load. Each round starts with a barrier, so no warp still reads the previous tile.
    for round in 0..steps + STAGES - 1 {
        thread::keep_rolled();
        if STAGES == 3 {
            copy::wait::<1>()
        } else {
            copy::wait::<2>()
        }
        thread::sync_block();
        if round < steps {
            loader.advance(stage(filling));
        }
        copy::commit();
        filling = if filling + 1 == STAGES { 0 } else { filling + 1 };
        if round >= STAGES - 1 {
            for i in 0..WARP_UNITS {
                if quarter * WARP_UNITS + i < units {
                    multiply_unit::<T, WARP_TILES>(&mut acc, stage(filling).cast(), places[i as usize]);
                }
            }
            units = units.saturating_sub(STEP_UNITS);
        }
    }
    acc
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
        Self {
            quantized: offset(
                field!(stage => Stage<T, ROWS>, quantized).vector(half * HALF_COLUMNS + lane, unit).address(),
            ),
            scale_zero: offset(scale_zero.get(half).get(lane / 4).address()),
            input: [0, 2]
                .map(|later| offset(input.vector(lane % 16, 4 * unit + later + lane / 16).address())),
        }
    }
}

fn multiply_unit<T: Half, const WARP_TILES: usize>(
    acc: &mut [[AccFragment; TILES]; WARP_TILES],
    stage: Shared<u8>,
    places: Places,
) {
    let quantized = mma::load_matrices::<u32, false>(stage.bytes_on(places.quantized));
    let scale_zero: Vector<u32> = stage.bytes_on(places.scale_zero).load();
    for step in 0..2 {
        let left: [_; WARP_TILES] = array::from_fn(|warp_tile| {
            mma::load_matrices::<T, false>(
                stage.bytes_on(places.input[step as usize] + 16 * warp_tile as u32 * ROW_BYTES),
            )
        });
        for tile in 0..TILES {
            let right = [0, 4]
                .map(|bit| decode_nibbles::<T>(quantized[tile] >> (8 * step + bit), scale_zero.words[tile]));
            for warp_tile in 0..WARP_TILES {
                mma::multiply::<T>(&mut acc[warp_tile][tile], left[warp_tile], right);
            }
        }
    }
}

/// Adds up the four warps' quarters of K, in order. Then a warp takes each 16 × 16 of the output through the
/// epilogue.
fn finish<T: Half, const WARP_TILES: usize>(
    epilogue: &Epilogue,
    acc: [[AccFragment; TILES]; WARP_TILES],
    tile: TileOrigin,
) {
    let (warp, exchange) = (warp::index(), Shared::<Exchange<WARP_TILES>>::base());
    let (warp_tile, piece) = (warp / 4, warp % 4);
    let origin = tile.moved(16 * warp_tile, 16 * piece);
    let biases = [false, epilogue.gated].map(|second| epilogue.biases::<T>(origin.column, second));
    let place = |warp: u32, warp_tile: u32, tile: u32| {
        exchange.get(warp).get(warp_tile).get(tile).get(fragment::opaque_lane())
    };
    thread::sync_block();
    for (warp_tile, tile) in (0..WARP_TILES * TILES).map(|index| (index / TILES, index % TILES)) {
        place(warp, warp_tile as u32, tile as u32)
            .store(Vector::from_words(acc[warp_tile][tile].map(f32::to_bits)));
    }
    thread::sync_block();
    let total = |piece: u32| {
        let mut total = [[0.0; 4]; 2];
        for quarter in 0..QUARTERS {
            let part = [0, 1].map(|i| place(2 * quarter + piece / 2, warp_tile, piece % 2 * 2 + i).load());
            combine(&mut total, part.map(|acc| acc.words.map(f32::from_bits)), |sum, term| sum + term);
        }
        total
    };
    if warp_tile < WARP_TILES as u32 && piece < 4 >> u32::from(epilogue.gated) {
        epilogue.finish::<T, 2>(total(piece), || total(piece + 2), biases, origin);
    }
}
