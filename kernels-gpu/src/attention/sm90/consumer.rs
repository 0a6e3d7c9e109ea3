//! A consumer: a warpgroup that takes 64 of each tile's rows through both products.

use core::array;

use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::thread::NamedBarrier;
use ferrokern_simt::wgmma::{self, Accumulator};
use ferrokern_simt::{Half, Shared, Vector, thread, tma, warp};

use super::{CONSUMER_ROWS, CONSUMERS, OutputTile, POSTED, Params, Pipelines, Queries};
use crate::attention::softmax::{self, Softmax};
use crate::attention::work::{EncodedWork, Work};
use crate::parts::fragment;
use crate::parts::pipeline::{Slot, in_warpgroup, warp_tile_row};
use crate::parts::tile::{SharedTile, Tile};

/// P, as the register operands of the PV product, with room for the longest step.
type Weights = [[u32; 4]; 8];

const BOTH_CONSUMERS: NamedBarrier =
    NamedBarrier { id: 1 + 2 * CONSUMERS, threads: CONSUMERS * wgmma::THREADS };

struct Consumer<
    'a,
    T,
    const KEYS: usize,
    const KEY_TILES: usize,
    const ATOMS: usize,
    const VALUE_ATOMS: usize,
    const BUFFER_ATOMS: usize,
    const GENERAL: bool,
> {
    params: &'a Params,
    pipelines: Pipelines<T, KEYS, ATOMS, VALUE_ATOMS>,
    index: u32,
    buffer: Shared<OutputTile<T, BUFFER_ATOMS>>,
    scores: Accumulator<KEY_TILES>,
}

/// What a consumer keeps in registers of its tile.
#[derive(Clone, Copy)]
struct Steps {
    /// The first key of the first step, and that of the last.
    keys: [u32; 2],
    /// In the general kernel, the keys that need no scoring for any of its rows.
    untouched: [u32; 2],
    /// The plain kernel's work, and where the general kernel's is.
    work: Work,
    posted: Shared<EncodedWork>,
}

/// The barrier at which `consumer` waits for its turn. The other consumer arrives at it.
fn turn(consumer: u32) -> NamedBarrier {
    NamedBarrier { id: 1 + CONSUMERS + consumer, threads: CONSUMERS * wgmma::THREADS }
}

pub fn run<
    T: Half,
    const KEYS: usize,
    const KEY_TILES: usize,
    const ATOMS: usize,
    const VALUE_ATOMS: usize,
    const DIM_TILES: usize,
    const BUFFER_ATOMS: usize,
    const GENERAL: bool,
>(
    params: &Params,
    pipelines: Pipelines<T, KEYS, ATOMS, VALUE_ATOMS>,
    index: u32,
    buffer: Shared<OutputTile<T, BUFFER_ATOMS>>,
) {
    Consumer::<T, KEYS, KEY_TILES, ATOMS, VALUE_ATOMS, BUFFER_ATOMS, GENERAL> {
        params,
        pipelines,
        index,
        buffer,
        scores: Accumulator::ZERO,
    }
    .run::<DIM_TILES>();
}

fn narrow<T: Half>(weights: &[AccFragment]) -> Weights {
    array::from_fn(
        |step| if step < weights.len() / 2 { fragment::narrow::<T>(weights, step) } else { [0; 4] },
    )
}

impl<
    T: Half,
    const KEYS: usize,
    const KEY_TILES: usize,
    const ATOMS: usize,
    const VALUE_ATOMS: usize,
    const BUFFER_ATOMS: usize,
    const GENERAL: bool,
> Consumer<'_, T, KEYS, KEY_TILES, ATOMS, VALUE_ATOMS, BUFFER_ATOMS, GENERAL>
{
    const SHORT_OF_REGISTERS: bool = GENERAL || ATOMS != 2;

    fn run<const DIM_TILES: usize>(mut self) {
        if self.index == 1 {
            turn(0).arrive();
        }
        if GENERAL {
            let mut tiles = 0;
            while let Some(steps) = self.next_posted(tiles) {
                if self.has_rows_from(&steps, self.rows()[0]) {
                    self.attend::<DIM_TILES>(steps)
                } else {
                    self.sit_out(&steps)
                }
                tiles += 1;
            }
        } else {
            for work in self.params.own_work::<KEYS, false>() {
                let keys = [0, work.last_step(KEYS as u32)];
                self.attend::<DIM_TILES>(Steps {
                    keys,
                    untouched: [0; 2],
                    work,
                    posted: self.pipelines.posted.get(0),
                });
            }
        }
        tma::wait_stores::<0>();
    }

    /// Waits for the tile after `tiles` others, if there is one.
    fn next_posted(&self, tiles: u32) -> Option<Steps> {
        self.pipelines.q.wait_ahead();
        let (Params { problem, schedule, .. }, posted) =
            (self.params, self.pipelines.posted.get(tiles % POSTED as u32));
        let (work, uniform) = (Work::posted(posted), |value| warp::broadcast(value, 0));
        if uniform(work.is_padding().into()) == 1 {
            return None;
        }
        let (sequence, queries) = (&work.split.sequence, schedule.queries(&work, self.rows()));
        let untouched = problem.scoring.untouched_keys(sequence, queries);
        let untouched = [uniform(untouched[0]), uniform(untouched[1])];
        let keys = [uniform(work.split.keys[0]), uniform(work.last_step(KEYS as u32))];
        Some(Steps { keys, untouched, work: Work::default(), posted })
    }

    /// This consumer's first and last row of a tile.
    fn rows(&self) -> [u32; 2] {
        [self.index * CONSUMER_ROWS, (self.index + 1) * CONSUMER_ROWS - 1]
    }

    /// Whether any of the tile's rows from `row` on is real. The first always is.
    fn has_rows_from(&self, steps: &Steps, row: u32) -> bool {
        let work = Work::posted(steps.posted);
        let [first, _] = self.params.schedule.queries(&work, [row; 2]);
        warp::broadcast((first < work.split.sequence.queries).into(), 0) == 1
    }

    /// Keeps up with the barriers of a tile, and leaves the tensor cores to the other consumer.
    fn sit_out(&mut self, steps: &Steps) {
        // No `wgmma` syncs these warps, so a stage could be released and refilled before a slow warp has waited on it.
        let warpgroup = self.warpgroup();
        let (q, k) = (self.pipelines.q.wait(), self.pipelines.k.wait());
        // It cannot arrive twice in a row: the next Q needs the other consumer's release, which follows this barrier.
        self.clear_stale_values(steps, NamedBarrier::arrive);
        warpgroup.sync();
        q.release();
        k.release();
        let mut key = steps.keys[1];
        while key > steps.keys[0] {
            thread::keep_rolled();
            turn(self.index).sync();
            turn(self.index ^ 1).arrive();
            let (k, v) = (self.pipelines.k.wait(), self.pipelines.v.wait());
            warpgroup.sync();
            k.release();
            v.release();
            key -= KEYS as u32;
        }
        let v = self.pipelines.v.wait();
        warpgroup.sync();
        v.release();
        warp::sync();
    }

    fn warpgroup(&self) -> NamedBarrier {
        NamedBarrier { id: 1 + self.index, threads: wgmma::THREADS }
    }

    fn attend<const DIM_TILES: usize>(&mut self, steps: Steps) {
        let (mut output, mut softmax) = (Accumulator::<DIM_TILES>::ZERO, Softmax::NEW);
        let (q, k) = (self.pipelines.q.wait(), self.pipelines.k.wait());
        self.start_qk(&q, &k);
        wgmma::wait::<0>();
        k.release();
        let (correction, weights) = if ATOMS == 1 {
            self.main_loop_pipelined(&steps, q, &mut output, &mut softmax)
        } else {
            self.main_loop_pingpong(&steps, q, &mut output, &mut softmax)
        };
        let v = self.start_pv(&mut output, correction, &weights);
        if GENERAL {
            let totals = softmax.totals();
            wgmma::wait::<0>();
            v.release();
            self.store_general(output.fragments(), totals, &Work::posted(steps.posted));
        } else {
            let (normalizers, Work { split, head, .. }) = (softmax.normalizers(), steps.work);
            wgmma::wait::<0>();
            v.release();
            softmax::normalize(output.fragments(), normalizers);
            self.store_boxes(
                output.fragments(),
                [split.query + self.rows()[0], head, split.sequence.index as u32],
            );
        }
        if Self::SHORT_OF_REGISTERS {
            // Reconverge after the one-thread store, or ptxas uses no uniform registers in the whole loop.
            warp::sync();
        }
    }

    /// The tile's row of this lane's upper or lower fragments.
    fn own_row(index: u32, half: usize) -> u32 {
        index * CONSUMER_ROWS + warp_tile_row() + fragment::row(half)
    }

    /// Runs the steps from the first one's QKᵀ up to the last one's PV product, whose correction and P it returns.
    /// The consumers take turns to issue their `wgmma`s. It releases `q`.
    fn main_loop_pingpong<const DIM_TILES: usize>(
        &mut self,
        steps: &Steps,
        q: Slot<Queries<T, ATOMS>>,
        output: &mut Accumulator<DIM_TILES>,
        softmax: &mut Softmax,
    ) -> ([f32; 2], Weights) {
        let mut key = steps.keys[1];
        self.update(softmax, steps, key);
        let (mut weights, mut correction) = (narrow::<T>(self.scores.fragments()), [1.0; 2]);
        self.clear_stale_values(steps, NamedBarrier::sync);
        while key > steps.keys[0] {
            key -= KEYS as u32;
            let k = self.pipelines.k.wait();
            turn(self.index).sync();
            self.start_qk(&q, &k);
            // This rescales the output while QKᵀ runs, which is 3% faster than doing so after the softmax.
            let v = self.start_pv(output, correction, &weights);
            turn(self.index ^ 1).arrive();
            wgmma::wait::<1>();
            k.release();
            correction = self.update(softmax, steps, key);
            self.scores.pin();
            wgmma::wait::<0>();
            output.pin();
            v.release();
            weights = narrow::<T>(self.scores.fragments());
        }

        q.release();
        (correction, weights)
    }

    /// Like [`main_loop_pingpong`](Self::main_loop_pingpong), but software-pipelined within one consumer. The
    /// exponents have registers of their own, so the next QKᵀ runs during `exp2`, and PV during the next max. The
    /// consumers take turns at `exp2`: running freely, they can fall into step and lose 9%.
    fn main_loop_pipelined<const DIM_TILES: usize>(
        &mut self,
        steps: &Steps,
        q: Slot<Queries<T, ATOMS>>,
        output: &mut Accumulator<DIM_TILES>,
        softmax: &mut Softmax,
    ) -> ([f32; 2], Weights) {
        self.clear_stale_values(steps, NamedBarrier::sync);
        let (mut key, mut v_in_use) = (steps.keys[1], self.pipelines.v.peek());
        // A decode step seldom has more than a warp's upper rows, and `exp2` is a third of its time.
        let has_lower_rows = !GENERAL || self.has_rows_from(steps, self.rows()[0] + 8);
        let exp2_and_sum = |softmax: &mut Softmax, exponents: &mut [AccFragment]| {
            if has_lower_rows {
                softmax.exp2_and_sum(exponents);
            } else {
                thread::keep_branch();
                softmax.exp2_and_sum_row(exponents, 0);
            }
        };
        loop {
            q.release_if(key <= steps.keys[0]);
            let correction = self.update_max(softmax, steps, key);
            let mut exponents =
                softmax.exponents::<T, KEY_TILES>(self.scores.fragments(), self.params.scale_log2);
            wgmma::wait::<0>();
            output.pin();
            // `opaque` keeps the compiler from peeling the first iteration.
            v_in_use.release_if(thread::opaque(key) < steps.keys[1]);
            if key <= steps.keys[0] {
                exp2_and_sum(softmax, &mut exponents);
                return (correction, narrow::<T>(&exponents));
            }
            key -= KEYS as u32;
            let k = self.pipelines.k.wait();
            turn(self.index).sync();
            self.start_qk(&q, &k);
            exp2_and_sum(softmax, &mut exponents);
            turn(self.index ^ 1).arrive();
            v_in_use = self.start_pv(output, correction, &narrow::<T>(&exponents));
            wgmma::wait::<1>();
            k.release();
        }
    }

    /// Zeroes the rows of the first step's V that lie past the sequence. A NaN there would survive a weight of zero.
    /// The consumers then `meet`.
    fn clear_stale_values(&self, steps: &Steps, meet: impl Fn(NamedBarrier)) {
        let is_ragged = GENERAL && self.params.problem.sequences.have_ragged_keys();
        if !is_ragged {
            return;
        }
        let first_row =
            warp::broadcast(Work::posted(steps.posted).split.sequence.keys, 0).saturating_sub(steps.keys[1]);
        if first_row >= KEYS as u32 {
            return;
        }
        let (tile, thread) = (self.pipelines.v.wait_ahead(), self.index * wgmma::THREADS + in_warpgroup());
        let rows_a_pass = BOTH_CONSUMERS.threads / 8;
        for pass in 0..KEYS as u32 / rows_a_pass {
            let row = pass * rows_a_pass + thread::opaque(thread) / 8;
            if row >= first_row {
                (0..VALUE_ATOMS as u32)
                    .for_each(|atom| tile.vector(row, 8 * atom + thread % 8).store(Vector::ZERO));
            }
        }
        tma::fence_proxy_async();
        meet(BOTH_CONSUMERS);
    }

    fn start_qk(&mut self, q: &Slot<Queries<T, ATOMS>>, k: &Slot<Tile<T, KEYS, ATOMS>>) {
        // The shuffle makes ptxas recompute Q's descriptors, where it would keep them in registers across the loop.
        let q = if Self::SHORT_OF_REGISTERS { q.data.bytes_on(warp::broadcast(0, 0)) } else { q.data };
        wgmma::fence();
        for step in 0..4 * ATOMS as u32 {
            let (q, k) =
                (q.k_major_descriptor(self.index * CONSUMER_ROWS, step), k.data.k_major_descriptor(0, step));
            self.scores.multiply::<T, false, false>(q, k, step > 0);
        }
        wgmma::commit();
    }

    fn start_pv<const DIM_TILES: usize>(
        &mut self,
        output: &mut Accumulator<DIM_TILES>,
        correction: [f32; 2],
        weights: &Weights,
    ) -> Slot<Tile<T, KEYS, VALUE_ATOMS>> {
        softmax::rescale(output.fragments(), correction);
        // The shuffle tells ptxas that the offset is warp-uniform, so it computes the descriptors just once.
        let offset =
            warp::broadcast(self.pipelines.v.peek().data.address() - Shared::<u8>::base().address(), 0);
        let (v, values) =
            (self.pipelines.v.wait(), Shared::<u8>::base().bytes_on::<Tile<T, KEYS, VALUE_ATOMS>>(offset));
        output.pin();
        wgmma::fence();
        for step in 0..KEY_TILES / 2 {
            output.multiply_registers::<T, true>(
                weights[step],
                values.mn_major_descriptor(step as u32),
                true,
            );
        }
        wgmma::commit();
        v
    }

    /// Masks and biases QKᵀ for the step from `key`, updates the row max, and returns the output's rescale factor.
    fn update_max(&mut self, softmax: &mut Softmax, steps: &Steps, key: u32) -> [f32; 2] {
        let (params, index, rows, scores) = (self.params, self.index, self.rows(), self.scores.fragments());
        let query = steps.work.split.query + rows[0];
        if GENERAL {
            if key < steps.untouched[0] || key + KEYS as u32 > steps.untouched[1] {
                thread::keep_branch();
                let (Params { problem, schedule, .. }, work) = (params, &Work::posted(steps.posted));
                let row = |half| schedule.row(problem, work, Self::own_row(index, half));
                problem.scoring.apply::<T>(
                    scores,
                    &work.split.sequence,
                    key,
                    schedule.queries(work, rows),
                    row,
                );
            }
        } else if params.visible_keys(query) < key + KEYS as u32 {
            let visible =
                |half| params.visible_keys(query + warp_tile_row() + fragment::row(half)).saturating_sub(key);
            softmax::mask(scores, [visible(0), visible(1)]);
        }
        softmax.update_max::<T>(scores, params.scale_log2)
    }

    fn update(&mut self, softmax: &mut Softmax, steps: &Steps, key: u32) -> [f32; 2] {
        let (correction, scores) = (self.update_max(softmax, steps, key), self.scores.fragments());
        *scores = softmax.exponents::<T, KEY_TILES>(scores, self.params.scale_log2);
        softmax.exp2_and_sum(scores);
        correction
    }

    fn store_general(
        &self,
        acc: &mut [AccFragment],
        totals: [[f32; 2]; 2],
        work @ Work { split, .. }: &Work,
    ) {
        let (Params { problem, schedule, .. }, sequence) = (self.params, &split.sequence);
        let row = |half| schedule.real_row(problem, work, Self::own_row(self.index, half));
        if split.splits > 1 {
            return problem.store_partials::<T>(split, acc, totals, [row(0), row(1)]);
        }
        problem.normalize::<T>(sequence, acc, totals, [row(0), row(1)]);
        let [first, last] = schedule.queries(work, self.rows());
        // A box that passes the end of a packed sequence would overwrite the next one's rows.
        if self.params.stores_boxes && last < sequence.queries {
            self.store_boxes(
                acc,
                [work.head, sequence.first_query + first, sequence.batch(problem.sequences.query_starts)],
            );
        } else {
            problem.store_output::<T, T>(sequence, acc, [row(0), row(1)], true);
        }
    }

    /// Stores the consumer's rows by TMA, from a place along the output map's outer axes.
    fn store_boxes(&self, acc: &[AccFragment], [y, z, batch]: [u32; 3]) {
        let (warpgroup, output, atoms) =
            (self.warpgroup(), self.params.output.within(self.params), VALUE_ATOMS.min(BUFFER_ATOMS));
        for round in 0..VALUE_ATOMS / atoms {
            tma::wait_stores::<0>();
            warpgroup.sync();
            fragment::stage(&acc[8 * atoms * round..][..8 * atoms], self.buffer, warp_tile_row());
            tma::fence_proxy_async();
            warpgroup.sync();
            if in_warpgroup() == 0 {
                for atom in 0..atoms {
                    let column = 64 * (atoms * round + atom) as u32;
                    output.store(self.buffer.atom_row(atom as u32, 0), [column, y, z, batch]);
                }
                tma::commit_stores();
            }
        }
    }
}
