//! The naive kernels that come before the products.

use ferrokern_simt::Float;
use ferrokern_simt::math::max_or_nan;

use super::route::{self, NO_KEY, TINY};
use super::sort::{self, NONE};
use crate::gemm::grouped::Entry;
use crate::parts::functions::exp;
use crate::parts::schedule::thread_items;

/// The largest of `count` logits, and the denominator of their softmax.
fn normalizer(count: u32, logit: impl Fn(u32) -> f32) -> (f32, f32) {
    let largest = (0..count).map(&logit).fold(f32::NEG_INFINITY, max_or_nan);
    (largest, (0..count).map(|index| exp(logit(index) - largest)).sum())
}

/// Of `count` keys, the first of the highest that rank after `previous`. Each is returned with its index.
fn next_best(count: u32, key: impl Fn(u32) -> u32, previous: Option<(u32, u32)>) -> (u32, u32) {
    (0..count).fold((NO_KEY, 0), |best, index| {
        let key = key(index);
        let is_later = previous.is_none_or(|(last, at)| key < last || key == last && index > at);
        if is_later && key > best.0 { (key, index) } else { best }
    })
}

pub(super) fn route<T: Float>(params: &route::Params) {
    for token in thread_items(params.tokens) {
        let logit = |expert: u32| params.logit::<T>(token, expert);
        let of_all = normalizer(params.experts, logit);
        let key = |expert: u32| params.key(logit(expert), params.correction(expert), of_all);
        let (mut kept, mut last) = (0u32, None);
        for _ in 0..params.kept_groups {
            let best = next_best(params.groups, |group| params.group_key(group, key), last);
            (kept, last) = (kept | 1 << best.1, Some(best));
        }
        let is_kept = |expert: u32| kept >> (expert / params.group_size.max(1)) & 1 == 1;
        last = None;
        for choice in 0..params.k {
            let best =
                next_best(params.experts, |expert| if is_kept(expert) { key(expert) } else { NO_KEY }, last);
            params.store(token, choice, best.1, 0.0);
            last = Some(best);
        }
        let chosen =
            |choice: u32| params.ids.of::<u32>().at(token * params.id_stride + choice as usize).load();
        let is_of_chosen = params.is_softmax_of_chosen();
        let normalizer =
            if is_of_chosen { normalizer(params.k, |choice| logit(chosen(choice))) } else { of_all };
        let score = |choice: u32| params.function(logit(chosen(choice)), normalizer);
        let total = if params.renormalizes && !is_of_chosen {
            (0..params.k).map(score).sum::<f32>() + TINY
        } else {
            1.0
        };
        (0..params.k).for_each(|choice| params.store(token, choice, chosen(choice), score(choice) / total));
    }
}

pub(super) fn list(params: &sort::Params) {
    for pair in thread_items(params.pairs as usize) {
        let (row, id) = (pair as u32, params.id(pair as u32));
        let entry = params.local(id).map(|group| Entry::of_row(group, row));
        params.check(row, id);
        params.lists[0].store(row, entry.unwrap_or_default());
        params.places.of().at(pair).store(if entry.is_some() { row } else { NONE });
        params.sources.of().at(pair).store(params.k.div_rem(row).0);
        if pair == 0 {
            params.used_rows.of().store(params.pairs);
        }
    }
}
