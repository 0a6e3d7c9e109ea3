//! The commands of a capture, written down and not yet given to the driver.
//!
//! So a capture never restricts what other streams and threads may do, and a kernel can be loaded in the middle of one.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use ferrokern_simt::Variant;

use super::backend::{Command, Grid};
use super::checks::Ticket;
use super::extent::Extent;
use super::faults::{Access, Role, Taint};
use super::memory::{Allocation, Operand};

pub(super) struct Step {
    /// `None` if the step zeroes its one extent.
    kernel: Option<(&'static Variant, Grid, Box<dyn Any + Send + Sync>)>,
    extents: Vec<Extent>,
    /// For the first of the extents.
    taints: Vec<(Arc<Taint>, Role)>,
    /// Counted from the first of a replay.
    pub ticket: Option<Ticket>,
}

impl Step {
    pub fn command(&self) -> Command<'_> {
        let Some((variant, grid, params)) = &self.kernel else {
            let zeroed = &self.extents[0];
            return Command::Zero { address: zeroed.address, bytes: zeroed.distinct_bytes() as usize };
        };
        let params = std::ptr::from_ref(&**params).cast();
        Command::Launch { variant, grid: *grid, params, extents: &self.extents }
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
    pub steps: Vec<Step>,
    /// Each allocation that the steps use, and whether one of them writes it. The key is not the device's
    /// address, which borrowed memory may share.
    pub allocations: HashMap<usize, (Arc<Allocation>, bool)>,
    pub tickets: u64,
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

    pub fn kernels(&self) -> impl Iterator<Item = &'static Variant> {
        self.steps.iter().filter_map(|step| Some(step.kernel.as_ref()?.0))
    }
}
