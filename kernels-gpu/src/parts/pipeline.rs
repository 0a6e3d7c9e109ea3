//! Hopper: a ring of stages in shared memory, which a producer fills by TMA while consumers compute.

use ferrokern_simt::{Mbarrier, Shared, field, thread, warp, wgmma};

/// The barriers of a stage.
#[repr(C)]
pub(crate) struct Gate {
    full: Mbarrier,
    empty: Mbarrier,
}

/// The dimensions of a ring.
// A copy that straddles 16 bytes of a kernel's parameters would go by the stack.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub struct RingSize {
    /// How many there are.
    pub stages: u32,
    /// From one stage to the next.
    pub stage_bytes: u32,
    /// What the producer loads into each.
    pub loaded_bytes: u32,
}

/// One thread's position in a ring. The producer and every consumer go through the stages in the same order.
pub(crate) struct Ring<Stage> {
    first: Shared<Stage>,
    gates: Shared<Gate>,
    size: RingSize,
    stage: u32,
    parity: u32,
}

/// A stage that a consumer holds.
pub(crate) struct Slot<Stage> {
    pub data: Shared<Stage>,
    empty: Shared<Mbarrier>,
}

impl<Stage> Ring<Stage> {
    pub fn new<const STAGES: usize>(stages: Shared<[Stage; STAGES]>, gates: Shared<[Gate; STAGES]>) -> Self {
        let bytes = size_of::<Stage>() as u32;
        Self::sized(
            stages.get(0),
            gates.get(0),
            RingSize { stages: STAGES as u32, stage_bytes: bytes, loaded_bytes: bytes },
        )
    }

    /// A ring whose size the host chose.
    pub fn sized(first: Shared<Stage>, gates: Shared<Gate>, size: RingSize) -> Self {
        Self { first, gates, size, stage: 0, parity: 0 }
    }

    /// The block sets the ring up for `consumers` warpgroups, counted over all the blocks that it feeds.
    /// A barrier must follow.
    pub fn init(&self, consumers: u32) {
        if thread::index() < self.size.stages {
            let gate = self.gates.at(thread::index());
            field!(gate => Gate, full).init(1);
            field!(gate => Gate, empty).init(consumers);
            Mbarrier::publish();
        }
    }

    /// The next stage with its two barriers, and the parity of this lap.
    fn advance(&mut self) -> (Slot<Stage>, Shared<Mbarrier>, u32) {
        let (stage, parity) = (self.stage, self.parity);
        let wraps = stage + 1 == self.size.stages;
        (self.stage, self.parity) = (if wraps { 0 } else { stage + 1 }, parity ^ u32::from(wraps));
        let (data, gate) = (self.first.bytes_on(stage * self.size.stage_bytes), self.gates.at(stage));
        (Slot { data, empty: field!(gate => Gate, empty) }, field!(gate => Gate, full), parity)
    }

    /// The producer waits for the next stage to be free. It must then load all of it, onto the barrier.
    pub fn acquire(&mut self) -> (Shared<Stage>, Shared<Mbarrier>) {
        let (stage, full) = self.join();
        full.arrive_expecting(self.size.loaded_bytes);
        (stage, full)
    }

    /// A second producer waits for the next stage to be free, to load a part of it for the first.
    pub fn join(&mut self) -> (Shared<Stage>, Shared<Mbarrier>) {
        let (slot, full, parity) = self.advance();
        slot.empty.wait(parity ^ 1);
        (slot.data, full)
    }

    /// The next stage, which a consumer has yet to wait for.
    pub fn peek(&self) -> Slot<Stage> {
        Self { ..*self }.advance().0
    }

    /// A consumer waits for the next stage to be loaded.
    pub fn wait(&mut self) -> Slot<Stage> {
        let (slot, full, parity) = self.advance();
        full.wait(parity);
        slot
    }
}

impl<Stage> Slot<Stage> {
    /// The warpgroup hands the stage back, once its products have finished.
    pub fn release(self) {
        self.empty.arrive_if(in_warpgroup() == 0);
    }

    /// Hands the stage back to the producers of the cluster's first `blocks`, which multicast into it.
    pub fn release_to_cluster(&self, blocks: u32) {
        self.empty.arrive_at_if(in_warpgroup(), in_warpgroup() < blocks);
    }
}

/// This warpgroup's index in the block.
pub(crate) fn warpgroup() -> u32 {
    warp::index() / 4
}

/// This thread's index in its warpgroup.
pub(crate) fn in_warpgroup() -> u32 {
    thread::index() % wgmma::THREADS
}

/// The first of the 16 rows that this warp holds of its warpgroup's sums.
pub(crate) fn strip_row() -> u32 {
    in_warpgroup() / warp::LANES * 16
}

/// Registers a thread for a producer warpgroup and for each of `CONSUMERS` others, in one block an SM.
pub(crate) struct Registers<const PRODUCER: u32, const CONSUMER: u32, const CONSUMERS: u32>;

impl<const PRODUCER: u32, const CONSUMER: u32, const CONSUMERS: u32>
    Registers<PRODUCER, CONSUMER, CONSUMERS>
{
    pub const THREADS: u32 = (1 + CONSUMERS) * wgmma::THREADS;

    pub fn become_producer() {
        thread::release_registers::<PRODUCER>();
    }

    pub fn become_consumer() {
        // ptxas accepts an excess, and the kernel then hangs.
        const {
            let at_launch = 65536 / Self::THREADS / 8 * 8;
            assert!(PRODUCER + CONSUMERS * CONSUMER <= (1 + CONSUMERS) * at_launch, "too many registers");
        }
        thread::claim_registers::<CONSUMER>();
    }
}
