//! The convolution of a network's first layer, whose few channels would leave the other kernels mostly finding pixels.
//!
//! A block keeps 64 filters in shared memory, in the order of `mma`'s A operand, and its warps take tile after tile of
//! 32 pixels. A sum may take K in any order that both operands share, so a lane loads a *piece* of four channels
//! straight into its B operand. L1 serves the windows' overlap.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::mma::{self, AccFragment};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Global, Shared, Vector, copy, field, thread};

use super::convolution::Patches;
use super::epilogue::Epilogue;
use super::problem::Operand;
use crate::parts::divisor::Divisor;
use crate::parts::fragment;
use crate::parts::image::NOWHERE;
use crate::parts::schedule::every;
use crate::parts::vectors::{self, Widened, load_bits, opaque_pointer};

/// Channels in a piece.
pub const PIECE: usize = 4;
/// Filters of a block.
pub const FILTERS: usize = 64;
/// Pixels in a warp's tile.
pub const ROWS: u32 = 32;
/// Bytes of K in a step.
pub const STEP_BYTES: usize = 32;
/// Enough for 7 × 7 taps of 8 channels.
pub const MOST_STEPS: usize = 25;
/// Threads in a block. Fewer would stage the filters more often.
pub const THREADS: u32 = 256;
/// That leaves a thread 128 registers.
pub const BLOCKS_PER_SM: u32 = 2;

/// Neighbouring filters whose sums a lane holds, two from each fragment. It stores them at once.
const UNIT: usize = 8;
/// The lanes that share a pixel's K, or a filter's.
const QUAD: u32 = 4;
/// The A operands of a step.
const TILES: usize = FILTERS / 16;

/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// The pieces of the input are aligned, and the words of the filters.
    pub patches: Patches,
    pub filters: Operand,
    pub k: u32,
    pub steps: u32,
    /// The blocks that share out the filters.
    pub filter_blocks: Divisor<u32>,
    /// It has no addends, and its rows are whole, aligned vectors.
    pub epilogue: Epilogue,
}

/// How far a piece lies from its window's corner: in rows and columns, and in elements.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Tap {
    shift: [u32; 2],
    offset: usize,
}

#[repr(C)]
struct Step {
    /// Each lane's words of each A operand.
    weights: [[Vector<u32>; LANES as usize]; TILES],
    /// Those of each lane in a quad: one, or two of bytes.
    taps: [[Tap; QUAD as usize]; 2],
}

#[repr(C)]
struct Storage {
    /// The scales, and the biases.
    terms: [[Vector<f32>; FILTERS / 4]; 2],
    steps: [Step; MOST_STEPS],
}

/// The shared memory of a block with so many `steps`.
pub const fn shared_bytes(steps: usize) -> u32 {
    (size_of::<Storage>() - (MOST_STEPS - steps) * size_of::<Step>()) as u32
}

fn staged(step: u32) -> Shared<Step> {
    field!(Shared::base() => Storage, steps).get(step)
}

/// The sums of twice eight pixels.
type Sums = [[AccFragment; TILES]; 2];

/// The operands are `E`.
pub(super) fn run<E: Float, T: Float>(params @ Params { epilogue, .. }: &Params) {
    let (part, filter_block) = params.filter_blocks.div_rem(thread::block());
    let (first_filter, block_rows) = (filter_block as usize * FILTERS, THREADS / LANES * ROWS);
    stage_taps::<E>(params);
    thread::await_inputs();
    stage_filters::<E, T>(params, first_filter);
    copy::wait::<0>();
    thread::sync_block();
    let stride = params.filter_blocks.div_rem(thread::blocks()).0 * block_rows;
    for row in every((part * block_rows + warp::index() * ROWS) as usize, stride as usize, epilogue.rows) {
        let mut sums = multiply::<E>(params, row as u32);
        for half in 0..thread::opaque(2u32) {
            thread::keep_rolled();
            finish::<E, T>(epilogue, sums[0], [row + 16 * half as usize, first_filter]);
            sums[0] = sums[1];
        }
    }
}

/// The pieces that a lane has of each pixel in a step.
const fn pieces<E>() -> usize {
    2 / size_of::<E>()
}

fn stage_taps<E: Float>(Params { patches, k: end, steps, .. }: &Params) {
    let per_step = QUAD * pieces::<E>() as u32;
    for index in every(thread::index() as usize, THREADS as usize, (steps * per_step) as usize) {
        let (step, own, k) = (index as u32 / per_step, index as u32 % per_step, (index * PIECE) as u32);
        let shift = patches.shift(k);
        let offset = patches.input.offset(shift).wrapping_add(patches.tap_length.div_rem(k).1 as usize);
        let taps = field!(staged(step) => Step, taps).get(own % pieces::<E>() as u32);
        taps.get(own / pieces::<E>() as u32)
            .store(Tap { shift: if k < *end { shift } else { [NOWHERE; 2] }, offset });
    }
}

fn stage_filters<E: Float, T: Float>(Params { filters, k: end, steps, epilogue, .. }: &Params, first: usize) {
    const { assert!(THREADS == 2 * TILES as u32 * LANES) };
    let (own, lane) = (warp::index(), warp::lane());
    let filter = first + (lane / QUAD * UNIT as u32 + own) as usize;
    for step in 0..*steps {
        thread::keep_rolled();
        let words = field!(staged(step) => Step, weights).get(own / 2).get(lane).cast::<u32>();
        for word in 0..2 {
            let k = (2 * (step * QUAD + lane % QUAD) + word) * 4 / size_of::<E>() as u32;
            let source = filters.at::<E>([0; 2], filter, k as usize).cast();
            copy::start_word(words.at(2 * word + own % 2), source, filter < filters.rows && k < *end);
        }
    }
    copy::commit();
    if thread::index() < FILTERS as u32 {
        let filter = (first + thread::index() as usize).min(filters.rows - 1);
        let scale = f32::from_bits(load_bits(epilogue.scales[1].at(filter), size_of::<E>() == 1));
        let bias = T::from_word(load_bits::<T>(epilogue.bias.of().at(filter), epilogue.bias.is_some()), 0);
        let terms =
            |index| field!(Shared::base() => Storage, terms).get(index).cast::<f32>().at(thread::index());
        terms(0).store(scale);
        terms(1).store(bias);
    }
}

/// The sums of the tile from `first_row`.
fn multiply<E: Float>(Params { patches, steps, epilogue, .. }: &Params, first_row: u32) -> [Sums; 2] {
    let windows: [([u32; 2], Global<E>); 4] = array::from_fn(|i| {
        let (image, corner) = patches.window((first_row + fragment::row(i)).min(epilogue.rows as u32 - 1));
        (corner.map(thread::opaque), opaque_pointer(patches.input.at(image as usize, corner, 0)))
    });
    let load = |step: u32| -> [[u32; 2]; 4] {
        let taps = field!(staged(step) => Step, taps);
        let taps =
            [0, pieces::<E>() as u32 - 1].map(|piece| taps.get(piece).get(fragment::opaque_lane() % QUAD));
        let taps = if size_of::<E>() == 1 { taps.map(Shared::load) } else { [taps[0].load(); 2] };
        array::from_fn(|i| {
            let (corner, place) = windows[i];
            let source = |Tap { shift, offset }: Tap| {
                let pixel = [0, 1].map(|axis| corner[axis].wrapping_add(shift[axis]));
                (place.at(offset), patches.geometry.contains(pixel))
            };
            match (size_of::<E>(), source(taps[0])) {
                (1, _) => taps.map(source).map(|(place, exists)| load_bits::<u32>(place.cast(), exists)),
                (_, (place, true)) => place.cast().load(),
                _ => [0; 2],
            }
        })
    };
    let (mut sums, mut next) = ([[[[0.0; 4]; TILES]; 2]; 2], load(0));
    for step in 0..*steps {
        thread::keep_rolled();
        let pixels = next;
        next = load((step + 1).min(steps - 1));
        let weights = field!(staged(step) => Step, weights);
        let weights: [_; TILES] =
            array::from_fn(|tile| weights.get(tile as u32).get(fragment::opaque_lane()).load());
        for (tile, i) in (0..4 * TILES).map(|index| (index / 4, index % 4)) {
            mma::multiply::<E>(&mut sums[i / 2][i % 2][tile], weights[tile].words, pixels[i]);
        }
    }
    sums
}

/// Takes the sums of 16 pixels from `row` through the epilogue, in the same arithmetic as the other kernels.
#[inline(always)]
fn finish<E: Float, T: Float>(epilogue: &Epilogue, sums: Sums, [row, first_filter]: [usize; 2]) {
    let own = fragment::row(0);
    let terms = |index: u32| -> Widened {
        let halves =
            [0, 1].map(|half| field!(Shared::base() => Storage, terms).get(index).get(2 * own + half).load());
        array::from_fn(|i| halves[i / 4].get(i % 4))
    };
    let (scales, biases) = (if size_of::<E>() == 1 { terms(0) } else { [1.0; UNIT] }, terms(1));
    let mut results: [Widened; 4] = array::from_fn(|pixel| {
        array::from_fn(|i| {
            let sum = sums[pixel / 2][i / 2][i % 2 * 2 + pixel % 2];
            match size_of::<E>() {
                1 => fma(sum.to_bits() as i32 as f32 * epilogue.alpha, scales[i], biases[i]),
                _ => sum + biases[i],
            }
        })
    });
    epilogue.activation.apply(results.as_flattened_mut());
    let column = first_filter + own as usize * UNIT;
    for pixel in 0..4 {
        let row = row + fragment::column(pixel / 2) as usize + pixel % 2;
        let offset = row * epilogue.output.row_stride + column;
        if row >= epilogue.rows || column >= epilogue.columns {
            continue;
        }
        if size_of::<E>() == 1 && epilogue.output_factor > 0.0 {
            let results = results[pixel].map(|it| it * epilogue.output_factor);
            vectors::store_run::<i8, UNIT>(epilogue.output.address.of().at(offset), results);
        } else {
            vectors::store_run::<T, UNIT>(epilogue.output.address.of().at(offset), results[pixel]);
        }
    }
}
