//! A consumer warp. It has 16 rows of the weight: neighbours, or eight gates and their values.
//!
//! Rows `g` and `g + 8` of its A operand are rows `2 * g` and `2 * g + 1` of those 16, so that a lane gets both rows'
//! scales and zero points in one load.

use core::array;

use ferrokern_simt::mma::{self, AccFragment};
use ferrokern_simt::quantized::decode_nibbles;
use ferrokern_simt::tma::ROW_BYTES;
use ferrokern_simt::wgmma::{self, Accumulator, Descriptor};
use ferrokern_simt::{Half, Shared, thread, warp};

use super::params::{
    ATOMS, COLUMNS, HALF_COLUMNS, INPUT_OFFSET, Params, SCALE_ZERO_BOX_COLUMNS, SCALE_ZERO_OFFSET,
};
use crate::gemm::int4::weight::STEP_UNITS;
use crate::parts::fragment;
use crate::parts::pipeline::Pipeline;
use crate::parts::schedule::remaining;
use crate::parts::tile::{SharedTile, Tile};

type QuantizedTile = Tile<u32, { COLUMNS as usize }>;
type ScaleZeroTile = Tile<u32, { STEP_UNITS as usize }, { (COLUMNS / SCALE_ZERO_BOX_COLUMNS) as usize }>;

/// The kernel's tallest tile has `MOST_TILES` × 8 rows of input.
pub fn run<T: Half, const MOST_TILES: usize>(params: &Params, mut pipeline: Pipeline<u8>, warp: u32) {
    let epilogue = &params.epilogue;
    for work in params.own_work() {
        thread::await_inputs();
        let places = Places::new(params, warp);
        let acc: [AccFragment; MOST_TILES] = if const { MOST_TILES == 8 } && params.tile_rows == 32 {
            multiply::<T, 4, _>(&mut pipeline, &places, work.steps)
        } else {
            multiply::<T, MOST_TILES, _>(&mut pipeline, &places, work.steps)
        };
        let origin = work.origin.moved(0, warp::index() * (16 >> u32::from(epilogue.gated)));
        let biases = [false, epilogue.gated].map(|second| epilogue.biases::<T>(origin.column, second));
        let warp_tiles = remaining(origin.row, epilogue.rows, params.tile_rows).div_ceil(16);
        for index in 0..if MOST_TILES == 2 { 1 } else { thread::opaque(warp_tiles) } {
            let warp_tile = transposed(fragment::select(acc.as_chunks::<2>().0, index));
            let origin = origin.moved(16 * index, 0);
            if epilogue.gated {
                epilogue.finish::<T, 1>([warp_tile[0]], || [warp_tile[1]], biases, origin);
            } else {
                epilogue.finish::<T, 2>(warp_tile, || warp_tile, biases, origin);
            }
        }
    }
}

/// The offsets in a stage at which this lane reads the 4-bit values of each atom, and the scales and zero points of
/// each unit.
struct Places {
    quantized: [u32; ATOMS as usize],
    scale_zero: [u32; STEP_UNITS as usize],
}

impl Places {
    fn new(params: &Params, warp: u32) -> Self {
        let (lane, start) = (fragment::opaque_lane(), Shared::<u8>::base());
        let row = |own: u32| {
            if params.epilogue.gated { own / 8 * HALF_COLUMNS + 8 * warp + own % 8 } else { 16 * warp + own }
        };
        let (named, held) = (row(lane % 8 * 2 + lane / 8 % 2), row(lane / 4 * 2));
        let quantized =
            |atom: u32| start.cast::<QuantizedTile>().vector(named, 2 * atom + lane / 16).address();
        let scale_zero = |unit: u32| {
            start
                .bytes_on::<ScaleZeroTile>(SCALE_ZERO_OFFSET)
                .vector(unit >> params.group_shift, held / 4)
                .address()
                + held % 4 * 4
        };
        Self {
            quantized: array::from_fn(|atom| thread::opaque(quantized(atom as u32) - start.address())),
            scale_zero: array::from_fn(|unit| thread::opaque(scale_zero(unit as u32) - start.address())),
        }
    }

    /// Loads an atom's 4-bit values, and their scales and zero points: a word of each for two units and this lane's
    /// two rows.
    fn load(&self, stage: Shared<u8>, atom: usize) -> [[u32; 4]; 2] {
        let scale_zero: [[u32; 2]; 2] =
            array::from_fn(|unit| stage.bytes_on(self.scale_zero[2 * atom + unit]).load());
        let quantized = mma::load_matrices::<u32, false>(stage.bytes_on(self.quantized[atom]));
        [quantized, array::from_fn(|i| scale_zero[i / 2][i % 2])]
    }
}

/// The main loop for `TILES` × 8 rows of input. Each atom is decoded while the previous one's `wgmma`s run.
fn multiply<T: Half, const TILES: usize, const MOST_TILES: usize>(
    pipeline: &mut Pipeline<u8>,
    places: &Places,
    mut steps: u32,
) -> [AccFragment; MOST_TILES] {
    let mut accumulator = Accumulator::<TILES>::ZERO;
    accumulator.pin();
    let (mut previous, mut has_previous) = (pipeline.peek(), 0);
    loop {
        thread::keep_rolled();
        let slot = pipeline.wait();
        let input = Descriptor::new(slot.data.at(INPUT_OFFSET), 0);
        for atom in 0..ATOMS {
            let [quantized, scale_zero] = places.load(slot.data, atom as usize);
            let operands: [[u32; 4]; 4] = array::from_fn(|k| {
                array::from_fn(|i| {
                    let word = k / 2 * 2 + i % 2;
                    thread::opaque(decode_nibbles::<T>(
                        quantized[word] >> (k % 2 * 8 + i / 2 * 4),
                        scale_zero[word],
                    ))
                })
            });
            wgmma::fence();
            for k in 0..4 {
                let right = input.bytes_on(atom * 8 * TILES as u32 * ROW_BYTES + 32 * k as u32);
                accumulator.multiply_registers::<T, false>(operands[k], right, true);
            }
            wgmma::commit();
            wgmma::wait::<1>();
            if atom == 0 {
                previous.release_to_cluster(has_previous);
            }
        }
        (previous, has_previous, steps) = (slot, thread::opaque(1), steps - 1);
        if steps == 0 {
            break;
        }
    }
    wgmma::wait::<0>();
    previous.release();
    let acc = accumulator.fragments();
    array::from_fn(|tile| acc[tile % TILES])
}

/// Transposes two fragments of the accumulator into a 16 × 16 tile of the output.
fn transposed(acc: [AccFragment; 2]) -> [AccFragment; 2] {
    let lane = fragment::opaque_lane();
    array::from_fn(|tile| {
        let source = 16 * tile as u32 + lane % 4 * 4 + lane / 8;
        array::from_fn(|i| {
            let [even, odd] =
                [0, 1].map(|row| warp::broadcast(acc[i / 2][i % 2 * 2 + row].to_bits(), source));
            f32::from_bits(if lane & 4 == 0 { even } else { odd })
        })
    })
}
