//! Cuts rows of logits into segments, for `Sample` and `TopK`.

use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::segments::{MAX_SEGMENTS, SCAN_WARPS, Segments, TEAMS};
use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Address, Kernel};

use super::Launcher;
use super::axes::stride_of;
use super::launcher::Launch;
use crate::{Float, View};

/// Up to so many segments for each SM, each has a warp to itself, which draws its noise soonest.
const LONE_SEGMENTS: usize = 32;

/// All the rows, with no room for their summaries yet.
pub fn of<T: Float>(logits: View<T, 2>) -> Segments {
    let [rows, columns] = logits.shape();
    // The segments do not depend on the number of rows, so a row gives the same bits in any batch.
    let segment_columns =
        columns.div_ceil(MAX_SEGMENTS as usize).next_multiple_of(LANES as usize * T::PER_VECTOR);
    let per_row = Divisor::<usize>::new(columns.div_ceil(segment_columns));
    Segments {
        logits: logits.address(),
        row_stride: stride_of(logits, 0),
        first_row: 0,
        rows,
        columns: columns as u32,
        segment_columns: segment_columns as u32,
        per_row,
        run: 1,
        runs: per_row,
        summaries: Address::NULL,
        bitmask: Address::NULL,
        bitmask_stride: 0,
    }
}

/// `all` the rows, as many at a time as have room in the scratch memory for `bytes` of summaries a segment.
pub fn groups(
    launcher: &mut Launcher,
    all: Segments,
    bytes: usize,
) -> impl Iterator<Item = Segments> + use<> {
    let summaries = launcher.scratch();
    let (device, per_row) = (launcher.properties(), all.per_row.value());
    let room = device.scratch_bytes() / (per_row * bytes);
    let run = if all.rows * per_row > device.sm_count as usize * LONE_SEGMENTS { TEAMS as usize } else { 1 };
    let all = Segments { run: run as u32, runs: Divisor::<usize>::new(per_row.div_ceil(run)), ..all };
    let group =
        move |first_row| Segments { first_row, rows: room.min(all.rows - first_row), summaries, ..all };
    (0..all.rows).step_by(room).map(group)
}

/// The launch of a `kernel` with a warp for each run.
pub fn by_segments<T: Float, P>(launcher: &Launcher, kernel: &Kernel<P>, group: &Segments) -> Launch<P> {
    launcher.blocks::<T, _>(kernel, (group.rows * group.runs.value()).div_ceil(SCAN_WARPS as usize))
}

/// The launch of a `kernel` with a block for each row.
pub fn by_rows<T: Float, P>(launcher: &Launcher, kernel: &Kernel<P>, group: &Segments) -> Launch<P> {
    launcher.blocks::<T, _>(kernel, 1).with_blocks(group.rows as u32)
}
