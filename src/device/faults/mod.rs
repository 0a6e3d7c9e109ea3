//! Turns a bad entry that a kernel found in device memory into an error for whoever reads the result.
//!
//! Each launch that checks entries takes a ticket from its stream, and its kernels write that ticket beside every bad
//! row into the stream's [`FaultLog`], which lies in the host's memory. The host tracks which tickets the contents of
//! each allocation were computed from: its [`Taint`]. A read looks those tickets up once its copy is done, so it waits
//! for nothing else.

mod log;
mod lost;
mod report;
mod taint;
mod unreturned;

pub(super) use log::{FaultLog, LOG_BYTES};
pub use report::BadRow;
pub(super) use report::Report;
pub use taint::Role;
pub(super) use taint::{Access, Sources, Taint};
