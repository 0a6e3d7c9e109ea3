//! Hopper: blocks that run together and can reach each other's shared memory.

/// This block's index in its cluster.
pub fn rank() -> u32 {
    backend!(pure!(reg32, "mov.u32 {}, %cluster_ctarank;"), sim::place().rank)
}

/// Waits for every thread of the cluster. Of their writes, only [published](crate::Mbarrier::publish) barriers
/// become visible, which spares the wait for all stores to land that [`sync`] has.
pub fn meet() {
    backend!(asm!("barrier.cluster.arrive.relaxed;", "barrier.cluster.wait;"), sim::barrier::cluster())
}

/// Waits for every thread of the cluster, and makes their writes visible to each other.
pub fn sync() {
    backend!(asm!("barrier.cluster.arrive;", "barrier.cluster.wait;"), sim::barrier::cluster())
}
