//! A consumer: a warpgroup that takes 64 of each tile's queries through both products.

use core::array;

use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::thread::NamedBarrier;
use ferrokern_simt::wgmma::{self, Accumulator};
use ferrokern_simt::{Half, Shared, Vector, thread, tma, warp};

use super::work::Work;
use super::{CONSUMERS, OUTPUT_TOKENS, OutputTile, Params, Pipelines, Queries};
use crate::attention::scoring::Row;
use crate::attention::softmax::{self, Softmax};
use crate::parts::fragment;
use crate::parts::pipeline::{Slot, in_warpgroup, warp_tile_row};
use crate::parts::tile::{SharedTile, Tile, Window};

/// P, as the register operands of the PV product, with room for the longest step.
type Weights = [[u32; 4]; 8];

const BOTH_CONSUMERS: NamedBarrier =
    NamedBarrier { id: 1 + 2 * CONSUMERS, threads: CONSUMERS * wgmma::THREADS };

struct Consumer<'a, T, const KEYS: usize, const KEY_TILES: usize, const ATOMS: usize, const GENERAL: bool> {
    params: &'a Params,
    pipelines: Pipelines<T, KEYS, ATOMS>,
    index: u32,
    buffer: Shared<OutputTile<T>>,
    scores: Accumulator<KEY_TILES>,
}

/// The barrier at which `consumer` waits for its turn to issue `wgmma`s. The other consumer arrives at it.
fn turn(consumer: u32) -> NamedBarrier {
    NamedBarrier { id: 1 + CONSUMERS + consumer, threads: CONSUMERS * wgmma::THREADS }
}

pub fn run<
    T: Half,
    const KEYS: usize,
    const KEY_TILES: usize,
    const ATOMS: usize,
    const DIM_TILES: usize,
    const GENERAL: bool,
>(
    params: &Params,
    pipelines: Pipelines<T, KEYS, ATOMS>,
    index: u32,
    buffer: Shared<OutputTile<T>>,
) {
    Consumer::<T, KEYS, KEY_TILES, ATOMS, GENERAL> {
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

/// This lane's upper or lower row, if the consumer's rows start at `query`.
fn own_row(work: &Work, query: u32, half: usize) -> Row {
    Row { query: query + warp_tile_row() + fragment::row(half), head: work.head as usize }
}

impl<T: Half, const KEYS: usize, const KEY_TILES: usize, const ATOMS: usize, const GENERAL: bool>
    Consumer<'_, T, KEYS, KEY_TILES, ATOMS, GENERAL>
{
    const SHORT_OF_REGISTERS: bool = GENERAL || ATOMS != 2;

    fn run<const DIM_TILES: usize>(mut self) {
        if ATOMS > 1 && self.index == 1 {
            turn(0).arrive();
        }
        for work in self.params.own_work::<KEYS, GENERAL>() {
            if !(GENERAL && work.is_padding()) {
                self.attend::<DIM_TILES>(work);
            }
            if Self::SHORT_OF_REGISTERS {
                // Reconverge after the one-thread store, or ptxas uses no uniform registers in the whole loop.
                warp::sync();
            }
        }
        tma::wait_stores::<0>();
    }

    fn attend<const DIM_TILES: usize>(&mut self, work: Work) {
        let (mut output, mut softmax) = (Accumulator::<DIM_TILES>::ZERO, Softmax::NEW);
        let query = work.query + self.index * OUTPUT_TOKENS;
        let (q, k) = (self.pipelines.q.wait(), self.pipelines.k.wait());
        self.start_qk(&q, &k);
        wgmma::wait::<0>();
        k.release();
        let (correction, weights) = if ATOMS == 1 {
            self.main_loop_pipelined(&work, q, &mut output, &mut softmax)
        } else {
            self.main_loop_pingpong(&work, q, &mut output, &mut softmax)
        };
        let v = self.start_pv(&mut output, correction, &weights);
        let normalizers = softmax.normalizers();
        wgmma::wait::<0>();
        v.release();
        let acc = output.fragments();
        softmax::normalize(acc, normalizers);
        if GENERAL {
            self.params.problem.store_lse::<T>(&softmax, &work.sequence, |half| own_row(&work, query, half));
        }
        self.store(acc, &work, query);
    }

    /// Runs the steps from the first one's QKᵀ up to the last one's PV product, whose correction and P it returns.
    /// The consumers take turns to issue their `wgmma`s. It releases `q`.
    fn main_loop_pingpong<const DIM_TILES: usize>(
        &mut self,
        work: &Work,
        q: Slot<Queries<T, ATOMS>>,
        output: &mut Accumulator<DIM_TILES>,
        softmax: &mut Softmax,
    ) -> ([f32; 2], Weights) {
        let mut key = work.last_key;
        self.update(softmax, work, key);
        let (mut weights, mut correction) = (narrow::<T>(self.scores.fragments()), [1.0; 2]);
        self.clear_stale_values(work);
        while key > work.first_key {
            key -= KEYS as u32;
            let k = self.pipelines.k.wait();
            turn(self.index).sync();
            self.start_qk(&q, &k);
            // This rescales the output while QKᵀ runs, which is 3% faster than doing so after the softmax.
            let v = self.start_pv(output, correction, &weights);
            turn(self.index ^ 1).arrive();
            wgmma::wait::<1>();
            k.release();
            correction = self.update(softmax, work, key);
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
    /// exponents have registers of their own, so the next QKᵀ runs during `exp2`, and PV during the next max.
    fn main_loop_pipelined<const DIM_TILES: usize>(
        &mut self,
        work: &Work,
        q: Slot<Queries<T, ATOMS>>,
        output: &mut Accumulator<DIM_TILES>,
        softmax: &mut Softmax,
    ) -> ([f32; 2], Weights) {
        self.clear_stale_values(work);
        let (mut key, mut v_in_use) = (work.last_key, self.pipelines.v.peek());
        loop {
            q.release_if(key <= work.first_key);
            let correction = self.update_max(softmax, work, key);
            let mut exponents =
                softmax.exponents::<T, KEY_TILES>(self.scores.fragments(), self.params.scale_log2);
            wgmma::wait::<0>();
            output.pin();
            // `opaque` keeps the compiler from peeling the first iteration.
            v_in_use.release_if(thread::opaque(key) < work.last_key);
            if key <= work.first_key {
                softmax.exp2_and_sum(&mut exponents);
                return (correction, narrow::<T>(&exponents));
            }
            key -= KEYS as u32;
            let k = self.pipelines.k.wait();
            self.start_qk(&q, &k);
            softmax.exp2_and_sum(&mut exponents);
            v_in_use = self.start_pv(output, correction, &narrow::<T>(&exponents));
            wgmma::wait::<1>();
            k.release();
        }
    }

    /// Zeroes the rows of the first step's V that lie past the sequence. A NaN there would survive a weight of zero.
    fn clear_stale_values(&self, work: &Work) {
        let is_ragged = GENERAL && self.params.problem.sequences.have_ragged_keys();
        if !is_ragged || work.sequence.keys >= work.last_key + KEYS as u32 {
            return;
        }
        let first_row = work.sequence.keys - work.last_key;
        let (tile, thread) = (self.pipelines.v.wait_ahead(), self.index * wgmma::THREADS + in_warpgroup());
        let rows_a_pass = BOTH_CONSUMERS.threads / 8;
        for pass in 0..KEYS as u32 / rows_a_pass {
            let row = pass * rows_a_pass + thread::opaque(thread) / 8;
            if row >= first_row {
                (0..ATOMS as u32)
                    .for_each(|atom| tile.vector(row, 8 * atom + thread % 8).store(Vector::ZERO));
            }
        }
        tma::fence_proxy_async();
        BOTH_CONSUMERS.sync();
    }

    fn start_qk(&mut self, q: &Slot<Queries<T, ATOMS>>, k: &Slot<Tile<T, KEYS, ATOMS>>) {
        // The shuffle makes ptxas recompute Q's descriptors, where it would keep them in registers across the loop.
        let q = if Self::SHORT_OF_REGISTERS { q.data.bytes_on(warp::broadcast(0, 0)) } else { q.data };
        wgmma::fence();
        for step in 0..4 * ATOMS as u32 {
            let (q, k) =
                (q.k_major_descriptor(self.index * OUTPUT_TOKENS, step), k.data.k_major_descriptor(0, step));
            self.scores.multiply::<T, false, false>(q, k, step > 0);
        }
        wgmma::commit();
    }

    fn start_pv<const DIM_TILES: usize>(
        &mut self,
        output: &mut Accumulator<DIM_TILES>,
        correction: [f32; 2],
        weights: &Weights,
    ) -> Slot<Tile<T, KEYS, ATOMS>> {
        softmax::rescale(output.fragments(), correction);
        // The shuffle tells ptxas that the offset is warp-uniform, so it computes the descriptors just once.
        let offset =
            warp::broadcast(self.pipelines.v.peek().data.address() - Shared::<u8>::base().address(), 0);
        let (v, values) =
            (self.pipelines.v.wait(), Shared::<u8>::base().bytes_on::<Tile<T, KEYS, ATOMS>>(offset));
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
    fn update_max(&mut self, softmax: &mut Softmax, work: &Work, key: u32) -> [f32; 2] {
        let query = work.query + self.index * OUTPUT_TOKENS;
        let (params, scores) = (self.params, self.scores.fragments());
        if GENERAL {
            let (queries, row) = ([query, query + OUTPUT_TOKENS - 1], |half| own_row(work, query, half));
            params.problem.scoring.apply::<T>(scores, &work.sequence, key, queries, row);
        } else if params.visible_keys(query) < key + KEYS as u32 {
            let visible =
                |half| params.visible_keys(query + warp_tile_row() + fragment::row(half)).saturating_sub(key);
            softmax::mask(scores, [visible(0), visible(1)]);
        }
        softmax.update_max::<T>(scores, params.scale_log2)
    }

    fn update(&mut self, softmax: &mut Softmax, work: &Work, key: u32) -> [f32; 2] {
        let (correction, scores) = (self.update_max(softmax, work, key), self.scores.fragments());
        *scores = softmax.exponents::<T, KEY_TILES>(scores, self.params.scale_log2);
        softmax.exp2_and_sum(scores);
        correction
    }

    fn store(&self, acc: &[AccFragment], work: &Work, query: u32) {
        let (problem, sequence) = (&self.params.problem, &work.sequence);
        let packed = GENERAL && problem.sequences.query_starts.is_some();
        if packed && query + OUTPUT_TOKENS > sequence.queries {
            // A TMA box would overwrite the next sequence's rows, so the warp stores its own.
            let first = Row { query: query + warp_tile_row(), head: work.head as usize };
            let window = Window { aligned: true, ..problem.rows(&problem.output, sequence, first, 16) };
            return fragment::store::<T>(acc, window);
        }
        let warpgroup = NamedBarrier { id: 1 + self.index, threads: wgmma::THREADS };
        let (output, atoms) = (self.params.output.within(self.params), ATOMS.min(2));
        for round in 0..ATOMS / atoms {
            tma::wait_stores::<0>();
            warpgroup.sync();
            fragment::stage(&acc[8 * atoms * round..][..8 * atoms], self.buffer, warp_tile_row());
            tma::fence_proxy_async();
            warpgroup.sync();
            if in_warpgroup() == 0 {
                for atom in 0..atoms {
                    let column = 64 * (atoms * round + atom) as u32;
                    let origin = [column, sequence.first_query + query, work.head, work.batch(packed)];
                    output.store(self.buffer.atom_row(atom as u32, 0), origin);
                }
                tma::commit_stores();
            }
        }
    }
}
