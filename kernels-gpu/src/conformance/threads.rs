//! Thread indices, barriers and shuffles, and dependent launch.

use ferrokern_simt::thread::{self, NamedBarrier};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Shared, Vector, mma};

use super::{Buffers, in_grid, read, write};

/// Threads in a block.
pub const THREADS: u32 = 128;
/// Calls of [`scramble`] in a link of the chain: enough for the next launch to start meanwhile.
pub const LINK_STEPS: u32 = 8192;

/// A word a thread for each kind of barrier.
pub(super) type Mailboxes = [[u32; THREADS as usize]; 5];

/// Reports the five indices, then the input of other threads, fetched in eight ways, then a vote, a maximum and two counts.
pub(super) fn exchange(buffers: &Buffers) {
    thread::await_inputs();
    let (index, lane, warp) = (thread::index(), warp::lane(), warp::index());
    let [value] = read(buffers.input, in_grid(THREADS));
    let through = |mailbox: u32, sender: u32, barrier: &dyn Fn()| {
        let mailbox = Shared::<Mailboxes>::base().get(mailbox);
        mailbox.get(index).store(value);
        barrier();
        mailbox.get(sender).load()
    };
    let mirrored_lane = through(0, index ^ 31, &warp::sync);
    let mirrored_thread = through(1, index ^ 127, &thread::sync_block);
    let next_warp = through(2, index ^ 32, &|| NamedBarrier { id: 1 + warp / 2, threads: 2 * LANES }.sync());
    // The first two warps send without waiting, so they read back their own.
    let handover = NamedBarrier { id: 15, threads: THREADS };
    let handed = through(3, index % 64, &|| if warp < 2 { handover.arrive() } else { handover.sync() });
    let in_two_places = || {
        if warp == 0 {
            thread::keep_branch();
            thread::sync_roles();
        }
        if thread::opaque(warp) != 0 {
            thread::keep_branch();
            thread::sync_roles();
        }
    };
    let other_role = through(4, index ^ 64, &in_two_places);
    let record = [
        index,
        thread::block(),
        thread::blocks(),
        lane,
        warp,
        mirrored_lane,
        mirrored_thread,
        next_warp,
        handed,
        other_role,
        warp::broadcast(thread::opaque(value), 7 * lane + 3),
        warp::shuffle_xor(f32::from_bits(value), 1).to_bits(),
        warp::shuffle_xor(f32::from_bits(value), 22).to_bits(),
        warp::ballot(value % 2 == 1),
        warp::max(value),
        thread::sync_and_count(value % 2 == 1),
        thread::sync_and_count(value % 3 == 1),
    ];
    write(buffers.output, in_grid(THREADS), record);
}

/// Puts a shuffle, a block barrier and an `ldmatrix` each between two tests of one condition, where a
/// compiler that takes them for ordinary instructions copies them into both arms.
///
/// The input is a vector a thread. A record is the shuffled word, a word of the next warp's matrices, and
/// four flags that only lane 0 sets.
pub(super) fn converge(buffers: &Buffers) {
    thread::await_inputs();
    let (index, is_leader) = (thread::index(), warp::lane() == 0);
    let vector: Vector<u32> = buffers.input.of().at(index as usize).load();
    let (own_row, other_row) = (Shared::base().at(index), Shared::<Vector<u32>>::base().at(index ^ 32));
    let record: [_; 6] = core::array::from_fn(|word| buffers.output.of().at(6 * index as usize + word));
    let flag = |word: usize| {
        if is_leader {
            record[word].store(1u32);
        }
    };
    flag(2);
    record[0].store(warp::broadcast(vector.words[0], 5));
    flag(3);
    own_row.store(vector);
    thread::sync_block();
    flag(4);
    record[1].store(mma::load_matrices::<u32, false>(other_row)[0]);
    flag(5);
}

/// A step that the compiler cannot fold with the next.
pub fn scramble(value: u32) -> u32 {
    (value ^ value >> 15).wrapping_mul(0x2c1b_3c6d)
}

/// Slowly scrambles what the next block wrote in the previous launch.
pub(super) fn chain(buffers: &Buffers) {
    thread::await_inputs();
    let sender = (thread::block() + 1) % thread::blocks() * LANES + thread::index();
    let [value] = read(buffers.input, sender as usize);
    let value = (0..thread::opaque(LINK_STEPS)).fold(value, |value, _| scramble(value));
    write(buffers.output, in_grid(LANES), [value]);
}
