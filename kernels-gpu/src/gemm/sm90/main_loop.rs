//! The plain main loop, in which `wgmma` reads both operands from the stages and accumulates all of K.

use core::marker::PhantomData;

use ferrokern_simt::thread::NamedBarrier;
use ferrokern_simt::tma::ROW_BYTES;
use ferrokern_simt::wgmma::{self, Descriptor};
use ferrokern_simt::{Float, e4m3, thread};

use super::boxes::Axes;
use super::consumer::{Consumer, Dense};
use super::params::CONSUMER_ROWS;
use crate::gemm::schedule::Work;
use crate::parts::pipeline::Slot;

/// Widths are multiples of this.
pub const WIDTH_STEP: u32 = 16;

/// Bytes in a box of 64 rows, or for an MN-major operand, of 64 elements of K.
const SQUARE_BYTES: u32 = CONSUMER_ROWS * ROW_BYTES;

/// Whether a main loop is compiled for `width`, up to the kernel's limit. `mn_major` says whether either operand is.
pub const fn takes_width(width: u32, mn_major: bool) -> bool {
    width.is_multiple_of(if mn_major { 64 } else { WIDTH_STEP })
}

/// For 16-bit operands, or `f32` ones as TF32. The kernels for `i8` also take FP8 with fast accumulation.
pub struct Plain<T>(PhantomData<T>);

impl<T: Float> Dense for Plain<T> {
    fn multiply<const TILES: usize>(consumer: &mut Consumer<TILES>, work: Work) {
        if const { size_of::<T>() == 1 } && !consumer.params.epilogue.has_i32_sums {
            return consumer.multiply::<e4m3>(work);
        }
        consumer.multiply::<T>(work)
    }
}

impl<const TILES: usize> Consumer<'_, TILES> {
    /// Whether any of this consumer's rows lie before the edge.
    pub(super) fn has_rows(&self, work: Work) -> bool {
        work.origin.row + ((self.index * CONSUMER_ROWS) as usize) < self.params.epilogue.rows
    }

    /// Only releases the stages. Multiplying rows past the edge would take power and tensor-core time from the rest.
    pub(super) fn skip(&mut self, steps: u32) {
        for _ in 0..steps {
            thread::keep_rolled();
            let slot = self.pipeline.wait();
            // No `wgmma` syncs these warps, so a stage could be released and refilled before a slow warp has waited on
            // it.
            NamedBarrier { id: 1 + self.index, threads: wgmma::THREADS }.sync();
            slot.release_to_cluster(self.params.cluster());
        }
    }

    pub fn multiply<T: Float>(&mut self, work: Work) {
        let steps = work.steps;
        if !self.has_rows(work) {
            return self.skip(steps);
        }
        let atom_bytes = self.atom_bytes(work);
        let mn_major = [self.params.a.axes, self.params.b.axes].map(|axes| axes == Axes::MnMajor);
        // An unknown width must not panic: with a trap in the kernel, ptxas ignores the registers that `setmaxnreg`
        // adds.
        macro_rules! widths {
            ($a:literal, $b:literal: $($tiles:literal)+) => {
                if const { size_of::<T>() == 2 || !($a || $b) } && mn_major == [$a, $b] {
                    $(if const { $tiles <= TILES } && self.params.width == 8 * $tiles {
                        return self.main_loop::<T, $tiles, $a, $b>(steps, atom_bytes, || ());
                    })+
                }
            };
        }
        widths!(false, false: 2 4 6 8 10 12 14 16 18 20 22 24 26 28 30 32);
        widths!(false, true: 8 16 24 32);
        widths!(true, false: 8 16 24 32);
        widths!(true, true: 8 16 24 32);
    }

    /// For A and B, from one atom of a stage to the next.
    pub(super) fn atom_bytes(&self, Work { origin, .. }: Work) -> [u32; 2] {
        [self.params.a.atom_bytes(origin.row as u32), self.params.b.atom_bytes(origin.column as u32)]
    }

    /// This consumer's A, and B, in the first atom of a stage.
    pub(super) fn operands(&self, slot: &Slot<u8>) -> [Descriptor; 2] {
        [self.params.a.offset + self.index * SQUARE_BYTES, self.params.b.offset]
            .map(|offset| Descriptor::new(slot.data.at(offset), SQUARE_BYTES))
    }

    /// Starts multiplying an atom, and waits for the one before. So the tensor cores never wait for this warpgroup.
    #[inline(always)]
    pub(super) fn multiply_atom<
        T: Float,
        const WIDTH: usize,
        const A_MN_MAJOR: bool,
        const B_MN_MAJOR: bool,
    >(
        &mut self,
        [a, b]: [Descriptor; 2],
        accumulates: bool,
    ) {
        let advance = |mn_major: bool| if mn_major { 16 * ROW_BYTES } else { 32 };
        wgmma::fence();
        for k in 0..4 {
            let (a, b) = (a.bytes_on(k * advance(A_MN_MAJOR)), b.bytes_on(k * advance(B_MN_MAJOR)));
            self.accumulator.multiply_first::<T, WIDTH, A_MN_MAJOR, B_MN_MAJOR>(a, b, k > 0 || accumulates);
        }
        wgmma::commit();
        wgmma::wait::<1>();
    }

    /// `meanwhile` runs once in each step, beside the tensor cores.
    #[inline(always)]
    pub(super) fn main_loop<T: Float, const WIDTH: usize, const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(
        &mut self,
        mut steps: u32,
        atom_bytes: [u32; 2],
        mut meanwhile: impl FnMut(),
    ) {
        // These pass through `opaque` below, which keeps the compiler from peeling the first iteration.
        let (mut previous, mut waiting_blocks, mut accumulate) = (self.pipeline.peek(), 0, 0);
        loop {
            let (slot, mut atoms) = (self.pipeline.wait(), self.params.atoms);
            let mut operands = self.operands(&slot);
            loop {
                thread::keep_rolled();
                self.multiply_atom::<T, WIDTH, A_MN_MAJOR, B_MN_MAJOR>(operands, accumulate > 0);
                previous.release_to_cluster(waiting_blocks);
                operands = [0, 1].map(|i| operands[i].bytes_on(atom_bytes[i]));
                [waiting_blocks, accumulate, atoms] = [0, 1, atoms - 1].map(thread::opaque);
                if atoms == 0 {
                    break;
                }
            }
            meanwhile();
            (previous, waiting_blocks, steps) = (slot, self.params.cluster(), steps - 1);
            if steps == 0 {
                break;
            }
        }
        wgmma::wait::<0>();
        self.accumulator.pin();
        previous.release_to_cluster(waiting_blocks);
    }
}
