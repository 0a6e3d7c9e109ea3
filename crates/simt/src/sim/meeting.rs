//! Instructions that a whole warp or warpgroup executes as one.

use std::any::TypeId;

use super::fault::{Cause, Checked};
use super::machine::{self, Machine};

/// The threads that have reached an instruction, each with a pointer to its operands.
#[derive(Default)]
pub(super) struct Meeting {
    instruction: Option<(&'static str, TypeId)>,
    operands: Vec<*mut ()>,
    arrived: usize,
}

/// Waits for the other `SIZE` threads of the warp (32) or warpgroup (128). The last to come runs `execute`
/// on everyone's operands, in thread order.
pub(super) fn meet<A: 'static, const SIZE: usize>(
    name: &'static str,
    operands: &mut A,
    execute: impl FnOnce(&mut Machine, [&mut A; SIZE]) -> Checked,
) {
    let last = machine::with(|machine| {
        let member = machine.index_in_block() % SIZE;
        let (warp, warpgroup) = (machine.current / 32, machine.warpgroup());
        let meeting = match SIZE {
            32 => &mut machine.warp_meetings[warp],
            _ => &mut machine.warpgroup_meetings[warpgroup],
        };
        let (expected, kind) = *meeting.instruction.get_or_insert((name, TypeId::of::<A>()));
        if kind != TypeId::of::<A>() {
            return Err(Cause::Diverged { reached: name, expected });
        }
        meeting.operands.resize(SIZE, std::ptr::null_mut());
        meeting.operands[member] = std::ptr::from_mut(operands).cast();
        meeting.arrived += 1;
        if meeting.arrived < SIZE {
            return Ok(false);
        }
        (meeting.arrived, meeting.instruction) = (0, None);
        // SAFETY: every member has left a pointer to an `A` on its own stack, and all but this one sleep.
        let everyone = std::array::from_fn(|member| unsafe { &mut *meeting.operands[member].cast::<A>() });
        execute(machine, everyone)?;
        let (me, first) = (machine.current, machine.current - member);
        machine.wake((first..first + SIZE).filter(|&thread| thread != me));
        Ok(true)
    });
    if !last {
        machine::sleep(name);
    }
}
