//! What the tests share.

mod checks;
mod guarded;
mod suite;
pub mod watchdog;

pub use checks::{assert_all, assert_refused, bits, floats};
pub use guarded::{Guarded, Placement};
pub use suite::{Outcome, Place, Rig, Suite};
