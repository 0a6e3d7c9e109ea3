//! Hopper: a pipeline of stages in shared memory, which a producer fills by TMA while consumers compute.

use ferrokern_simt::{Mbarrier, Shared, field, thread, warp, wgmma};

/// A stage's two barriers. `full` completes when the stage is loaded, and `empty` when its consumers have released
/// it.
#[repr(C)]
pub struct StageBarriers {
    full: Mbarrier,
    empty: Mbarrier,
}

/// One thread's position in a pipeline. The producer and every consumer go through the stages in the same order.
#[derive(Clone)]
pub struct Pipeline<Stage> {
    first: Shared<Stage>,
    barriers: Shared<StageBarriers>,
    stages: u32,
    stage_bytes: u32,
    stage: u32,
    parity: u32,
}

/// A stage that a consumer holds.
#[derive(Clone)]
pub struct Slot<Stage> {
    pub data: Shared<Stage>,
    empty: Shared<Mbarrier>,
}

impl<Stage> Pipeline<Stage> {
    pub fn new<const STAGES: usize>(
        stages: Shared<[Stage; STAGES]>,
        barriers: Shared<[StageBarriers; STAGES]>,
    ) -> Self {
        Self::sized(stages.get(0), barriers.get(0), STAGES as u32, size_of::<Stage>() as u32)
    }

    /// A pipeline whose size the host chose.
    pub fn sized(
        first: Shared<Stage>,
        barriers: Shared<StageBarriers>,
        stages: u32,
        stage_bytes: u32,
    ) -> Self {
        Self { first, barriers, stages, stage_bytes, stage: 0, parity: 0 }
    }

    /// Has one thread initialise the barriers of every `stride`th stage from `first`. A full barrier counts
    /// `producers` threads, and an empty one `consumers` warpgroups of all the blocks that the stage is multicast to.
    /// A block or cluster barrier must follow.
    pub fn init(&self, [first, stride]: [u32; 2], producers: u32, consumers: u32) {
        let mut stage = first;
        while stage < self.stages {
            field!(self.barriers.at(stage) => StageBarriers, full).init(producers);
            field!(self.barriers.at(stage) => StageBarriers, empty).init(consumers);
            stage += stride;
        }
        Mbarrier::fence_init();
    }

    /// Advances to the next stage. Returns it, its full barrier, and the parity of its current phase.
    fn advance(&mut self) -> (Slot<Stage>, Shared<Mbarrier>, u32) {
        let (stage, parity) = (self.stage, self.parity);
        let wraps = stage + 1 == self.stages;
        (self.stage, self.parity) = (if wraps { 0 } else { stage + 1 }, parity ^ u32::from(wraps));
        let (data, pair) = (self.first.bytes_on(stage * self.stage_bytes), self.barriers.at(stage));
        (
            Slot { data, empty: field!(pair => StageBarriers, empty) },
            field!(pair => StageBarriers, full),
            parity,
        )
    }

    /// Waits until the next stage is empty, and returns it with its full barrier, which then expects all its bytes.
    pub fn acquire(&mut self) -> (Shared<Stage>, Shared<Mbarrier>) {
        self.acquire_part(self.stage_bytes, || true)
    }

    /// [`acquire`](Self::acquire), for a producer that loads only `bytes` of the stage. `chosen` must be true in just
    /// one of the threads that call this together.
    pub fn acquire_part(
        &mut self,
        bytes: u32,
        chosen: impl Fn() -> bool,
    ) -> (Shared<Stage>, Shared<Mbarrier>) {
        let (slot, full, parity) = self.advance();
        slot.empty.wait(parity ^ 1);
        if chosen() {
            full.arrive_expecting(bytes);
        }
        (slot.data, full)
    }

    /// Waits until the consumers have released every stage that the producer loaded.
    pub fn drain(mut self) {
        for _ in 0..self.stages {
            thread::keep_rolled();
            let (slot, _, parity) = self.advance();
            slot.empty.wait(parity ^ 1);
        }
    }

    /// Whether the first stage has been filled. The producers have not yet come back to it.
    pub fn has_started(&self) -> bool {
        field!(self.barriers => StageBarriers, full).has_ended(0)
    }

    /// The full barrier of the stage that a producer acquired last, and the parity of that phase.
    pub fn last_acquired(&self) -> (Shared<Mbarrier>, u32) {
        let wraps = self.stage == 0;
        let pair = self.barriers.at(if wraps { self.stages } else { self.stage } - 1);
        (field!(pair => StageBarriers, full), self.parity ^ u32::from(wraps))
    }

    /// Returns the next stage, without waiting for it or advancing.
    pub fn peek(&self) -> Slot<Stage> {
        Self { ..*self }.advance().0
    }

    /// Waits until the next stage is full, without advancing.
    pub fn wait_ahead(&self) -> Shared<Stage> {
        Self { ..*self }.wait().data
    }

    /// Waits until the next stage is full, and advances.
    pub fn wait(&mut self) -> Slot<Stage> {
        let (slot, full, parity) = self.advance();
        full.wait(parity);
        slot
    }
}

impl<Stage> Slot<Stage> {
    /// Arrives at the stage's empty barrier for the whole warpgroup, whose `wgmma`s must have finished reading it.
    pub fn release(self) {
        self.release_if(true);
    }

    /// Arrives for this thread alone, at an empty barrier that counts threads.
    pub fn release_own(self) {
        self.empty.arrive_if(true);
    }

    pub fn release_if(&self, is_held: bool) {
        self.empty.arrive_if(is_held && in_warpgroup() == 0);
    }

    /// Arrives at the stage's empty barrier in each of the cluster's first `blocks` blocks. With 0 it does nothing.
    pub fn release_to_cluster(&self, blocks: u32) {
        self.empty.arrive_at_if(in_warpgroup(), in_warpgroup() < blocks);
    }
}

/// This warpgroup's index in the block.
pub fn warpgroup() -> u32 {
    warp::index() / 4
}

/// This thread's index in its warpgroup.
pub fn in_warpgroup() -> u32 {
    thread::index() % wgmma::THREADS
}

/// The first of the 16 rows that this warp holds of its warpgroup's accumulator.
pub fn warp_tile_row() -> u32 {
    in_warpgroup() / warp::LANES * 16
}

/// The `setmaxnreg` budget of a block that has an SM to itself: the registers of a thread in each of the `PRODUCERS`
/// warpgroups, and in each of the `CONSUMERS` others.
pub struct Registers<const PRODUCER: u32, const CONSUMER: u32, const CONSUMERS: u32, const PRODUCERS: u32 = 1>;

impl<const PRODUCER: u32, const CONSUMER: u32, const CONSUMERS: u32, const PRODUCERS: u32>
    Registers<PRODUCER, CONSUMER, CONSUMERS, PRODUCERS>
{
    pub const THREADS: u32 = (PRODUCERS + CONSUMERS) * wgmma::THREADS;

    pub fn become_producer() {
        thread::release_registers::<PRODUCER>();
    }

    pub fn become_consumer() {
        // ptxas accepts a budget that is too large, and the kernel then hangs.
        const {
            let at_launch = 65536 / Self::THREADS / 8 * 8;
            assert!(
                PRODUCERS * PRODUCER + CONSUMERS * CONSUMER <= (PRODUCERS + CONSUMERS) * at_launch,
                "too many registers"
            );
        }
        thread::claim_registers::<CONSUMER>();
    }
}
