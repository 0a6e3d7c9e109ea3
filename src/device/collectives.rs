//! Puts a collective on a stream, or into its capture.

use std::sync::Arc;

use super::Stream;
use super::backend::Handle;
use super::memory::Operand;
use super::ranks::{Collective, Member};
use super::recording::{ChildGraph, Work};
use crate::error::Argument;
use crate::{Error, Result};

impl Stream {
    /// Queues or records `collective`, once every rank has given the same description of an argument.
    ///
    /// # Safety
    /// `collective` must keep to `operands`, which like `member` are of this device. Equal descriptions must mean equal
    /// kinds and sizes.
    pub(super) unsafe fn enqueue_collective(
        &self,
        member: &Arc<Member>,
        (argument, description): (Argument, &str),
        collective: Collective,
        operands: &[Operand],
    ) -> Result<()> {
        let (mut is_for_graph, mut has_another) = (false, false);
        let is_recorded = self.try_record(|recording| {
            is_for_graph = recording.is_for_graph;
            has_another = recording.collectives.as_ref().is_some_and(|it| !Arc::ptr_eq(&it.member, member));
        })?;
        if has_another {
            let got = "another communicator before it in this graph".to_owned();
            return Err(Error::Value(Argument(argument.0, "self").has(got, "one for each graph")));
        }
        if is_for_graph {
            // NCCL requires that all ranks capture a call, or none.
            let call = member.agree(argument, &format!("{description} during a capture"))?;
            // SAFETY: the caller vouches for the collective, the ranks agree, and the graph keeps the operands alive.
            let work =
                unsafe { captured(member, collective) }.inspect_err(|error| drop(member.link.fail(error)))?;
            let extents = Vec::from_iter(operands.iter().map(|operand| operand.extent));
            self.try_record(|recording| {
                let ticket = recording.ticket();
                recording.push(work, &extents, operands, Some(ticket));
                call.record(member, &mut recording.collectives);
            })?;
        } else if !is_recorded {
            // The replays of another library's graph would be neither compared nor watched.
            self.timeline().require_uncaptured()?;
            let mut turn = self.turn();
            let call = member.agree(argument, description)?;
            let ticket = turn.issue(1);
            let accesses =
                operands.iter().map(|operand| (&operand.allocation.history, operand.extent.writable));
            call.run(self.timeline(), self.checks().tickets(ticket, 1), || {
                self.timeline().submit(accesses.chain([(&member.history, true)]), |_, queue| {
                    self.checks().propagate(operands.iter().map(Operand::access), Some(ticket));
                    // SAFETY: as above, and the operands are freed only after this step.
                    unsafe { member.transport.enqueue(&collective, queue) }
                })
            })?;
        }
        Ok(())
    }
}

/// # Safety
/// The collective's memory must outlive the work, which all ranks must capture and replay together.
unsafe fn captured(member: &Member, collective: Collective) -> Result<Work> {
    let transport = member.transport.clone();
    // SAFETY: the caller vouches for the collective, and each use below passes a live queue.
    let enqueue = move |queue| unsafe { transport.enqueue(&collective, queue) };
    if member.device.properties().simulated {
        return Ok(Work::Host(Box::new(enqueue)));
    }
    let mut queued = Ok(());
    // SAFETY: the work keeps to the collective's memory.
    let handle = unsafe {
        member.device.backend().capture_foreign(&mut |raw| queued = enqueue(Handle::from_raw(raw)))
    };
    let child = handle.map(|handle| ChildGraph { device: member.device.clone(), handle });
    queued.and(child).map(Work::Foreign)
}
