//! Hopper: mbarriers within a block, and between the two blocks of a cluster.

use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Mbarrier, Shared, Vector, cluster, field, thread};

use super::Buffers;

/// A warp that sends and a warp that receives.
pub(super) const THREADS: u32 = 2 * LANES;
/// Words that pass through each lane's mailbox: enough for each parity to recur.
pub const ROUNDS: u32 = 5;
/// Rows of 32 words that a block reports: one a round, its rank with whether two phases have ended, its partner's first
/// row, each warp's election, and four that its partner sent.
pub const ROWS: u32 = ROUNDS + 8;

#[repr(C)]
pub(super) struct Storage {
    messages: [Vector<u32>; LANES as usize],
    mailboxes: [u32; LANES as usize],
    full: Mbarrier,
    empty: Mbarrier,
    remote: Mbarrier,
    delivered: Mbarrier,
}

/// The count differs between the blocks, so that an arrival at the wrong block leaves one of them waiting.
fn remote_arrivals(rank: u32) -> u32 {
    3 + 4 * rank
}

/// The input has as many rows as the output. Each round passes one on, with its lanes mirrored.
pub(super) fn run(buffers: &Buffers) {
    let (storage, lane, rank) = (Shared::<Storage>::base(), warp::lane(), cluster::rank());
    let (mailboxes, remote) = (field!(storage => Storage, mailboxes), field!(storage => Storage, remote));
    let (full, empty) = (field!(storage => Storage, full), field!(storage => Storage, empty));
    let (messages, delivered) = (field!(storage => Storage, messages), field!(storage => Storage, delivered));
    // One block is late, so its partner's arrivals are lost unless `sync_relaxed` holds them back. It waits at
    // barriers, because the simulator switches warps only when one waits.
    (0..256 * rank).for_each(|_| thread::sync_block());
    if thread::index() == 0 {
        full.init(LANES / 2);
        empty.init(LANES);
        remote.init(remote_arrivals(rank));
        delivered.init(1);
        Mbarrier::fence_init();
    }
    cluster::sync_relaxed();
    remote.arrive_at_if(rank ^ 1, thread::index() < remote_arrivals(rank ^ 1));
    thread::await_inputs();
    let word = |block: u32, row: u32| ((block * ROWS + row) * LANES + lane) as usize;
    let (block, output, is_sender) = (thread::block(), buffers.output.of::<u32>(), warp::index() == 0);
    let first_row = buffers.input.of::<u32>().at((block * ROWS * LANES) as usize);
    first_row.prefetch_bulk(4 * LANES);
    thread::await_value(first_row.load());
    output.at(word(block, ROUNDS + 2 + warp::index())).store(u32::from(warp::elect()));
    for round in 0..thread::opaque(ROUNDS) {
        if is_sender {
            empty.wait((round + 1) % 2);
            mailboxes.get(lane).store(buffers.input.of().at(word(block, round)).load());
            warp::sync();
            full.arrive_if(lane % 2 == 0);
        } else {
            full.wait(round % 2);
            output.at(word(block, round)).store(mailboxes.get(lane ^ 31).load());
            empty.arrive_if(true);
        }
    }
    if is_sender {
        let words = core::array::from_fn(|row| buffers.input.of().at(word(block, row as u32)).load());
        cluster::send(rank ^ 1, messages.get(lane ^ 31), Vector::from_words(words), delivered);
    } else {
        if lane == 0 {
            delivered.arrive_expecting(16 * LANES);
        }
        delivered.wait_for_cluster(0);
        let words = messages.get(lane).load().words;
        (0..4).for_each(|row| output.at(word(block, ROUNDS + 4 + row)).store(words[row as usize]));
    }
    remote.wait(0);
    cluster::sync();
    if is_sender {
        let [ended, current] = [0, 1].map(|parity| u32::from(remote.has_ended(parity)));
        output.at(word(block, ROUNDS)).store(rank | ended << 1 | current << 2);
        output.at(word(block, ROUNDS + 1)).store(output.at(word(block ^ 1, 0)).load());
    }
}
