use ferrokern_simt::math::{exp2, fma, reciprocal};
use ferrokern_simt::{Float, Global};

use super::{Heads, NaiveParams};
use crate::parts::schedule::thread_items;

/// One query of one head.
struct Row {
    batch: usize,
    head: usize,
    kv_head: usize,
    query: usize,
    visible_keys: usize,
    scores: Global<f32>,
}

impl NaiveParams {
    /// Queries, over all heads and the whole batch.
    pub fn rows(&self) -> usize {
        self.problem.batches * self.problem.heads.value() * self.problem.query.length
    }

    fn row(&self, index: usize) -> Row {
        let (rest, query) = self.queries.split(index);
        let (batch, head) = self.problem.heads.split(rest);
        let (kv_head, visible_keys) = (self.problem.group.split(head).0, self.problem.visible_keys(query));
        Row {
            batch,
            head,
            kv_head,
            query,
            visible_keys,
            scores: self.scores.of().at(index * self.problem.key.length),
        }
    }
}

fn token<T>(tensor: &Heads, batch: usize, head: usize, token: usize) -> Global<T> {
    tensor.window(batch, head, token, [1, 1]).corner
}

pub fn scores<T: Float>(params: &NaiveParams) {
    let problem = &params.problem;
    for item in thread_items(params.rows() * problem.key.length) {
        let (row, key) = params.keys.split(item);
        let row = params.row(row);
        if key < row.visible_keys {
            let q = token::<T>(&problem.query, row.batch, row.head, row.query);
            let k = token::<T>(&problem.key, row.batch, row.kv_head, key);
            let add = |sum, i| fma(q.at(i).load().to_f32(), k.at(i).load().to_f32(), sum);
            row.scores.at(key).store((0..problem.head_dim as usize).fold(0.0, add));
        }
    }
}

pub fn softmax(params: &NaiveParams) {
    for row in thread_items(params.rows()) {
        let Row { scores, visible_keys, .. } = params.row(row);
        let max = (0..visible_keys).fold(f32::MIN, |max, key| max.max(scores.at(key).load()));
        let weight = |key: usize| exp2((scores.at(key).load() - max) * params.problem.scale_log2);
        let total: f32 = (0..visible_keys).map(weight).sum();
        let inverse = if total == 0.0 { 0.0 } else { reciprocal(total) };
        (0..visible_keys).for_each(|key| scores.at(key).store(weight(key) * inverse));
    }
}

pub fn mix<T: Float>(params: &NaiveParams) {
    let (problem, dim) = (&params.problem, params.problem.head_dim as usize);
    for item in thread_items(params.rows() * dim) {
        // The head dim is a power of two.
        let (row, i) = (params.row(item >> dim.trailing_zeros()), item & (dim - 1));
        let value = |key| token::<T>(&problem.value, row.batch, row.kv_head, key).at(i).load().to_f32();
        let sum = (0..row.visible_keys).fold(0.0, |sum, key| fma(row.scores.at(key).load(), value(key), sum));
        token::<T>(&problem.output, row.batch, row.head, row.query).at(i).store(T::from_f32(sum));
    }
}
