//! Orders the work of different streams wherever it touches the same memory.
//!
//! Each submission to a queue is a numbered step. An allocation remembers the last steps that read and
//! wrote it on each queue, and a queue remembers how far it has waited for each other queue. A conflict
//! that no wait covers gets one. So the device keeps the order that Rust's borrows promise, and memory is
//! never freed under a kernel, at no driver call when one stream does everything.

mod owner;
mod turn;

use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

pub(crate) use owner::Owner;
use owner::require_uncaptured;
use turn::{Line, Turn};

use super::backend::{Backend, Handle};
use super::lock::lock;
use super::{Device, deferred};
use crate::Result;

/// A queue, and the count of its steps.
pub(super) struct Timeline {
    pub device: Device,
    /// Whatever uses it first calls [`Self::require_open`].
    pub queue: Handle,
    pub owner: Owner,
    submitted: AtomicU64,
    completed: AtomicU64,
    /// Held throughout a submission, so that steps enter the queue in the order of their numbers.
    awaited: Mutex<Awaited>,
}

/// The last step of each other timeline that a queue has waited for.
#[derive(Default)]
struct Awaited(Vec<(Weak<Timeline>, u64)>);

impl Awaited {
    fn covers(&self, other: &Arc<Timeline>, step: u64) -> bool {
        let awaited =
            |(timeline, last): &(Weak<_>, u64)| timeline.as_ptr() == Arc::as_ptr(other) && step <= *last;
        other.has_completed(step) || self.0.iter().any(awaited)
    }

    fn note(&mut self, other: &Arc<Timeline>, step: u64) {
        if !self.covers(other, step) {
            self.0.retain(|(timeline, _)| {
                timeline.strong_count() > 0 && timeline.as_ptr() != Arc::as_ptr(other)
            });
            self.0.push((Arc::downgrade(other), step));
        }
    }
}

/// Who has used an allocation.
#[derive(Default)]
pub(super) struct History {
    uses: Mutex<Vec<Use>>,
    line: Line,
    /// Only one timeline may use it, so there is nothing to remember.
    pub is_confined: bool,
}

impl History {
    pub fn new(is_confined: bool) -> Self {
        Self { is_confined, ..Self::default() }
    }
}

struct Use {
    timeline: Arc<Timeline>,
    last_access: u64,
    last_write: u64,
}

/// A step that is being queued. Once dropped it counts as submitted, whatever became of it.
struct Step<'a> {
    timeline: &'a Timeline,
    number: u64,
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        self.timeline.submitted.store(self.number, Ordering::Release);
    }
}

/// A point on a timeline.
pub(super) struct Mark {
    pub timeline: Arc<Timeline>,
    pub event: Handle,
    /// Every step up to this one comes before the event.
    step: u64,
}

impl Mark {
    /// Whether this passes only after all the steps that `other` covers, on the same timeline.
    pub fn follows(&self, other: &Mark) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline) && self.step >= other.step
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event lives as long as the mark.
        unsafe { self.timeline.backend().has_passed(self.event) }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event lives as long as the mark.
        unsafe { self.timeline.backend().synchronize_event(self.event) }?;
        self.timeline.completed.fetch_max(self.step, Ordering::Release);
        Ok(())
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        // SAFETY: the mark owns the event; waits already queued on it are unaffected.
        unsafe { self.timeline.backend().destroy_event(self.event) }
    }
}

impl Timeline {
    pub fn new(device: &Device) -> Result<Arc<Self>> {
        Ok(Self::on(device, device.backend().create_queue()?, Owner::Us))
    }

    /// `queue` must be of `device`, and live as `owner` says.
    pub fn on(device: &Device, queue: Handle, owner: Owner) -> Arc<Self> {
        Arc::new(Self {
            device: device.clone(),
            queue,
            owner,
            submitted: AtomicU64::new(0),
            completed: AtomicU64::new(0),
            awaited: Mutex::default(),
        })
    }

    pub fn backend(&self) -> &dyn Backend {
        self.device.backend()
    }

    /// The last step that is in the queue.
    pub fn last_step(&self) -> u64 {
        self.submitted.load(Ordering::Acquire)
    }

    /// Whether the host has seen `step` finish.
    pub fn has_completed(&self, step: u64) -> bool {
        step <= self.completed.load(Ordering::Acquire)
    }

    fn has_submitted(&self, step: u64) -> bool {
        step <= self.last_step()
    }

    /// Runs `enqueue` as the next step, after whatever conflicts with `accesses`: each allocation's
    /// history, and whether it is written.
    pub fn submit<'a, T>(
        self: &Arc<Self>,
        accesses: impl IntoIterator<Item = (&'a History, bool), IntoIter: Clone>,
        enqueue: impl FnOnce(&dyn Backend, Handle) -> Result<T>,
    ) -> Result<T> {
        let (mut enqueue, mut value) = (Some(enqueue), None);
        self.submit_untyped(accesses.into_iter(), &mut || {
            value = enqueue.take().map(|enqueue| enqueue(self.backend(), self.queue)).transpose()?;
            Ok(())
        })?;
        Ok(value.expect("a step that succeeds has been queued"))
    }

    /// The part of [`submit`](Self::submit) that is not compiled again for each closure.
    fn submit_untyped<'a>(
        self: &Arc<Self>,
        accesses: impl Iterator<Item = (&'a History, bool)> + Clone,
        enqueue: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let mut awaited = lock(&self.awaited);
        self.require_open()?;
        let uses_confined = accesses.clone().any(|(history, _)| history.is_confined);
        let tracked = accesses.filter(|(history, _)| !history.is_confined);
        let outcome = self.next_step(&mut awaited, tracked).and_then(|_step| enqueue());
        let outcome = self.require_still_open().and(outcome);
        if uses_confined {
            self.hold_back_frees();
        }
        outcome
    }

    /// Begins a step that has claimed all of `accesses`.
    fn next_step<'a>(
        self: &Arc<Self>,
        awaited: &mut Awaited,
        accesses: impl Iterator<Item = (&'a History, bool)> + Clone,
    ) -> Result<Step<'_>> {
        let mut turn = Turn::new(accesses.clone().map(|(history, _)| &history.line));
        'attempt: loop {
            let step = Step { timeline: self, number: self.submitted.load(Ordering::Relaxed) + 1 };
            for (history, write) in accesses.clone() {
                if !turn.is_first_in(&history.line) || !self.claim(awaited, history, write, step.number)? {
                    // The step stays empty, since the other thread may be waiting for it in turn.
                    drop(step);
                    turn.wait();
                    continue 'attempt;
                }
            }
            return Ok(step);
        }
    }

    /// False if another thread is still queueing a step in the way, which no event could cover yet.
    fn claim(
        self: &Arc<Self>,
        awaited: &mut Awaited,
        history: &History,
        write: bool,
        step: u64,
    ) -> Result<bool> {
        let mut uses = lock(&history.uses);
        let is_mine = |entry: &Use| Arc::ptr_eq(&entry.timeline, self);
        uses.retain(|entry| is_mine(entry) || !entry.timeline.has_completed(entry.last_access));
        for other in uses.iter().filter(|entry| !is_mine(entry)) {
            let in_the_way = if write { other.last_access } else { other.last_write };
            if !other.timeline.has_submitted(in_the_way) {
                return Ok(false);
            }
            if !awaited.covers(&other.timeline, in_the_way) {
                self.queue_wait(awaited, &other.timeline.mark()?)?;
            }
        }
        let index = uses.iter().position(is_mine).unwrap_or_else(|| {
            uses.push(Use { timeline: self.clone(), last_access: 0, last_write: 0 });
            uses.len() - 1
        });
        uses[index].last_access = step;
        if write {
            uses[index].last_write = step;
        }
        Ok(true)
    }

    pub fn mark(self: &Arc<Self>) -> Result<Mark> {
        self.require_uncaptured()?;
        let step = self.last_step();
        // SAFETY: the queue lives as long as the timeline.
        let event = unsafe { self.backend().record_event(self.queue) }?;
        let mark = Mark { timeline: self.clone(), event, step };
        // A captured event would draw any stream that waits for it into the capture.
        self.require_still_open().map(|()| mark)
    }

    /// `mark` must be of the same device.
    pub fn wait(&self, mark: &Mark) -> Result<()> {
        self.require_open()?;
        self.queue_wait(&mut lock(&self.awaited), mark)
    }

    fn queue_wait(&self, awaited: &mut Awaited, mark: &Mark) -> Result<()> {
        // SAFETY: the queue and the event are alive, and of one device.
        let queued = unsafe { self.backend().wait_event(self.queue, mark.event) };
        self.require_still_open().and(queued)?;
        awaited.note(&mark.timeline, mark.step);
        Ok(())
    }

    pub fn synchronize(&self) -> Result<()> {
        self.require_uncaptured()?;
        let step = self.last_step();
        // SAFETY: the queue lives as long as the timeline.
        let waited = unsafe { self.backend().synchronize(self.queue) };
        waited.or_else(|error| self.require_open().and(Err(error)))?;
        self.completed.fetch_max(step, Ordering::Release);
        Ok(())
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // The device may go next, and its kernels with it, so it is held until the queue is idle.
        let (device, queue, owner) =
            (self.device.clone(), self.queue, mem::replace(&mut self.owner, Owner::Caller));
        deferred::release(queue, move || {
            require_uncaptured(&device, queue, &owner)?;
            // SAFETY: the queue is ours, or `owner` holds it.
            unsafe {
                device.backend().synchronize(queue)?;
                if let Owner::Us = owner {
                    device.backend().destroy_queue(queue);
                }
            }
            Ok(())
        });
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests;
