//! Graphs: work recorded once and replayed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, mem};

use super::backend::Handle;
use super::checks::Ticket;
use super::deferred;
use super::memory::Allocation;
use super::ranks::Recorded;
use super::recording::{Recording, Step};
use super::stream::Stream;
use crate::{Error, Result};

/// A sequence of ops from [`Stream::capture`], which replays with one call to the driver.
///
/// It keeps alive every tensor that it uses, and reads and writes those same tensors each time.
///
/// Dropping it waits for its stream, unless that has been synchronised since the last replay.
pub struct Graph {
    stream: Stream,
    handle: Handle,
    steps: Vec<Step>,
    allocations: Vec<(Arc<Allocation>, bool)>,
    /// How many each replay takes.
    tickets: u64,
    /// A step of the stream that no replay comes after.
    last_replay: AtomicU64,
    /// It is dropped after the steps, since NCCL frees no communicator that a graph uses.
    collectives: Option<Recorded>,
}

impl Stream {
    /// Records the ops that `work` launches on this stream, without running them.
    ///
    /// `work` may also call [`zeros`](Self::zeros), whose tensor is cleared again by each replay.
    /// Transfers, events, synchronising, and launches from other threads give [`Error::Capturing`].
    ///
    /// ```
    /// use ferrokern::{BiasActivation, Op};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm80).stream()?;
    /// let step = stream.upload(&[1.0f32, 10.0], [2])?;
    /// let mut total = stream.zeros([2])?;
    /// let graph = stream.capture(|stream| BiasActivation::in_place().bias(&step).launch(stream, &mut total))?;
    /// for _ in 0..3 {
    ///     graph.replay()?;
    /// }
    /// assert_eq!(stream.download(&total)?, [3.0, 30.0]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn capture<E: From<Error>>(&self, work: impl FnOnce(&Stream) -> Result<(), E>) -> Result<Graph, E> {
        let recording = self.recorded("Stream::capture", true, work)?;
        self.device().load(recording.kernels())?;
        // SAFETY: each step was a valid launch, and the graph keeps its memory alive.
        let handle = unsafe {
            self.timeline().backend().create_graph(&mut recording.steps.iter().map(Step::command))
        }?;
        let Recording { steps, allocations, tickets, collectives, .. } = recording;
        let allocations = allocations.into_values().collect();
        Ok(Graph {
            stream: self.clone(),
            handle,
            steps,
            allocations,
            tickets,
            last_replay: AtomicU64::new(0),
            collectives,
        })
    }
}

impl Graph {
    /// Queues the whole sequence on the stream that captured it.
    ///
    /// If it has collectives, this first waits for the other ranks to replay theirs: see
    /// [`Communicator`](crate::Communicator).
    pub fn replay(&self) -> Result<()> {
        self.stream.require_not_capturing("Graph::replay")?;
        if self.collectives.is_some() {
            self.stream.timeline().require_uncaptured()?;
        }
        let mut turn = self.stream.turn();
        let first = if self.tickets > 0 { turn.issue_for_replay(self.tickets)? } else { Ticket(0) };
        let Some(collectives) = &self.collectives else { return self.enqueue(first) };
        let tickets = self.stream.checks().tickets(first, self.tickets);
        collectives.agree_on_replay()?.run(self.stream.timeline(), tickets, || self.enqueue(first))
    }

    /// Its tickets start at `first`.
    fn enqueue(&self, first: Ticket) -> Result<()> {
        let accesses = self.allocations.iter().map(|(allocation, write)| (&allocation.history, *write));
        let accesses = accesses.chain(self.collectives.iter().map(|it| (&it.member.history, true)));
        let queued = self.stream.timeline().submit(accesses, |backend, queue| {
            // SAFETY: the graph is alive, and its memory is freed only after this step.
            let queued =
                unsafe { backend.replay(queue, self.handle, &mut self.steps.iter().map(Step::command)) };
            // Also after a failure, which may have come part of the way.
            for step in &self.steps {
                let ticket = step.ticket.map(|ticket| Ticket(first.0 + ticket.0));
                self.stream.checks().propagate(step.accesses(), ticket);
            }
            queued
        });
        self.last_replay.fetch_max(self.stream.timeline().last_step(), Ordering::Relaxed);
        queued
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let (timeline, handle, last_replay) =
            (self.stream.timeline().clone(), self.handle, *self.last_replay.get_mut());
        let mut allocations = mem::take(&mut self.allocations);
        deferred::release(timeline.queue, move || {
            // The driver allows destroying a graph in flight, but Hopper's dependent launches can then wait for ever.
            if !timeline.has_completed(last_replay) {
                timeline.synchronize()?;
            }
            // SAFETY: the graph owned the handle, and no replay is in flight.
            unsafe { timeline.backend().destroy_graph(handle) };
            allocations.clear();
            Ok(())
        });
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Graph").field("steps", &self.steps.len()).finish_non_exhaustive()
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use crate::{Arch, BiasActivation, Device, Error, Op, View};

    #[test]
    fn only_what_a_capture_has_not_written_is_settled() {
        let stream = Device::simulated(Arch::Sm90).stream().unwrap();
        let mut x = stream.zeros::<f32, 1>([12]).unwrap();
        let is_settled = |view: View<f32, 1>| stream.is_settled(view.address().0, &[view.operand("weight")]);
        assert!(!is_settled(x.view()));
        let capture = stream.capture(|stream| {
            assert!(is_settled(x.view()));
            BiasActivation::in_place().launch(stream, x.view_mut().slice(0, 4..8)?)?;
            let parts = [0..4, 0..5, 7..12, 8..12].map(|part| is_settled(x.view().slice(0, part).unwrap()));
            assert_eq!(parts, [true, false, false, true]);
            assert!(!stream.is_settled(x.view().address().0, &[]));
            Ok::<_, Error>(())
        });
        capture.unwrap();
    }

    #[test]
    fn a_drop_waits_only_for_replays_in_flight() {
        for (replays, synchronizes, waits) in [(0, false, false), (2, false, true), (2, true, false)] {
            let stream = Device::simulated(Arch::Sm90).stream().unwrap();
            let mut x = stream.zeros::<f32, 1>([4]).unwrap();
            let graph = stream.capture(|stream| BiasActivation::in_place().launch(stream, &mut x)).unwrap();
            (0..replays).for_each(|_| graph.replay().unwrap());
            if synchronizes {
                stream.synchronize().unwrap();
            }
            BiasActivation::in_place().launch(&stream, &mut x).unwrap();
            let launch = stream.timeline().last_step();
            drop(graph);
            assert_eq!(stream.timeline().has_completed(launch), waits, "{replays}, {synchronizes}");
        }
    }
}
