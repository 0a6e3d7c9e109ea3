//! Graphs: work recorded once and replayed.
//!
//! A capture only writes the commands down. The driver gets them as nodes when it ends, so a capture never
//! restricts what other streams and threads may do, and a kernel can be loaded in the middle of one.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, ThreadId};
use std::{fmt, mem};

use ferrokern_simt::Variant;

use super::backend::{Command, Grid, Handle};
use super::faults::{Access, Taint};
use super::memory::Extent;
use super::{Allocation, Operand, Role, Stream, Ticket, deferred};
use crate::Result;

struct Step {
    /// `None` if the step zeroes its one extent.
    kernel: Option<(&'static Variant, Grid, Box<dyn Any + Send + Sync>)>,
    extents: Vec<Extent>,
    /// For the first of the extents.
    taints: Vec<(Arc<Taint>, Role)>,
    /// Counted from the first of a replay.
    ticket: Option<Ticket>,
}

impl Step {
    fn command(&self) -> Command<'_> {
        let Some((variant, grid, params)) = &self.kernel else {
            let zeroed = &self.extents[0];
            return Command::Zero { address: zeroed.address, bytes: zeroed.distinct_bytes() as usize };
        };
        let params = std::ptr::from_ref(&**params).cast();
        Command::Launch { variant, grid: *grid, params, extents: &self.extents }
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        self.taints.iter().zip(&self.extents).map(|((taint, role), extent)| Access {
            taint,
            extent,
            role: *role,
        })
    }
}

/// A capture in progress.
pub(super) struct Recording {
    pub thread: ThreadId,
    steps: Vec<Step>,
    /// Each allocation that the steps use, and whether one of them writes it. The key is not the device's
    /// address, which borrowed memory may share.
    allocations: HashMap<usize, (Arc<Allocation>, bool)>,
    tickets: u64,
}

impl Recording {
    pub fn new() -> Self {
        Self { thread: thread::current().id(), steps: Vec::new(), allocations: HashMap::new(), tickets: 0 }
    }

    fn keep(&mut self, allocation: &Arc<Allocation>, write: bool) {
        let key = Arc::as_ptr(allocation).addr();
        self.allocations.entry(key).or_insert_with(|| (allocation.clone(), false)).1 |= write;
    }

    pub fn ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets - 1)
    }

    /// `extents` starts with those of `operands`.
    pub fn launch(
        &mut self,
        variant: &'static Variant,
        grid: Grid,
        params: impl Any + Send + Sync,
        extents: &[Extent],
        operands: &[Operand],
        ticket: Option<Ticket>,
    ) {
        operands.iter().for_each(|operand| self.keep(operand.allocation, operand.extent.writable));
        let taints =
            operands.iter().map(|operand| (operand.allocation.taint.clone(), operand.role)).collect();
        let kernel = Some((variant, grid, Box::new(params) as _));
        self.steps.push(Step { kernel, extents: extents.to_vec(), taints, ticket });
    }

    pub fn zero(&mut self, allocation: &Arc<Allocation>, bytes: usize) {
        self.keep(allocation, true);
        let extents = vec![Extent::writable_bytes(allocation.address(), bytes)];
        let taints = vec![(allocation.taint.clone(), Role::Output)];
        self.steps.push(Step { kernel: None, extents, taints, ticket: None });
    }

    pub fn finish(self, stream: &Stream) -> Result<Graph> {
        // SAFETY: each step was a valid launch, and the graph keeps its memory alive.
        let handle =
            unsafe { stream.timeline().backend().create_graph(&mut self.steps.iter().map(Step::command)) }?;
        let allocations = self.allocations.into_values().collect();
        Ok(Graph {
            stream: stream.clone(),
            handle,
            steps: self.steps,
            allocations,
            tickets: self.tickets,
            last_replay: AtomicU64::new(0),
        })
    }
}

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
}

impl Graph {
    /// Queues the whole sequence on the stream that captured it.
    pub fn replay(&self) -> Result<()> {
        self.stream.require_not_capturing("Graph::replay")?;
        let (checks, mut turn) = (self.stream.checks(), self.stream.turn());
        let first = if self.tickets > 0 { turn.issue_for_replay(self.tickets)?.0 } else { 0 };
        let accesses = self.allocations.iter().map(|(allocation, write)| (&allocation.history, *write));
        let queued = self.stream.timeline().submit(accesses, |backend, queue| {
            // SAFETY: the graph is alive, and its memory is freed only after this step.
            unsafe { backend.replay(queue, self.handle, &mut self.steps.iter().map(Step::command)) }?;
            for step in &self.steps {
                checks.propagate(step.accesses(), step.ticket.map(|ticket| Ticket(first + ticket.0)));
            }
            Ok(())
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
    use crate::{Arch, BiasActivation, Device, Op};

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
