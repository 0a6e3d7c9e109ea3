//! Hopper: blocks that run together and can reach each other's shared memory.

/// This block's index in its cluster.
pub fn rank() -> u32 {
    backend!(pure!(reg32, "mov.u32 {}, %cluster_ctarank;"), sim::place().rank)
}

/// Waits for every thread of the cluster, and makes their writes visible to each other.
pub fn sync() {
    backend!(asm!("barrier.cluster.arrive;", "barrier.cluster.wait;"), sim::barrier::cluster())
}
