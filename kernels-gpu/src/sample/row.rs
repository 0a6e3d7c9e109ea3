//! A row of logits, and a warp's passes over one segment of it. Past the check for it, a NaN logit reads as -∞.

use core::array;
use core::cmp::Ordering;

use ferrokern_simt::{Address, Float, ScalarKind, Vector, thread};

use super::Params;
use super::random::{Draw, gumbel};
use super::settings::Rule;
use crate::parts::reduce::{Candidate, WarpReduce};
use crate::parts::segments::Logits;

pub(super) struct Row<'a, T> {
    pub logits: Logits<'a, T>,
    row_seeds: Address,
    pub rule: Rule,
}

impl<'a, T: Float> Row<'a, T> {
    /// One of the threads that take a row `reports` its bad settings.
    pub fn new(params: &'a Params, row: usize, reports: bool) -> Self {
        let refuse = |culprit, value| {
            if reports {
                params.settings.faults.report(culprit, row, value);
            }
        };
        Self {
            logits: params.segments.row(row),
            row_seeds: params.settings.row_seeds,
            rule: params.settings.rule(row, params.segments.columns, refuse),
        }
    }

    pub fn logit(&self, id: u32) -> f32 {
        self.logits.get(id).max(f32::NEG_INFINITY)
    }

    /// Folds this lane's logits of the segment that reach `threshold` into `total`.
    #[inline(always)]
    pub fn fold<V: Copy>(&self, segment: u32, threshold: f32, total: V, add: impl Fn(V, f32) -> V) -> V {
        self.logits.fold(segment, total, |total, logit, _| {
            let logit = logit.max(f32::NEG_INFINITY);
            if logit >= threshold { add(total, logit) } else { total }
        })
    }

    /// The Gumbel noise of one token.
    pub fn noise(&self, id: u32) -> f32 {
        let [a, b, c, d] = self.rule.draw.seeded(self.row_seeds).words(id / 4);
        let [even, odd] = if id & 2 == 0 { [a, b] } else { [c, d] };
        gumbel(if id & 1 == 0 { even } else { odd })
    }

    /// The first of the segment's largest logits.
    pub fn argmax(&self, segment: u32) -> u32 {
        let or =
            |best: Candidate, logit: f32, id| best.or(Candidate { score: logit.max(f32::NEG_INFINITY), id });
        WarpReduce::best(self.logits.fold(segment, Candidate::NONE, or)).id
    }

    /// The winner among the segment's logits that reach `threshold`, scored against `top`, the largest of them.
    pub fn gumbel_argmax(&self, segment: u32, top: f32, threshold: f32) -> Candidate {
        let mut best = Candidate::NONE;
        self.logits.for_each(segment, |first, count, mut vector| {
            // One call of the generator serves four logits. Two side by side would not fit the registers.
            for quad in 0..count.div_ceil(4) {
                thread::keep_rolled();
                let logits: [f32; 4] = array::from_fn(|i| vector.get(i).max(f32::NEG_INFINITY));
                let mut noise = [0.0; 4];
                if logits[0].max(logits[1]).max(logits[2].max(logits[3])) >= threshold {
                    thread::keep_branch();
                    // This XOR changes nothing, since no id has its top bit set. It makes ptxas derive Philox's round
                    // keys here: hoisted out of the loop, they would spill.
                    let seed = self.rule.draw.seed ^ (first as i32 >> 31) as u64;
                    noise = Draw { seed, ..self.rule.draw }
                        .seeded(self.row_seeds)
                        .words(first / 4 + quad)
                        .map(gumbel);
                }
                for i in 0..4 {
                    let index = 4 * quad + i as u32;
                    if index < count && logits[i] >= threshold {
                        let score = self.rule.log_weight(logits[i], top) + noise[i];
                        best = best.or(Candidate { score, id: first + index });
                    }
                }
                vector = Vector::from_words([vector.words[2], vector.words[3], 0, 0]);
            }
        });
        WarpReduce::best(best)
    }
}

/// Binary search over the values of `T` for the highest threshold that keeps enough tokens.
///
/// `judge` compares what a threshold keeps with what is wanted: `Less` rules it out, and `Equal` ends the search. It
/// is asked about no threshold above `top`.
pub fn highest_threshold<T: Float>(top: f32, mut judge: impl FnMut(f32) -> Ordering) -> f32 {
    // Maps integer keys to floats in the same order. Keys below that of -∞ would be NaN, and are clamped to it.
    let number =
        |key: u32| f32::from_bits(if key >> 31 == 1 { key << 1 >> 1 } else { !key.max(0x007f_ffff) });
    let last_bit: u32 = match T::KIND {
        ScalarKind::F16 => 1 << 13,
        ScalarKind::Bf16 => 1 << 16,
        _ => 1,
    };
    let (mut key, mut bit) = (0, thread::opaque(1u32 << 31));
    while bit >= last_bit {
        if number(key | bit) <= top {
            let verdict = judge(number(key | bit));
            if verdict.is_ge() {
                key |= bit;
            }
            if verdict.is_eq() {
                break;
            }
        }
        bit >>= 1;
    }
    number(key)
}
