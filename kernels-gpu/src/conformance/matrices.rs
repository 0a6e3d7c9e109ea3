//! The matrix instructions of one warp.

use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Shared, Vector, mma, thread};

use super::{Buffers, dump_shared, fill_shared, in_grid, read, write};

const BYTES: usize = 16 * LANES as usize;

/// The vector whose address `lane` supplies. They are scattered, since the rows of a matrix need not be neighbours.
pub fn named_row(lane: u32) -> u32 {
    (11 * lane + 5) % LANES
}

fn own_row() -> Shared<Vector<u16>> {
    Shared::base().at(named_row(warp::lane()))
}

/// The input is an image of shared memory. A record is a lane's words, plain and then transposed.
pub(super) fn load(buffers: &Buffers) {
    fill_shared(BYTES, LANES, |index| buffers.input.of().at(index).load());
    warp::sync();
    write(buffers.output, 2 * in_grid(LANES), mma::load_matrices::<u16, false>(own_row()));
    write(buffers.output, 2 * in_grid(LANES) + 1, mma::load_matrices::<u16, true>(own_row()));
}

/// The input is each lane's words. The output is two images of shared memory, plain and then transposed.
pub(super) fn store(buffers: &Buffers) {
    thread::await_inputs();
    let words = read(buffers.input, in_grid(LANES));
    mma::store_matrices::<u16, false>(own_row(), words);
    mma::store_matrices::<u16, true>(own_row().at(LANES), words);
    warp::sync();
    dump_shared(2 * BYTES, LANES, buffers.output, 0);
}

/// Reads a lane's words of `a`, of `b` and of the accumulator, and writes its new accumulator.
pub(super) fn multiply<T: Float>(buffers: &Buffers) {
    let [a0, a1, a2, a3, b0, b1, acc @ ..] = read::<10>(buffers.input, in_grid(LANES));
    let mut acc = acc.map(f32::from_bits);
    mma::multiply::<T>(&mut acc, [a0, a1, a2, a3], [b0, b1]);
    write(buffers.output, in_grid(LANES), acc.map(f32::to_bits));
}

/// Reads a lane's two pairs, and writes them widened.
pub(super) fn widen(buffers: &Buffers) {
    write(buffers.output, in_grid(LANES), mma::widen(read(buffers.input, in_grid(LANES))).map(f32::to_bits));
}
