//! A thread's place in the grid, and what a block does together. Grids and blocks have one axis.

#[cfg(target_arch = "nvptx64")]
use core::arch::nvptx;

/// This thread's index in its block.
pub fn index() -> u32 {
    backend!(nvptx::_thread_idx_x(), sim::place().thread)
}

/// Threads in this block.
pub fn threads() -> u32 {
    backend!(nvptx::_block_dim_x(), sim::place().threads)
}

/// This block's index in the grid.
pub fn block() -> u32 {
    backend!(nvptx::_block_idx_x(), sim::place().block)
}

/// Blocks in the grid.
pub fn blocks() -> u32 {
    backend!(nvptx::_grid_dim_x(), sim::place().blocks)
}

/// Waits for every thread of the block, and makes their writes visible to each other.
pub fn sync_block() {
    backend!(asm!("bar.sync 0;"), sim::barrier::block(0, None, true))
}

/// [`sync_block`] for warps that call it from different places in the code, which `bar.sync` does not allow.
pub fn sync_roles() {
    backend!(asm!("barrier.sync 0;"), sim::barrier::block(0, None, true))
}

/// [`sync_block`], which also counts the threads whose `flag` is set.
pub fn sync_and_count(flag: bool) -> u32 {
    backend!(
        {
            let count;
            asm!(
                "{{ .reg .pred p; setp.ne.u32 p, {1}, 0; bar.red.popc.u32 {0}, 0, p; }}",
                out(reg32) count, in(reg32) u32::from(flag),
            );
            count
        },
        sim::barrier::count(flag),
    )
}

/// One of a block's 16 hardware barriers, for whole warps. Number 0 belongs to [`sync_block`].
#[derive(Clone, Copy)]
pub struct NamedBarrier {
    /// Which barrier.
    pub id: u32,
    /// The arrivals that open it, waiting or not.
    pub threads: u32,
}

impl NamedBarrier {
    /// Arrives and waits. All the warps that wait together must call it from the same place in the code.
    pub fn sync(self) {
        backend!(
            asm!("bar.sync {}, {};", in(reg32) self.id, in(reg32) self.threads),
            sim::barrier::block(self.id, Some(self.threads), true),
        )
    }

    /// Arrives and goes on.
    pub fn arrive(self) {
        backend!(
            asm!("bar.arrive {}, {};", in(reg32) self.id, in(reg32) self.threads),
            sim::barrier::block(self.id, Some(self.threads), false),
        )
    }
}

/// Waits for the previous kernel on the stream, then lets the next one start its set-up.
///
/// On Hopper a kernel starts while the previous one, which may write any of its inputs, still runs.
/// So each thread calls this before it touches global memory, except in [`ahead_of_inputs`]. It is free on the
/// portable target.
pub fn await_inputs() {
    await_previous_kernel();
    admit_next_kernel();
}

/// The first half of [`await_inputs`].
pub fn await_previous_kernel() {
    backend!(
        {
            #[cfg(simt_hopper)]
            asm!("griddepcontrol.wait;");
        },
        sim::await_inputs(),
    )
}

/// Lets `loads` read global memory ahead of [`await_inputs`]. Either no launch that may still run writes that memory,
/// or what they get may be anything, and only chooses what to prefetch.
#[inline(always)]
pub fn ahead_of_inputs<U>(loads: impl FnOnce() -> U) -> U {
    ahead_of_inputs_if(true, loads)
}

/// [`ahead_of_inputs`], for `loads` that have waited unless they are `early`.
#[inline(always)]
pub fn ahead_of_inputs_if<U>(early: bool, loads: impl FnOnce() -> U) -> U {
    allow_early_loads(early);
    let loaded = loads();
    allow_early_loads(false);
    loaded
}

#[cfg_attr(not(feature = "sim"), expect(unused_variables))]
fn allow_early_loads(is_allowed: bool) {
    backend!((), sim::allow_early_loads(is_allowed))
}

/// The second half of [`await_inputs`]. The next kernel starts once every block has called this or exited.
pub fn admit_next_kernel() {
    backend!(
        {
            #[cfg(simt_hopper)]
            asm!("griddepcontrol.launch_dependents;");
        },
        (),
    )
}

/// Brings the word at `offset` in the kernel's parameters into the constant cache.
#[cfg_attr(not(target_arch = "nvptx64"), expect(unused_variables))]
pub fn prefetch_params(offset: u32) {
    backend!(
        // ptxas drops a load that has no effect, so this has a harmless one.
        asm!(
            "{{ .reg .b64 place; .reg .b32 word; .reg .pred p; mov.u64 place, params; add.u64 place, place, {};",
            "ld.param.u32 word, [place]; setp.eq.u32 p, word, 0x5a5a5a5a; @p nanosleep.u32 0; }}",
            in(reg64) u64::from(offset),
        ),
        (),
    )
}

/// Stalls until the load that gives `value` has ended.
#[cfg_attr(not(target_arch = "nvptx64"), expect(unused_variables))]
pub fn await_value(value: u32) {
    backend!(
        // ptxas drops a load that has no effect, so this has a harmless one.
        asm!("{{ .reg .pred p; setp.eq.u32 p, {}, 0x5a; @p nanosleep.u32 0; }}", in(reg32) value),
        (),
    )
}

/// Hopper: gives this warpgroup's registers above `COUNT` a thread back to the block.
pub fn release_registers<const COUNT: u32>() {
    backend!(asm!("setmaxnreg.dec.sync.aligned.u32 {};", const COUNT), sim::warp::converge("setmaxnreg"))
}

/// Hopper: waits until this warpgroup can have `COUNT` registers a thread.
pub fn claim_registers<const COUNT: u32>() {
    backend!(asm!("setmaxnreg.inc.sync.aligned.u32 {};", const COUNT), sim::warp::converge("setmaxnreg"))
}

/// Stops the compiler from if-converting the enclosing branch, that is, running both sides and selecting.
pub fn keep_branch() {
    backend!(asm!("// branch", options(nostack)), ())
}

/// As a loop's first statement, stops ptxas from unrolling it.
pub fn keep_rolled() {
    backend!(asm!(".pragma \"nounroll\";", options(nostack)), ())
}

/// Returns the 32-bit `value`, hidden from LLVM's optimiser. As a trip count, it keeps a loop rolled. Elsewhere it
/// makes LLVM recompute what derives from it, instead of keeping that in registers.
pub fn opaque<T: Copy>(value: T) -> T {
    const { assert!(size_of::<T>() == 4) };
    backend!(
        {
            let mut bits: u32 = core::mem::transmute_copy(&value);
            asm!("/* {} */", inout(reg32) bits, options(nomem, nostack));
            core::mem::transmute_copy(&bits)
        },
        value,
    )
}

/// Leaves a marker that tells `cargo ferrokern-ptx` which source of ferrokern's products the kernel is built on.
#[doc(hidden)]
pub fn built_on<const SOURCE_HASH: u64>() {
    backend!(asm!("// built on: {}", const SOURCE_HASH), ())
}

/// Leaves a marker that `cargo xtask ptx` moves into the entry's header, which Rust cannot spell.
#[doc(hidden)]
pub fn launch_bounds<const THREADS: u32, const BLOCKS: u32>() {
    backend!(asm!("// entry: .maxntid {}, 1, 1 .minnctapersm {}", const THREADS, const BLOCKS), ())
}
