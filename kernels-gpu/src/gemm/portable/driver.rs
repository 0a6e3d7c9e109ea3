//! The pipeline of a block's one tile. In a loop over tiles, the compiler would hoist the epilogue's invariants, and
//! they would take registers from the main loop.

use core::marker::PhantomData;

use ferrokern_simt::{Shared, copy, thread, warp};

use crate::gemm::epilogue::{Epilogue, Fusion};
use crate::gemm::grouped;
use crate::gemm::problem::Problem;
use crate::gemm::schedule::{Schedule, TileOrigin, Work};

/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub schedule: Schedule,
    pub problem: Problem,
}

/// A thread's state in one tile: its place in each operand, and its accumulator.
pub trait MainLoop {
    const THREADS: u32;
    const BLOCKS_PER_SM: u32;
    /// Two to four.
    const STAGES: u32;
    const STAGE_BYTES: u32;
    /// Whether the loop has no registers to spare for the tile's origin.
    const RECOMPUTES_ORIGIN: bool = false;
    /// Whether it has two or three stages, and a loop with no branch: [`load`](Self::load) is then called after the
    /// last step too, and must copy nothing.
    const LOADS_EVERY_ROUND: bool = false;

    fn new(problem: &Problem, work: Work) -> Self;
    /// Starts filling `stage` with the next step of both operands.
    fn load(&mut self, problem: &Problem, stage: Shared<u8>);
    /// In a loop that loads every round, starts reading the full `stage` ahead of that round's copies.
    fn start_reading(&mut self, _stage: Shared<u8>) {}
    fn multiply(&mut self, problem: &Problem, stage: Shared<u8>);
    /// Takes the accumulator through the epilogue, a warp tile at a time.
    fn finish<F: Fusion>(self, epilogue: &Epilogue, origin: TileOrigin);
}

/// A kernel with the main loop `M`.
pub struct Driver<M, F>(PhantomData<(M, F)>);

#[allow(missing_docs)]
impl<M: MainLoop, F: Fusion> Driver<M, F> {
    pub const THREADS: u32 = M::THREADS;
    pub const BLOCKS_PER_SM: u32 = M::BLOCKS_PER_SM;
    pub const SHARED_BYTES: u32 = M::STAGES * M::STAGE_BYTES;

    pub fn run(Params { schedule, problem }: &Params) {
        let mut work = schedule.work(thread::block(), 0);
        let tile = Self::accumulate(problem, work);
        if M::RECOMPUTES_ORIGIN {
            // The shuffle hides from ptxas that it is the same.
            work = schedule.work(warp::broadcast(thread::block(), 0), 0);
        }
        tile.finish::<F>(&problem.epilogue, work.origin);
    }

    pub(in crate::gemm) fn run_grouped(grouped::Params { groups, problem }: &grouped::Params) {
        thread::await_inputs();
        let Some(work) = groups.work(thread::block()) else { return };
        let tile = Self::accumulate(&groups.problem(problem, work), work);
        // Reading the list again spares the main loop the epilogue's registers.
        let Some(work) = groups.work(warp::broadcast(thread::block(), 0)) else { return };
        tile.finish::<F>(&groups.epilogue(&problem.epilogue, work), work.origin);
    }

    fn accumulate(problem: &Problem, work: Work) -> M {
        Self::run_steps(M::new(problem, work), problem, work)
    }

    pub(super) fn run_steps(mut tile: M, problem: &Problem, work: Work) -> M {
        let (stage, ahead) = (|index: u32| Shared::base().at(index * M::STAGE_BYTES), M::STAGES - 1);
        if M::LOADS_EVERY_ROUND {
            tile.load(problem, stage(0));
            if M::STAGES == 3 {
                copy::commit();
                tile.load(problem, stage(1));
            }
            let (mut full, mut free) = (0, ahead);
            for step in 0..work.steps {
                thread::keep_rolled();
                copy::commit();
                if M::STAGES == 3 {
                    copy::wait::<1>()
                } else {
                    copy::wait::<0>()
                }
                thread::sync_block();
                // This branch is never taken. Without it, ptxas would move products across the barrier.
                if thread::opaque(step) == u32::MAX {
                    break;
                }
                tile.start_reading(stage(full));
                tile.load(problem, stage(free));
                tile.multiply(problem, stage(full));
                (full, free) = (if full == ahead { 0 } else { full + 1 }, full);
            }
            return tile;
        }
        let (mut filling, mut is_full) = (0, false);
        // The first rounds only load.
        for rounds_left in (0..work.steps + ahead).rev() {
            match M::STAGES {
                2 => copy::wait::<0>(),
                3 => copy::wait::<1>(),
                _ => copy::wait::<2>(),
            }
            thread::sync_block();
            if rounds_left >= ahead {
                tile.load(problem, stage(filling));
            }
            copy::commit();
            filling = if filling + 1 == M::STAGES { 0 } else { filling + 1 };
            is_full |= filling == 0;
            if is_full {
                tile.multiply(problem, stage(filling));
            }
        }
        tile
    }
}
