//! Runs kernels on the CPU, one coroutine for each GPU thread, to check them.
//!
//! It is as hostile as the programming model allows. Shared memory starts as NaN. Clusters run one at a time and
//! warps one at a time, both in a seeded order, each warp until it can go no further. An asynchronous copy fills its
//! target with NaN when it starts, and lands only when something waits for it.

pub(crate) mod barrier;
pub(crate) mod bytes;
pub(crate) mod copy;
mod fault;
pub(crate) mod global;
mod machine;
pub(crate) mod mbarrier;
mod rendezvous;
mod scheduler;
pub(crate) mod shared;
pub(crate) mod tma;
pub(crate) mod warp;
pub(crate) mod wgmma;

pub use fault::{Cause, Fault};
pub use global::Region;
pub(crate) use machine::{allow_early_loads, await_inputs, place};
pub use scheduler::{Launch, run};
pub use tma::encode_tensor_map;
