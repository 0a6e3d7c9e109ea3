use ferrokern_kernels::sample::MAX_TEMPERATURE;
use ferrokern_kernels::sample::random::Draw;

use super::{Sample, Setting};
use crate::reference::{Expected, Tolerance, fetch};
use crate::{Element, Float, Reference, Result, Stream, View};

struct Rule {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    min_p: f64,
}

fn each<V: Element>(stream: &Stream, setting: Setting<V>, rows: usize) -> Result<Vec<V>> {
    match setting {
        Setting::All(value) => Ok(vec![value; rows]),
        Setting::Each(values) => stream.download(values),
    }
}

pub fn specify<T: Float>(op: &Sample<T>, stream: &Stream) -> Result<Reference> {
    let ([rows, columns], logits) = (op.logits.shape(), fetch(stream, op.logits)?);
    let draws = op.offsets.map(|offsets| fetch_draws(stream, op.seed, op.row_seeds, offsets)).transpose()?;
    let (temperature, top_k) = (each(stream, op.temperature, rows)?, each(stream, op.top_k, rows)?);
    let (top_p, min_p) = (each(stream, op.top_p, rows)?, each(stream, op.min_p, rows)?);
    let active = each(stream, op.active.map_or(Setting::All(1), Setting::Each), rows)?;
    let bitmask = op.bitmask.map(|it| stream.download(it)).transpose()?;
    let token = move |row: usize| {
        let is_allowed = |id: usize| {
            bitmask.as_ref().is_none_or(|it| it[row * columns.div_ceil(32) + id / 32] >> (id % 32) & 1 == 1)
        };
        let number = |(id, &logit): (usize, &f32)| {
            if logit.is_nan() || !is_allowed(id) { f64::NEG_INFINITY } else { logit.into() }
        };
        let logits: Vec<f64> = logits[row * columns..][..columns].iter().enumerate().map(number).collect();
        let [temperature, top_p, min_p] = [temperature[row], top_p[row], min_p[row]].map(f64::from);
        let is_random = temperature > 0.0
            && temperature.is_finite()
            && [top_p, min_p].iter().all(|p| (0.0..=1.0).contains(p));
        let id = match (&draws, usize::try_from(top_k[row])) {
            _ if active[row] == 0 => 0,
            (Some(draws), Ok(top_k)) if is_random => sample(
                &logits,
                &Rule { temperature: temperature.min(MAX_TEMPERATURE.into()), top_k, top_p, min_p },
                draws[row],
            ),
            _ => argmax(logits.into_iter()),
        };
        vec![Expected { value: id as f64, slack: 0.0 }]
    };
    Ok(Reference { tolerance: Tolerance::None, ..Reference::new(&[rows, 1], token) })
}

fn argmax(scores: impl Iterator<Item = f64>) -> usize {
    scores.enumerate().fold((0, f64::NEG_INFINITY), |best, next| if next.1 > best.1 { next } else { best }).0
}

fn sample(logits: &[f64], rule: &Rule, draw: Draw) -> usize {
    let mut kept = logits.to_vec();
    kept.sort_by(|a, b| b.total_cmp(a));
    let top = kept[0];
    let log_weight = |logit: f64| if logit == top { 0.0 } else { (logit - top) / rule.temperature };
    if let Some(&last) = rule.top_k.checked_sub(1).and_then(|index| kept.get(index)) {
        kept.retain(|&logit| logit >= last);
    }
    if rule.top_p < 1.0 {
        let nucleus = rule.top_p * kept.iter().map(|&logit| log_weight(logit).exp()).sum::<f64>();
        let mut likelier = 0.0;
        kept.retain(|&logit| {
            let is_inside = logit == top || likelier < nucleus;
            likelier += log_weight(logit).exp();
            is_inside
        });
    }
    kept.retain(|&logit| log_weight(logit).exp() >= rule.min_p);

    let threshold = kept[kept.len() - 1];
    gumbel_argmax(
        logits.iter().map(|&it| if it >= threshold { log_weight(it) } else { f64::NEG_INFINITY }),
        draw,
    )
}

/// The largest of the log-probabilities plus Gumbel noise is a draw from their distribution.
pub fn gumbel_argmax(log_weights: impl Iterator<Item = f64>, draw: Draw) -> usize {
    argmax(log_weights.enumerate().map(|(id, log_weight)| {
        let uniform = (f64::from(draw.words(id as u32 / 4)[id % 4]) + 0.5) / 2f64.powi(32);
        log_weight - (-(-uniform).ln_1p()).ln()
    }))
}

/// Each row's next draw.
pub fn fetch_draws(
    stream: &Stream,
    seed: u64,
    row_seeds: Option<View<i32, 2>>,
    offsets: View<i32, 1>,
) -> Result<Vec<Draw>> {
    let (seeds, offsets) =
        (row_seeds.map(|view| stream.download(view)).transpose()?, stream.download(offsets)?);
    let own = |words: &Vec<i32>, row: usize| {
        u64::from(words[2 * row + 1] as u32) << 32 | u64::from(words[2 * row] as u32)
    };
    let row = |row: usize| seeds.as_ref().map_or(row as u64, |words| own(words, row));
    Ok(offsets
        .iter()
        .enumerate()
        .map(|(index, &it)| Draw { seed, row: row(index), offset: it as u32 })
        .collect())
}
