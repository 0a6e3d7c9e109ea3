//! The commands of a capture, written down and not yet given to the driver.
//!
//! So a capture never restricts what other streams and threads may do, and a kernel can be loaded in the middle of one.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use ferrokern_simt::Variant;

use super::Device;
use super::backend::{Command, Grid, Handle, HostWork};
use super::checks::Ticket;
use super::extent::Extent;
use super::faults::{Access, Role, Taint};
use super::memory::{Allocation, Operand};
use super::ranks::Recorded;

/// A norm may come between two products. Past attention too, a prefetch slows a step of 64 sequences.
const LENDING_STEPS: usize = 2;

/// A kernel's parameters of any type, so that the code that launches them is compiled once.
pub(crate) trait Params {
    fn boxed(&self) -> Box<dyn Any + Send + Sync>;
}

impl<P: Copy + Send + Sync + 'static> Params for P {
    fn boxed(&self) -> Box<dyn Any + Send + Sync> {
        Box::new(*self)
    }
}

pub(super) enum Work {
    Kernel {
        variant: &'static Variant,
        grid: Grid,
        params: Box<dyn Any + Send + Sync>,
    },
    /// Of the step's one extent.
    Zero,
    Foreign(ChildGraph),
    Host(Box<HostWork>),
}

/// Another library's work, as the driver has captured it.
pub(super) struct ChildGraph {
    pub device: Device,
    pub handle: Handle,
}

impl Drop for ChildGraph {
    fn drop(&mut self) {
        // SAFETY: it owns the handle, and a graph that holds it has a copy.
        unsafe { self.device.backend().destroy_child(self.handle) }
    }
}

pub(super) struct Step {
    work: Work,
    extents: Vec<Extent>,
    /// For the first of the extents.
    taints: Vec<(Arc<Taint>, Role)>,
    /// Counted from the first of a replay.
    pub ticket: Option<Ticket>,
}

impl Step {
    pub fn command(&self) -> Command<'_> {
        match &self.work {
            Work::Kernel { variant, grid, params } => {
                let params = std::ptr::from_ref(&**params).cast();
                Command::Launch { variant, grid: *grid, params, extents: &self.extents }
            }
            Work::Zero => Command::Zero {
                address: self.extents[0].address,
                bytes: self.extents[0].distinct_bytes() as usize,
            },
            Work::Foreign(child) => Command::Child(child.handle),
            Work::Host(work) => Command::Host(&**work),
        }
    }

    pub fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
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
    /// Whether a graph is made of it. Otherwise only its kernels are wanted.
    pub is_for_graph: bool,
    pub steps: Vec<Step>,
    /// Each allocation that the steps use, and whether one of them writes it. The key is not the device's
    /// address, which borrowed memory may share.
    pub allocations: HashMap<usize, (Arc<Allocation>, bool)>,
    /// The addresses that the steps write.
    written: HashSet<Range<u64>>,
    pub tickets: u64,
    /// It is dropped after the steps, since NCCL frees no communicator that a graph uses.
    pub collectives: Option<Recorded>,
}

impl Recording {
    pub fn new(is_for_graph: bool) -> Self {
        Self {
            thread: thread::current().id(),
            is_for_graph,
            steps: Vec::new(),
            allocations: HashMap::new(),
            written: HashSet::new(),
            tickets: 0,
            collectives: None,
        }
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
    pub fn push(&mut self, work: Work, extents: &[Extent], operands: &[Operand], ticket: Option<Ticket>) {
        operands.iter().for_each(|operand| self.keep(operand.allocation, operand.extent.writable));
        let taints =
            operands.iter().map(|operand| (operand.allocation.taint.clone(), operand.role)).collect();
        self.add(Step { work, extents: extents.to_vec(), taints, ticket });
    }

    pub fn zero(&mut self, allocation: &Arc<Allocation>, bytes: usize) {
        self.keep(allocation, true);
        let extents = vec![Extent::writable_bytes(allocation.address(), bytes)];
        let taints = vec![(allocation.taint.clone(), Role::Output)];
        self.add(Step { work: Work::Zero, extents, taints, ticket: None });
    }

    fn add(&mut self, step: Step) {
        self.written.extend(step.extents.iter().filter(|extent| extent.writable).map(Extent::bytes));
        self.steps.push(step);
    }

    /// Whether a step so far writes any of `bytes`.
    pub fn writes(&self, bytes: &Range<u64>) -> bool {
        self.written.iter().any(|written| written.start < bytes.end && bytes.start < written.end)
    }

    /// Lets an earlier kernel read an `extent` that the last step uses, and so keeps alive. It is the latest of the
    /// [`LENDING_STEPS`] before that one to take `P`, if there is one, and `amend` changes those parameters.
    pub fn lend_to_earlier<P: 'static>(&mut self, extent: Extent, amend: impl FnOnce(&mut P)) {
        for Step { work, extents, .. } in self.steps.iter_mut().rev().skip(1).take(LENDING_STEPS) {
            if let Work::Kernel { params, .. } = work
                && let Some(params) = params.downcast_mut()
            {
                amend(params);
                return extents.push(extent);
            }
        }
    }

    pub fn kernels(&self) -> impl Iterator<Item = &'static Variant> {
        self.steps.iter().filter_map(|step| {
            if let Work::Kernel { variant, .. } = step.work { Some(variant) } else { None }
        })
    }
}
