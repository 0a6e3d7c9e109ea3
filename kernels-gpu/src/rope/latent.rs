//! The append to a latent cache. A token's row is its latent values under an RMS norm, then its rotated key.
//!
//! The first blocks take the rows, with a warp for each of those two parts. The others rotate the queries.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::{Address, Float, Global, Vector, e4m3, thread, warp};

use super::angle::Position;
use super::scale::Scale;
use super::{Culprit, Heads, Norm, PADDING, THREADS, tuned};
use crate::parts::divisor::Divisor;
use crate::parts::faults::Faults;
use crate::parts::reduce::{across_lanes, compensated_sum};
use crate::parts::schedule::{block_items, every, thread_items};
use crate::parts::vectors;

/// The most latent values of a token, which a warp holds in registers.
pub const MAX_WIDTH: usize = 512;
/// The rows of one block.
const BLOCK_ROWS: usize = (THREADS / warp::LANES / 2) as usize;
/// The most vectors that a lane holds, which are those of `f32`.
const LANE_VECTORS: usize = MAX_WIDTH / 4 / warp::LANES as usize;

/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// The rotation, and the move of the queries.
    pub rope: super::Params,
    /// The queries' work items. Zero if another kernel takes those.
    pub query_items: usize,
    pub source: Heads,
    pub cache: Heads,
    /// One for each of the `width` latent values.
    pub weight: Address,
    /// `i32`, one for each token.
    pub slots: Address,
    /// An `f32`, if the cache is `e4m3`. Otherwise null.
    pub scale: Address,
    /// Slots in the cache.
    pub room: usize,
    pub page_size: Divisor<usize>,
    pub faults: Faults,
    pub norm: Norm,
    pub width: u32,
    /// Whether the latent values and their weights are whole, aligned vectors.
    pub vectorized: bool,
}

/// A token's row in the cache.
#[derive(Clone, Copy)]
struct Target {
    /// Its page, and its place in that.
    place: (usize, usize),
    scale: Scale,
}

impl Params {
    /// The blocks that the tuned kernel has work for.
    pub fn blocks(&self) -> usize {
        self.row_blocks() + self.query_items.div_ceil(THREADS as usize)
    }

    fn row_blocks(&self) -> usize {
        self.rope.tokens.div_ceil(BLOCK_ROWS)
    }

    fn source<T>(&self, token: usize) -> Global<T> {
        self.source.head((0, token), 0)
    }

    /// None if the token is skipped. One of its threads `reports` a bad slot or scale.
    fn target(&self, token: usize, reports: bool) -> Option<Target> {
        let slot = self.slots.of::<i32>().at(token).load();
        let scale = if self.scale.is_some() { self.scale.of().load() } else { 1.0 };
        let has_slot = slot >= 0 && (slot as usize) < self.room;
        if reports && !has_slot && slot != PADDING {
            self.faults.report(Culprit::Slots, token, slot as u32);
        }
        if reports && token == 0 && !Scale::is_good(scale) {
            self.faults.report(Culprit::CacheScale, 0, scale.to_bits());
        }
        (has_slot && Scale::is_good(scale))
            .then(|| Target { place: self.page_size.div_rem(slot as usize), scale: Scale::new(scale) })
    }

    fn store<T: Float>(&self, Target { place, scale }: Target, column: usize, value: f32) {
        if self.scale.is_some() {
            self.cache.head(place, 0).at(column).store(e4m3::from_f32(scale.divide(value)));
        } else {
            self.cache.head(place, 0).at(column).store(T::from_f32(value));
        }
    }

    /// The columns of a pair of the token's key, and their values once it has rotated.
    fn rotated<T: Float>(&self, token: usize, pair: usize) -> [(usize, f32); 2] {
        let (rope, key) = (&self.rope, self.width as usize);
        let [i, j] = if rope.interleaved { [2 * pair, 2 * pair + 1] } else { [pair, rope.pairs + pair] };
        let (x, y) = (self.source::<T>(token).at(key + i).load(), self.source::<T>(token).at(key + j).load());
        let (position, frequency) =
            (rope.positions.of().at(token).load(), rope.frequencies.of().at(pair).load());
        let angle = Position::new(position).times(frequency).scaled(rope.scale);
        let [x, y] = angle.rotate(x.to_f32(), y.to_f32());
        [(key + i, x), (key + j, y)]
    }

    /// Rotates and stores every `step`th pair of the token's key, from `first`.
    fn append_key<T: Float>(&self, token: usize, first: usize, step: usize) {
        for pair in every(first, step, self.rope.pairs) {
            thread::keep_rolled();
            let rotated = self.rotated::<T>(token, pair);
            if let Some(target) = self.target(token, false) {
                (0..2).for_each(|side| self.store::<T>(target, rotated[side].0, rotated[side].1));
            }
        }
    }

    /// Has the warp normalise and store the token's latent values.
    fn append_latent<T: Float>(&self, token: usize) {
        let held = MAX_WIDTH / T::PER_VECTOR / warp::LANES as usize;
        let column = |index: usize| (index * warp::LANES as usize + warp::lane() as usize) * T::PER_VECTOR;
        let count = |index: usize| self.width.saturating_sub(column(index) as u32);
        let load = |row: Global<T>| -> [Vector<T>; LANE_VECTORS] {
            let own = |index| vectors::load(row.at(column(index)), count(index), self.vectorized);
            array::from_fn(|index| if index < held { own(index) } else { Vector::ZERO })
        };
        let (values, weights) = (load(self.source(token)), load(self.weight.of()));
        let target = self.target(token, warp::lane() == 0);
        let element = |i: usize| values[i / T::PER_VECTOR].get(i % T::PER_VECTOR);
        let squares = (0..held * T::PER_VECTOR).fold(0.0, |sum, i| fma(element(i), element(i), sum));
        let factor = self.norm.factor(across_lanes(squares, warp::LANES, |a, b| a + b));
        let Some(Target { place, scale }) = target else { return };
        for index in 0..held {
            let normed = Vector::<T>::from_fn(|i| {
                self.norm.apply(values[index].get(i), factor, weights[index].get(i))
            });
            if self.scale.is_some() {
                let bytes =
                    Vector::from_fn(|i| if i < T::PER_VECTOR { scale.divide(normed.get(i)) } else { 0.0 });
                let start = self.cache.head(place, 0).at(column(index));
                tuned::store_bytes::<T>(start, bytes, count(index), self.vectorized);
            } else {
                vectors::store(
                    self.cache.head(place, 0).at(column(index)),
                    normed,
                    count(index),
                    self.vectorized,
                );
            }
        }
    }
}

pub(super) fn run<T: Float>(params: &Params) {
    let (rope, own_warp) = (&params.rope, warp::index() as usize);
    thread::admit_next_kernel();
    tuned::prefetch_indices(rope);
    for block in block_items(params.blocks()) {
        if let Some(block) = block.checked_sub(params.row_blocks()) {
            let index = block * THREADS as usize + thread::index() as usize;
            if index < params.query_items {
                tuned::move_piece::<T, false, false>(rope, &rope.item(index), true, true);
            }
            continue;
        }
        let token = block * BLOCK_ROWS + own_warp / 2;
        thread::await_previous_kernel();
        if token < rope.tokens && own_warp.is_multiple_of(2) {
            params.append_latent::<T>(token);
        } else if token < rope.tokens {
            params.append_key::<T>(token, warp::lane() as usize, warp::LANES as usize);
        }
    }
    // Even with nothing to do, this kernel must not end before the previous one.
    thread::await_previous_kernel();
}

pub(super) fn naive<T: Float>(params: &Params) {
    for token in thread_items(params.rope.tokens) {
        let Some(target) = params.target(token, true) else { continue };
        let (value, columns) =
            (|row: Global<T>, i: usize| row.at(i).load().to_f32(), 0..params.width as usize);
        let values = columns.clone().map(|column| value(params.source(token), column));
        let factor = params.norm.factor(compensated_sum(values.map(|value| value * value)));
        for column in columns {
            thread::keep_rolled();
            let normed = params.norm.apply(
                value(params.source(token), column),
                factor,
                value(params.weight.of(), column),
            );
            params.store::<T>(target, column, T::from_f32(normed).to_f32());
        }
        params.append_key::<T>(token, 0, 1);
    }
}
