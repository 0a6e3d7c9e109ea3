//! Results over a part of the keys, and the kernel that combines a tile's splits. The order is fixed, so the same
//! input gives the same bits.

use core::array;

use ferrokern_simt::math::{exp2, fma};
use ferrokern_simt::{Global, Half, thread, warp};

use super::Problem;
use super::list::{Join, QueueAddress};
use super::output::partial_len;
use super::scoring::Row;
use super::sequences::Sequence;
use crate::parts::divisor::Divisor;
use crate::parts::reduce::across_lanes;
use crate::parts::schedule::{NAIVE_THREADS, thread_items};
use crate::parts::vectors::opaque_pointer;

/// Four columns of a row, not yet normalised.
#[derive(Clone, Copy)]
pub(super) struct Partial {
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
        let [a, b, c, d] = self.acc;
        let mut sums = [a, b, c, d, self.totals[1]].map(|sum| sum * correction);
        // One sum after another, no shuffle would overlap the next, since a branch lies between them.
        for distance in [1, 2, 4, 8, 16] {
            if distance < lanes {
                sums = sums.map(|sum| sum + warp::shuffle_xor(sum, distance));
            }
        }
        let [acc @ .., total] = sums;
        Self { acc, totals: [max, total] }
    }

    fn load(row: Global<f32>, column: u32, value_dim: u32) -> Self {
        Self { acc: row.at(column as usize).cast().load(), totals: row.at(value_dim as usize).cast().load() }
    }

    pub fn store(self, row: Global<f32>, column: u32, value_dim: u32) {
        row.at(column as usize).cast().store(self.acc);
        if column == 0 {
            row.at(value_dim as usize).cast().store([self.totals[0], self.totals[1], 0.0, 0.0]);
        }
    }

    /// Normalises a result over all the keys, and stores it with its log-sum-exp.
    pub fn store_output<T: Half>(self, problem: &Problem, sequence: &Sequence, row: Row, column: u32) {
        let factor = problem.finish_row::<T>(self.totals, (sequence, row), column == 0);
        let [a, b, c, d] = self.acc.map(|sum| if factor == 0.0 { 0.0 } else { sum * factor });
        let place = problem.output.row::<T>(sequence, row).at(column as usize);
        place.cast().store([T::pack(a, b), T::pack(c, d)]);
    }
}

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// The queries whose keys are split, with a work list. Either may be null.
    queues: [QueueAddress; 2],
    /// Without one, each query that the batch has room for is in `splits` parts.
    tokens: u32,
    splits: u32,
    queries: Divisor<u32>,
    /// Groups of four columns in a row.
    quads: Divisor<u32>,
    problem: Problem,
}

impl Params {
    /// For the partial results of an [even](super::Schedule::even) schedule, whose queries are not packed or are of one
    /// sequence.
    pub fn even(problem: Problem, splits: u32) -> Self {
        let (sequences, divisor) = (&problem.sequences, Divisor::<u32>::new);
        let (tokens, queries) =
            ((sequences.count as u32).wrapping_mul(sequences.queries), divisor(sequences.queries));
        Self {
            queues: Default::default(),
            tokens,
            splits,
            queries,
            quads: divisor(problem.value_dim / 4),
            problem,
        }
    }

    /// For those of a work list's `queues`.
    pub fn listed(problem: Problem, queues: [QueueAddress; 2]) -> Self {
        Self { queues, tokens: 0, ..Self::even(problem, 0) }
    }

    /// The threads that an even schedule keeps busy.
    pub fn threads(&self) -> usize {
        (self.quads_in(self.tokens) * lanes_for(self.splits)) as usize
    }

    fn quads_in(&self, tokens: u32) -> u32 {
        tokens * self.problem.heads.value() * self.quads.value()
    }
}

/// Lanes that share the splits of one quad, so that their loads are in flight together.
fn lanes_for(splits: u32) -> u32 {
    splits.next_power_of_two().min(warp::LANES)
}

pub(super) fn run<T: Half>(params: &Params) {
    thread::admit_next_kernel();
    if params.tokens > 0 {
        return combine::<T, true>(params, params.tokens, lanes_for(params.splits), |token| {
            let (index, query) = params.queries.div_rem(token);
            Join { index: index as usize, query, slot: token * params.splits, splits: params.splits }
        });
    }
    if thread::index() == 0 {
        (0..2).for_each(|queue| params.queues[queue].prefetch_join(thread::block()));
    }
    thread::await_previous_kernel();
    let ([early, narrow_splits], [late, wide_splits]) = (params.queues[0].joins(), params.queues[1].joins());
    // More lanes than one pass of the grid holds would only make more passes.
    let room = thread::blocks() * NAIVE_THREADS / params.quads_in(early + late).max(1);
    let lanes = lanes_for(narrow_splits.max(wide_splits)).min(1 << room.max(1).ilog2());
    combine::<T, false>(params, early + late, lanes, |token| {
        if token < early { params.queues[0].join(token) } else { params.queues[1].join(token - early) }
    });
}

/// `join` gives each of `tokens` queries.
fn combine<T: Half, const IS_EVEN: bool>(
    params: &Params,
    tokens: u32,
    lanes: u32,
    join: impl Fn(u32) -> Join,
) {
    let (problem, quads) = (&params.problem, params.quads_in(tokens));
    let (scale_log2, slot_len) =
        (problem.scoring.scale_log2, problem.heads.value() * partial_len(problem.value_dim));
    for item in thread_items((quads * lanes).next_multiple_of(warp::LANES) as usize).map(|item| item as u32) {
        let (quad, first_split) = (item >> lanes.trailing_zeros(), item & (lanes - 1));
        let (rest, column) = params.quads.div_rem(quad.min(quads - 1));
        let ((token, head), column) = (problem.heads.div_rem(rest), 4 * column);
        let Join { index, query, slot, splits } = join(token);
        let (mut joined, mut split, first) =
            (Partial::EMPTY, first_split, opaque_pointer(problem.partial(slot, head)));
        // The sequence may have fewer queries than there is room for, or than a stale work list says.
        let (first_query, queries) = problem.sequences.once_written(|| problem.sequences.queries_of(index));
        thread::await_previous_kernel();
        // Only an even schedule leaves some unwritten, so a work list's need not wait for that load.
        let written = if IS_EVEN && query >= queries { 0 } else { splits };
        while split < written {
            let place = first.at((split * slot_len) as usize);
            joined = joined.join(Partial::load(place, column, problem.value_dim), scale_log2);
            split += lanes;
        }
        joined = joined.join_lanes(lanes, scale_log2);
        if first_split == 0 && quad < quads && query < queries {
            let sequence = Sequence { index, first_query, ..Sequence::default() };
            joined.store_output::<T>(problem, &sequence, Row { query, head }, column);
        }
    }
}
