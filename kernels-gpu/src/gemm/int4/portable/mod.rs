//! The portable kernels, for a few rows of input, where the weights' bandwidth is the limit.
//!
//! A tile has two halves of 32 columns: neighbours, or the gates and the values of a gated product. Four warps
//! take each half, and a quarter of every step's depth each. So tiles are narrow, and most weights give every
//! SM work without a split.

mod feed;

use core::array;

use ferrokern_simt::mma::{self, Sums};
use ferrokern_simt::quantized::decode_nibbles;
use ferrokern_simt::tma::ROW_BYTES;
use ferrokern_simt::{Half, Packet, Shared, copy, field, thread, warp};

use self::feed::Feed;
pub(super) use self::feed::Stage;
use super::{STEP_UNITS, Weight};
use crate::gemm::epilogue::{Corner, combine};
use crate::gemm::{Epilogue, Factor, Schedule};
use crate::parts::fragment;
use crate::parts::schedule::{block_items, remaining};
use crate::parts::tile::SharedTile;

/// Columns of a block's tile of sums.
pub const COLUMNS: u32 = 2 * HALF_COLUMNS;
const HALF_COLUMNS: u32 = 8 * TILES as u32;
pub(super) const THREADS: u32 = 2 * QUARTERS * warp::LANES;
const QUARTERS: u32 = 4;
const WARP_UNITS: u32 = STEP_UNITS / QUARTERS;
const TILES: usize = 4;

/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// One matrix, contiguous along the depth.
    pub input: Factor,
    pub weight: Weight,
    pub epilogue: Epilogue,
    pub schedule: Schedule<u32>,
}

/// Every warp's sums, on their way to being added up. They take the place of the stages.
type Exchange<const STRIPS: usize> = [[[[Packet<f32>; 32]; TILES]; STRIPS]; 2 * QUARTERS as usize];

/// A tile has `ROWS` rows, which are `STRIPS` strips.
pub(super) fn run<T: Half, const ROWS: usize, const STRIPS: usize, const STAGES: u32>(params: &Params) {
    const { assert!(ROWS == 16 * STRIPS && size_of::<Exchange<STRIPS>>() <= 2 * size_of::<Stage<T, ROWS>>()) };
    let gated = params.epilogue.gated;
    for item in block_items(params.schedule.tiles.count as usize) {
        let place = params.schedule.tiles.place(item as u32);
        let column = place.column as usize * (COLUMNS >> u32::from(gated)) as usize;
        let tile = Corner { batch: [place.batch as usize, 0], row: place.row as usize * ROWS, column };
        let sums = multiply::<T, ROWS, STRIPS, STAGES>(params, tile);
        finish::<T, STRIPS>(&params.epilogue, sums, tile);
    }
}

fn multiply<T: Half, const ROWS: usize, const STRIPS: usize, const STAGES: u32>(
    params: &Params,
    tile: Corner,
) -> [[Sums; TILES]; STRIPS] {
    let (_, first_step, steps) = params.schedule.split(tile.batch[0] as u32);
    let first_unit = first_step as usize * STEP_UNITS as usize;
    let mut units = remaining(first_unit, params.weight.units, steps * STEP_UNITS);
    let mut feed = Feed::<T>::new(params, tile, ROWS as u32, first_unit, units);

    let stage = |index: u32| Shared::<Stage<T, ROWS>>::base().at(index);
    let (half, quarter) = (warp::index() % 2, warp::index() / 2);
    let places: [_; WARP_UNITS as usize] = array::from_fn(|i| {
        Places::new::<T, ROWS>(half, quarter * WARP_UNITS + i as u32, params.weight.group_shift)
    });
    let (mut sums, mut filling) = ([[[0.0; 4]; TILES]; STRIPS], 0);
    // The first rounds only fetch. Each round starts with a barrier, so the previous tile is out of the way.
    for round in 0..steps + STAGES - 1 {
        thread::keep_rolled();
        if STAGES == 3 {
            copy::wait::<1>()
        } else {
            copy::wait::<2>()
        }
        thread::sync_block();
        if round < steps {
            feed.advance(stage(filling));
        }
        copy::commit();
        filling = if filling + 1 == STAGES { 0 } else { filling + 1 };
        if round >= STAGES - 1 {
            for i in 0..WARP_UNITS {
                if quarter * WARP_UNITS + i < units {
                    multiply_unit::<T, STRIPS>(&mut sums, stage(filling).cast(), places[i as usize]);
                }
            }
            units = units.saturating_sub(STEP_UNITS);
        }
    }
    sums
}

/// Where in a stage this lane reads one unit. Worked out in the loop, that would take as long as the decoding.
#[derive(Clone, Copy)]
struct Places {
    codes: u32,
    terms: u32,
    input: [u32; 2],
}

impl Places {
    fn new<T: Half, const ROWS: usize>(half: u32, unit: u32, group_shift: u32) -> Self {
        let (lane, stage) = (fragment::late_lane(), Shared::<Stage<T, ROWS>>::base());
        let offset = |address: u32| thread::opaque(address - stage.address());
        let input = field!(stage => Stage<T, ROWS>, input);
        let terms = field!(stage => Stage<T, ROWS>, terms).get(unit >> group_shift);
        Self {
            codes: offset(
                field!(stage => Stage<T, ROWS>, codes).packet(half * HALF_COLUMNS + lane, unit).address(),
            ),
            terms: offset(terms.get(half).get(lane / 4).address()),
            input: [0, 2]
                .map(|later| offset(input.packet(lane % 16, 4 * unit + later + lane / 16).address())),
        }
    }
}

fn multiply_unit<T: Half, const STRIPS: usize>(
    sums: &mut [[Sums; TILES]; STRIPS],
    stage: Shared<u8>,
    places: Places,
) {
    let codes = mma::load_matrices::<u32, false>(stage.bytes_on(places.codes));
    let terms: Packet<u32> = stage.bytes_on(places.terms).load();
    for step in 0..2 {
        let left: [_; STRIPS] = array::from_fn(|strip| {
            mma::load_matrices::<T, false>(
                stage.bytes_on(places.input[step as usize] + 16 * strip as u32 * ROW_BYTES),
            )
        });
        for tile in 0..TILES {
            let right =
                [0, 4].map(|bit| decode_nibbles::<T>(codes[tile] >> (8 * step + bit), terms.words[tile]));
            for strip in 0..STRIPS {
                mma::multiply::<T>(&mut sums[strip][tile], left[strip], right);
            }
        }
    }
}

/// Adds up the quarters, in order. Then a warp takes each 16 × 16 of the output through the epilogue.
fn finish<T: Half, const STRIPS: usize>(epilogue: &Epilogue, sums: [[Sums; TILES]; STRIPS], tile: Corner) {
    let (warp, exchange) = (warp::index(), Shared::<Exchange<STRIPS>>::base());
    let (strip, piece) = (warp / 4, warp % 4);
    let corner = tile.moved(16 * strip, 16 * piece);
    let biases = [false, epilogue.gated].map(|second| epilogue.biases::<T>(corner.column, second));
    let place =
        |warp: u32, strip: u32, tile: u32| exchange.get(warp).get(strip).get(tile).get(fragment::late_lane());
    thread::sync_block();
    for (strip, tile) in (0..STRIPS * TILES).map(|index| (index / TILES, index % TILES)) {
        place(warp, strip as u32, tile as u32).store(Packet::from_words(sums[strip][tile].map(f32::to_bits)));
    }
    thread::sync_block();
    let total = |piece: u32| {
        let mut total = [[0.0; 4]; 2];
        for quarter in 0..QUARTERS {
            let part = [0, 1].map(|i| place(2 * quarter + piece / 2, strip, piece % 2 * 2 + i).load());
            combine(&mut total, part.map(|sums| sums.words.map(f32::from_bits)), |sum, term| sum + term);
        }
        total
    };
    if strip < STRIPS as u32 && piece < 4 >> u32::from(epilogue.gated) {
        epilogue.finish::<T, 2>(total(piece), || total(piece + 2), biases, corner);
    }
}
