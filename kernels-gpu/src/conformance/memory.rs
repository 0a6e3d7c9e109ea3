//! Plain and asynchronous moves between global and shared memory, by one warp.

use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Packet, Shared, copy};

use super::{Buffers, MARKER, fill_shared};

/// A packet for each lane.
pub const ROW_BYTES: usize = 16 * LANES as usize;
/// Groups of copies in flight together.
pub const GROUPS: usize = 3;

/// Reverses the first 32 values of the input, for each size of value, into a row of the output.
pub(super) fn accesses(buffers: &Buffers) {
    reverse::<u8>(buffers, 0);
    reverse::<u16>(buffers, 1);
    reverse::<u32>(buffers, 2);
    reverse::<[u32; 2]>(buffers, 3);
    reverse::<Packet<u32>>(buffers, 4);
}

fn reverse<T: Copy>(buffers: &Buffers, row: usize) {
    let (lane, staged) = (warp::lane(), Shared::<T>::base());
    staged.at(lane).store(buffers.input.of().at(lane as usize).load());
    warp::sync();
    let row = buffers.output.of::<u8>().at(row * ROW_BYTES);
    row.cast().at(lane as usize).store(staged.at(lane ^ 31).load());
    warp::sync();
}

/// Copies the first `index % 17` bytes of each packet, and reads each group as soon as its wait allows.
pub(super) fn copies(buffers: &Buffers) {
    fill_shared(GROUPS * ROW_BYTES, LANES, |_| Packet::from_words([MARKER; 4]));
    let staged = Shared::<Packet<u32>>::base();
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
}
