//! The reference of the router.

use std::cmp::Ordering;

use ferrokern_kernels::experts::route::TINY;

use super::Route;
use super::route::Settings;
use crate::reference::{Expected, F32_ROUNDING, fetch, sum_error};
use crate::{Float, Result, Stream};

/// One token's.
pub struct Choices {
    /// Each id, with its weight.
    pub experts: Vec<(usize, Expected)>,
    /// Whether two scores are so close that `f32` may order them otherwise.
    pub is_near_tie: bool,
}

/// The router's arguments, on the host.
pub struct Router {
    logits: Vec<f32>,
    correction: Option<Vec<f32>>,
    experts: usize,
    settings: Settings,
}

impl Router {
    pub fn fetch<T: Float>(stream: &Stream, route: &Route<T>) -> Result<Self> {
        let (logits, correction) =
            (fetch(stream, route.logits)?, route.correction.map(|it| fetch(stream, it)));
        Ok(Self {
            logits,
            correction: correction.transpose()?,
            experts: route.logits.shape()[1],
            settings: route.settings,
        })
    }

    pub fn choose(&self, token: usize) -> Choices {
        let Settings { k, groups, scale, is_sigmoid, is_after_top_k, renormalizes } = self.settings;
        let logits = Vec::from_iter(
            self.logits[token * self.experts..][..self.experts].iter().map(|&it| f64::from(it)),
        );
        let (scores, exact) = (self.function(&logits), |value| Expected { value, slack: 0.0 });
        let keys = Vec::from_iter((0..self.experts).map(|expert| match &self.correction {
            None => exact(logits[expert]),
            Some(bias) => sum(
                if is_after_top_k { exact(logits[expert]) } else { scores[expert] },
                exact(bias[expert].into()),
            ),
        }));
        let ([groups, kept], mut is_near_tie) = (groups.unwrap_or([1, 1]), false);
        let size = self.experts / groups;
        let mut candidates = Vec::from_iter(0..self.experts);
        if kept < groups {
            let group_key = |group: &[Expected]| {
                let best = best(group, (0..size).collect(), size.min(2), &mut false);
                if self.correction.is_some() { sum(group[best[0]], group[best[1]]) } else { group[best[0]] }
            };
            let group_keys = Vec::from_iter(keys.chunks(size).map(group_key));
            let kept = best(&group_keys, (0..groups).collect(), kept, &mut is_near_tie);
            candidates.retain(|expert| kept.contains(&(expert / size)));
        }
        let ids = best(&keys, candidates, k, &mut is_near_tie);
        let is_of_chosen = !is_sigmoid && (is_after_top_k || renormalizes);
        let weights = match is_of_chosen {
            true => self.function(&Vec::from_iter(ids.iter().map(|&id| logits[id]))),
            false => ids.iter().map(|&id| scores[id]).collect(),
        };
        let total = if renormalizes && !is_of_chosen {
            weights.iter().copied().fold(exact(TINY.into()), sum)
        } else {
            exact(1.0)
        };
        let scaled = |Expected { value, slack }: Expected| {
            let factor = f64::from(scale) / total.value;
            let relative = total.slack / total.value + 2.0 * F32_ROUNDING;
            Expected { value: value * factor, slack: (slack + value * relative) * factor.abs() }
        };
        Choices { experts: ids.into_iter().zip(weights.into_iter().map(scaled)).collect(), is_near_tie }
    }

    /// The softmax of `logits`, or the sigmoid of each.
    fn function(&self, logits: &[f64]) -> Vec<Expected> {
        let largest = logits.iter().copied().max_by(|&a, &b| order(a, b)).unwrap_or(0.0);
        let total: f64 = logits.iter().map(|logit| (logit - largest).exp()).sum();
        let score = |&logit: &f64| {
            let (value, exponent, summed) = match self.settings.is_sigmoid {
                true => ((1.0 + (-logit).exp()).recip(), logit.min(0.0), 0.0),
                false => ((logit - largest).exp() / total, logit - largest, 2.0 * sum_error(logits.len())),
            };
            // The exponent is rounded three times, and past -88 the result is flushed to zero.
            let relative = (8.0 + 3.0 * exponent.abs().min(128.0)) * F32_ROUNDING + summed;
            Expected { value, slack: value * relative + f64::from(f32::MIN_POSITIVE) }
        };
        logits.iter().map(score).collect()
    }
}

fn sum(a: Expected, b: Expected) -> Expected {
    let value = a.value + b.value;
    Expected { value, slack: a.slack + b.slack + F32_ROUNDING * value.abs() }
}

/// NaN is the largest.
fn order(a: f64, b: f64) -> Ordering {
    a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}

/// The `count` best of `candidates` by their `keys`, of which equal ones keep their order.
fn best(keys: &[Expected], mut candidates: Vec<usize>, count: usize, is_near_tie: &mut bool) -> Vec<usize> {
    candidates.sort_by(|&a, &b| order(keys[b].value, keys[a].value));
    *is_near_tie |= candidates.windows(2).take(count).any(|pair| {
        let (gap, slack) =
            (keys[pair[0]].value - keys[pair[1]].value, keys[pair[0]].slack + keys[pair[1]].slack);
        gap > 0.0 && gap <= slack && slack.is_finite()
    });
    candidates.truncate(count);
    candidates
}
