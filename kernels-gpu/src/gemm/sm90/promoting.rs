//! The main loop for FP8, whose `wgmma` accumulates in only 14 bits.
//!
//! Each atom goes into a second accumulator, which the consumer waits for and adds to the `f32` one. It releases a
//! stage after the last such wait. Two whole accumulators of a wide tile would not fit the registers, so such a tile
//! goes in two pieces.

use core::marker::PhantomData;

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
        total + sum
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
        let (mut steps, mut promotion) = (work.steps, P::new::<WIDTH>(params, work));
        loop {
            let (slot, mut atoms) = (pipeline.wait(), params.atoms);
            let mut a =
                Descriptor::new(slot.data.at(params.a.offset + *index * CONSUMER_ROWS * ROW_BYTES), 0);
            let mut b = Descriptor::new(slot.data.at(params.b.offset), 0);
            loop {
                thread::keep_rolled();
                atoms = thread::opaque(atoms - 1);
                // Factors come before their `wgmma`s, while the piece's registers are free for addresses.
                if PIECE < WIDTH {
                    let factors = promotion.factors::<WIDTH, PIECE>(params, 0);
                    sum_atom(&mut piece, a, b);
                    promote(&mut piece, 0, factors);
                }
                let last = WIDTH - PIECE;
                let factors = promotion.factors::<WIDTH, PIECE>(params, last);
                sum_atom(&mut piece, a, b.bytes_on(8 * last as u32 * ROW_BYTES));
                slot.release_to_cluster(if atoms == 0 { params.cluster() } else { 0 });
                promote(&mut piece, last, factors);
                (a, b) = (a.bytes_on(atom_bytes[0]), b.bytes_on(atom_bytes[1]));
                if atoms == 0 {
                    break;
                }
            }
            steps -= 1;
            if steps == 0 {
                break;
            }
        }
    }
}

/// Sets `acc` to the product over one atom, and waits for it.
fn sum_atom<const N: usize>(acc: &mut Accumulator<N>, a: Descriptor, b: Descriptor) {
    acc.pin();
    wgmma::fence();
    for k in 0..4 {
        acc.multiply_first::<e4m3, N, false, false>(a.bytes_on(32 * k), b.bytes_on(32 * k), k > 0);
    }
    wgmma::commit();
    wgmma::wait::<0>();
}
