use super::Attention;
use crate::reference::{Expected, Tolerance, fetch};
use crate::{Float, Reference, Result, Stream};

pub fn specify<T: Float>(op: &Attention<T>, stream: &Stream) -> Result<Reference> {
    let ([_, queries, heads, dim], [_, keys, kv_heads, _]) = (op.query.shape(), op.key.shape());
    let (q, k, v) = (fetch(stream, op.query)?, fetch(stream, op.key)?, fetch(stream, op.value)?);
    let (scale, causal) = (op.effective_scale(), op.causal);
    let row = move |row: usize| {
        let (batch, query, head) = (row / heads / queries, row / heads % queries, row % heads);
        let visible = if causal { keys.saturating_sub(queries - 1 - query) } else { keys };
        let start = |key: usize| ((batch * keys + key) * kv_heads + head / (heads / kv_heads)) * dim;
        let tokens: Vec<_> =
            (0..visible).map(|key| (&k[start(key)..][..dim], &v[start(key)..][..dim])).collect();
        let q = &q[row * dim..][..dim];

        expect(q, &tokens, scale, |x| T::from_f32(x as f32).to_f32().into())
    };
    let whole = Reference::new(&op.query.shape(), row);
    Ok(Reference { work: 4 * keys, edge_rows: 128 * heads, tolerance: Tolerance::LargestSlack, ..whole })
}

/// The exact result, with twice the error of a plain implementation that stores what `round` leaves.
fn expect(q: &[f32], tokens: &[(&[f32], &[f32])], scale: f64, round: fn(f64) -> f64) -> Vec<Expected> {
    let exact = attend(q, tokens, scale, |x| x, |x| x);
    let plain = attend(q, tokens, scale, |x| f64::from(x as f32), round);
    exact
        .into_iter()
        .zip(plain)
        .map(|(value, plain)| Expected { value, slack: 2.0 * (plain - value).abs() })
        .collect()
}

/// One query over its visible keys and values. `accumulate` rounds each running sum, and `store` each
/// score, weight and result.
fn attend(
    q: &[f32],
    tokens: &[(&[f32], &[f32])],
    scale: f64,
    accumulate: impl Fn(f64) -> f64,
    store: impl Fn(f64) -> f64,
) -> Vec<f64> {
    let mut scores = vec![0.0; tokens.len()];
    // Several keys at a time, since one sum alone would wait for each of its additions.
    for (dots, tokens) in scores.chunks_mut(16).zip(tokens.chunks(16)) {
        for (i, &q) in q.iter().enumerate() {
            for (dot, (k, _)) in dots.iter_mut().zip(tokens) {
                *dot = accumulate(*dot + f64::from(q) * f64::from(k[i]));
            }
        }
    }
    scores.iter_mut().for_each(|score| *score = store(*score * scale));
    let max = scores.iter().copied().fold(f64::MIN, f64::max);
    let weights: Vec<f64> = scores.iter().map(|score| accumulate((score - max).exp())).collect();
    let total = weights.iter().fold(0.0, |total, weight| accumulate(total + weight));

    let mut output = vec![0.0; q.len()];
    if total != 0.0 {
        for (weight, (_, v)) in weights.iter().map(|weight| store(weight / total)).zip(tokens) {
            output.iter_mut().zip(*v).for_each(|(sum, &v)| *sum = accumulate(*sum + weight * f64::from(v)));
        }
    }
    output.into_iter().map(store).collect()
}
