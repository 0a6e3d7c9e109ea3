//! Runs a launch: cluster by cluster, warp by warp, lane by lane.

use std::any::Any;
use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::{self, NonNull};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};

use super::fault::{Cause, Checked, Fault, require};
use super::global::Region;
use super::machine::{self, MACHINE, Machine, Pause};
use super::mbarrier;
use crate::Variant;

/// Address space, mostly never touched. An unoptimised kernel's frames reach tens of kilobytes.
const STACK_BYTES: usize = 256 << 10;

thread_local! {
    /// Mapping a stack costs far more than most simulated threads do.
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// One launch of a kernel.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    /// The kernel.
    pub variant: &'static Variant,
    /// Its parameters.
    pub params: *const u8,
    /// Blocks in the grid.
    pub blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Blocks in a cluster.
    pub cluster: u32,
    /// Shared memory of a block.
    pub shared_bytes: u32,
    /// The most shared memory that the device gives a block.
    pub shared_limit: u32,
    /// Whether it may start before the previous kernel ends.
    pub dependent: bool,
    /// All the global memory that it may touch.
    pub regions: &'a [Region],
    /// Decides the order of clusters and warps.
    pub seed: u64,
}

impl Launch<'_> {
    fn check_limits(&self) -> Checked {
        let limits = [
            ("blocks", self.blocks, i32::MAX as u32),
            ("threads in a block", self.threads, self.variant.threads),
            ("blocks in a cluster", self.cluster, self.variant.cluster),
            ("bytes of shared memory", self.shared_bytes, self.shared_limit.min(self.variant.shared_bytes)),
        ];
        if let Some((what, asked, allowed)) = limits.into_iter().find(|(_, asked, allowed)| asked > allowed) {
            return Err(Cause::PastLimit { what, asked, allowed });
        }
        require(self.blocks > 0 && self.blocks.is_multiple_of(self.cluster), "the grid is not whole clusters")
    }
}

/// Runs the kernel to its end or its first fault.
///
/// # Safety
/// `params` must point to the kernel's parameter type. Each region must be host memory that stays
/// allocated, and that nothing else accesses in conflict with it, during the call.
pub unsafe fn run(launch: &Launch) -> Result<(), Fault> {
    let fault = |block, thread, cause| Fault { kernel: launch.variant.name, block, thread, cause };
    launch.check_limits().map_err(|cause| fault(0, 0, cause))?;
    let mut random = fastrand::Rng::with_seed(launch.seed);
    let mut first_blocks: Vec<u32> = (0..launch.blocks).step_by(launch.cluster as usize).collect();
    random.shuffle(&mut first_blocks);
    for first_block in first_blocks {
        let mut machine = Machine::new(launch, first_block);
        MACHINE.set(&raw mut machine);
        let outcome = Cluster::new(launch).run(&mut random);
        MACHINE.set(ptr::null_mut());
        outcome.map_err(|(thread, cause)| {
            let (thread, threads) = (thread as u32, launch.threads);
            fault(first_block + thread / threads, thread % threads, cause)
        })?;
    }
    Ok(())
}

enum Progress {
    Unstarted,
    Paused(Coroutine<(), Pause, ()>),
    Finished,
}

struct Cluster {
    entry: unsafe fn(*const u8),
    params: *const u8,
    threads: Vec<Progress>,
}

/// The machine, between two threads' turns.
fn inspect<T>(look: impl FnOnce(&mut Machine) -> T) -> T {
    machine::with(|machine| Ok(look(machine)))
}

impl Cluster {
    fn new(launch: &Launch) -> Self {
        Self {
            entry: launch.variant.simulate.expect("this build has the simulator"),
            params: launch.params,
            threads: (0..launch.threads * launch.cluster).map(|_| Progress::Unstarted).collect(),
        }
    }

    /// On a fault, also says which thread of the cluster it belongs to.
    fn run(&mut self, random: &mut fastrand::Rng) -> Result<(), (usize, Cause)> {
        let warps = self.threads.len() / 32;
        // In half of the clusters, one warp runs only when no other can. By chance, it would never fall far behind.
        let laggard = random.usize(..2 * warps);
        loop {
            let start = random.usize(..warps);
            let others = (start..warps).chain(0..start).filter(|&warp| warp != laggard);
            let mut order = others.chain((laggard < warps).then_some(laggard));
            let Some(warp) = inspect(|machine| order.find(|&warp| machine.ready[warp] != 0)) else { break };
            let rank = inspect(|machine| warp * 32 / machine.block_threads);
            while let Some(thread) = inspect(|machine| take_turn(machine, rank, warp)) {
                self.resume(thread).map_err(|cause| (thread, cause))?;
            }
        }
        match self.threads.iter().position(|progress| matches!(progress, Progress::Paused(_))) {
            Some(stuck) => Err((stuck, Cause::Deadlock(inspect(|machine| machine.threads[stuck].waits_at)))),
            None => Ok(()),
        }
    }

    fn resume(&mut self, thread: usize) -> Checked {
        if matches!(self.threads[thread], Progress::Unstarted) {
            self.threads[thread] = Progress::Paused(self.start()?);
        }
        let Progress::Paused(coroutine) = &mut self.threads[thread] else {
            unreachable!("nothing wakes a finished thread")
        };
        match panic::catch_unwind(AssertUnwindSafe(|| coroutine.resume(()))) {
            Ok(CoroutineResult::Yield(Pause::Waiting)) => Ok(()),
            Ok(CoroutineResult::Yield(Pause::Faulted(cause))) => Err(*cause),
            Ok(CoroutineResult::Return(())) => {
                self.retire(thread);
                inspect(|machine| {
                    machine.block().running_threads -= 1;
                    let block = machine.block();
                    require(
                        block.running_threads > 0 || block.mbarriers.iter().all(mbarrier::State::is_quiet),
                        "is the last to exit while a copy is on its way to its block",
                    )?;
                    require(
                        block.running_threads > 0
                            || !block.mbarriers.iter().any(mbarrier::State::has_unawaited_arrival),
                        "is the last to exit while an arrival may be on its way to its block",
                    )?;
                    require(
                        machine.thread().stores.is_empty(),
                        "exits while a bulk store reads shared memory",
                    )
                })
            }
            Err(payload) => Err(Cause::Panic(panic_message(&*payload))),
        }
    }

    fn start(&self) -> Checked<Coroutine<(), Pause, ()>> {
        let stack = SPARE_STACKS.with_borrow_mut(Vec::pop).map_or_else(|| DefaultStack::new(STACK_BYTES), Ok);
        let stack = stack.map_err(|_| Cause::Misuse("the host cannot map a stack for another thread"))?;
        let (entry, params) = (self.entry, self.params);
        Ok(Coroutine::with_stack(stack, move |yielder, ()| {
            inspect(|machine| machine.thread().yielder = Some(NonNull::from(yielder)));
            // SAFETY: `run`'s caller vouches for the parameters.
            unsafe { entry(params) }
        }))
    }

    fn retire(&mut self, thread: usize) {
        if let Progress::Paused(mut coroutine) =
            std::mem::replace(&mut self.threads[thread], Progress::Finished)
        {
            // SAFETY: a paused thread holds plain values and nothing pinned, so skipping its destructors
            // at most leaks.
            unsafe { coroutine.force_reset() };
            SPARE_STACKS.with_borrow_mut(|stacks| stacks.push(coroutine.into_stack()));
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        (0..self.threads.len()).for_each(|thread| self.retire(thread));
    }
}

/// Makes the warp's lowest ready lane the running thread.
fn take_turn(machine: &mut Machine, rank: usize, warp: usize) -> Option<usize> {
    let lanes = &mut machine.ready[warp];
    if *lanes == 0 {
        return None;
    }
    machine.current = warp * 32 + lanes.trailing_zeros() as usize;
    machine.rank = rank;
    *lanes &= *lanes - 1;
    Some(machine.current)
}

fn panic_message(payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message").to_owned()
}
