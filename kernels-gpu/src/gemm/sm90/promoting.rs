//! The main loop for FP8, whose `wgmma` accumulates in only 14 bits.
//!
//! Each atom goes into a second accumulator, which the consumer waits for and adds to the `f32` one. It releases a
//! stage after the last such wait. Two whole accumulators of a wide tile would not fit the registers, so such a tile
//! goes in two pieces.

use core::marker::PhantomData;

use ferrokern_simt::math::accumulate;
use ferrokern_simt::tma::ROW_BYTES;
use ferrokern_simt::wgmma::{self, Accumulator, Descriptor};
use ferrokern_simt::{e4m3, thread, warp};

use super::consumer::{Consumer, Dense};
use super::params::{CONSUMER_ROWS, Params};
use crate::gemm::schedule::Work;

/// How the sum of an atom joins the total. The whole warp calls each method.
pub trait Promotion {
    /// What a fragment is scaled by.
    type Factor: Copy;

    fn new<const WIDTH: usize>(params: &Params, work: Work) -> Self;
    /// The factors of the next piece: the `N` fragments from `first`, in a tile of `WIDTH`.
    fn factors<const WIDTH: usize, const N: usize>(
        &mut self,
        params: &Params,
        first: usize,
    ) -> [Self::Factor; N];
    /// `row` is which of the lane's two the sum is in.
    fn add(total: f32, sum: f32, factor: Self::Factor, row: usize) -> f32;
}

/// The promotion of operands whose scales are the same along K, and so wait for the epilogue.
pub struct Unscaled;

impl Promotion for Unscaled {
    type Factor = ();

    fn new<const WIDTH: usize>(_: &Params, _: Work) -> Self {
        Self
    }

    fn factors<const WIDTH: usize, const N: usize>(&mut self, _: &Params, _: usize) -> [(); N] {
        [(); N]
    }

    fn add(total: f32, sum: f32, (): (), _: usize) -> f32 {
        accumulate(total, sum, 1.0)
    }
}

/// It has kernels of its own: beside the plain main loops, ptxas serialises the `wgmma`s.
pub struct Promoting<P = Unscaled>(PhantomData<P>);

impl<P: Promotion> Dense for Promoting<P> {
    fn multiply<const TILES: usize>(consumer: &mut Consumer<TILES>, work: Work) {
        // Recompute this, since no register is free to hold it from one tile to the next.
        consumer.index = warp::index() / 4;
        if work.origin.row + (consumer.index * CONSUMER_ROWS) as usize >= consumer.params.epilogue.rows {
            // This consumer has no rows, so `multiply` only releases the stages.
            return consumer.multiply::<e4m3>(work);
        }
        macro_rules! widths {
            ($($tiles:literal: $piece:literal),+) => {$(
                if const { $tiles <= TILES } && consumer.params.width == 8 * $tiles {
                    return consumer.promoting_loop::<P, $tiles, $piece>(work);
                }
            )+};
        }
        // Each entry is the width in fragments, then that of a piece. With more widths, ptxas serialises the `wgmma`s.
        if const { TILES > 16 } {
            widths!(8: 8, 16: 16, 24: 12, 32: 16);
        } else {
            widths!(4: 4, 8: 8, 12: 12, 16: 16);
        }
    }
}

impl<const TILES: usize> Consumer<'_, TILES> {
    /// While one consumer promotes, the other's `wgmma`s run. On an H200, making them take strict turns gains
    /// nothing, and holding A in registers loses 6%.
    fn promoting_loop<P: Promotion, const WIDTH: usize, const PIECE: usize>(&mut self, work: Work) {
        let Self { params, pipeline, index, accumulator } = self;
        let atom_bytes =
            [params.a.atom_bytes(work.origin.row as u32), params.b.atom_bytes(work.origin.column as u32)];
        let (totals, mut piece) = (accumulator.fragments(), Accumulator::<PIECE>::ZERO);
        (0..WIDTH).for_each(|tile| totals[tile] = [0.0; 4]);
        let mut promote = |piece: &mut Accumulator<PIECE>, first: usize, factors: [P::Factor; PIECE]| {
            let acc = piece.fragments();
            for (tile, i) in (0..4 * PIECE).map(|index| (index / 4, index % 4)) {
                totals[first + tile][i] = P::add(totals[first + tile][i], acc[tile][i], factors[tile], i / 2);
            }
        };
        let mut next_stage = || {
            let slot = pipeline.wait();
            let offsets = [params.a.offset + *index * CONSUMER_ROWS * ROW_BYTES, params.b.offset];
            (offsets.map(|offset| Descriptor::new(slot.data.at(offset), 0)), slot)
        };
        let (mut steps, mut atoms, mut promotion) = (work.steps, params.atoms, P::new::<WIDTH>(params, work));
        let ([mut a, mut b], mut slot) = next_stage();
        loop {
            thread::keep_rolled();
            // Factors come before their `wgmma`s, while the piece's registers are free for addresses.
            if PIECE < WIDTH {
                let factors = promotion.factors::<WIDTH, PIECE>(params, 0);
                start_atom(&mut piece, a, b);
                wgmma::wait::<0>();
                promote(&mut piece, 0, factors);
            }
            let last = WIDTH - PIECE;
            let factors = promotion.factors::<WIDTH, PIECE>(params, last);
            start_atom(&mut piece, a, b.bytes_on(8 * last as u32 * ROW_BYTES));
            // After the wait, finding the next atom would take longer than the other consumer's `wgmma`s can cover.
            (a, b, atoms) = (a.bytes_on(atom_bytes[0]), b.bytes_on(atom_bytes[1]), thread::opaque(atoms - 1));
            let (read, waiting_blocks) = (slot.clone(), if atoms == 0 { params.cluster() } else { 0 });
            if atoms == 0 && steps > 1 {
                (([a, b], slot), atoms, steps) = (next_stage(), params.atoms, steps - 1);
            }
            wgmma::wait::<0>();
            read.release_to_cluster(waiting_blocks);
            promote(&mut piece, last, factors);
            if atoms == 0 {
                break;
            }
        }
    }
}

/// Starts setting `acc` to the product over one atom.
fn start_atom<const N: usize>(acc: &mut Accumulator<N>, a: Descriptor, b: Descriptor) {
    acc.pin();
    wgmma::fence();
    for k in 0..4 {
        acc.multiply_first::<e4m3, N, false, false>(a.bytes_on(32 * k), b.bytes_on(32 * k), k > 0);
    }
    wgmma::commit();
}
