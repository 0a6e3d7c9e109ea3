//! The hardware under ferrokern's kernels: each primitive once as PTX and once simulated.
//!
//! This is an implementation detail of `ferrokern`. Only what `ferrokern-gpu` shows of it is stable.
//!
//! Device code is trusted as a whole. The primitives are safe to write because they run only inside
//! a launch, and launching is the `unsafe` step: it vouches that the kernel keeps to the memory it
//! is given. The simulator (feature `sim`) checks that promise. Outside a launch a primitive panics.

#![cfg_attr(not(feature = "sim"), no_std)]
#![cfg_attr(target_arch = "nvptx64", feature(asm_experimental_arch, stdarch_nvptx))]
#![cfg_attr(target_arch = "nvptx64", allow(named_asm_labels))]
// Each build drops one side of every `backend!`, or both, and with it the uses of some names.
#![cfg_attr(not(feature = "sim"), allow(unused, clippy::extra_unused_type_parameters))]

/// Picks a primitive's implementation: the first on a GPU, the second on the simulator.
macro_rules! backend {
    ($gpu:expr, $sim:expr $(,)?) => {
        core::cfg_select! {
            target_arch = "nvptx64" => {{
                #[allow(unused_imports)]
                use core::arch::asm;
                // SAFETY: device code is trusted as a whole; see the crate's documentation.
                unsafe { $gpu }
            }}
            feature = "sim" => {{
                #[allow(unused_imports)]
                use $crate::sim;
                $sim
            }}
            _ => { $crate::no_backend() }
        }
    };
}

/// One instruction whose only effect is its result, operand 0, in a register of `$class`.
#[allow(unused_macros)]
macro_rules! pure {
    ($class:ident, $template:literal $(, $($operands:tt)+)?) => {{
        let result;
        asm!($template, out($class) result, $($($operands)+,)? options(pure, nomem, nostack));
        result
    }};
}

pub mod cluster;
pub mod copy;
mod element;
mod kernel;
pub mod math;
mod mbarrier;
mod memory;
pub mod mma;
pub mod ptx;
pub mod quantized;
#[cfg(feature = "sim")]
pub mod sim;
pub mod thread;
pub mod tma;
pub mod warp;
pub mod wgmma;

pub use element::{Float, Half, Scalar, ScalarKind, Vector};
pub use half::{bf16, f16};
pub use kernel::{Kernel, Targets, Variant};
pub use mbarrier::Mbarrier;
pub use memory::{Address, Global, Shared};
pub use ptx::Ptx;
pub use quantized::{Quantized, e4m3};

#[cfg(not(any(target_arch = "nvptx64", feature = "sim")))]
fn no_backend<T>() -> T {
    panic!("GPU primitives run only inside a launch")
}

#[cfg(target_arch = "nvptx64")]
core::arch::global_asm!(".extern .shared .align 1024 .b8 block_shared[];");

/// Never called: with `-Cpanic=immediate-abort` a panic is a trap where it happens.
#[cfg(target_arch = "nvptx64")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
