//! Lists the tiles of groups that a caller gives by their offsets.

use ferrokern_simt::{Address, thread};

use super::Culprit;
use super::list::TileList;
use crate::parts::faults::Faults;
use crate::parts::schedule::admit_and_await;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub starts: Address,
    pub start_stride: usize,
    /// The groups, for each of which the block has a thread, and the rows.
    pub sizes: [u32; 2],
    pub list: TileList,
    pub faults: Faults,
}

/// One bad offset leaves every group empty, since the others could overlap.
pub(super) fn run(Params { starts, start_stride, sizes: [groups, rows], list, faults }: &Params) {
    admit_and_await();
    let offset = |index: u32| starts.of::<u32>().at(index as usize * start_stride).load();
    let group = thread::index();
    let [start, end] = if group < *groups { [offset(group), offset(group + 1)] } else { [0; 2] };
    let is_bad = start > end || end > *rows;
    // A start out of range is the end of the group before, which has reported it.
    if is_bad && (start <= *rows || group == 0) {
        faults.report(Culprit::Starts, group as usize, if start > *rows { start } else { end });
    }
    list.write(start, if thread::sync_and_count(is_bad) == 0 { end - start } else { 0 });
}
