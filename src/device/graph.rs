//! Graphs: work recorded once and replayed.
//!
//! A capture only writes the commands down. The driver sees them when it ends, so a capture never
//! restricts what other streams and threads may do, and a kernel can be loaded in the middle of one.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, ThreadId};

use ferrokern_simt::Variant;

use super::backend::{Command, Grid, Handle};
use super::memory::Extent;
use super::{Allocation, Operand, Stream};
use crate::Result;

enum Step {
    Launch { variant: &'static Variant, grid: Grid, params: Box<dyn Any + Send + Sync>, extents: Vec<Extent> },
    Zero { address: u64, bytes: usize },
}

impl Step {
    fn command(&self) -> Command<'_> {
        match self {
            Step::Launch { variant, grid, params, extents } => {
                let params = std::ptr::from_ref(&**params).cast();
                Command::Launch { variant, grid: *grid, params, extents }
            }
            &Step::Zero { address, bytes } => Command::Zero { address, bytes },
        }
    }
}

/// A capture in progress.
pub(super) struct Recording {
    pub thread: ThreadId,
    steps: Vec<Step>,
    /// Each allocation that the steps use, and whether one of them writes it. The key is not the device's
    /// address, which borrowed memory may share.
    allocations: HashMap<usize, (Arc<Allocation>, bool)>,
}

impl Recording {
    pub fn new() -> Self {
        Self { thread: thread::current().id(), steps: Vec::new(), allocations: HashMap::new() }
    }

    fn keep(&mut self, allocation: &Arc<Allocation>, write: bool) {
        let key = Arc::as_ptr(allocation).addr();
        self.allocations.entry(key).or_insert_with(|| (allocation.clone(), false)).1 |= write;
    }

    pub fn launch(
        &mut self,
        variant: &'static Variant,
        grid: Grid,
        params: impl Any + Send + Sync,
        operands: &[Operand],
    ) {
        operands.iter().for_each(|operand| self.keep(operand.allocation, operand.extent.writable));
        let extents = operands.iter().map(|operand| operand.extent).collect();
        self.steps.push(Step::Launch { variant, grid, params: Box::new(params), extents });
    }

    pub fn zero(&mut self, allocation: &Arc<Allocation>, bytes: usize) {
        self.keep(allocation, true);
        self.steps.push(Step::Zero { address: allocation.address(), bytes });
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
            last_replay: AtomicU64::new(0),
        })
    }
}

/// A sequence of ops from [`Stream::capture`], which replays with one call to the driver.
///
/// It keeps alive every tensor that it uses, and reads and writes those same tensors each time.
///
/// Dropping it waits for its stream, unless that has been synchronised since the last replay. If another library's
/// capture prevents that, it is leaked.
pub struct Graph {
    stream: Stream,
    handle: Handle,
    steps: Vec<Step>,
    allocations: Vec<(Arc<Allocation>, bool)>,
    /// A step of the stream that no replay comes after.
    last_replay: AtomicU64,
}

impl Graph {
    /// Queues the whole sequence on the stream that captured it.
    pub fn replay(&self) -> Result<()> {
        self.stream.require_not_capturing("Graph::replay")?;
        let _turn = self.stream.scratch_turn();
        let accesses = self.allocations.iter().map(|(allocation, write)| (&allocation.history, *write));
        let queued = self.stream.timeline().submit(accesses, |backend, queue| {
            // SAFETY: the graph is alive, and its memory is freed only after this step.
            unsafe { backend.replay(queue, self.handle, &mut self.steps.iter().map(Step::command)) }
        });
        self.last_replay.fetch_max(self.stream.timeline().last_step(), Ordering::Relaxed);
        self.stream.faults().note(self.allocations.iter().map(|(allocation, _)| allocation));
        queued
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // The driver allows destroying a graph in flight, but Hopper's dependent launches can then wait for ever.
        let timeline = self.stream.timeline();
        if timeline.has_completed(*self.last_replay.get_mut()) || timeline.synchronize().is_ok() {
            // SAFETY: the graph owns the handle, and no replay is in flight.
            unsafe { timeline.backend().destroy_graph(self.handle) }
        }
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
