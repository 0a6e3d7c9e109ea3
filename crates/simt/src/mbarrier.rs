//! Hopper: barriers in shared memory that count arrivals and the bytes of bulk copies.

use crate::Shared;

/// A barrier whose phase ends once all its arrivals, and all the bytes they announced, have come.
#[repr(C)]
pub struct Mbarrier(u64);

impl Mbarrier {
    /// Orders this thread's [`init`](Shared::init)s before the block or cluster barrier that must follow.
    pub fn fence_init() {
        backend!(asm!("fence.mbarrier_init.release.cluster;"), ())
    }
}

impl Shared<Mbarrier> {
    /// Sets the barrier up for `arrivals` arrivals a phase.
    pub fn init(self, arrivals: u32) {
        backend!(
            asm!("mbarrier.init.shared::cta.b64 [{}], {};", in(reg32) self.address(), in(reg32) arrivals),
            sim::mbarrier::init(self.address(), arrivals),
        )
    }

    /// Arrives, and announces `bytes` of copies for this phase.
    pub fn arrive_expecting(self, bytes: u32) {
        backend!(
            asm!(
                "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};",
                in(reg32) self.address(), in(reg32) bytes,
            ),
            sim::mbarrier::arrive(None, self.address(), bytes),
        )
    }

    /// Arrives if `chosen`, by a predicate. A Rust `if` could make the warp diverge at the neighbouring instructions.
    pub fn arrive_if(self, chosen: bool) {
        backend!(
            asm!(
                "{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p mbarrier.arrive.shared::cta.b64 _, [{}]; }}",
                in(reg32) u32::from(chosen), in(reg32) self.address(),
            ),
            if chosen {
                sim::mbarrier::arrive(None, self.address(), 0)
            },
        )
    }

    /// Arrives, if `chosen`, at the barrier with this offset in the cluster's block `rank`. That block must not exit
    /// until it has waited for the phase, or passed a [`sync`](crate::cluster::sync).
    pub fn arrive_at_if(self, rank: u32, chosen: bool) {
        backend!(
            asm!(
                "{{ .reg .pred p; .reg .b32 twin; setp.ne.u32 p, {}, 0;",
                "mapa.shared::cluster.u32 twin, {}, {}; @p mbarrier.arrive.shared::cluster.b64 _, [twin]; }}",
                in(reg32) u32::from(chosen), in(reg32) self.address(), in(reg32) rank,
            ),
            if chosen {
                sim::mbarrier::arrive(Some(rank), self.address(), 0)
            },
        )
    }

    /// Waits until the phase of this `parity` has ended. On a new barrier, parity 1 already has.
    pub fn wait(self, parity: u32) {
        backend!(
            asm!(
                "{{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [{}], {};",
                "@!p bra again; }}",
                in(reg32) self.address(), in(reg32) parity,
            ),
            sim::mbarrier::wait(self.address(), parity, false),
        )
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn has_ended(self, parity: u32) -> bool {
        backend!(
            {
                let has_ended: u32;
                asm!(
                    "{{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [{1}], {2};",
                    "selp.u32 {0}, 1, 0, p; }}",
                    out(reg32) has_ended, in(reg32) self.address(), in(reg32) parity,
                );
                has_ended == 1
            },
            sim::mbarrier::has_ended(self.address(), parity),
        )
    }

    /// [`wait`](Self::wait), which also makes visible what other blocks [sent](crate::cluster::send) in that phase.
    pub fn wait_for_cluster(self, parity: u32) {
        backend!(
            asm!(
                "{{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [{}], {};",
                "@!p bra again; }}",
                in(reg32) self.address(), in(reg32) parity,
            ),
            sim::mbarrier::wait(self.address(), parity, true),
        )
    }
}
