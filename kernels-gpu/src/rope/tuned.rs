//! A head has a span that rotates and a span that does not. A thread takes one vector from each half of a
//! span, so that it has both elements of its pairs in either layout, and does so in several heads. A head's
//! pieces go to neighbouring lanes, which share its norm by shuffles.

use core::array;

use ferrokern_simt::{Address, Float, Global, Vector, e4m3, thread};

use super::angle::{Angle, Position};
use super::scale::Scale;
use super::{Item, Params};
use crate::parts::schedule::{block_items, remaining};
use crate::parts::vectors::{self, Widened};

/// Threads in a block.
pub const THREADS: u32 = 128;
/// Heads that share a thread's sines and cosines. Computing those costs about four times as much as one rotation.
pub const THREAD_HEADS: usize = 4;
const MAX_PAIRS: usize = 8;

/// Where a thread's two vectors lie in a head.
struct Piece {
    columns: [u32; 2],
    counts: [u32; 2],
    rotates: bool,
}

impl Piece {
    fn new<T: Float>(params: &Params, index: u32) -> Self {
        let (width, pairs) = (T::PER_VECTOR as u32, params.pairs as u32);
        let rotating = pairs.div_ceil(width);
        let rotates = index < rotating;
        let (first, half, end) = match rotates {
            true => (index * width, if params.interleaved { rotating * width } else { pairs }, 2 * pairs),
            false => {
                let half = (params.pieces.value() as u32 - rotating) * width;
                (2 * pairs + (index - rotating) * width, half, params.head_dim as u32)
            }
        };
        let first_end = if rotates { half.min(end) } else { end };
        let counts = [first_end.saturating_sub(first), end.saturating_sub(first + half)];
        Self { columns: [first, first + half], counts, rotates }
    }

    /// Normalises `heads`, if there is a `weight`. The whole warp must call it.
    fn normalize<T: Float>(
        &self,
        params: &Params,
        weight: Address,
        heads: &mut [[Vector<T>; 2]; THREAD_HEADS],
        vectorized: bool,
    ) {
        // These loads are in flight during the shuffles.
        let weights: [Vector<T>; 2] = array::from_fn(|side| {
            let count = if weight.is_some() { self.counts[side] } else { 0 };
            vectors::load(weight.of().at(self.columns[side] as usize), count, vectorized)
        });
        // One head at a time, since all of them widened would spill.
        for head in 0..THREAD_HEADS {
            let factor = params.norm.factor_across(heads[head], params.pieces.value() as u32);
            if weight.is_some() {
                heads[head] = array::from_fn(|side| {
                    Vector::from_fn(|i| {
                        params.norm.apply(heads[head][side].get(i), factor, weights[side].get(i))
                    })
                });
            }
        }
    }

    /// Rotates `heads` if they do, and rounds them straight from `f32`. Each vector has as many elements as one of `T`.
    fn quantize<T: Float>(
        &self,
        params: &Params,
        item: &Item,
        heads: &[[Vector<T>; 2]; THREAD_HEADS],
        scales: [f32; THREAD_HEADS],
    ) -> [[Vector<e4m3>; 2]; THREAD_HEADS] {
        let round = |head: usize, sides: [Widened; 2]| {
            let scale = Scale::new(scales[head]);
            array::from_fn(|side| {
                Vector::from_fn(|i| if i < T::PER_VECTOR { scale.divide(sides[side][i]) } else { 0.0 })
            })
        };
        if !(self.rotates && item.of.rotates) {
            return array::from_fn(|head| {
                round(head, array::from_fn(|side| vectors::widen(heads[head][side])))
            });
        }
        let angles = self.angles::<T>(params, item.token);
        match params.interleaved {
            true => array::from_fn(|head| round(head, rotate_neighbours(heads[head], &angles))),
            false => array::from_fn(|head| round(head, rotate_halves(heads[head], &angles))),
        }
    }

    fn angles<T: Float>(&self, params: &Params, token: usize) -> [Angle; MAX_PAIRS] {
        let (position, per_side) = (params.positions.of().at(token).load(), T::PER_VECTOR / 2);
        let frequencies: [Vector<f32>; 2] = array::from_fn(|side| {
            let halved = self.columns[0] + (side * per_side) as u32;
            let pair = if params.interleaved { self.columns[side] / 2 } else { halved };
            let count = (params.pairs as u32).saturating_sub(pair).min(per_side as u32);
            vectors::gather(params.frequencies.of().at(pair as usize), 1, count)
        });
        let position = Position::new(position);
        array::from_fn(|i| {
            position.times(frequencies[i / per_side % 2].get(i % per_side)).scaled(params.scale)
        })
    }
}

pub fn run<T: Float, const NORMED: bool, const FP8: bool>(params: &Params, vectorized: bool) {
    thread::admit_next_kernel();
    prefetch_indices(params);
    for block in block_items(params.items().div_ceil(THREADS as usize)) {
        let index = block * THREADS as usize + thread::index() as usize;
        if NORMED {
            // The lanes past the last item must shuffle too. They take that item, without its heads.
            let item = params.item(index.min(params.items() - 1));
            move_piece::<T, true, FP8>(params, &item, index < params.items(), vectorized);
        } else if index < params.items() {
            move_piece::<T, false, FP8>(params, &params.item(index), true, vectorized);
        }
    }
    // Even with nothing to do, this kernel must not end before the previous one.
    thread::await_previous_kernel();
}

/// Prefetches the frequencies, positions and slots. When decoding, a layer's weights have evicted them from L2 since
/// their last use.
pub fn prefetch_indices(params: &Params) {
    let index = thread::index() as usize;
    let arrays = [
        (params.frequencies, params.pairs),
        (params.positions, params.tokens),
        (params.slots, params.tokens),
    ];
    for i in 0..arrays.len() {
        let (address, len) = arrays[i];
        if thread::block() == 0 && address.is_some() && index < len {
            address.of::<u32>().at(index).prefetch();
        }
    }
}

pub fn move_piece<T: Float, const NORMED: bool, const FP8: bool>(
    params: &Params,
    item: &Item,
    exists: bool,
    vectorized: bool,
) {
    let (piece, first_head) = (Piece::new::<T>(params, item.piece as u32), item.head_group * THREAD_HEADS);
    let head_count = if exists { remaining(first_head, item.of.heads, THREAD_HEADS as u32) } else { 0 };
    let count = |head: usize, side: usize| if (head as u32) < head_count { piece.counts[side] } else { 0 };
    let sides = |head: Global<T>| piece.columns.map(|column| head.at(column as usize));
    let sources = sides(item.of.source.head((0, item.token), first_head));
    // The wait comes after the index arithmetic, which is a good part of a decode step's work here.
    thread::await_previous_kernel();
    let mut heads: [[Vector<T>; 2]; THREAD_HEADS] = array::from_fn(|head| {
        let offset = head * item.of.source.head_stride;
        array::from_fn(|side| vectors::load(sources[side].at(offset), count(head, side), vectorized))
    });
    let slot = params.slot(item);
    let is_quantized = FP8 && item.of.appends;
    let scales: [f32; THREAD_HEADS] = array::from_fn(|head| {
        if is_quantized && (head as u32) < head_count {
            params.load_scale(item, first_head + head)
        } else {
            1.0
        }
    });
    if NORMED {
        piece.normalize(params, item.of.weight, &mut heads, vectorized);
    }
    if !exists {
        return;
    }
    if is_quantized {
        let quantized = piece.quantize(params, item, &heads, scales);
        let has_scale: [bool; THREAD_HEADS] =
            array::from_fn(|head| params.check_scale(item, first_head + head, scales[head]));
        let Some(destination) = params.destination(item, slot) else { return };
        for head in 0..THREAD_HEADS {
            let target = item.of.target.head::<e4m3>(destination, first_head + head);
            for side in 0..2 {
                let count = if has_scale[head] { count(head, side) } else { 0 };
                store_bytes::<T>(
                    target.at(piece.columns[side] as usize),
                    quantized[head][side],
                    count,
                    vectorized,
                );
            }
        }
        return;
    }
    if piece.rotates && item.of.rotates {
        let angles = piece.angles::<T>(params, item.token);
        heads = match params.interleaved {
            true => array::from_fn(|head| narrow(rotate_neighbours(heads[head], &angles))),
            false => array::from_fn(|head| narrow(rotate_halves(heads[head], &angles))),
        };
    }
    let Some(destination) = params.destination(item, slot) else { return };
    let targets = sides(item.of.target.head(destination, first_head));
    for head in 0..THREAD_HEADS {
        for side in 0..2 {
            let target = targets[side].at(head * item.of.target.head_stride);
            vectors::store(target, heads[head][side], count(head, side), vectorized);
        }
    }
}

/// [`vectors::store`] for the bytes that stand for a vector of `T`.
pub fn store_bytes<T: Float>(target: Global<e4m3>, bytes: Vector<e4m3>, count: u32, vectorized: bool) {
    match (vectorized, T::PER_VECTOR) {
        (true, _) if count == 0 => {}
        (true, 8) => target.cast().store([bytes.words[0], bytes.words[1]]),
        (true, _) => target.cast().store(bytes.words[0]),
        (false, width) => vectors::store_part(target, bytes, 0..count.min(width as u32)),
    }
}

fn narrow<T: Float>(sides: [Widened; 2]) -> [Vector<T>; 2] {
    array::from_fn(|side| Vector::from_fn(|i| sides[side][i]))
}

fn rotate_halves<T: Float>([x, y]: [Vector<T>; 2], angles: &[Angle; MAX_PAIRS]) -> [Widened; 2] {
    let rotated: [[f32; 2]; MAX_PAIRS] =
        array::from_fn(|i| angles[i].rotate(x.get(i % T::PER_VECTOR), y.get(i % T::PER_VECTOR)));
    array::from_fn(|side| array::from_fn(|i| rotated[i][side]))
}

fn rotate_neighbours<T: Float>(vectors: [Vector<T>; 2], angles: &[Angle; MAX_PAIRS]) -> [Widened; 2] {
    array::from_fn(|side| {
        let (vector, first) = (vectors[side], side * T::PER_VECTOR / 2);
        array::from_fn(|i| {
            let i = i % T::PER_VECTOR;
            angles[first + i / 2].rotate(vector.get(i & !1), vector.get(i | 1))[i % 2]
        })
    })
}
