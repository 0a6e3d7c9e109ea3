//! Chooses each token's experts and their weights.
//!
//! A warp keeps a key for each expert in shared memory, which orders as the expert's score does. Each lane owns a run
//! of neighbours, so among equal keys the lowest lane has the lowest expert.

use core::array;

use ferrokern_simt::math::max_or_nan;
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Float, Shared, thread};

use crate::parts::functions::exp;
use crate::parts::reduce::WarpReduce;
use crate::parts::schedule::{admit_and_await, every};

/// The most experts.
pub const MAX_EXPERTS: u32 = crate::gemm::grouped::MAX_GROUPS as u32;
/// The most experts of a token, and the most groups. A lane holds each.
pub const MAX_CHOICES: u32 = LANES;
/// Threads in a block.
pub const THREADS: u32 = 4 * LANES;
/// What DeepSeek adds to a sum of sigmoids before it divides by that.
pub const TINY: f32 = 1e-20;

/// Loads that a lane has in flight.
const BURST: u32 = 8;
/// The key of an expert that cannot be chosen. It is below that of any number.
pub(super) const NO_KEY: u32 = 0;

/// The kernels' parameters. Strides are in elements.
#[derive(Clone, Copy, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub logits: Address,
    pub logit_stride: usize,
    /// An `f32` for each expert, which is added to its score for the choice alone; or null.
    pub correction: Address,
    pub ids: Address,
    pub id_stride: usize,
    /// It may be null.
    pub weights: Address,
    pub weight_stride: usize,
    pub tokens: usize,
    pub experts: u32,
    pub k: u32,
    /// Groups of experts, the experts in each, and how many of the best groups a token chooses from.
    pub groups: u32,
    pub group_size: u32,
    pub kept_groups: u32,
    pub scale: f32,
    pub is_sigmoid: bool,
    /// Whether the logits themselves are the scores, and the function applies to the chosen ones alone.
    pub is_after_top_k: bool,
    pub renormalizes: bool,
}

/// The shared memory of a warp.
pub const fn key_bytes(experts: u32) -> u32 {
    4 * (experts + experts.div_ceil(LANES))
}

/// Maps a score to an integer of the same order. NaN is the largest, as in PyTorch's `topk`.
pub(super) fn key(score: f32) -> u32 {
    // The sum makes both zeros the same.
    let bits = (score + 0.0).to_bits();
    if score.is_nan() { u32::MAX } else { bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) }
}

fn score_of(key: u32) -> f32 {
    f32::from_bits(if key >> 31 == 1 { key << 1 >> 1 } else { !key })
}

/// The largest logit of a softmax, and its denominator.
pub(super) type Normalizer = (f32, f32);

impl Params {
    pub(super) fn logit<T: Float>(&self, token: usize, expert: u32) -> f32 {
        self.logits.of::<T>().at(token * self.logit_stride + expert as usize).load().to_f32()
    }

    pub(super) fn function(&self, logit: f32, (largest, total): Normalizer) -> f32 {
        if self.is_sigmoid { 1.0 / (1.0 + exp(-logit)) } else { exp(logit - largest) / total }
    }

    /// The key of an expert. Without a correction the logits order the experts, and more finely than their scores.
    pub(super) fn key(&self, logit: f32, correction: f32, normalizer: Normalizer) -> u32 {
        let is_scored = self.correction.is_some() && !self.is_after_top_k;
        key(if is_scored { self.function(logit, normalizer) } else { logit } + correction)
    }

    pub(super) fn correction(&self, expert: u32) -> f32 {
        if self.correction.is_some() { self.correction.of().at(expert as usize).load() } else { 0.0 }
    }

    /// The key of a `group`: the sum of its two best scores, or without a correction its best.
    pub(super) fn group_key(&self, group: u32, key_of: impl Fn(u32) -> u32) -> u32 {
        let (mut best, mut second) = (NO_KEY, NO_KEY);
        for expert in group * self.group_size..(group + 1) * self.group_size {
            thread::keep_rolled();
            let key = key_of(expert);
            (best, second) = (best.max(key), second.max(best.min(key)));
        }
        if self.correction.is_some() { key(score_of(best) + score_of(second)) } else { best }
    }

    /// Whether the weights are a softmax over the chosen experts alone.
    pub(super) fn is_softmax_of_chosen(&self) -> bool {
        !self.is_sigmoid && (self.is_after_top_k || self.renormalizes)
    }

    /// Has the whole warp route a `token`, in the shared memory at `keys`. The first k lanes return its experts.
    pub(super) fn route<T: Float>(&self, token: usize, keys: Shared<u32>) -> u32 {
        // The padding puts the starts of the lanes' runs in different banks.
        let (lane, slot) = (warp::lane(), |expert: u32| keys.at(expert + expert / LANES));
        let normalizer = self.fill_keys::<T>(token, slot);
        warp::sync();
        if self.kept_groups < self.groups {
            self.drop_groups(slot);
        }
        let expert = self.choose(slot);
        let is_choice = lane < self.k;
        let logit = if is_choice { self.logit::<T>(token, expert) } else { f32::NEG_INFINITY };
        let weight = if self.is_softmax_of_chosen() {
            let term = exp(logit - WarpReduce::max_or_nan(logit));
            term / WarpReduce::sum(term)
        } else {
            let score = self.function(logit, normalizer);
            if self.renormalizes { score / (WarpReduce::sum(score) + TINY) } else { score }
        };
        if is_choice {
            self.store(token, lane, expert, weight);
        }
        expert
    }

    pub(super) fn store(&self, token: usize, choice: u32, expert: u32, weight: f32) {
        self.ids.of().at(token * self.id_stride + choice as usize).store(expert);
        if self.weights.is_some() {
            self.weights.of().at(token * self.weight_stride + choice as usize).store(weight * self.scale);
        }
    }

    fn fill_keys<T: Float>(&self, token: usize, slot: impl Fn(u32) -> Shared<u32>) -> Normalizer {
        let logit = |expert: u32| slot(expert).cast::<f32>();
        let mut largest = f32::NEG_INFINITY;
        self.in_bursts(
            |expert| self.logit::<T>(token, expert),
            |expert, loaded| {
                logit(expert).store(loaded);
                largest = max_or_nan(largest, loaded);
            },
        );
        let mut normalizer = (0.0, 1.0);
        if !self.is_sigmoid && !self.is_after_top_k && (!self.renormalizes || self.correction.is_some()) {
            let largest = WarpReduce::max_or_nan(largest);
            let own = every(warp::lane() as usize, LANES as usize, self.experts as usize);
            normalizer =
                (largest, WarpReduce::sum(own.map(|it| exp(logit(it as u32).load() - largest)).sum()));
        }
        self.in_bursts(
            |expert| self.correction(expert),
            |expert, correction| slot(expert).store(self.key(logit(expert).load(), correction, normalizer)),
        );
        normalizer
    }

    /// Has each lane `visit` every 32nd expert, with what `load` gives for it.
    fn in_bursts(&self, load: impl Fn(u32) -> f32, mut visit: impl FnMut(u32, f32)) {
        for first in every(warp::lane() as usize, (BURST * LANES) as usize, self.experts as usize) {
            thread::keep_rolled();
            let expert = |i: usize| first as u32 + i as u32 * LANES;
            let loaded: [f32; BURST as usize] = array::from_fn(|i| load(expert(i).min(self.experts - 1)));
            for i in 0..BURST as usize {
                if expert(i) < self.experts {
                    visit(expert(i), loaded[i]);
                }
            }
        }
    }

    /// Takes the keys from the experts of all but the best groups.
    fn drop_groups(&self, slot: impl Fn(u32) -> Shared<u32>) {
        let group = warp::lane();
        let own =
            if group < self.groups { self.group_key(group, |expert| slot(expert).load()) } else { NO_KEY };
        let mut better = 0;
        for other in 0..self.groups {
            let key = warp::broadcast(own, other);
            better += u32::from(key > own || key == own && other < group);
        }
        if group < self.groups && better >= self.kept_groups {
            (group * self.group_size..(group + 1) * self.group_size)
                .for_each(|expert| slot(expert).store(NO_KEY));
        }
        warp::sync();
    }

    /// Returns in each of the first k lanes the expert of that rank.
    fn choose(&self, slot: impl Fn(u32) -> Shared<u32>) -> u32 {
        let (lane, run) = (warp::lane(), self.experts.div_ceil(LANES));
        let own_run = lane * run..self.experts.min((lane + 1) * run);
        let mut best = own_run.fold((NO_KEY, 0), |best, expert| {
            let key = slot(expert).load();
            if key > best.0 { (key, expert) } else { best }
        });
        warp::sync();
        // The highest key, and the lowest lane that has it.
        let highest = |key: u32| {
            let highest = warp::max(key);
            (highest, warp::ballot(key == highest).trailing_zeros())
        };
        let mut own = 0;
        for rank in 0..self.k {
            thread::keep_rolled();
            let (_, winner) = highest(best.0);
            let expert = warp::broadcast(best.1, winner);
            own = if lane == rank { expert } else { own };
            // The whole warp searches the winner's run again, with a lane for each expert.
            let (first, candidate) = (winner * run, winner * run + lane);
            if candidate == expert {
                slot(expert).store(NO_KEY);
            }
            let exists = (lane < run) & (candidate < self.experts);
            let (key, index) = highest(if exists { slot(candidate).load() } else { NO_KEY });
            best = if lane == winner { (key, first + index) } else { best };
        }
        // The next token's keys are written by other lanes.
        warp::sync();
        own
    }
}

pub(super) fn run<T: Float>(params: &Params) {
    admit_and_await();
    let (own, warps) = (warp::index(), (THREADS / LANES) as usize);
    let first = thread::block() as usize * warps + own as usize;
    for token in every(first, thread::blocks() as usize * warps, params.tokens) {
        params.route::<T>(token, Shared::<u8>::base().bytes_on(own * key_bytes(params.experts)));
    }
}
