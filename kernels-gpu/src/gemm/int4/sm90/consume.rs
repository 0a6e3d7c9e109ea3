//! A consumer warp. It has 16 rows of the weight: neighbours, or eight gates and their values.
//!
//! Rows `g` and `g + 8` of its operand are rows `2 * g` and `2 * g + 1` of those, so that a lane's terms lie together.

use core::array;

use ferrokern_simt::mma::{self, Sums};
use ferrokern_simt::quantized::decode_nibbles;
use ferrokern_simt::tma::ROW_BYTES;
use ferrokern_simt::wgmma::{self, Accumulator, Descriptor};
use ferrokern_simt::{Half, Shared, thread, warp};

use super::{COLUMNS, HALF_COLUMNS, INPUT_OFFSET, Params, SLABS, STEP_UNITS, TERM_BOX_COLUMNS, TERMS_OFFSET};
use crate::parts::fragment;
use crate::parts::pipeline::Ring;
use crate::parts::schedule::remaining;
use crate::parts::tile::{SharedTile, Tile};

type Codes = Tile<u32, { COLUMNS as usize }>;
type Terms = Tile<u32, { STEP_UNITS as usize }, { (COLUMNS / TERM_BOX_COLUMNS) as usize }>;

/// `MOST_TILES` of sums hold the kernel's most rows of input.
pub fn run<T: Half, const MOST_TILES: usize>(params: &Params, mut ring: Ring<u8>, warp: u32) {
    let epilogue = &params.epilogue;
    for work in params.own_work() {
        thread::await_inputs();
        let places = Places::new(params, warp);
        let sums: [Sums; MOST_TILES] = if const { MOST_TILES == 8 } && params.tile_rows == 32 {
            multiply::<T, 4, _>(&mut ring, &places, work.steps)
        } else {
            multiply::<T, MOST_TILES, _>(&mut ring, &places, work.steps)
        };
        let corner = work.corner.moved(0, warp::index() * (16 >> u32::from(epilogue.gated)));
        let biases = [false, epilogue.gated].map(|second| epilogue.biases::<T>(corner.column, second));
        let strips = remaining(corner.row, epilogue.rows, params.tile_rows).div_ceil(16);
        for index in 0..if MOST_TILES == 2 { 1 } else { thread::opaque(strips) } {
            let strip = transposed(fragment::select(sums.as_chunks::<2>().0, index));
            let corner = corner.moved(16 * index, 0);
            if epilogue.gated {
                epilogue.finish::<T, 1>([strip[0]], || [strip[1]], biases, corner);
            } else {
                epilogue.finish::<T, 2>(strip, || strip, biases, corner);
            }
        }
    }
}

/// Where in a stage this lane reads: codes for each slab, and terms for each unit.
struct Places {
    codes: [u32; SLABS as usize],
    terms: [u32; STEP_UNITS as usize],
}

impl Places {
    fn new(params: &Params, warp: u32) -> Self {
        let (lane, start) = (fragment::late_lane(), Shared::<u8>::base());
        let row = |own: u32| {
            if params.epilogue.gated { own / 8 * HALF_COLUMNS + 8 * warp + own % 8 } else { 16 * warp + own }
        };
        let (named, held) = (row(lane % 8 * 2 + lane / 8 % 2), row(lane / 4 * 2));
        let codes = |slab: u32| start.cast::<Codes>().packet(named, 2 * slab + lane / 16).address();
        let terms = |unit: u32| {
            start.bytes_on::<Terms>(TERMS_OFFSET).packet(unit >> params.group_shift, held / 4).address()
                + held % 4 * 4
        };
        Self {
            codes: array::from_fn(|slab| thread::opaque(codes(slab as u32) - start.address())),
            terms: array::from_fn(|unit| thread::opaque(terms(unit as u32) - start.address())),
        }
    }

    /// For each of a slab's two units, a word of codes and a word of terms for each of this lane's two rows.
    fn load(&self, stage: Shared<u8>, slab: usize) -> [[u32; 4]; 2] {
        let terms: [[u32; 2]; 2] = array::from_fn(|unit| stage.bytes_on(self.terms[2 * slab + unit]).load());
        let codes = mma::load_matrices::<u32, false>(stage.bytes_on(self.codes[slab]));
        [codes, array::from_fn(|i| terms[i / 2][i % 2])]
    }
}

/// Sums a tile of `TILES` × 8 rows of input. Each slab is decoded while the previous one's products run.
fn multiply<T: Half, const TILES: usize, const MOST_TILES: usize>(
    ring: &mut Ring<u8>,
    places: &Places,
    mut steps: u32,
) -> [Sums; MOST_TILES] {
    let mut accumulator = Accumulator::<TILES>::ZERO;
    accumulator.pin();
    let (mut previous, mut has_previous) = (ring.peek(), 0);
    loop {
        thread::keep_rolled();
        let slot = ring.wait();
        let input = Descriptor::new(slot.data.at(INPUT_OFFSET), 0);
        for slab in 0..SLABS {
            let [codes, terms] = places.load(slot.data, slab as usize);
            let operands: [[u32; 4]; 4] = array::from_fn(|k| {
                array::from_fn(|i| {
                    let word = k / 2 * 2 + i % 2;
                    thread::opaque(decode_nibbles::<T>(codes[word] >> (k % 2 * 8 + i / 2 * 4), terms[word]))
                })
            });
            wgmma::fence();
            for k in 0..4 {
                let right = input.bytes_on(slab * 8 * TILES as u32 * ROW_BYTES + 32 * k as u32);
                accumulator.multiply_registers::<T, false>(operands[k], right, true);
            }
            wgmma::commit();
            wgmma::wait::<1>();
            if slab == 0 {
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
    let sums = accumulator.sums();
    array::from_fn(|tile| sums[tile % TILES])
}

/// The strip of the output that two tiles of sums hold.
fn transposed(sums: [Sums; 2]) -> [Sums; 2] {
    let lane = fragment::late_lane();
    array::from_fn(|tile| {
        let source = 16 * tile as u32 + lane % 4 * 4 + lane / 8;
        array::from_fn(|i| {
            let [even, odd] =
                [0, 1].map(|row| warp::broadcast(sums[i / 2][i % 2 * 2 + row].to_bits(), source));
            f32::from_bits(if lane & 4 == 0 { even } else { odd })
        })
    })
}
