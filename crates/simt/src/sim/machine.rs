//! The state of one running cluster, and how a simulated thread reaches it.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ptr;

use corosensei::Yielder;

use super::fault::{Cause, Checked, require};
use super::global::Region;
use super::rendezvous::Rendezvous;
use super::scheduler::Launch;
use super::shared::SharedMemory;
use super::{barrier, copy, mbarrier, tma, wgmma};

/// Why a thread handed control back.
pub(super) enum Pause {
    Waiting,
    Faulted(Box<Cause>),
}

/// Asynchronous operations that are committed, and waited for, in groups.
pub(super) struct Groups<T> {
    committed: u32,
    pending: VecDeque<(u32, T)>,
}

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Self { committed: 0, pending: VecDeque::new() }
    }
}

impl<T> Groups<T> {
    pub fn push(&mut self, operation: T) {
        self.pending.push_back((self.committed, operation));
    }

    pub fn commit(&mut self) {
        self.committed += 1;
    }

    /// The oldest operation that must finish for at most `allowed` groups to remain.
    pub fn pop_due(&mut self, allowed: usize) -> Option<T> {
        let committed = self.committed as usize;
        self.pending.pop_front_if(|(group, _)| *group as usize + allowed < committed).map(|(_, due)| due)
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Thread {
    pub yielder: Option<ptr::NonNull<Yielder<(), Pause>>>,
    pub waits_at: &'static str,
    pub has_inputs: bool,
    pub may_load_early: bool,
    /// The cluster's count of proxy fences, just after this thread's last one.
    pub last_fence: u32,
    pub copies: Groups<copy::Copy>,
    pub stores: Groups<tma::Transfer>,
    pub groups: wgmma::GroupCounts,
}

pub(super) struct Block {
    pub shared: SharedMemory,
    pub barriers: [barrier::Barrier; 16],
    pub flags: barrier::Flags,
    pub mbarriers: Vec<mbarrier::State>,
    pub running_threads: usize,
}

/// Threads, warps and warpgroups are numbered through the whole cluster.
pub(super) struct Machine {
    pub grid_blocks: u32,
    pub first_block: u32,
    pub block_threads: usize,
    pub params: *const u8,
    pub regions: Vec<Region>,
    pub dependent: bool,
    pub threads: Vec<Thread>,
    pub blocks: Vec<Block>,
    /// For each warp, a bit for each lane that can run.
    pub ready: Vec<u32>,
    pub warp_rendezvous: Vec<Rendezvous>,
    pub warpgroup_rendezvous: Vec<Rendezvous>,
    pub products: Vec<wgmma::InFlight>,
    pub cluster_barrier: barrier::Barrier,
    /// The number of proxy fences so far. They order ordinary accesses to shared memory with those of TMA and
    /// `wgmma`.
    pub fences: u32,
    /// The running thread, and its block's rank.
    pub current: usize,
    pub rank: usize,
}

impl Machine {
    pub fn new(launch: &Launch, first_block: u32) -> Self {
        let block_threads = launch.threads as usize;
        let threads = block_threads * launch.cluster as usize;
        let block = || Block {
            shared: SharedMemory::new(launch.shared_bytes as usize),
            barriers: Default::default(),
            flags: Default::default(),
            mbarriers: Vec::new(),
            running_threads: block_threads,
        };
        let warpgroups = block_threads.div_ceil(128) * launch.cluster as usize;
        Self {
            grid_blocks: launch.blocks,
            first_block,
            block_threads,
            params: launch.params,
            regions: launch.regions.to_vec(),
            dependent: launch.dependent,
            threads: defaults(threads),
            blocks: (0..launch.cluster).map(|_| block()).collect(),
            ready: vec![u32::MAX; threads / 32],
            warp_rendezvous: defaults(threads / 32),
            warpgroup_rendezvous: defaults(warpgroups),
            products: defaults(warpgroups),
            cluster_barrier: Default::default(),
            fences: 0,
            current: 0,
            rank: 0,
        }
    }

    pub fn thread(&mut self) -> &mut Thread {
        &mut self.threads[self.current]
    }

    pub fn block(&mut self) -> &mut Block {
        &mut self.blocks[self.rank]
    }

    /// Another block of the cluster, or this one.
    pub fn peer(&mut self, rank: usize) -> Checked<&mut Block> {
        let block = self.blocks.get_mut(rank).ok_or(Cause::Misuse("names a block outside its cluster"))?;
        require(block.running_threads > 0, "reaches into a block that has exited")?;
        Ok(block)
    }

    pub fn index_in_block(&self) -> usize {
        self.current - self.rank * self.block_threads
    }

    pub fn warpgroup(&self) -> usize {
        self.rank * self.block_threads.div_ceil(128) + self.index_in_block() / 128
    }

    pub fn wake(&mut self, threads: impl IntoIterator<Item = usize>) {
        for thread in threads {
            self.ready[thread / 32] |= 1 << (thread % 32);
        }
    }
}

fn defaults<T: Default>(count: usize) -> Vec<T> {
    (0..count).map(|_| T::default()).collect()
}

thread_local! {
    /// Set while this CPU thread runs a cluster.
    pub(super) static MACHINE: Cell<*mut Machine> = const { Cell::new(ptr::null_mut()) };
}

/// Runs `step` on the machine, and ends the launch if it fails. It must not pause or nest.
#[inline]
pub(super) fn with<T>(step: impl FnOnce(&mut Machine) -> Checked<T>) -> T {
    // SAFETY: the scheduler keeps the machine alive while the pointer is set, and holds no reference to
    // it while a thread runs. Threads run one at a time, and none pauses inside `step`.
    let machine = unsafe { MACHINE.get().as_mut() }.expect("GPU primitives run only inside a launch");
    step(machine).unwrap_or_else(|cause| fail(cause))
}

#[cold]
fn fail(cause: Cause) -> ! {
    pause("a fault", Pause::Faulted(Box::new(cause)));
    unreachable!("a faulted thread is never resumed")
}

/// Pauses the running thread until another wakes it.
pub(super) fn sleep(waits_at: &'static str) {
    pause(waits_at, Pause::Waiting);
}

fn pause(waits_at: &'static str, reason: Pause) {
    let yielder = with(|machine| {
        let thread = machine.thread();
        thread.waits_at = waits_at;
        Ok(thread.yielder.expect("a running thread has a yielder"))
    });
    // SAFETY: the yielder lives on this very coroutine's stack.
    unsafe { yielder.as_ref() }.suspend(reason);
}

/// Where the running thread is in the grid.
pub(crate) struct Place {
    pub thread: u32,
    pub threads: u32,
    pub block: u32,
    pub blocks: u32,
    pub rank: u32,
}

pub(crate) fn place() -> Place {
    with(|machine| {
        let rank = machine.rank as u32;
        let thread = machine.index_in_block() as u32;
        Ok(Place {
            thread,
            threads: machine.block_threads as u32,
            block: machine.first_block + rank,
            blocks: machine.grid_blocks,
            rank,
        })
    })
}

pub(crate) fn allow_early_loads(is_allowed: bool) {
    with(|machine| {
        machine.thread().may_load_early = is_allowed;
        Ok(())
    });
}

pub(crate) fn await_inputs() {
    with(|machine| {
        machine.thread().has_inputs = true;
        Ok(())
    });
}
