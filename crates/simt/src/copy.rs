//! `cp.async`: a thread's asynchronous copies from global to shared memory.

use crate::{Global, Packet, Shared};

/// Starts copying the first `bytes` (0 to 16) of a packet; the rest of `target` becomes zero.
///
/// With no bytes, `source` is not read, but must still be aligned.
pub fn start<T>(target: Shared<Packet<T>>, source: Global<Packet<T>>, bytes: u32) {
    backend!(
        asm!(
            "cp.async.cg.shared.global [{}], [{}], 16, {};",
            in(reg32) target.address(), in(reg64) source.address(), in(reg32) bytes,
        ),
        sim::copy::start(target.address(), source.address(), bytes),
    )
}

/// Closes a group of the copies that this thread has started since the last one.
pub fn commit() {
    backend!(asm!("cp.async.commit_group;"), sim::copy::commit())
}

/// Waits until at most `PENDING` of this thread's groups are unfinished. Other threads need a barrier too.
pub fn wait<const PENDING: usize>() {
    backend!(asm!("cp.async.wait_group {};", const PENDING), sim::copy::wait(PENDING))
}
