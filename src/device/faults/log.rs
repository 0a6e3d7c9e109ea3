//! The host's end of a stream's fault log.
//!
//! Kernels append records to one of two buffers in page-locked memory, which the host reads while they run. Once that
//! buffer holds any, later launches get the other, and the host clears the first when its last writer is done.

use std::ops::RangeInclusive;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use ferrokern_kernels::parts::faults::{BUFFER_RECORDS, CAPACITY, RECORD_WORDS, Record, first_record_of};

use super::lost::Lost;
use super::report::Report;
use super::unreturned::Unreturned;
use crate::device::lock::lock;
use crate::{Error, LOG_TARGET, Result};

pub const LOG_BYTES: usize = 2 * BUFFER_RECORDS * RECORD_WORDS * size_of::<u64>();

/// What the kernels of one stream have reported. It outlives the stream while any data depends on it.
pub struct FaultLog {
    address: usize,
    /// The last ticket that was given out. The first is 1.
    issued: AtomicU64,
    /// The last ticket whose kernels are all in the queue.
    queued: AtomicU64,
    /// Every ticket up to this one is done, and its records have been read.
    settled: AtomicU64,
    /// Whether any report is unreturned, or any ticket lost. Launches read it without the lock.
    has_reports: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    buffers: [Buffer; 2],
    /// The buffer that new launches write.
    active: usize,
    /// Whether the memory has been given back.
    is_closed: bool,
    unreturned: Unreturned,
    lost: Lost,
}

impl State {
    fn has_reports(&self) -> bool {
        !self.unreturned.is_empty() || !self.lost.is_empty()
    }
}

#[derive(Clone, Copy, Default)]
struct Buffer {
    /// How many records the host has read.
    read: usize,
    /// The ticket of the last of them.
    last_listed: u64,
    /// The last ticket that is known to have found the buffer full.
    last_unlisted: u64,
    /// The first ticket that writes the other buffer instead.
    retired_at: u64,
}

impl FaultLog {
    /// # Safety
    /// `address` must hold [`LOG_BYTES`] of zeros, which only kernels use until [`close`](Self::close).
    pub unsafe fn new(address: usize) -> Self {
        let [issued, queued, settled] = [0; 3].map(AtomicU64::new);
        Self { address, issued, queued, settled, has_reports: false.into(), state: Mutex::default() }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    /// The first of `count` new tickets. The caller has the stream's turn.
    pub fn issue(&self, count: u64) -> u64 {
        self.issued.fetch_add(count, Release) + 1
    }

    pub fn note_all_queued(&self) {
        self.queued.store(self.issued.load(Relaxed), Release);
    }

    pub fn queued(&self) -> u64 {
        self.queued.load(Acquire)
    }

    pub fn settled(&self) -> u64 {
        self.settled.load(Acquire)
    }

    /// Notes that every ticket up to `ticket` is done.
    pub fn settle(&self, ticket: u64) {
        if ticket > self.settled() {
            self.read_records(&mut lock(&self.state));
            self.settled.fetch_max(ticket, Release);
        }
    }

    /// Whether any of `tickets` has an unreturned report, or may yet make one.
    pub fn may_report(&self, tickets: RangeInclusive<u64>) -> bool {
        let has_any =
            |state: &State| state.lost.has_any(&tickets) || state.unreturned.has_any(tickets.clone());
        *tickets.end() > self.settled() || self.has_reports.load(Acquire) && has_any(&lock(&self.state))
    }

    /// Notes that the results of `tickets` are garbage, for the reason in `error`.
    pub fn lose(&self, tickets: RangeInclusive<u64>, error: Error) {
        let mut state = lock(&self.state);
        state.lost.add(tickets, error);
        self.has_reports.store(true, Release);
    }

    /// Moves the reports of `tickets`, which are done, into `report`.
    pub fn take(&self, tickets: RangeInclusive<u64>, report: &mut Report) {
        self.take_from(tickets, true, report);
    }

    /// The same for all tickets up to `last`, without the losses that a call has returned.
    pub fn take_unreturned(&self, last: u64, report: &mut Report) {
        self.take_from(0..=last, false, report);
    }

    fn take_from(&self, tickets: RangeInclusive<u64>, repeats_losses: bool, report: &mut Report) {
        let mut state = lock(&self.state);
        self.read_records(&mut state);
        state.lost.report(&tickets, repeats_losses, report);
        state.unreturned.take(tickets, report);
        self.has_reports.store(state.has_reports(), Release);
    }

    /// Whether the active buffer was seen to hold records.
    pub fn needs_a_buffer(&self) -> bool {
        let state = lock(&self.state);
        state.buffers[state.active].read > 0
    }

    /// If the active buffer holds records and the other is free, has `redirect` point later kernels to that one.
    pub fn switch_buffers(&self, redirect: impl FnOnce(u32) -> Result<()>) {
        let mut state = lock(&self.state);
        self.read_records(&mut state);
        let (active, other) = (state.active, 1 - state.active);
        if state.buffers[active].read == 0 || state.buffers[other].retired_at > self.settled() {
            return;
        }
        self.clear(&mut state, other);
        // Queueing takes the timeline's lock, which comes before this one.
        drop(state);
        if redirect(first_record_of(other)).is_ok() {
            let mut state = lock(&self.state);
            state.buffers[active].retired_at = self.issued.load(Relaxed) + 1;
            state.active = other;
        }
    }

    /// Reads the last records, and leaves the memory as zeros. No kernel may be running.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        self.read_records(&mut state);
        (0..2).for_each(|buffer| self.clear(&mut state, buffer));
        state.is_closed = true;
        self.settled.store(self.issued.load(Acquire), Release);
    }

    /// The log must not be closed.
    fn words(&self, buffer: usize, record: usize) -> &[AtomicU64; RECORD_WORDS] {
        let records = ptr::with_exposed_provenance::<[AtomicU64; RECORD_WORDS]>(self.address);
        // SAFETY: the record lies inside the memory, and kernels store each word atomically.
        unsafe { &*records.add(buffer * BUFFER_RECORDS + record) }
    }

    fn clear(&self, state: &mut State, buffer: usize) {
        for record in (0..state.buffers[buffer].read).chain([CAPACITY]) {
            self.words(buffer, record).iter().for_each(|word| word.store(0, Release));
        }
        state.buffers[buffer] = Buffer::default();
    }

    /// A kernel writes only the low half of its ticket, which is among the last 2³².
    fn ticket(&self, low: u32) -> u64 {
        let issued = self.issued.load(Acquire);
        issued.saturating_sub((issued as u32).wrapping_sub(low).into())
    }

    /// Reads what is new. A stream's kernels run in order, so the records of a ticket that is done have no gap before
    /// them.
    fn read_records(&self, state: &mut State) {
        if state.is_closed {
            return;
        }
        let State { buffers, unreturned, .. } = state;
        for (index, buffer) in buffers.iter_mut().enumerate() {
            let record = |at| Record::decode(self.words(index, at).each_ref().map(|word| word.load(Acquire)));
            while let Some(record) = (buffer.read < CAPACITY).then(|| record(buffer.read)).flatten() {
                (buffer.read, buffer.last_listed) = (buffer.read + 1, self.ticket(record.ticket));
                unreturned.update(buffer.last_listed, |report| report.list(record));
            }
            // All that found the buffer full wrote over each other, so only the latest is known. Any launch
            // since the last one that is accounted for may have been among them.
            if let Some(record) = (buffer.read == CAPACITY).then(|| record(CAPACITY)).flatten() {
                let last = self.ticket(record.ticket);
                let first = buffer.last_listed.max(self.settled() + 1).min(last);
                for ticket in first.max(buffer.last_unlisted + 1)..=last {
                    unreturned.update(ticket, |report| report.note_unlisted(record.culprit));
                }
                buffer.last_unlisted = last;
            }
        }
        self.has_reports.store(state.has_reports(), Release);
    }
}

impl Drop for FaultLog {
    fn drop(&mut self) {
        let mut report = Report::default();
        lock(&self.state).unreturned.take(0..=u64::MAX, &mut report);
        if let Err(error) = report.into_result() {
            log::warn!(target: LOG_TARGET, "a result was dropped before anything read it: {error}");
        }
    }
}
