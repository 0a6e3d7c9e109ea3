//! Turns a bad index, which a kernel found in device memory, into an error at the next synchronisation.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferrokern_kernels::parts::faults::{Culprit, Report};

use super::Allocation;
use super::backend::Command;
use super::timeline::Timeline;
use crate::error::Argument;
use crate::{Error, Result};

const STARTS: &str = "offsets that never fall, from 0 to the number of tokens";

/// Each argument that kernels check, and what they expect of it.
const CHECKED: [(Culprit, Argument, &str); 11] = [
    (Culprit::QueryStarts, Argument("Attention", "query_starts"), STARTS),
    (Culprit::KeyStarts, Argument("Attention", "key_starts"), STARTS),
    (Culprit::KeyLengths, Argument("Attention", "key_lengths"), "lengths from 0 to the room of a sequence"),
    (Culprit::PageTable, Argument("Attention", "page_table"), "ids of pages in the pool"),
    (Culprit::TokenIds, Argument("Embedding", "ids"), "numbers of rows of their table"),
    (Culprit::PoolStarts, Argument("MeanPool", "starts"), STARTS),
    (
        Culprit::Slots,
        Argument("CacheAppend or Rope::append", "slots"),
        "slots of the cache, or -1 for padding",
    ),
    (Culprit::Temperatures, Argument("Sample", "row_temperature"), "finite numbers that are not negative"),
    (Culprit::TopK, Argument("Sample", "row_top_k"), "counts that are not negative"),
    (Culprit::TopP, Argument("Sample", "row_top_p"), "numbers from 0 to 1"),
    (Culprit::MinP, Argument("Sample", "row_min_p"), "numbers from 0 to 1"),
];

/// A stream's [`Report`].
pub(super) struct FaultLog {
    pub memory: Arc<Allocation>,
    /// Whether a kernel that may report was queued since the last look. Other work never pays for one.
    expected: AtomicBool,
}

impl FaultLog {
    pub fn new(timeline: &Arc<Timeline>) -> Result<Self> {
        let log = Self { memory: Allocation::new(timeline, size_of::<Report>())?, expected: false.into() };
        // SAFETY: the command covers just the allocation, which is freed only after this step.
        timeline.submit([(&log.memory.history, true)], |backend, queue| unsafe {
            backend.run(queue, log.clearing())
        })?;
        Ok(log)
    }

    fn clearing(&self) -> Command<'static> {
        Command::Zero { address: self.memory.address(), bytes: size_of::<Report>() }
    }

    /// Notes the allocations of work that has just been queued, or may have been.
    pub fn note<'a>(&self, mut used: impl Iterator<Item = &'a Arc<Allocation>>) {
        if used.any(|allocation| Arc::ptr_eq(allocation, &self.memory)) {
            self.expected.store(true, Ordering::Release);
        }
    }

    /// Waits for the timeline's work, and returns what it reported, once.
    pub fn synchronize(&self, timeline: &Arc<Timeline>) -> Result<()> {
        if !self.expected.swap(false, Ordering::AcqRel) {
            return timeline.synchronize();
        }
        let mut report = Report::default();
        // SAFETY: both steps cover just the allocation, and `report` outlives the synchronisation.
        let taken = timeline.submit([(&self.memory.history, true)], |backend, queue| unsafe {
            backend.read(queue, self.memory.address(), bytemuck::cast_slice_mut(&mut report))?;
            backend.run(queue, self.clearing())
        });
        taken.and(timeline.synchronize())?;
        match CHECKED.into_iter().find(|&(culprit, ..)| culprit as u32 == report[0]) {
            Some((Culprit::Temperatures | Culprit::TopP | Culprit::MinP, argument, expected)) => {
                Err(Error::Index(argument.has(format!("the entry {}", f32::from_bits(report[1])), expected)))
            }
            Some((_, argument, expected)) => {
                Err(Error::Index(argument.has(format!("the entry {}", report[1] as i32), expected)))
            }
            None => Ok(()),
        }
    }
}
