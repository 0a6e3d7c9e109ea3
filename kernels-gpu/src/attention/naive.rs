//! Three kernels, with every score in memory between them.

use ferrokern_simt::math::{exp2, fma};
use ferrokern_simt::{Address, Float, Global, e4m3, thread};

use super::Problem;
use super::loader::{KvLoader, Side};
use super::scoring::Row;
use super::sequences::Sequence;
use crate::parts::divisor::Divisor;
use crate::parts::schedule::{NAIVE_THREADS, thread_items};

/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub problem: Problem,
    /// `f32`, with `keys` for each row of the output.
    pub scores: Address,
    pub rows: usize,
    pub heads: Divisor<usize>,
    pub queries: Divisor<usize>,
    pub keys: Divisor<usize>,
    pub value_dim: Divisor<usize>,
}

/// A row of the output, with the keys that it sees.
struct Query {
    sequence: Sequence,
    row: Row,
    visible: core::ops::Range<u32>,
    scores: Global<f32>,
}

impl Params {
    /// Calls `work` for output row `index`, unless that is a packed token that belongs to no sequence.
    fn visit(&self, index: usize, work: impl FnOnce(Query)) {
        let Problem { sequences, scoring, .. } = &self.problem;
        let (rest, head) = self.heads.div_rem(index);
        let (mut batch, token) = self.queries.div_rem(rest);
        let query_in = |sequence: Sequence| (token as u32).wrapping_sub(sequence.first_query);
        while batch < sequences.count && query_in(sequences.get(batch)) >= sequences.get(batch).queries {
            batch += 1;
        }
        if batch < sequences.count {
            let sequence = sequences.get(batch);
            let row = Row { query: query_in(sequence), head: head as u32 };
            let (start, end) =
                (scoring.first_visible(&sequence, row.query), scoring.visible(&sequence, row.query)[1]);
            let scores = self.scores.of().at(index * self.keys.value());
            work(Query { sequence, row, visible: start..end, scores });
        }
    }

    /// Element `i` of a key or a value; zero on a page outside the pool.
    fn cached<T: Float>(&self, side: Side, query: &Query, key: u32, i: usize) -> f32 {
        let (problem, sequence) = (&self.problem, &query.sequence);
        let loader = KvLoader { problem, sequence, kv_head: problem.group.div_rem(query.row.head).0 };
        let page = loader.page_of(key);
        match loader.token::<T>(side, page, key) {
            (_, 0) => 0.0,
            (token, _) if !self.is_fp8() => token.at(i).load().to_f32(),
            _ => loader.token::<e4m3>(side, page, key).0.at(i).load().to_f32(),
        }
    }

    fn is_fp8(&self) -> bool {
        self.problem.scales[0].address.is_some()
    }

    fn scale(&self, side: Side, query: &Query) -> f32 {
        let kv_head = self.problem.group.div_rem(query.row.head).0 as usize;
        if self.is_fp8() { self.problem.scales[side as usize].at(kv_head).load() } else { 1.0 }
    }
}

impl Query {
    /// Whether its tree mask lets it see `key`.
    fn is_shown(&self, problem: &Problem, key: u32) -> bool {
        problem.scoring.tree.shows(&self.sequence, self.row.query, key as i32 - self.sequence.position(0))
    }
}

pub(super) fn scores<T: Float>(params: &Params) {
    let problem = &params.problem;
    for item in thread_items(params.rows * problem.sequences.keys as usize) {
        let (row, key) = params.keys.div_rem(item);
        params.visit(row, |query| {
            if query.visible.contains(&(key as u32)) {
                let q = problem.query.row::<T>(&query.sequence, query.row);
                let k = |i| params.cached::<T>(Side::Keys, &query, key as u32, i);
                let add = |sum, i| fma(q.at(i).load().to_f32(), k(i), sum);
                let product =
                    (0..problem.head_dim as usize).fold(0.0, add) * params.scale(Side::Keys, &query);
                let score = problem.scoring.score::<T>(&query.sequence, query.row, key as u32, product);
                query.scores.at(key).store(if query.is_shown(problem, key as u32) {
                    score
                } else {
                    f32::NEG_INFINITY
                });
            }
        });
    }
}

pub(super) fn softmax(params: &Params) {
    let (problem, scale_log2) = (&params.problem, params.problem.scoring.scale_log2);
    problem.validate(thread::index(), NAIVE_THREADS);
    for row in thread_items(params.rows) {
        params.visit(row, |Query { sequence, row, visible, scores }| {
            let keys = || visible.start as usize..visible.end as usize;
            let max = keys().fold(f32::MIN, |max, key| max.max(scores.at(key).load()));
            let weight = |key: usize| exp2((scores.at(key).load() - max) * scale_log2);
            let total: f32 = keys().map(weight).sum();
            let inverse = problem.finish_row::<f32>([max, total], (&sequence, row), true);
            keys().for_each(|key| scores.at(key).store(weight(key) * inverse));
        });
    }
}

pub(super) fn pv_product<T: Float>(params: &Params) {
    let problem = &params.problem;
    for item in thread_items(params.rows * params.value_dim.value()) {
        let (row, i) = params.value_dim.div_rem(item);
        params.visit(row, |query| {
            let value = |key| params.cached::<T>(Side::Values, &query, key, i);
            let add = |sum, key| fma(query.scores.at(key as usize).load(), value(key), sum);
            let sum = query.visible.clone().fold(0.0, add) * params.scale(Side::Values, &query);
            problem.output.row(&query.sequence, query.row).at(i).store(T::from_f32(sum));
        });
    }
}
