//! Plain and asynchronous moves between global and shared memory, by one warp.

use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Global, Shared, Vector, copy, thread};

use super::{Buffers, MARKER, fill_shared};

/// A vector for each lane.
pub const ROW_BYTES: usize = 16 * LANES as usize;
/// Groups of copies in flight together.
pub const GROUPS: usize = 3;
/// A row for each group, then one for `start_word`, and one each for `start_if` of words, pairs and vectors.
pub const COPIED_ROWS: usize = GROUPS + 4;

/// Reverses the first 32 values of the input, for each size of value and then with each hint, into a row of the output.
pub(super) fn accesses(buffers: &Buffers) {
    for buffer in [buffers.input, buffers.output] {
        buffer.of::<Vector<u32>>().at(warp::lane() as usize).prefetch();
    }
    reverse::<u8>(buffers, 0, Global::load);
    reverse::<u16>(buffers, 1, Global::load);
    reverse::<u32>(buffers, 2, Global::load);
    reverse::<[u32; 2]>(buffers, 3, Global::load);
    reverse::<Vector<u32>>(buffers, 4, Global::load);
    reverse::<Vector<u32>>(buffers, 5, Global::load_streamed);
    reverse::<u32>(buffers, 6, Global::load_among_neighbours);
}

/// Each thread takes the next place from the counter in the output's first word, which starts at the input's. It
/// writes a number to both halves of that `u64`: its block's first, plus one, plus a lane that it took from shared
/// memory in the same way.
pub(super) fn atomics(buffers: &Buffers) {
    let place = buffers.output.of::<u32>().fetch_add(1).wrapping_sub(buffers.input.of().load());
    let (counter, lanes) = (Shared::<u32>::base(), Shared::<u32>::base().at(1));
    lanes.at(warp::lane()).store(warp::lane());
    if warp::lane() == 0 {
        counter.store(0);
    }
    warp::sync();
    let slot = lanes.at(counter.fetch_add(1));
    // Only the second of these finds what it expects, so they give 7 + 7, and leave 15.
    let (own, found) = (slot.swap(7), slot.compare_and_swap(6, 20) + slot.compare_and_swap(7, 15));
    let number = u64::from(thread::block() * LANES + own + slot.load() - found);
    buffers.output.of().at(1 + place as usize).store_for_host(number << 32 | number);
}

fn reverse<T: Copy>(buffers: &Buffers, row: usize, load: impl Fn(Global<T>) -> T) {
    let (lane, staged) = (warp::lane(), Shared::<T>::base());
    staged.at(lane).store(load(buffers.input.of().at(lane as usize)));
    warp::sync();
    let row = buffers.output.of::<u8>().at(row * ROW_BYTES);
    row.cast().at(lane as usize).store(staged.at(lane ^ 31).load());
    warp::sync();
}

/// Copies the first `index % 17` bytes of each vector, and reads each group as soon as its wait allows.
/// Then fills the other rows.
pub(super) fn copies(buffers: &Buffers) {
    fill_shared(COPIED_ROWS * ROW_BYTES, LANES, |_| Vector::from_words([MARKER; 4]));
    let staged = Shared::<Vector<u32>>::base();
    for group in 0..GROUPS as u32 {
        let index = group * LANES + warp::lane();
        copy::start(staged.at(index), buffers.input.of().at(index as usize), index % 17);
        copy::commit();
    }
    let report = |group: u32| {
        warp::sync();
        let mirrored = group * LANES + (warp::lane() ^ 31);
        buffers.output.of().at(mirrored as usize).store(staged.at(mirrored).load());
    };
    copy::wait::<2>();
    report(0);
    copy::wait::<1>();
    report(1);
    copy::wait::<0>();
    report(2);

    let row = GROUPS as u32;
    copy_row::<u32>(buffers, row, copy::start_word);
    copy_row::<u32>(buffers, row + 1, copy::start_if);
    copy_row::<[u32; 2]>(buffers, row + 2, copy::start_if);
    copy_row::<Vector<u32>>(buffers, row + 3, copy::start_if);
    copy::commit();
    copy::wait::<0>();
    (row..COPIED_ROWS as u32).for_each(report);
}

/// Starts a copy for each value of `row`, with a flag that is false for every third.
fn copy_row<T>(buffers: &Buffers, row: u32, start: impl Fn(Shared<T>, Global<T>, bool)) {
    let values = (ROW_BYTES / size_of::<T>()) as u32;
    for pass in 0..values / LANES {
        let in_row = pass * LANES + warp::lane();
        let index = row * values + in_row;
        start(Shared::base().at(index), buffers.input.of().at(index as usize), in_row % 3 != 1);
    }
}
