//! Barriers in shared memory.

use std::mem;

use super::fault::{Cause, Checked, require};
use super::machine::{self, Block, Machine};
use super::shared::POISON;
use super::tma::Transfer;

#[derive(Default)]
pub(super) struct State {
    address: u32,
    arrivals: u32,
    missing_arrivals: u32,
    /// Negative if a peer's multicast lands before this block announces it.
    missing_bytes: i64,
    parity: u32,
    loads: Vec<Transfer>,
    /// Vectors from other threads, and where each goes.
    messages: Vec<(u32, [u32; 4])>,
    /// Whether another block has arrived, and nothing has yet shown this one that the arrival landed.
    has_unawaited_arrival: bool,
    sleepers: Vec<usize>,
}

impl State {
    /// Whether no copy is in flight. If this block exited first, a GPU would land the copy in the next block's
    /// memory.
    pub fn is_quiet(&self) -> bool {
        self.loads.is_empty() && self.messages.is_empty()
    }

    pub fn has_unawaited_arrival(&self) -> bool {
        self.has_unawaited_arrival
    }

    fn end_phase_if_complete(&mut self) {
        if self.missing_arrivals == 0 && self.missing_bytes == 0 {
            self.missing_arrivals = self.arrivals;
            self.parity ^= 1;
        }
    }
}

impl Block {
    fn mbarrier(&mut self, address: u32) -> Checked<&mut State> {
        let state = self.mbarriers.iter_mut().find(|state| state.address == address);
        state.ok_or(Cause::Misuse("uses an mbarrier that was not set up"))
    }
}

impl Machine {
    /// Changes a barrier of block `rank`, and has its sleepers look at it again.
    fn change_mbarrier(
        &mut self,
        rank: usize,
        address: u32,
        change: impl FnOnce(&mut State) -> Checked,
    ) -> Checked {
        let state = self.peer(rank)?.mbarrier(address)?;
        change(state)?;
        let sleepers = mem::take(&mut state.sleepers);
        self.wake(sleepers);
        Ok(())
    }

    /// Leaves a load with its barrier, to land when a thread waits there.
    pub(super) fn queue_load(&mut self, rank: usize, barrier: u32, load: Transfer) -> Checked {
        self.change_mbarrier(rank, barrier, |state| {
            state.loads.push(load);
            Ok(())
        })
    }

    fn land_loads(&mut self, barrier: u32) -> Checked {
        for load in mem::take(&mut self.block().mbarrier(barrier)?.loads) {
            self.land(&load)?;
            self.count_landed(barrier, load.bytes())?;
        }
        for (target, words) in mem::take(&mut self.block().mbarrier(barrier)?.messages) {
            self.block()
                .shared
                .write(target, 16, None)?
                .copy_from_slice(words.map(u32::to_ne_bytes).as_flattened());
            self.count_landed(barrier, 16)?;
        }
        Ok(())
    }

    fn count_landed(&mut self, barrier: u32, bytes: u32) -> Checked {
        self.change_mbarrier(self.rank, barrier, |state| {
            state.missing_bytes -= i64::from(bytes);
            state.end_phase_if_complete();
            Ok(())
        })
    }
}

pub(crate) fn init(address: u32, arrivals: u32) {
    machine::with(|machine| {
        let block = machine.block();
        block.shared.read(address, 8)?;
        block.mbarriers.retain(|state| state.address != address);
        block.mbarriers.push(State { address, arrivals, missing_arrivals: arrivals, ..State::default() });
        Ok(())
    });
}

pub(crate) fn arrive(rank: Option<u32>, address: u32, announced_bytes: u32) {
    machine::with(|machine| {
        let rank = rank.map_or(machine.rank, |rank| rank as usize);
        let is_remote = rank != machine.rank;
        machine.change_mbarrier(rank, address, |state| {
            require(state.missing_arrivals > 0, "arrives at an mbarrier whose phase has all its arrivals")?;
            state.has_unawaited_arrival |= is_remote;
            state.missing_arrivals -= 1;
            state.missing_bytes += i64::from(announced_bytes);
            state.end_phase_if_complete();
            Ok(())
        })
    });
}

/// After a cluster barrier that orders memory, the other blocks' arrivals have landed.
pub(crate) fn settle_arrivals() {
    machine::with(|machine| {
        machine.block().mbarriers.iter_mut().for_each(|state| state.has_unawaited_arrival = false);
        Ok(())
    });
}

/// The target is poisoned at once, and gets its value when a thread waits at the barrier.
pub(crate) fn send(rank: u32, target: u32, words: [u32; 4], barrier: u32) {
    machine::with(|machine| {
        machine.peer(rank as usize)?.shared.write(target, 16, None)?.fill(POISON);
        machine.change_mbarrier(rank as usize, barrier, |state| {
            state.messages.push((target, words));
            Ok(())
        })
    });
}

/// Unlike a wait, it makes no load land.
pub(crate) fn has_ended(address: u32, parity: u32) -> bool {
    machine::with(|machine| Ok(machine.block().mbarrier(address)?.parity != parity))
}

pub(crate) fn wait(address: u32, parity: u32, has_cluster_scope: bool) {
    let has_ended = |machine: &mut Machine| {
        let state = machine.block().mbarrier(address)?;
        if state.parity == parity && state.missing_arrivals == 0 {
            require(
                has_cluster_scope || state.messages.is_empty(),
                "waits at the block's scope for what the cluster sent",
            )?;
            machine.land_loads(address)?;
        }
        let me = machine.current;
        let state = machine.block().mbarrier(address)?;
        if state.parity == parity {
            state.sleepers.push(me);
        } else if state.missing_arrivals == state.arrivals {
            state.has_unawaited_arrival = false;
        }
        Ok(state.parity != parity)
    };
    while !machine::with(has_ended) {
        machine::sleep("an mbarrier");
    }
}
