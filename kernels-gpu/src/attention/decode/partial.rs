//! Results over a part of the keys, and the kernel that combines a decode's splits. The order is fixed, so the same
//! input gives the same bits.

use core::array;

use ferrokern_simt::math::{exp2, fma};
use ferrokern_simt::{Global, Half, thread, warp};

use super::Params;
use crate::attention::Problem;
use crate::attention::problem::opaque_pointer;
use crate::attention::scoring::Row;
use crate::attention::sequences::Sequence;
use crate::attention::softmax::{log_sum_exp, normalizer};
use crate::parts::divisor::Divisor;
use crate::parts::reduce::across_lanes;
use crate::parts::schedule::thread_items;

/// The `f32`s in a row's partial result: its accumulator, then its max and sum, padded to 16 bytes.
pub const fn partial_len(head_dim: u32) -> u32 {
    head_dim + 4
}

/// Four columns of a row, not yet normalised.
#[derive(Clone, Copy)]
pub struct Partial {
    pub acc: [f32; 4],
    /// The row's max and the sum of its weights. As one log-sum-exp, the sum would be rounded away beside a huge max.
    pub totals: [f32; 2],
}

impl Partial {
    pub const EMPTY: Self = Self { acc: [0.0; 4], totals: [f32::MIN, 0.0] };

    /// The factor that rescales this part from its own max to `max`.
    fn correction(&self, max: f32, scale_log2: f32) -> f32 {
        exp2((self.totals[0] - max) * scale_log2)
    }

    pub fn join(self, other: Self, scale_log2: f32) -> Self {
        let max = self.totals[0].max(other.totals[0]);
        let corrections = [self.correction(max, scale_log2), other.correction(max, scale_log2)];
        let add = |a: f32, b: f32| fma(a, corrections[0], b * corrections[1]);
        Self {
            acc: array::from_fn(|i| add(self.acc[i], other.acc[i])),
            totals: [max, add(self.totals[1], other.totals[1])],
        }
    }

    fn join_lanes(self, lanes: u32, scale_log2: f32) -> Self {
        let max = across_lanes(self.totals[0], lanes, f32::max);
        let correction = self.correction(max, scale_log2);
        let add = |sum: f32| across_lanes(sum * correction, lanes, |a, b| a + b);
        Self { acc: self.acc.map(add), totals: [max, add(self.totals[1])] }
    }

    fn load(row: Global<f32>, column: u32, head_dim: u32) -> Self {
        Self { acc: row.at(column as usize).cast().load(), totals: row.at(head_dim as usize).cast().load() }
    }

    pub fn store(self, row: Global<f32>, column: u32, head_dim: u32) {
        row.at(column as usize).cast().store(self.acc);
        if column == 0 {
            row.at(head_dim as usize).cast().store(self.totals);
        }
    }

    /// Normalises a result over all the keys, and stores it with its log-sum-exp.
    pub(super) fn store_output<T: Half>(self, problem: &Problem, sequence: &Sequence, row: Row, column: u32) {
        let factor = normalizer(self.totals[1]);
        let [a, b, c, d] = self.acc.map(|sum| if factor == 0.0 { 0.0 } else { sum * factor });
        problem
            .output
            .row::<T>(sequence, row)
            .at(column as usize)
            .cast()
            .store([T::pack(a, b), T::pack(c, d)]);
        if column == 0 && problem.lse.address.is_some() {
            problem.lse.row(sequence, row).store(log_sum_exp::<T>(self.totals, problem.scoring.scale_log2));
        }
    }
}

impl Params {
    pub(super) fn partial(&self, sequence: &Sequence, row: Row, split: usize) -> Global<f32> {
        let token = sequence.index * sequence.queries as usize + row.query as usize;
        let index = (token * self.problem.heads.value() + row.head) * self.splits.value() + split;
        self.partials.of().at(index * partial_len(self.problem.head_dim) as usize)
    }
}

/// The parameters of the kernel that combines the splits.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CombineParams {
    decode: Params,
    queries: Divisor<usize>,
    /// Groups of four columns in a row.
    quads: Divisor<usize>,
    quads_in_all: usize,
    /// Lanes that share the splits of one quad, so that their loads are in flight together. A power of two.
    lanes: u32,
}

impl CombineParams {
    /// Describes the partial results that `decode` writes.
    pub fn new(decode: &Params) -> Self {
        let problem = &decode.problem;
        let (queries, quads) = (problem.sequences.queries as usize, problem.head_dim as usize / 4);
        Self {
            decode: *decode,
            queries: Divisor::<usize>::new(queries),
            quads: Divisor::<usize>::new(quads),
            quads_in_all: problem.sequences.count * queries * problem.heads.value() * quads,
            lanes: (decode.splits.value() as u32).next_power_of_two().min(warp::LANES),
        }
    }

    /// The number of threads, rounded up to whole warps.
    pub fn threads(&self) -> usize {
        (self.quads_in_all * self.lanes as usize).next_multiple_of(warp::LANES as usize)
    }
}

pub(in crate::attention) fn combine<T: Half>(params: &CombineParams) {
    let (decode, problem, lanes) = (&params.decode, &params.decode.problem, params.lanes as usize);
    let scale_log2 = problem.scoring.scale_log2;
    thread::admit_next_kernel();
    for item in thread_items(params.threads()) {
        let (quad, first_split) = (item >> lanes.trailing_zeros(), item & (lanes - 1));
        let (rest, column) = params.quads.div_rem(quad.min(params.quads_in_all - 1));
        let (token, head) = problem.heads.div_rem(rest);
        let (index, query) = params.queries.div_rem(token);
        let sequence = Sequence { index, queries: problem.sequences.queries, ..Sequence::default() };
        let (row, column) = (Row { query: query as u32, head }, 4 * column as u32);

        let (mut joined, mut round, first) =
            (Partial::EMPTY, 0, opaque_pointer(decode.partial(&sequence, row, first_split)));
        thread::await_previous_kernel();
        while round < decode.splits.value() {
            if round + first_split < decode.splits.value() {
                let place = first.at(round * partial_len(problem.head_dim) as usize);
                joined = joined.join(Partial::load(place, column, problem.head_dim), scale_log2);
            }
            round += lanes;
        }
        joined = joined.join_lanes(params.lanes, scale_log2);
        if first_split == 0 && quad < params.quads_in_all {
            joined.store_output::<T>(problem, &sequence, row, column);
        }
    }
}
