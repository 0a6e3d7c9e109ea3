use std::ops::Range;

use ferrokern_kernels::attention::latent::KEY_DIM;

use super::tolerance::{Scoring, Token, expect};
use super::{Attention, Keys, with_tensors};
use crate::error::Argument;
use crate::ops::axes::stride_of;
use crate::reference::{Expected, fetch};
use crate::{Error, Float, Reference, Result, Stream, View};

/// The key and the value of a sink.
static ZEROS: [f32; KEY_DIM as usize] = [0.0; _];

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
    [tokens, longest]: [usize; 2],
) -> Result<Vec<Range<usize>>> {
    let span = |pair: &[i32]| {
        let start = index_within(name, pair[0], 0..tokens + 1)?;
        Ok(start..index_within(name, pair[1], start..tokens.min(start + longest) + 1)?)
    };
    stream.download(starts)?.windows(2).map(span).collect()
}

fn sequences<T: Float>(op: &Attention<T>, stream: &Stream) -> Result<Vec<Sequence>> {
    let (queries, [pool, tokens, ..]) = (op.query.shape()[1], op.cache.shapes()[0]);
    let even =
        |length: usize| (0..op.sequences()).map(|index| index * length..(index + 1) * length).collect();
    let queries = match op.query_starts {
        Some(starts) => packed(stream, "query_starts", starts, [queries; 2])?,
        None => even(queries),
    };
    let mut keys = match op.keys {
        Keys::Packed(starts) => {
            packed(stream, "key_starts", starts, [tokens, op.bias.map_or(tokens, |bias| bias.shape()[3])])?
        }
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
    let sequence = |(queries, keys): (Range<usize>, Range<usize>)| {
        // No query sees a key before this one, so the ids of earlier pages may be anything.
        let oldest =
            (keys.len() + 1).saturating_sub(queries.len().saturating_add(op.window.unwrap_or(usize::MAX)));
        let place =
            |(index, key)| if index < oldest || queries.is_empty() { Ok(usize::MAX) } else { place(key) };
        Ok(Sequence { keys: keys.enumerate().map(place).collect::<Result<_>>()?, queries })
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

/// The tree mask of each token. Without one, they are empty.
struct Masks {
    words: Vec<i32>,
    width: usize,
}

impl Masks {
    fn fetch<T: Float>(op: &Attention<T>, stream: &Stream, sequences: &[Sequence]) -> Result<Self> {
        let words = op.tree.map(|masks| stream.download(masks)).transpose()?.unwrap_or_default();
        let masks = Self { words, width: op.tree.map_or(0, |masks| masks.shape()[2]) };
        let mut queries = sequences.iter().flat_map(|sequence| sequence.queries.clone().zip(0..));
        match queries.find(|&(token, query)| masks.hides(token, query)) {
            None => Ok(masks),
            Some((token, _)) => Err(Error::Index(
                Argument("Attention", "tree_mask").has(format!("no bit for token {token} itself"), "one"),
            )),
        }
    }

    /// Whether `token` is kept from the key of query `draft` of its sequence, which is negative for a cached key.
    fn hides(&self, token: usize, draft: isize) -> bool {
        let draft = usize::try_from(draft).ok().filter(|draft| draft / 32 < self.width);
        draft.is_some_and(|draft| self.words[token * self.width + draft / 32] >> (draft % 32) & 1 == 0)
    }
}

pub fn specify<T: Float>(op: &Attention<T>, stream: &Stream, output: View<T, 4>) -> Result<Reference> {
    let ([_, room, heads, dim], [_, [_, _, kv_heads, value_dim]]) = (op.query.shape(), op.cache.shapes());
    let q = fetch(stream, op.query)?;
    let (k, v) = with_tensors!(op.cache, |[key, value]| (fetch(stream, key)?, fetch(stream, value)?));
    let scales = match op.cache.scales() {
        Some([keys, values]) => [fetch(stream, keys)?, fetch(stream, values)?],
        None => [vec![1.0], vec![1.0]],
    };
    let sinks = op.sinks.map(|sinks| fetch(stream, sinks)).transpose()?;
    let sequences = sequences(op, stream)?;
    let masks = Masks::fetch(op, stream, &sequences)?;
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
            return untouched[row * value_dim..][..value_dim]
                .iter()
                .map(|&old| Expected { value: old.into(), slack: 0.0 })
                .collect();
        };
        let position = keys.len() as isize - (queries.end - token) as isize;
        let distance = |key: usize| position.abs_diff(key as isize);
        let (query, kv_head) = ((token - queries.start) as isize, head / (heads / kv_heads));
        let is_shown = |&key: &usize| {
            !(causal && key as isize > position || masks.hides(token, key as isize - position + query))
        };
        let mut visible = Vec::from_iter((0..keys.len()).filter(is_shown));
        if masks.width > 0 {
            visible.drain(..visible.len().saturating_sub(window));
        } else {
            visible.retain(|&key| distance(key) < window);
        }
        let seen = |key: usize| {
            let slot = keys[key] * kv_heads + kv_head;
            let slope = slopes.as_ref().map_or(0.0, |slopes| slopes[head]);
            let bias = biases.as_ref().map_or(0.0, |(biases, strides)| {
                biases[batch * strides[0] + head * strides[1] + token % room * strides[2] + key]
            });
            let addends = [f64::from(bias), -f64::from(slope) * distance(key) as f64];
            Token { key: &k[slot * dim..][..dim], value: &v[slot * value_dim..][..value_dim], addends }
        };
        let sink = |sinks: &Vec<f32>| Token {
            key: &ZEROS[..dim],
            value: &ZEROS[..value_dim],
            addends: [sinks[head].into(), 0.0],
        };
        let tokens: Vec<_> = visible.into_iter().map(seen).chain(sinks.as_ref().map(sink)).collect();
        let [key_scale, value_scale] =
            scales.each_ref().map(|scales| f64::from(scales[kv_head % scales.len()]));
        let scoring = Scoring { scale: scoring.scale * key_scale, ..scoring };
        let scaled = |Expected { value, slack }| Expected {
            value: value * value_scale,
            slack: slack * value_scale.abs(),
        };
        expect::<T>(&q[row * dim..][..dim], &tokens, scoring, value_dim).into_iter().map(scaled).collect()
    };
    let whole = Reference::new(&output.shape(), row);
    Ok(Reference { work: 4 * longest, edge_rows: op.query.shape()[1].min(128) * heads, ..whole })
}
