//! Queues that belong to another library, which may capture them or free memory on them.

use std::sync::Arc;

use super::Timeline;
use crate::device::Device;
use crate::device::backend::{Handle, Keeper};
use crate::{Error, Result};

/// Whose a queue is.
pub(crate) enum Owner {
    Us,
    /// A caller of `unsafe` code, who answers for its life and for any capture of it.
    Caller,
    /// A library with a safe interface, through which a program can start a capture at any time.
    #[cfg_attr(not(any(feature = "cudarc", feature = "cust")), allow(dead_code))]
    Library {
        keeper: Keeper,
        /// Whether it can free a buffer on another of its streams, all of which follow the legacy default one.
        frees_on_any_stream: bool,
    },
}

/// Requires that `owner`, who holds `queue`, is not capturing it.
pub(super) fn require_uncaptured(device: &Device, queue: Handle, owner: &Owner) -> Result<()> {
    // SAFETY: the queue is alive.
    if !matches!(owner, Owner::Us) && unsafe { device.backend().is_capturing(queue) }? {
        return Err(Error::Capturing { call: "ferrokern's work on a wrapped stream" });
    }
    Ok(())
}

impl Timeline {
    /// Requires that work would run now, or that a caller of `unsafe` code answers for the graph that takes it. Such a
    /// graph keeps nothing of ours alive.
    pub fn require_open(&self) -> Result<()> {
        if let Owner::Library { .. } = self.owner { self.require_uncaptured() } else { Ok(()) }
    }

    /// Requires that work would run now, for calls that no graph can take: waits, events and frees.
    pub fn require_uncaptured(&self) -> Result<()> {
        require_uncaptured(&self.device, self.queue, &self.owner)
    }

    /// Requires that no capture has begun since [`require_open`](Self::require_open), as another thread can make one
    /// do. The work queued meanwhile may be in its graph, and then has not run.
    ///
    /// A wait for the queue would invalidate that capture, but driver 580 can crash in that race.
    pub fn require_still_open(&self) -> Result<()> {
        // The legacy default stream cannot be captured. cudarc names it by null.
        if [Handle::NULL, Handle::LEGACY_STREAM].contains(&self.queue) { Ok(()) } else { self.require_open() }
    }

    /// Makes any free that the queue's owner asks for from now on wait for the steps so far.
    pub fn hold_back_frees(self: &Arc<Self>) {
        if let Owner::Library { frees_on_any_stream: true, .. } = self.owner {
            // SAFETY: the event is alive, and every context has the legacy stream.
            let wait = |event| unsafe { self.backend().wait_event(Handle::LEGACY_STREAM, event) };
            // If the host cannot wait either, nothing runs any more.
            let _ = self.mark().and_then(|mark| wait(mark.event)).or_else(|_| self.synchronize());
        }
    }
}
