//! `cp.async`: a thread's asynchronous copies from global to shared memory.
//!
//! None takes an L2 cache hint. Driver 580, among others, can compile one into an illegal instruction.

use crate::{Global, Shared, Vector};

/// Starts copying the first `bytes` (0 to 16) of a vector; the rest of `target` becomes zero.
///
/// With no bytes, `source` is not read, but must still be aligned.
pub fn start<T>(target: Shared<Vector<T>>, source: Global<Vector<T>>, bytes: u32) {
    backend!(
        asm!(
            "cp.async.cg.shared.global [{}], [{}], 16, {};",
            in(reg32) target.address(), in(reg64) source.address(), in(reg32) bytes,
        ),
        sim::copy::start(target.address(), source.address(), 16, bytes),
    )
}

/// Starts copying a whole vector, word or pair of words, if `chosen`. It takes far fewer instructions than [`start`].
pub fn start_if<T>(target: Shared<T>, source: Global<T>, chosen: bool) {
    const { assert!(matches!(size_of::<T>(), 4 | 8 | 16)) };
    backend!(
        {
            macro_rules! copy {
                ($cache:literal) => {
                    asm!(
                        concat!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p cp.async", $cache,
                                ".shared.global [{}], [{}], {}; }}"),
                        in(reg32) u32::from(chosen), in(reg32) target.address(), in(reg64) source.address(),
                        const size_of::<T>(),
                    )
                };
            }
            if const { size_of::<T>() == 16 } { copy!(".cg") } else { copy!(".ca") }
        },
        if chosen {
            sim::copy::start(target.address(), source.address(), size_of::<T>(), size_of::<T>() as u32)
        },
    )
}

/// Like [`start`], for one word or pair of words, which becomes zero unless it `exists`.
pub fn start_word<T>(target: Shared<T>, source: Global<T>, exists: bool) {
    const { assert!(matches!(size_of::<T>(), 4 | 8)) };
    let bytes = size_of::<T>() as u32 * u32::from(exists);
    backend!(
        asm!(
            "cp.async.ca.shared.global [{}], [{}], {}, {};",
            in(reg32) target.address(), in(reg64) source.address(), const size_of::<T>(), in(reg32) bytes,
        ),
        sim::copy::start(target.address(), source.address(), size_of::<T>(), bytes),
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
