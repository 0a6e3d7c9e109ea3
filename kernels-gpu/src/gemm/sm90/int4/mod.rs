//! The main loop for 4-bit weights, which TMA loads and two consumers decode in registers. Its tiles are
//! [`transposed`].

mod loader;

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::mma;
use ferrokern_simt::quantized::decode_nibbles;
use ferrokern_simt::wgmma::{self, Accumulator, Descriptor};
use ferrokern_simt::{Half, Shared, thread, warp};
use loader::{Boxes, SCALE_ZERO_BOXES};
pub use loader::{HALF_COLUMNS, STAGE_ROWS};

use super::consumer::{Consumer, MainLoop};
use super::producer::Strided;
use super::store::Output;
use super::transposed::COLUMNS;
use super::{Driver, Params, transposed};
use crate::gemm::epilogue::Fusion;
use crate::gemm::schedule::{STEP_UNITS, Work};
use crate::parts::fragment;
use crate::parts::tile::{SharedTile, Tile};

/// Swizzle atoms of the input in a step. Each covers two units of K.
pub const ATOMS: usize = STEP_UNITS as usize / 2;

type QuantizedTile = Tile<u32, { COLUMNS as usize }>;
type ScaleZeroTile = Tile<u32, { STEP_UNITS as usize }, { SCALE_ZERO_BOXES as usize }>;

/// Tiles of 32 or 64 rows.
pub type Rows64<T> = Driver<Decoding<T>, T, 2, 8, 1>;
/// Tiles of 16 rows. With half the shared memory, a block leaves room for the next kernel to start.
pub type Rows16<T> = Driver<Decoding<T>, T, 2, 2, 2>;

/// For an input of type `T`.
pub struct Decoding<T>(PhantomData<T>);

impl<T: Half> MainLoop for Decoding<T> {
    type LoaderA = Strided<false>;
    type LoaderB = Boxes;

    fn consume<F: Fusion, const TILES: usize>(
        consumer: &mut Consumer<TILES>,
        (): &(),
        _: &mut Output<F>,
        work: Work,
    ) {
        thread::await_inputs();
        if const { TILES == 8 } && consumer.params.width == 32 {
            main_loop::<T, 4, TILES>(consumer, work)
        } else {
            main_loop::<T, TILES, TILES>(consumer, work)
        }
        transposed::finish::<F, TILES>(consumer, work.origin);
    }
}

/// The offsets in a stage at which this lane reads the 4-bit values of each atom, and the scales and zero points of
/// each unit.
fn places(params: &Params) -> ([u32; ATOMS], [u32; STEP_UNITS as usize]) {
    let (lane, warp, start) = (fragment::opaque_lane(), warp::index(), Shared::<QuantizedTile>::base());
    let row = |own: u32| {
        let (is_value, row) = transposed::weight_row(&params.epilogue, warp, own);
        u32::from(is_value) * HALF_COLUMNS + row
    };
    let (named, held) = (row(lane % 8 * 2 + lane / 8 % 2), row(lane / 4 * 2));
    let offset = |address: u32| thread::opaque(address - start.address() + params.b.offset);
    let scale_zero =
        |unit: u32| start.at(1).cast::<ScaleZeroTile>().vector(unit >> params.group_shift, held / 4);
    (
        array::from_fn(|atom| offset(start.vector(named, 2 * atom as u32 + lane / 16).address())),
        array::from_fn(|unit| offset(scale_zero(unit as u32).address() + held % 4 * 4)),
    )
}

/// For `WIDTH` × 8 rows of input. Each atom is decoded while the previous one's `wgmma`s run.
fn main_loop<T: Half, const WIDTH: usize, const TILES: usize>(consumer: &mut Consumer<TILES>, work: Work) {
    let Consumer { params, pipeline, accumulator, .. } = consumer;
    let ((values, scale_zeros), atom_bytes) = (places(params), params.a.atom_bytes(work.origin.row as u32));
    let (mut acc, mut steps) = (Accumulator::<WIDTH>::ZERO, work.steps);
    acc.pin();
    let (mut previous, mut has_previous) = (pipeline.peek(), 0);
    loop {
        thread::keep_rolled();
        let slot = pipeline.wait();
        let mut input = Descriptor::new(slot.data, 0);
        for atom in 0..ATOMS {
            // These have a word for each of two units and this lane's two rows.
            let scale_zero =
                [0, 1].map(|unit| slot.data.bytes_on::<[u32; 2]>(scale_zeros[2 * atom + unit]).load());
            let quantized = mma::load_matrices::<u32, false>(slot.data.bytes_on(values[atom]));
            let decoded = |k: usize, i: usize| {
                let word = quantized[k / 2 * 2 + i % 2] >> (k % 2 * 8 + i / 2 * 4);
                thread::opaque(decode_nibbles::<T>(word, scale_zero[k / 2][i % 2]))
            };
            let operands: [[u32; 4]; 4] = array::from_fn(|k| array::from_fn(|i| decoded(k, i)));
            wgmma::fence();
            for k in 0..4 {
                acc.multiply_registers::<T, false>(operands[k], input.bytes_on(32 * k as u32), true);
            }
            input = input.bytes_on(atom_bytes);
            wgmma::commit();
            wgmma::wait::<1>();
            if atom == 0 {
                previous.release_to_cluster(has_previous);
            }
        }
        (previous, has_previous, steps) = (slot, thread::opaque(1), steps - 1);
        if steps == 0 {
            break;
        }
    }
    wgmma::wait::<0>();
    previous.release();
    let acc = acc.fragments();
    *accumulator.fragments() = array::from_fn(|tile| acc[tile % WIDTH]);
}
