//! Builds a graph node by node.
//!
//! Having the driver capture a stream would be shorter. But no thread may synchronise the context during a capture,
//! so that would break other threads' calls, and they would break ours. Only other libraries' work is captured, since
//! there is no other way to learn what it queues.

use std::ptr;

use super::Gpu;
use super::library::{Library, call};
use super::sys::{self, EdgeData, KernelNode, LaunchAttribute, MemsetNode};
use crate::device::backend::{Command, ForeignWork, Handle};
use crate::{Arch, Result};

impl Gpu {
    /// An executable graph that runs `commands` in order. The context must be current.
    pub(super) unsafe fn build_graph(
        &self,
        library: &Library,
        commands: &mut dyn Iterator<Item = Command>,
    ) -> Result<Handle> {
        let (mut graph, mut executable) = (Handle::NULL, Handle::NULL);
        // SAFETY: the caller vouches for the commands, the graph is ours, and each pointer is to a local.
        unsafe {
            call!(library, cuGraphCreate(&mut graph, 0))?;
            let built = (self.add_nodes(library, graph, commands))
                .and_then(|()| call!(library, cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            let _ = call!(library, cuGraphDestroy(graph));
            built.map(|()| executable)
        }
    }

    /// What `work` queues, as a graph. The context must be current.
    pub(super) unsafe fn capture(library: &Library, work: ForeignWork) -> Result<Handle> {
        let (mut queue, mut graph) = (Handle::NULL, Handle::NULL);
        // SAFETY: the queue is new, so nothing of another thread can stray into the graph. Each pointer is to a local.
        unsafe {
            call!(library, cuStreamCreate(&mut queue, sys::STREAM_NON_BLOCKING))?;
            let ended =
                call!(library, cuStreamBeginCapture_v2(queue, sys::CAPTURE_MODE_RELAXED)).and_then(|()| {
                    work(queue.raw());
                    call!(library, cuStreamEndCapture(queue, &mut graph))
                });
            let _ = call!(library, cuStreamDestroy_v2(queue));
            ended.map(|()| graph)
        }
    }

    unsafe fn add_nodes(
        &self,
        library: &Library,
        graph: Handle,
        commands: &mut dyn Iterator<Item = Command>,
    ) -> Result<()> {
        let (mut last, mut last_is_kernel) = (None, false);
        for command in commands {
            // Only an edge between two kernels can be programmatic.
            let is_dependent = match command {
                Command::Launch { variant, .. } => last_is_kernel && self.build_of(variant)? == Arch::Sm90,
                Command::Zero { .. } | Command::Child(_) | Command::Host(_) => false,
            };
            // SAFETY: the caller vouches for the command, and both nodes are of this graph.
            let node = unsafe {
                let node = self.add_node(library, graph, last.filter(|_| !is_dependent), command)?;
                if let Some(last) = last.filter(|_| is_dependent) {
                    let edge = EdgeData::PROGRAMMATIC;
                    call!(library, cuda12.cuGraphAddDependencies_v2(graph, &last, &node, &edge, 1))?;
                }
                node
            };
            (last, last_is_kernel) = (Some(node), matches!(command, Command::Launch { .. }));
        }
        Ok(())
    }

    /// Adds a node that starts once the node `after` has ended.
    unsafe fn add_node(
        &self,
        library: &Library,
        graph: Handle,
        after: Option<Handle>,
        command: Command,
    ) -> Result<Handle> {
        let (mut node, count) = (Handle::NULL, usize::from(after.is_some()));
        let after = after.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the caller vouches for the command. The driver copies what the pointers lead to.
        unsafe {
            match command {
                Command::Zero { address, bytes } => {
                    let memset =
                        MemsetNode { address, pitch: 0, value: 0, element_bytes: 1, width: bytes, height: 1 };
                    let context = self.context.handle;
                    call!(library, cuGraphAddMemsetNode(&mut node, graph, after, count, &memset, context))?;
                }
                Command::Child(child) => {
                    call!(library, cuGraphAddChildGraphNode(&mut node, graph, after, count, child))?;
                }
                Command::Host(_) => unreachable!("only the simulator records the host's work"),
                Command::Launch { variant, grid, params, .. } => {
                    let kernel = KernelNode {
                        function: self.function(variant)?,
                        grid: [grid.blocks, 1, 1],
                        block: [grid.threads, 1, 1],
                        shared_bytes: grid.shared_bytes,
                        params: &params,
                        extra: ptr::null(),
                    };
                    call!(library, cuGraphAddKernelNode(&mut node, graph, after, count, &kernel))?;
                    if grid.cluster > 1 {
                        let cluster = LaunchAttribute::cluster(grid.cluster);
                        call!(library, cuGraphKernelNodeSetAttribute(node, cluster.id, &cluster.value))?;
                    }
                }
            }
        }
        Ok(node)
    }
}
