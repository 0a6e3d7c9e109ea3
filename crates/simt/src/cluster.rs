//! Hopper: blocks that run together and can reach each other's shared memory.

use crate::{Mbarrier, Shared, Vector};

/// This block's index in its cluster.
pub fn rank() -> u32 {
    backend!(pure!(reg32, "mov.u32 {}, %cluster_ctarank;"), sim::place().rank)
}

/// Waits for every thread of the cluster, without [`sync`]'s wait for all their stores to land. Only mbarriers that
/// were initialised before a [`fence_init`](crate::Mbarrier::fence_init) become visible.
pub fn sync_relaxed() {
    backend!(asm!("barrier.cluster.arrive.relaxed;", "barrier.cluster.wait;"), sim::barrier::cluster())
}

/// Waits for every thread of the cluster, and makes their writes visible to each other.
pub fn sync() {
    backend!(asm!("barrier.cluster.arrive;", "barrier.cluster.wait;"), {
        sim::barrier::cluster();
        sim::mbarrier::settle_arrivals();
    })
}

/// `st.async`: writes `vector` at `target`'s offset in block `rank`. Its 16 bytes count towards the mbarrier at
/// `barrier`'s offset there.
pub fn send<T>(rank: u32, target: Shared<Vector<T>>, vector: Vector<T>, barrier: Shared<Mbarrier>) {
    let words = vector.words;
    backend!(
        asm!(
            "{{ .reg .b32 place, twin; mapa.shared::cluster.u32 place, {1}, {0};",
            "mapa.shared::cluster.u32 twin, {2}, {0};",
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 \
             [place], {{{3}, {4}, {5}, {6}}}, [twin]; }}",
            in(reg32) rank, in(reg32) target.address(), in(reg32) barrier.address(),
            in(reg32) words[0], in(reg32) words[1], in(reg32) words[2], in(reg32) words[3],
        ),
        sim::mbarrier::send(rank, target.address(), words, barrier.address()),
    )
}
