//! A consumer: a warpgroup that takes 64 of each tile's queries through both products.

use core::array;

use ferrokern_simt::mma::Sums;
use ferrokern_simt::thread::NamedBarrier;
use ferrokern_simt::wgmma::{self, Accumulator};
use ferrokern_simt::{Half, Packet, Shared, thread, tma, warp};

use super::work::Work;
use super::{CONSUMERS, OUTPUT_TOKENS, OutputTile, Params, Queries, Rings};
use crate::attention::scoring::Row;
use crate::attention::softmax::{self, Softmax};
use crate::parts::fragment;
use crate::parts::pipeline::{Slot, in_warpgroup, strip_row};
use crate::parts::tile::{SharedTile, Tile, Window};

/// The weights of the longest step, as the left operands of the second product.
type Weights = [[u32; 4]; 8];

const BOTH_CONSUMERS: NamedBarrier =
    NamedBarrier { id: 1 + 2 * CONSUMERS, threads: CONSUMERS * wgmma::THREADS };

struct Consumer<'a, T, const KEYS: usize, const KEY_TILES: usize, const SLABS: usize, const GENERAL: bool> {
    params: &'a Params,
    rings: Rings<T, KEYS, SLABS>,
    index: u32,
    buffer: Shared<OutputTile<T>>,
    scores: Accumulator<KEY_TILES>,
}

/// Opens when it is `consumer`'s turn to issue products.
fn turn(consumer: u32) -> NamedBarrier {
    NamedBarrier { id: 1 + CONSUMERS + consumer, threads: CONSUMERS * wgmma::THREADS }
}

pub fn run<
    T: Half,
    const KEYS: usize,
    const KEY_TILES: usize,
    const SLABS: usize,
    const DIM_TILES: usize,
    const GENERAL: bool,
>(
    params: &Params,
    rings: Rings<T, KEYS, SLABS>,
    index: u32,
    buffer: Shared<OutputTile<T>>,
) {
    Consumer::<T, KEYS, KEY_TILES, SLABS, GENERAL> {
        params,
        rings,
        index,
        buffer,
        scores: Accumulator::ZERO,
    }
    .run::<DIM_TILES>();
}

fn narrow<T: Half>(weights: &[Sums]) -> Weights {
    array::from_fn(
        |step| if step < weights.len() / 2 { fragment::narrow::<T>(weights, step) } else { [0; 4] },
    )
}

/// This lane's upper or lower row, of the consumer's from `query`.
fn own_row(work: &Work, query: u32, half: usize) -> Row {
    Row { query: query + strip_row() + fragment::row(half), head: work.head as usize }
}

impl<T: Half, const KEYS: usize, const KEY_TILES: usize, const SLABS: usize, const GENERAL: bool>
    Consumer<'_, T, KEYS, KEY_TILES, SLABS, GENERAL>
{
    const SHORT_OF_REGISTERS: bool = GENERAL || SLABS != 2;

    fn run<const DIM_TILES: usize>(mut self) {
        if SLABS > 1 && self.index == 1 {
            turn(0).arrive();
        }
        for work in self.params.own_work::<KEYS, GENERAL>() {
            if !(GENERAL && work.is_spare()) {
                self.attend::<DIM_TILES>(work);
            }
            if Self::SHORT_OF_REGISTERS {
                // Ending on the one-thread store would cost the whole loop its uniform registers.
                warp::sync();
            }
        }
        tma::wait_stores::<0>();
    }

    fn attend<const DIM_TILES: usize>(&mut self, work: Work) {
        let (mut output, mut softmax) = (Accumulator::<DIM_TILES>::ZERO, Softmax::NEW);
        let query = work.query + self.index * OUTPUT_TOKENS;
        let (q, k) = (self.rings.q.wait(), self.rings.k.wait());
        self.start_scores(&q, &k);
        wgmma::wait::<0>();
        k.release();
        let (decay, weights) = if SLABS == 1 {
            self.sweep_ahead(&work, q, &mut output, &mut softmax)
        } else {
            self.sweep_in_turns(&work, q, &mut output, &mut softmax)
        };
        let v = self.start_mixing(&mut output, decay, &weights);
        let normalizers = softmax.normalizers();
        wgmma::wait::<0>();
        v.release();
        let sums = output.sums();
        softmax::normalize(sums, normalizers);
        if GENERAL {
            self.params
                .problem
                .store_log_sums::<T>(&softmax, &work.sequence, |half| own_row(&work, query, half));
        }
        self.store(sums, &work, query);
    }

    /// Goes from the first step's scores to the last step's weights and decay, and releases `q`.
    fn sweep_in_turns<const DIM_TILES: usize>(
        &mut self,
        work: &Work,
        q: Slot<Queries<T, SLABS>>,
        output: &mut Accumulator<DIM_TILES>,
        softmax: &mut Softmax,
    ) -> ([f32; 2], Weights) {
        let mut key = work.last_key;
        self.weigh(softmax, work, key);
        let (mut weights, mut decay) = (narrow::<T>(self.scores.sums()), [1.0; 2]);
        self.clear_stale_values(work);
        while key > work.first_key {
            key -= KEYS as u32;
            let k = self.rings.k.wait();
            turn(self.index).sync();
            self.start_scores(&q, &k);
            // Here the rescaling runs under the first product: 3% faster than after the softmax.
            let v = self.start_mixing(output, decay, &weights);
            turn(self.index ^ 1).arrive();
            wgmma::wait::<1>();
            k.release();
            decay = self.weigh(softmax, work, key);
            self.scores.pin();
            wgmma::wait::<0>();
            output.pin();
            v.release();
            weights = narrow::<T>(self.scores.sums());
        }

        q.release();
        (decay, weights)
    }

    /// [`sweep_in_turns`](Self::sweep_in_turns), with the exponents in registers of their own. The next scores are
    /// made while those are raised, and the values are mixed while the next maximum is found.
    fn sweep_ahead<const DIM_TILES: usize>(
        &mut self,
        work: &Work,
        q: Slot<Queries<T, SLABS>>,
        output: &mut Accumulator<DIM_TILES>,
        softmax: &mut Softmax,
    ) -> ([f32; 2], Weights) {
        self.clear_stale_values(work);
        let (mut key, mut mixing) = (work.last_key, self.rings.v.peek());
        loop {
            q.release_if(key <= work.first_key);
            let decay = self.follow(softmax, work, key);
            let mut exponents = softmax.lower::<T, KEY_TILES>(self.scores.sums(), self.params.scale_log2);
            wgmma::wait::<0>();
            output.pin();
            // Opaque, or the first step would get a copy of the loop.
            mixing.release_if(thread::opaque(key) < work.last_key);
            if key <= work.first_key {
                softmax.raise(&mut exponents);
                return (decay, narrow::<T>(&exponents));
            }
            key -= KEYS as u32;
            let k = self.rings.k.wait();
            self.start_scores(&q, &k);
            softmax.raise(&mut exponents);
            mixing = self.start_mixing(output, decay, &narrow::<T>(&exponents));
            wgmma::wait::<1>();
            k.release();
        }
    }

    /// Clears the rows of the first step's values that lie past the sequence: no weight would hide a NaN there.
    fn clear_stale_values(&self, work: &Work) {
        let is_ragged = GENERAL && self.params.problem.sequences.have_ragged_keys();
        if !is_ragged || work.sequence.keys >= work.last_key + KEYS as u32 {
            return;
        }
        let first_row = work.sequence.keys - work.last_key;
        let (tile, thread) = (self.rings.v.wait_ahead(), self.index * wgmma::THREADS + in_warpgroup());
        let rows_a_pass = BOTH_CONSUMERS.threads / 8;
        for pass in 0..KEYS as u32 / rows_a_pass {
            let row = pass * rows_a_pass + thread::opaque(thread) / 8;
            if row >= first_row {
                (0..SLABS as u32)
                    .for_each(|slab| tile.packet(row, 8 * slab + thread % 8).store(Packet::ZERO));
            }
        }
        tma::publish_writes();
        BOTH_CONSUMERS.sync();
    }

    fn start_scores(&mut self, q: &Slot<Queries<T, SLABS>>, k: &Slot<Tile<T, KEYS, SLABS>>) {
        // The shuffle keeps Q's descriptors from being held across the loop.
        let q = if Self::SHORT_OF_REGISTERS { q.data.bytes_on(warp::broadcast(0, 0)) } else { q.data };
        wgmma::fence();
        for step in 0..4 * SLABS as u32 {
            let (q, k) =
                (q.depth_along_rows(self.index * OUTPUT_TOKENS, step), k.data.depth_along_rows(0, step));
            self.scores.multiply::<T, false, false>(q, k, step > 0);
        }
        wgmma::commit();
    }

    fn start_mixing<const DIM_TILES: usize>(
        &mut self,
        output: &mut Accumulator<DIM_TILES>,
        decay: [f32; 2],
        weights: &Weights,
    ) -> Slot<Tile<T, KEYS, SLABS>> {
        softmax::rescale(output.sums(), decay);
        // The shuffle shows the assembler that the lanes agree, so it works the descriptors out just once.
        let offset = warp::broadcast(self.rings.v.peek().data.address() - Shared::<u8>::base().address(), 0);
        let (v, values) =
            (self.rings.v.wait(), Shared::<u8>::base().bytes_on::<Tile<T, KEYS, SLABS>>(offset));
        output.pin();
        wgmma::fence();
        for step in 0..KEY_TILES / 2 {
            output.multiply_registers::<T, true>(weights[step], values.depth_down_columns(step as u32), true);
        }
        wgmma::commit();
        v
    }

    /// Makes scores of the products of the step from `key`, and has the softmax follow them.
    fn follow(&mut self, softmax: &mut Softmax, work: &Work, key: u32) -> [f32; 2] {
        let query = work.query + self.index * OUTPUT_TOKENS;
        let (params, scores) = (self.params, self.scores.sums());
        if GENERAL {
            let (queries, row) = ([query, query + OUTPUT_TOKENS - 1], |half| own_row(work, query, half));
            params.problem.scoring.apply::<T>(scores, &work.sequence, key, queries, row);
        } else if params.visible_keys(query) < key + KEYS as u32 {
            let visible =
                |half| params.visible_keys(query + strip_row() + fragment::row(half)).saturating_sub(key);
            softmax::mask(scores, [visible(0), visible(1)]);
        }
        softmax.follow::<T>(scores, params.scale_log2)
    }

    fn weigh(&mut self, softmax: &mut Softmax, work: &Work, key: u32) -> [f32; 2] {
        let (decay, scores) = (self.follow(softmax, work, key), self.scores.sums());
        *scores = softmax.lower::<T, KEY_TILES>(scores, self.params.scale_log2);
        softmax.raise(scores);
        decay
    }

    fn store(&self, sums: &[Sums], work: &Work, query: u32) {
        let (problem, sequence) = (&self.params.problem, &work.sequence);
        let packed = GENERAL && problem.sequences.query_starts.is_some();
        if packed && query + OUTPUT_TOKENS > sequence.queries {
            // A whole box would run into the next sequence.
            let first = Row { query: query + strip_row(), head: work.head as usize };
            let window = Window { aligned: true, ..problem.rows(&problem.output, sequence, first, 16) };
            return fragment::store::<T>(sums, window);
        }
        let warpgroup = NamedBarrier { id: 1 + self.index, threads: wgmma::THREADS };
        let (output, slabs) = (self.params.output.within(self.params), SLABS.min(2));
        for round in 0..SLABS / slabs {
            tma::wait_stores::<0>();
            warpgroup.sync();
            fragment::stage(&sums[8 * slabs * round..][..8 * slabs], self.buffer, strip_row());
            tma::publish_writes();
            warpgroup.sync();
            if in_warpgroup() == 0 {
                for slab in 0..slabs {
                    let column = 64 * (slabs * round + slab) as u32;
                    let corner = [column, sequence.first_query + query, work.head, work.batch(packed)];
                    output.store(self.buffer.slab_row(slab as u32, 0), corner);
                }
                tma::commit_stores();
            }
        }
    }
}
