//! Instructions that a whole warp or warpgroup executes as one.

use std::any::TypeId;

use super::fault::{Cause, Checked};
use super::machine::{self, Machine};

/// The threads that have reached an instruction, each with a pointer to its operands.
#[derive(Default)]
pub(super) struct Rendezvous {
    instruction: Option<(&'static str, TypeId)>,
    operands: Vec<*mut ()>,
    arrived: usize,
}

/// Waits for the other `SIZE` threads of the warp (32) or warpgroup (128). The last to come runs `execute`
/// on everyone's operands, in thread order.
pub(super) fn rendezvous<A: 'static, const SIZE: usize>(
    name: &'static str,
    operands: &mut A,
    execute: impl FnOnce(&mut Machine, [&mut A; SIZE]) -> Checked,
) {
    let last = machine::with(|machine| {
        let member = machine.index_in_block() % SIZE;
        let (warp, warpgroup) = (machine.current / 32, machine.warpgroup());
        let rendezvous = match SIZE {
            32 => &mut machine.warp_rendezvous[warp],
            _ => &mut machine.warpgroup_rendezvous[warpgroup],
        };
        let (expected, kind) = *rendezvous.instruction.get_or_insert((name, TypeId::of::<A>()));
        if kind != TypeId::of::<A>() || name != expected {
            return Err(Cause::Diverged { reached: name, expected });
        }
        rendezvous.operands.resize(SIZE, std::ptr::null_mut());
        rendezvous.operands[member] = std::ptr::from_mut(operands).cast();
        rendezvous.arrived += 1;
        if rendezvous.arrived < SIZE {
            return Ok(false);
        }
        (rendezvous.arrived, rendezvous.instruction) = (0, None);
        // SAFETY: every member has left a pointer to an `A` on its own stack, and all but this one sleep.
        let everyone = std::array::from_fn(|member| unsafe { &mut *rendezvous.operands[member].cast::<A>() });
        execute(machine, everyone)?;
        let (me, first) = (machine.current, machine.current - member);
        machine.wake((first..first + SIZE).filter(|&thread| thread != me));
        Ok(true)
    });
    if !last {
        machine::sleep(name);
    }
}
