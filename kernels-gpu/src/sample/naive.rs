use core::cmp::Ordering;

use ferrokern_simt::Float;

use super::Params;
use super::random::gumbel;
use super::row::{Row, highest_threshold};
use super::settings::Culprit;
use crate::parts::reduce::Candidate;
use crate::parts::schedule::thread_items;

pub fn run<T: Float>(params: &Params) {
    let columns = params.segments.columns;
    for index in thread_items(params.segments.rows) {
        let written = if params.probabilities.is_some() { columns } else { 0 };
        let store =
            |id: u32, probability: f32| params.probabilities(index).at(id as usize).store(probability);
        if params.settings.active.is_idle(index) {
            (0..written).for_each(|id| store(id, 0.0));
            params.ids.of().at(index).store(0u32);
            continue;
        }
        let row = Row::<T>::new(params, index, true);
        let (rule, logits) = (row.rule, || (0..columns).map(|id| row.logit(id)));
        let top = logits().fold(f32::NEG_INFINITY, f32::max);
        let has_nan = (0..columns).any(|id| row.logits.get(id).is_nan());
        if has_nan || !logits().any(f32::is_finite) {
            let value = if has_nan { f32::NAN } else { top };
            params.settings.faults.report(Culprit::Logits, index, value.to_bits());
        }
        let mass = |threshold: f32| -> f64 {
            logits().map(|logit| if logit >= threshold { rule.weight(logit, top).into() } else { 0.0 }).sum()
        };
        let mut threshold = f32::NEG_INFINITY;
        if rule.top_k > 0 {
            let count = |threshold: f32| logits().map(|logit| u32::from(logit >= threshold)).sum::<u32>();
            threshold = highest_threshold::<T>(top, |threshold| count(threshold).cmp(&rule.top_k));
        }
        if rule.top_p < 1.0 {
            let nucleus = f64::from(rule.top_p) * mass(threshold);
            let judge =
                |threshold| if mass(threshold) < nucleus { Ordering::Less } else { Ordering::Greater };
            threshold = threshold.max(highest_threshold::<T>(top, judge));
        }
        threshold = threshold.max(rule.min_p_threshold(top));

        let mut best = Candidate::NONE;
        for (id, logit) in (0..).zip(logits()) {
            if logit >= threshold {
                let [a, b, c, d] = rule.draw.seeded(params.settings.row_seeds).words(id / 4);
                let [even, odd] = if id & 2 == 0 { [a, b] } else { [c, d] };
                let noise = if rule.is_greedy() { 0.0 } else { gumbel(if id & 1 == 0 { even } else { odd }) };
                best = best.or(Candidate { score: rule.log_weight(logit, top) + noise, id });
            }
        }
        let total = mass(threshold) as f32;
        for id in 0..written {
            let kept = if row.logit(id) >= threshold { rule.weight(row.logit(id), top) } else { 0.0 };
            store(id, if rule.is_greedy() { f32::from(id == best.id) } else { kept / total });
        }
        params.ids.of().at(index).store(best.id);
        params.settings.advance(index, &rule);
    }
}
