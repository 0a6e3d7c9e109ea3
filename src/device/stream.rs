//! Streams: queues of work on a device.

use std::sync::{Arc, Mutex};
use std::{fmt, ptr, thread};

use arrayvec::ArrayVec;
use ferrokern_kernels::parts::faults::Faults;
use ferrokern_simt::Variant;

use super::backend::{Backend, Command, ForeignWork, Grid, Handle};
use super::checks::{Checks, Ticket, Turn};
use super::extent::Extent;
use super::faults::Role;
use super::lock::lock;
use super::memory::{Allocation, MAX_OPERANDS, Operand, Operands};
use super::recording::{ChildGraph, Params, Recording, Work};
use super::timeline::Timeline;
use super::{Device, deferred};
use crate::error::Argument;
use crate::{Error, Result};

/// A queue of work that the device runs in order. Clones are handles to the same stream.
///
/// Different streams run side by side, except where they use the same tensor and one of them writes it:
/// then the later call waits, on the device, for all that the other stream had queued by then. An
/// [`Event`](crate::Event) makes that wait shorter. The host waits only while another thread is in the middle of such a
/// call.
///
/// Dropping the last handle waits for the stream's work.
#[derive(Clone)]
pub struct Stream(Arc<Shared>);

struct Shared {
    timeline: Arc<Timeline>,
    recording: Mutex<Option<Recording>>,
    /// Its drop waits for the stream, which also lets the tensors that the stream has used forget it.
    checks: Checks,
    scratch: Arc<Allocation>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        deferred::retry(self.timeline.queue);
    }
}

impl Device {
    /// A new stream. It allocates [`Properties::scratch_bytes`](crate::Properties::scratch_bytes).
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(Timeline::new(self)?)
    }
}

impl Stream {
    pub(super) fn new(timeline: Arc<Timeline>) -> Result<Self> {
        let scratch = Allocation::new(&timeline, timeline.device.properties().scratch_bytes())?;
        let checks = Checks::new(&timeline)?;
        Ok(Self(Arc::new(Shared { timeline, recording: Mutex::new(None), checks, scratch })))
    }

    /// The device that runs this stream.
    pub fn device(&self) -> &Device {
        &self.timeline().device
    }

    /// Blocks until all the work queued so far is done.
    ///
    /// # Errors
    /// [`Error::Index`] if that work met bad entries on the device that no call has returned yet.
    pub fn synchronize(&self) -> Result<()> {
        self.require_not_capturing("Stream::synchronize")?;
        deferred::retry(self.timeline().queue);
        self.checks().synchronize()?.into_result()
    }

    /// What `work` launches on this stream.
    pub(super) fn recorded<E: From<Error>>(
        &self,
        call: &'static str,
        is_for_graph: bool,
        work: impl FnOnce(&Stream) -> Result<(), E>,
    ) -> Result<Recording, E> {
        /// Ends the capture if `work` fails or panics.
        struct Abandon<'a>(&'a Stream);
        impl Drop for Abandon<'_> {
            fn drop(&mut self) {
                lock(&self.0.0.recording).take_if(|recording| recording.thread == thread::current().id());
            }
        }

        match &mut *lock(&self.0.recording) {
            Some(_) => return Err(Error::Capturing { call }.into()),
            idle => *idle = Some(Recording::new(is_for_graph)),
        }
        let _abandon = Abandon(self);
        work(self)?;
        Ok(lock(&self.0.recording).take().expect("only this call ends its capture"))
    }

    pub(super) fn timeline(&self) -> &Arc<Timeline> {
        &self.0.timeline
    }

    pub(super) fn checks(&self) -> &Checks {
        &self.0.checks
    }

    pub(crate) fn scratch(&self) -> Operand<'_> {
        let allocation = &self.0.scratch;
        let extent = Extent::writable_bytes(allocation.address(), self.device().properties().scratch_bytes());
        // Nothing passes through it from one op to the next.
        Operand { name: "scratch", allocation, extent, role: Role::Input, most_bytes: 0 }
    }

    pub(crate) fn turn(&self) -> Turn<'_> {
        self.checks().turn()
    }

    /// A ticket for kernels that check entries, and what they need to report under it.
    pub(crate) fn ticket(&self, turn: &mut Turn) -> (Ticket, Faults) {
        let mut recorded = None;
        // If another thread is capturing, the launch is refused.
        let _ = self.try_record(|recording| recorded = Some(recording.ticket()));
        let ticket = recorded.unwrap_or_else(|| turn.issue(1));
        (ticket, self.checks().for_kernel(ticket, recorded.is_some()))
    }

    /// Requires that this stream may use `argument`, which lies in `allocation`.
    pub(crate) fn require_usable(&self, argument: Argument, allocation: &Allocation) -> Result<()> {
        self.device().require_owns(argument, allocation.device())?;
        if !allocation.history.is_confined {
            return Ok(());
        }
        if !allocation.is_at_home_on(self.timeline()) {
            let got = "memory that was borrowed on another stream".to_owned();
            return Err(Error::WrongStream(
                argument.has(got, "memory borrowed on the one that runs this call"),
            ));
        }
        // A graph could not keep it alive.
        self.require_not_capturing("using another library's buffer")
    }

    pub(super) fn require_not_capturing(&self, call: &'static str) -> Result<()> {
        if lock(&self.0.recording).is_some() { Err(Error::Capturing { call }) } else { Ok(()) }
    }

    /// Whether the operand at `address` is *settled*: written by no kernel that may still run when the next one starts.
    /// Only a capture can tell, since a replay starts once all that precedes it has ended.
    pub(crate) fn is_settled(&self, address: u64, operands: &[Operand]) -> bool {
        lock(&self.0.recording).as_ref().is_some_and(|recording| {
            let around =
                || operands.iter().map(|it| it.extent.bytes()).filter(|bytes| bytes.contains(&address));
            around().next().is_some() && !around().any(|bytes| recording.writes(&bytes))
        })
    }

    /// See [`Recording::lend_to_earlier`]. Outside a capture it does nothing.
    pub(crate) fn lend_to_earlier<P: 'static>(&self, address: u64, bytes: usize, amend: impl FnOnce(&mut P)) {
        if let Some(recording) = &mut *lock(&self.0.recording) {
            recording.lend_to_earlier(Extent::readable_bytes(address, bytes), amend);
        }
    }

    /// Hands the capture in progress to `record`, and says whether there is one.
    pub(super) fn try_record(&self, record: impl FnOnce(&mut Recording)) -> Result<bool> {
        match &mut *lock(&self.0.recording) {
            None => Ok(false),
            Some(recording) if recording.thread == thread::current().id() => {
                record(recording);
                Ok(true)
            }
            Some(_) => Err(Error::Capturing { call: "work from another thread" }),
        }
    }

    /// Memory with whatever contents it had.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Arc<Allocation>> {
        Allocation::new(self.timeline(), bytes)
    }

    pub(super) fn allocate_zeroed(&self, bytes: usize) -> Result<Arc<Allocation>> {
        let allocation = self.allocate(bytes)?;
        if bytes > 0 {
            self.try_record(|recording| recording.zero(&allocation, bytes))?;
            let zero = Command::Zero { address: allocation.address(), bytes };
            // SAFETY: the command covers just the allocation, which is freed only after this step.
            self.timeline().submit([(&allocation.history, true)], |backend, queue| unsafe {
                backend.run(queue, zero)
            })?;
        }
        Ok(allocation)
    }

    /// Queues a kernel, or records it if a capture is in progress.
    ///
    /// # Safety
    /// `params` must be the kernel's parameter type, and must keep it to `operands`, which are of this device. With a
    /// `ticket` of this stream, it may also report.
    pub(crate) unsafe fn launch(
        &self,
        variant: &'static Variant,
        grid: Grid,
        params: &dyn Params,
        operands: &Operands,
        ticket: Option<Ticket>,
    ) -> Result<()> {
        let mut extents: ArrayVec<_, { MAX_OPERANDS + 2 }> = operands.iter().map(|it| it.extent).collect();
        if ticket.is_some() {
            extents.extend(self.checks().extents());
        }
        let work = || Work::Kernel { variant, grid, params: params.boxed() };
        if self.try_record(|recording| recording.push(work(), &extents, operands, ticket))? {
            return Ok(());
        }
        let command =
            Command::Launch { variant, grid, params: ptr::from_ref(params).cast(), extents: &extents };
        // SAFETY: the caller vouches for the kernel, and its operands are freed only after this step.
        self.submit(operands, ticket, |backend, queue| unsafe { backend.run(queue, command) })
    }

    /// Has `work` queue itself, or records what it queues if a capture is in progress.
    ///
    /// # Safety
    /// `work` must keep to `operands`, which are of this device.
    pub(crate) unsafe fn enqueue_foreign(&self, operands: &Operands, work: ForeignWork) -> Result<()> {
        let mut is_for_graph = false;
        if !self.try_record(|recording| is_for_graph = recording.is_for_graph)? {
            // SAFETY: the caller vouches for the work, and its operands are freed only after this step.
            return self.submit(operands, None, |backend, queue| unsafe { backend.run_foreign(queue, work) });
        }
        if is_for_graph {
            // SAFETY: the caller vouches for the work, and the graph keeps its operands alive.
            let handle = unsafe { self.timeline().backend().capture_foreign(work) }?;
            let child = Work::Foreign(ChildGraph { device: self.device().clone(), handle });
            let extents: Vec<_> = operands.iter().map(|operand| operand.extent).collect();
            self.try_record(|recording| recording.push(child, &extents, operands, None))?;
        }
        Ok(())
    }

    /// Runs `enqueue` as a step that uses `operands`.
    fn submit(
        &self,
        operands: &Operands,
        ticket: Option<Ticket>,
        enqueue: impl FnOnce(&dyn Backend, Handle) -> Result<()>,
    ) -> Result<()> {
        let accesses = operands.iter().map(|operand| (&operand.allocation.history, operand.extent.writable));
        self.timeline().submit(accesses, |backend, queue| {
            enqueue(backend, queue)?;
            self.checks().propagate(operands.iter().map(Operand::access), ticket);
            Ok(())
        })
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Stream").field("device", self.device()).finish_non_exhaustive()
    }
}
