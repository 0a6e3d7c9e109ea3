use std::ops::Range;

use super::tolerance::{Scoring, Token, expect};
use super::{Attention, Keys};
use crate::error::Argument;
use crate::ops::axes::stride_of;
use crate::reference::{Expected, fetch};
use crate::{Error, Float, Reference, Result, Stream, View};

/// A sequence's tokens, counted through the first two axes of their tensors.
struct Sequence {
    queries: Range<usize>,
    keys: Vec<usize>,
}

fn index_within(name: &'static str, entry: i32, range: Range<usize>) -> Result<usize> {
    let error = || Argument("Attention", name).has(format!("the entry {entry}"), format!("one in {range:?}"));
    usize::try_from(entry).ok().filter(|index| range.contains(index)).ok_or_else(|| Error::Index(error()))
}

fn packed(
    stream: &Stream,
    name: &'static str,
    starts: View<i32, 1>,
    tokens: usize,
) -> Result<Vec<Range<usize>>> {
    let span = |pair: &[i32]| {
        let start = index_within(name, pair[0], 0..tokens + 1)?;
        Ok(start..index_within(name, pair[1], start..tokens + 1)?)
    };
    stream.download(starts)?.windows(2).map(span).collect()
}

fn sequences<T: Float>(op: &Attention<T>, stream: &Stream) -> Result<Vec<Sequence>> {
    let (queries, [pool, tokens, ..]) = (op.query.shape()[1], op.key.shape());
    let even =
        |length: usize| (0..op.sequences()).map(|index| index * length..(index + 1) * length).collect();
    let queries = match op.query_starts {
        Some(starts) => packed(stream, "query_starts", starts, queries)?,
        None => even(queries),
    };
    let mut keys = match op.keys {
        Keys::Packed(starts) => packed(stream, "key_starts", starts, tokens)?,
        _ => even(op.key_room()),
    };
    if let Some(lengths) = op.keys.lengths() {
        for (keys, length) in keys.iter_mut().zip(stream.download(lengths)?) {
            keys.end = keys.start + index_within("key_lengths", length, 0..keys.len() + 1)?;
        }
    }
    let table = op.keys.table().map(|table| stream.download(table)).transpose()?;
    let place = |key: usize| match &table {
        Some(table) => Ok(index_within("page_table", table[key / tokens], 0..pool)? * tokens + key % tokens),
        None => Ok(key),
    };
    let sequence = |(queries, keys): (_, Range<usize>)| {
        Ok(Sequence { queries, keys: keys.map(place).collect::<Result<_>>()? })
    };
    queries.into_iter().zip(keys).map(sequence).collect()
}

/// The bias without its repetitions, and its strides along the batch, the heads and the queries.
fn biases<T: Float>(stream: &Stream, mut bias: View<T, 4>) -> Result<(Vec<f32>, [usize; 3])> {
    for axis in 0..3 {
        if stride_of(bias, axis) == 0 {
            bias = bias.slice(axis, ..bias.shape()[axis].min(1))?;
        }
    }
    let stride =
        |axis: usize| if bias.shape()[axis] > 1 { bias.shape()[axis + 1..].iter().product() } else { 0 };
    Ok((fetch(stream, bias)?, [0, 1, 2].map(stride)))
}

pub fn specify<T: Float>(op: &Attention<T>, stream: &Stream, output: View<T, 4>) -> Result<Reference> {
    let ([_, _, heads, dim], kv_heads) = (op.query.shape(), op.key.shape()[2]);
    let (q, k, v) = (fetch(stream, op.query)?, fetch(stream, op.key)?, fetch(stream, op.value)?);
    let sequences = sequences(op, stream)?;
    let longest = sequences.iter().map(|sequence| sequence.keys.len()).max().unwrap_or(0);
    let untouched = if op.query_starts.is_some() { fetch(stream, output)? } else { Vec::new() };
    let slopes = op.slopes.map(|slopes| fetch(stream, slopes)).transpose()?;
    let biases = op.bias.map(|bias| biases(stream, bias)).transpose()?;
    let scoring = Scoring { scale: op.effective_scale(), cap: op.soft_cap.map(f64::from) };
    let (causal, window) = (op.causal, op.window.unwrap_or(usize::MAX));

    let row = move |row: usize| {
        let (token, head) = (row / heads, row % heads);
        let batch = sequences.partition_point(|sequence| sequence.queries.end <= token);
        let Some(Sequence { queries, keys }) =
            sequences.get(batch).filter(|found| found.queries.contains(&token))
        else {
            return untouched[row * dim..][..dim]
                .iter()
                .map(|&old| Expected { value: old.into(), slack: 0.0 })
                .collect();
        };
        let position = keys.len() as isize - (queries.end - token) as isize;
        let distance = |key: usize| position.abs_diff(key as isize);
        let visible =
            (0..keys.len()).filter(|&key| distance(key) < window && !(causal && key as isize > position));
        let seen = |key: usize| {
            let start = (keys[key] * kv_heads + head / (heads / kv_heads)) * dim;
            let slope = slopes.as_ref().map_or(0.0, |slopes| slopes[head]);
            let bias = biases.as_ref().map_or(0.0, |(biases, strides)| {
                biases[batch * strides[0] + head * strides[1] + (token - queries.start) * strides[2] + key]
            });
            let addends = [f64::from(bias), -f64::from(slope) * distance(key) as f64];
            Token { key: &k[start..][..dim], value: &v[start..][..dim], addends }
        };
        let tokens: Vec<_> = visible.map(seen).collect();
        expect::<T>(&q[row * dim..][..dim], &tokens, scoring)
    };
    let whole = Reference::new(&op.query.shape(), row);
    Ok(Reference { work: 4 * longest, edge_rows: op.query.shape()[1].min(128) * heads, ..whole })
}
