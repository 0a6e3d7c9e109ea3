//! A consumer's products for one tile.

use ferrokern_simt::thread::NamedBarrier;
use ferrokern_simt::tma::ROW_BYTES;
use ferrokern_simt::wgmma::{self, Accumulator, Descriptor};
use ferrokern_simt::{Float, thread};

use super::boxes::Axes;
use super::params::{CONSUMER_ROWS, Params, Work};
use crate::parts::pipeline::Pipeline;

/// Widths are multiples of this.
pub const WIDTH_STEP: u32 = 16;

/// A box of 64 rows; or of 64 depths, if the operand lies across K.
const SQUARE_BYTES: u32 = CONSUMER_ROWS * ROW_BYTES;

/// Whether there is a main loop of `width`, up to the kernel's limit, if either operand lies `mn_major` K.
pub const fn takes_width(width: u32, mn_major: bool) -> bool {
    width.is_multiple_of(if mn_major { 64 } else { WIDTH_STEP })
}

/// A consumer, with room for `TILES` × 8 columns of sums.
pub struct Consumer<'a, const TILES: usize> {
    pub params: &'a Params,
    pub pipeline: Pipeline<u8>,
    pub index: u32,
    pub accumulator: Accumulator<TILES>,
}

impl<const TILES: usize> Consumer<'_, TILES> {
    /// Sums a tile's steps. The accumulator past the tile's width is left as it was.
    pub fn multiply<T: Float>(&mut self, Work { origin, steps, .. }: Work) {
        if origin.row + (self.index * CONSUMER_ROWS) as usize >= self.params.epilogue.rows {
            // Products of stale rows would take the power, and the turns, of those that count.
            for _ in 0..steps {
                thread::keep_rolled();
                let slot = self.pipeline.wait();
                // With no product to hold them together, a warp could fall a lap behind the one that releases.
                NamedBarrier { id: 1 + self.index, threads: wgmma::THREADS }.sync();
                slot.release_to_cluster(self.params.cluster());
            }
            return;
        }
        let atom_bytes =
            [self.params.a.atom_bytes(origin.row as u32), self.params.b.atom_bytes(origin.column as u32)];
        let mn_major = [self.params.a.axes, self.params.b.axes].map(|axes| axes == Axes::MnMajor);
        // No panic ends this list: with a trap in it, ptxas keeps a kernel to the registers of its launch.
        macro_rules! widths {
            ($a:literal, $b:literal: $($tiles:literal)+) => {
                if const { size_of::<T>() == 2 || !($a || $b) } && mn_major == [$a, $b] {
                    $(if const { $tiles <= TILES } && self.params.width == 8 * $tiles {
                        return self.main_loop::<T, $tiles, $a, $b>(steps, atom_bytes);
                    })+
                }
            };
        }
        widths!(false, false: 2 4 6 8 10 12 14 16 18 20 22 24 26 28 30 32);
        widths!(false, true: 8 16 24 32);
        widths!(true, false: 8 16 24 32);
        widths!(true, true: 8 16 24 32);
    }

    fn main_loop<T: Float, const WIDTH: usize, const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(
        &mut self,
        mut steps: u32,
        atom_bytes: [u32; 2],
    ) {
        let Self { params, pipeline, index, accumulator } = self;
        let advance = |mn_major: bool| if mn_major { 16 * ROW_BYTES } else { 32 };
        // The opaque values keep the compiler from giving the first round a copy of the loop.
        let (mut previous, mut waiting_blocks, mut accumulate) = (pipeline.peek(), 0, 0);
        loop {
            let (slot, mut atoms) = (pipeline.wait(), params.atoms);
            let mut a = Descriptor::new(slot.data.at(params.a.offset + *index * SQUARE_BYTES), SQUARE_BYTES);
            let mut b = Descriptor::new(slot.data.at(params.b.offset), SQUARE_BYTES);
            loop {
                thread::keep_rolled();
                wgmma::fence();
                for k in 0..4 {
                    let (a, b) = (a.bytes_on(k * advance(A_MN_MAJOR)), b.bytes_on(k * advance(B_MN_MAJOR)));
                    accumulator.multiply_first::<T, WIDTH, A_MN_MAJOR, B_MN_MAJOR>(
                        a,
                        b,
                        k > 0 || accumulate > 0,
                    );
                }
                wgmma::commit();
                // One batch always stays in flight, so the tensor cores never wait for this warpgroup.
                wgmma::wait::<1>();
                previous.release_to_cluster(waiting_blocks);
                (a, b) = (a.bytes_on(atom_bytes[0]), b.bytes_on(atom_bytes[1]));
                [waiting_blocks, accumulate, atoms] = [0, 1, atoms - 1].map(thread::opaque);
                if atoms == 0 {
                    break;
                }
            }
            (previous, waiting_blocks, steps) = (slot, params.cluster(), steps - 1);
            if steps == 0 {
                break;
            }
        }
        wgmma::wait::<0>();
        accumulator.pin();
        previous.release_to_cluster(waiting_blocks);
    }
}
