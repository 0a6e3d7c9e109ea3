//! The hardware barriers of a block and of a cluster.

use super::fault::{Cause, require};
use super::machine;

#[derive(Default)]
pub(super) struct Barrier {
    arrived: usize,
    sleepers: Vec<usize>,
}

impl Barrier {
    /// Counts an arrival. The last one returns the waiting threads, which are to be woken.
    fn arrive(&mut self, sleeper: Option<usize>, expected: usize) -> Vec<usize> {
        self.arrived += 1;
        self.sleepers.extend(sleeper);
        if self.arrived < expected { Vec::new() } else { std::mem::take(self).sleepers }
    }
}

/// Without `threads`, the whole block takes part.
pub(crate) fn block(id: u32, threads: Option<u32>, waits: bool) {
    machine::with(|machine| {
        let expected = threads.map_or(machine.block_threads, |threads| threads as usize);
        require(expected.is_multiple_of(32), "a barrier counts whole warps")?;
        let sleeper = waits.then_some(machine.current);
        let barrier = machine.block().barriers.get_mut(id as usize);
        let woken = barrier.ok_or(Cause::Misuse("a block has only 16 barriers"))?.arrive(sleeper, expected);
        machine.wake(woken);
        Ok(())
    });
    if waits {
        machine::sleep("a block barrier");
    }
}

/// The flags of a counting barrier. No thread can end the next count before all have read this one.
#[derive(Default)]
pub(super) struct Flags {
    given: usize,
    set: u32,
    last_count: u32,
}

pub(crate) fn count(flag: bool) -> u32 {
    machine::with(|machine| {
        let (threads, flags) = (machine.block_threads, &mut machine.block().flags);
        (flags.given, flags.set) = (flags.given + 1, flags.set + u32::from(flag));
        if flags.given == threads {
            *flags = Flags { last_count: flags.set, ..Flags::default() };
        }
        Ok(())
    });
    block(0, None, true);
    machine::with(|machine| Ok(machine.block().flags.last_count))
}

pub(crate) fn cluster() {
    machine::with(|machine| {
        let woken = machine.cluster_barrier.arrive(Some(machine.current), machine.threads.len());
        machine.wake(woken);
        Ok(())
    });
    machine::sleep("the cluster barrier");
}
