//! A consumer: a warpgroup that holds half of the output's columns. The first one also computes P for both.

use ferrokern_simt::thread::NamedBarrier;
use ferrokern_simt::wgmma::{self, Accumulator};
use ferrokern_simt::{Half, Shared, Vector, thread, tma, warp};

use super::{
    ATOMS, CONSUMERS, ROWS, RowValues, STEP, Stage, VALUE_ATOMS, pipeline, posted_work, row_pipeline, stored,
};
use crate::attention::Params;
use crate::attention::loader::Side;
use crate::attention::softmax::{self, Softmax};
use crate::parts::fragment;
use crate::parts::pipeline::{Pipeline, in_warpgroup, warp_tile_row};
use crate::parts::tile::SharedTile;

/// Both consumers wait here, for what either has stored for the tensor cores.
const STORED: NamedBarrier = NamedBarrier { id: 1, threads: CONSUMERS * wgmma::THREADS };
/// The second consumer arrives here when it is done with P, and the first waits before it stores the next.
const P_IS_FREE: NamedBarrier = NamedBarrier { id: 2, threads: CONSUMERS * wgmma::THREADS };

type Scores = Accumulator<{ STEP as usize / 8 }>;
type Output = Accumulator<{ 8 * VALUE_ATOMS }>;

/// What only the first consumer uses.
struct Scorer<T> {
    /// The second part of each stage, which the other consumer releases.
    rest: Pipeline<Stage<T, ATOMS>>,
    softmax: Softmax,
    /// The keys that need no mask, cap or bias.
    untouched: [u32; 2],
    /// Of an FP8 cache.
    key_scale: f32,
}

pub fn run<T: Half, const FP8: bool>(params: &Params, index: u32) {
    let (Params { problem, schedule, .. }, work) = (params, posted_work::<T>());
    let uniform = |pair: [u32; 2]| [warp::broadcast(pair[0], 0), warp::broadcast(pair[1], 0)];
    let queries = schedule.queries(&work, [0, ROWS - 1]);
    let mut scorer = Scorer {
        rest: pipeline::<T>(1),
        softmax: Softmax::NEW,
        untouched: uniform(problem.scoring.untouched_keys(&work.split.sequence, queries)),
        key_scale: if FP8 { params.loader(&work).scale(Side::Keys) } else { 1.0 },
    };
    let ([mut key, end], keys) = (uniform(work.split.keys), warp::broadcast(work.split.sequence.keys, 0));
    let (mut own, mut rows, mut output) = (pipeline::<T>(index), row_pipeline::<T>(), Output::ZERO);
    stored!(q_full).wait(0);
    while key < end {
        let stage = own.wait();
        let corrections = if index == 0 {
            scorer.store_weights::<FP8>(params, stage.data, key, &mut rows)
        } else {
            P_IS_FREE.arrive();
            receive(&mut rows).map(|[correction, _]| correction)
        };
        softmax::rescale(output.fragments(), corrections);
        STORED.sync();
        let values = stage.data.atom_row(index * VALUE_ATOMS as u32, 0).cast();
        if !FP8 && keys - key < STEP {
            clear_stale_values::<T>(values, keys - key);
        }
        multiply_values::<T>(&mut output, values);
        stage.release();
        key += STEP;
    }

    let totals = if index == 0 { send(&mut rows, scorer.softmax.totals()) } else { receive(&mut rows) };
    let (work, acc) = (posted_work::<T>(), output.fragments());
    if FP8 {
        params.dequantize(&work, Side::Values, acc);
    }
    let origin = [warp_tile_row(), index * 64 * VALUE_ATOMS as u32];
    params.store_columns::<T, T>(&work, (acc, origin), totals, true);
}

/// The tile's row of this lane's upper or lower fragments.
fn own_row(half: usize) -> u32 {
    warp_tile_row() + fragment::row(half)
}

/// Gives the second consumer the `values` of this lane's two rows, and returns them.
///
/// The named barriers would order these accesses too, but racecheck reports values that cross one.
fn send(rows: &mut Pipeline<RowValues>, values: [[f32; 2]; 2]) -> [[f32; 2]; 2] {
    let ((stage, full), is_writer) = (rows.acquire_part(0, || false), fragment::column(0) == 0);
    // A lane that still waited when the writers arrived could miss the phase.
    warp::sync();
    if is_writer {
        (0..2).for_each(|half| stage.get(own_row(half)).store(values[half]));
    }
    full.arrive_if(is_writer);
    values
}

fn receive(rows: &mut Pipeline<RowValues>) -> [[f32; 2]; 2] {
    let slot = rows.wait();
    let values = [slot.data.get(own_row(0)).load(), slot.data.get(own_row(1)).load()];
    slot.release_own();
    values
}

impl<T: Half> Scorer<T> {
    /// Computes P for the step from `key`, and stores it. Returns the output's rescale factors.
    fn store_weights<const FP8: bool>(
        &mut self,
        Params { problem, schedule, .. }: &Params,
        stage: Shared<Stage<T, ATOMS>>,
        key: u32,
        rows: &mut Pipeline<RowValues>,
    ) -> [f32; 2] {
        let (mut product, scale_log2) = (self.multiply_keys(stage), problem.scoring.scale_log2);
        let scores = product.fragments();
        if FP8 {
            softmax::for_each(scores, |score, _| *score *= self.key_scale);
        }
        if key < self.untouched[0] || key + STEP > self.untouched[1] {
            thread::keep_branch();
            let work = &posted_work::<T>();
            let row = |half| schedule.row(problem, work, own_row(half));
            let queries = schedule.queries(work, [0, ROWS - 1]);
            problem.scoring.apply::<T>(scores, &work.split.sequence, key, queries, row);
        }
        let corrections = self.softmax.update_max::<T>(scores, scale_log2);
        let mut weights = self.softmax.exponents::<T, _>(scores, scale_log2);
        // The wait is long over by now. Ahead of `exp2`, it lets the stores of P overlap with that.
        P_IS_FREE.sync();
        send(rows, corrections.map(|correction| [correction, 0.0]));
        self.softmax.exp2_and_sum(&mut weights);
        fragment::stage::<T>(&weights, stored!(p), warp_tile_row());
        tma::fence_proxy_async();
        corrections
    }

    /// QKᵀ, of a stage whose first part has landed.
    fn multiply_keys(&mut self, stage: Shared<Stage<T, ATOMS>>) -> Scores {
        // The shuffle makes ptxas recompute Q's descriptors, where it would keep them in registers across the loop.
        let q = stored!(q).bytes_on::<Stage<T, ATOMS>>(warp::broadcast(0, 0));
        let mut scores = Scores::ZERO;
        let mut multiply = |first_atom: usize, end_atom: usize| {
            wgmma::fence();
            for step in 4 * first_atom as u32..4 * end_atom as u32 {
                let (q, k) = (q.k_major_descriptor(0, step), stage.k_major_descriptor(0, step));
                scores.multiply::<T, false, false>(q, k, step > 0);
            }
            wgmma::commit();
        };
        multiply(0, VALUE_ATOMS);
        self.rest.wait();
        multiply(VALUE_ATOMS, ATOMS);
        wgmma::wait::<0>();
        scores
    }
}

/// Adds the product of P with this consumer's `values` to `output`.
fn multiply_values<T: Half>(output: &mut Output, values: Shared<Stage<T, VALUE_ATOMS>>) {
    output.pin();
    wgmma::fence();
    for step in 0..STEP / 16 {
        let (p, v) = (stored!(p).k_major_descriptor(0, step), values.mn_major_descriptor(step));
        output.multiply::<T, false, true>(p, v, true);
    }
    wgmma::commit();
    wgmma::wait::<0>();
    output.pin();
}

/// Zeroes `values` from `first_row`, which lie past the sequence. A NaN there would survive a weight of zero.
fn clear_stale_values<T: Half>(values: Shared<Stage<T, VALUE_ATOMS>>, first_row: u32) {
    let mut row = first_row + in_warpgroup() / warp::LANES;
    while row < STEP {
        thread::keep_rolled();
        values.vector(row, fragment::opaque_lane()).store(Vector::ZERO);
        row += wgmma::THREADS / warp::LANES;
    }
    tma::fence_proxy_async();
    STORED.sync();
}
