//! Gives out a stream's tickets, and learns which are done. [`faults`](super::faults) says what they are for.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard};

use ferrokern_kernels::parts::faults::{Faults, HEADER_WORDS, NEXT_RECORD, REPLAY_BASE};
use ferrokern_simt::Address;

use super::backend::Command;
use super::deferred;
use super::extent::Extent;
use super::faults::{Access, FaultLog, LOG_BYTES, Report, Sources};
use super::lock::lock;
use super::memory::Allocation;
use super::timeline::{Mark, Timeline};
use crate::{Error, Result};

/// A stream that nobody waits for records an event after this many tickets, to learn that they are done and forget
/// them. The event ends a chain of dependent launches, so it should be rare.
const TICKETS_BETWEEN_POLLS: u64 = 256;

/// The number of a launch that checks entries: among those of its stream, or of its graph if it is being recorded.
#[derive(Clone, Copy)]
pub(crate) struct Ticket(pub(super) u64);

/// The tickets of a collective, or of a replay that has some.
#[derive(Clone)]
pub(super) struct Tickets {
    log: Arc<FaultLog>,
    numbers: RangeInclusive<u64>,
}

impl Tickets {
    /// Makes each read of what was computed from them give `error`.
    pub fn lose(&self, error: &Error) {
        self.log.lose(self.numbers.clone(), error.clone());
    }
}

/// A stream's side of its fault log.
pub(super) struct Checks {
    timeline: Arc<Timeline>,
    log: Arc<FaultLog>,
    /// The words in device memory through which kernels share the log.
    header: Arc<Allocation>,
    poll: Mutex<Poll>,
    /// Kept between launches, so that they need not allocate.
    sources: Mutex<Sources>,
}

#[derive(Default)]
struct Poll {
    /// An event that has not been seen to pass.
    pending: Option<Mark>,
    /// The last ticket before the latest event.
    ticket: u64,
}

/// The right to queue the kernels of one op or graph with no other's between them. It keeps other threads off the
/// stream's scratch memory, and tickets in the order of their kernels.
pub(crate) struct Turn<'a> {
    checks: &'a Checks,
    poll: MutexGuard<'a, Poll>,
}

/// The tickets that are done once the host has waited for a point in a stream.
pub(super) struct Progress {
    log: Arc<FaultLog>,
    ticket: u64,
}

impl Progress {
    /// The host has waited for the point.
    pub fn confirm(&self) {
        self.log.settle(self.ticket);
    }
}

impl Checks {
    pub fn new(timeline: &Arc<Timeline>) -> Result<Self> {
        let header = Allocation::new(timeline, 4 * HEADER_WORDS)?;
        let zero = Command::Zero { address: header.address(), bytes: 4 * HEADER_WORDS };
        // SAFETY: the command covers just the allocation, which is freed only after this step.
        timeline.submit([(&header.history, true)], |backend, queue| unsafe { backend.run(queue, zero) })?;
        // SAFETY: the memory is this log's alone until `drop` has closed it.
        let log = Arc::new(unsafe { FaultLog::new(timeline.device.take_log_memory()?) });
        let (timeline, sources) = (timeline.clone(), Mutex::new(Sources::with_room()));
        Ok(Self { timeline, log, header, poll: Mutex::default(), sources })
    }

    pub fn turn(&self) -> Turn<'_> {
        Turn { checks: self, poll: lock(&self.poll) }
    }

    /// What a kernel needs to report under `ticket`.
    pub fn for_kernel(&self, ticket: Ticket, is_recorded: bool) -> Faults {
        let (header, records) = (Address(self.header.address()), Address(self.log.address() as u64));
        Faults { header, records, ticket: ticket.0 as u32, is_replayed: is_recorded }
    }

    /// `count` tickets from `first` on. There is at least one.
    pub fn tickets(&self, first: Ticket, count: u64) -> Tickets {
        Tickets { log: self.log.clone(), numbers: first.0..=first.0 + count - 1 }
    }

    /// The memory that such a kernel may write.
    pub fn extents(&self) -> [Extent; 2] {
        [(self.header.address(), 4 * HEADER_WORDS), (self.log.address() as u64, LOG_BYTES)]
            .map(|(address, bytes)| Extent::writable_bytes(address, bytes))
    }

    /// Passes the taint of a step's inputs, and its own `ticket`, on to its outputs. The step must have claimed them.
    pub fn propagate<'a>(&self, accesses: impl Iterator<Item = Access<'a>> + Clone, ticket: Option<Ticket>) {
        if ticket.is_some() || accesses.clone().any(|access| !access.taint.is_empty()) {
            lock(&self.sources).propagate(accesses, ticket.map(|ticket| (&self.log, ticket.0)));
        }
    }

    /// The point that the stream's queue has reached.
    pub fn progress(&self) -> Progress {
        Progress { log: self.log.clone(), ticket: self.log.queued() }
    }

    /// Waits for the stream, and takes all that its work has reported.
    pub fn synchronize(&self) -> Result<Report> {
        let (progress, mut report) = (self.progress(), Report::default());
        self.timeline.synchronize()?;
        progress.confirm();
        self.log.take_unreturned(progress.ticket, &mut report);
        if !report.is_empty() {
            // The replays of another library's graph take no tickets, so nothing else would give them a fresh buffer.
            self.turn().issue(1);
        }
        Ok(report)
    }

    /// Queues a write of one word of the header.
    fn store(&self, word: usize, value: u32) -> Result<()> {
        let address = self.header.address() + 4 * word as u64;
        // SAFETY: the word lies in the header, which is freed on this queue, and so after this step.
        self.timeline.submit([], |backend, queue| unsafe { backend.store(queue, address, value) })
    }
}

impl Drop for Checks {
    fn drop(&mut self) {
        let (timeline, log) = (self.timeline.clone(), self.log.clone());
        deferred::release(self.timeline.queue, move || {
            timeline.synchronize()?;
            log.close();
            timeline.device.return_log_memory(log.address());
            Ok(())
        });
    }
}

impl Turn<'_> {
    /// The first of `count` new tickets, for the kernels that are queued during this turn.
    pub(super) fn issue(&mut self, count: u64) -> Ticket {
        let Checks { log, timeline, .. } = self.checks;
        // A buffer that holds records is reused once its writers are known to be done, so that should be learnt soon.
        self.poll(if log.needs_a_buffer() { 1 } else { TICKETS_BETWEEN_POLLS });
        // If this fails, the kernels go on with the buffer that they have.
        log.switch_buffers(|first_record| {
            timeline.require_uncaptured()?;
            self.checks.store(NEXT_RECORD, first_record)
        });
        Ticket(log.issue(count))
    }

    /// Gives new tickets to the `count` recorded ones of the graph that is queued next, and returns the first.
    pub(super) fn issue_for_replay(&mut self, count: u64) -> Result<Ticket> {
        let first = self.issue(count);
        self.checks.store(REPLAY_BASE, first.0 as u32).map(|()| first)
    }

    /// Learns how far the device has come, without waiting for it, once in `interval` tickets.
    fn poll(&mut self, interval: u64) {
        let (Checks { log, timeline, .. }, poll) = (self.checks, &mut *self.poll);
        if log.queued() < poll.ticket.max(log.settled()) + interval {
            return;
        }
        if poll.pending.take_if(|mark| mark.has_passed().unwrap_or(false)).is_some() {
            log.settle(poll.ticket);
        }
        if poll.pending.is_none() {
            *poll = Poll { ticket: log.queued(), pending: timeline.mark().ok() };
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.checks.log.note_all_queued();
    }
}
