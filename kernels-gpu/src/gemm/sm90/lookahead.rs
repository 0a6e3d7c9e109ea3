//! Prefetches the next product's weight into L2, while memory would otherwise idle.

use ferrokern_simt::{Address, thread, warp};

use crate::parts::pipeline::Pipeline;

/// With this much in flight from each SM, memory is nearly busy. Half as much is 1.5% slower in a step on an H100.
const PACED_BYTES: u32 = 12 << 10;
/// About an SM's share of what memory delivers during an epilogue and the next kernel's start.
const LAST_BYTES: u32 = 48 << 10;

/// When a block prefetches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Lookahead {
    /// It does not.
    #[default]
    Never,
    /// Once its last stage is full.
    AtTheEnd,
    /// Also while it waits for the previous kernel. Its own weights all fit its stages, so memory would idle then.
    WhileWaiting,
}

/// The start of a later kernel's weight, which no launch before that one writes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct NextWeight {
    /// A multiple of 16, as `bytes` is.
    address: Address,
    /// Zero if there is none.
    bytes: u32,
    when: Lookahead,
}

impl NextWeight {
    /// None yet.
    pub fn new(when: Lookahead) -> Self {
        Self { when, ..Self::default() }
    }

    /// Names the weight, unless the blocks never prefetch.
    pub fn set(&mut self, address: Address, bytes: u32) {
        if self.when != Lookahead::Never {
            (self.address, self.bytes) = (address, bytes);
        }
    }

    /// B's producer calls this once it has started all its loads. The blocks take the weight's chunks in turn.
    pub(super) fn prefetch(&self, pipeline: &Pipeline<u8>) {
        let ((full, parity), mut done) = (pipeline.last_acquired(), 0);
        // Starts this block's chunk of so many `bytes`, and returns its last byte, unless it lies past the end.
        let mut fetch = |bytes: u32| {
            let start = done + thread::block() * bytes;
            done += thread::blocks() * bytes;
            let (place, bytes) =
                (self.address.of::<u8>().at(start as usize), self.bytes.saturating_sub(start).min(bytes));
            if bytes > 0 && warp::elect() {
                thread::ahead_of_inputs(|| place.prefetch_bulk(bytes));
            }
            (bytes > 0).then(|| place.at(bytes as usize - 1))
        };
        if self.bytes == 0 {
            return;
        }
        while self.when == Lookahead::WhileWaiting && warp::ballot(pipeline.has_started()) == 0 {
            thread::keep_rolled();
            let Some(last) = fetch(PACED_BYTES) else { return };
            // Waiting for each chunk keeps memory's queues short, for the kernel that still runs.
            thread::await_value(thread::ahead_of_inputs(|| last.load()).into());
        }
        full.wait(parity);
        fetch(LAST_BYTES);
    }
}
