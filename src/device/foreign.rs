//! Contexts, queues and memory that belong to another library, whichever it is.

use std::any::Any;
use std::sync::Arc;

use super::driver::Context;
use super::timeline::Timeline;
use super::{Allocation, Device, Handle, Stream, forced_arch};
use crate::error::Argument;
use crate::{Error, Result};

/// Another library's object, held so that the driver's handle inside it stays valid.
pub(crate) type Keeper = Box<dyn Any + Send + Sync>;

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

/// Where borrowed memory may be used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Terms {
    /// On the stream that its owner's free will follow, and in no graph.
    Confined,
    /// Anywhere: a caller of `unsafe` code keeps it alive.
    Vouched,
}

impl Device {
    /// # Safety
    /// `context` must stay alive as long as the device, which `keeper` may see to.
    pub(crate) unsafe fn adopt(call: &'static str, context: Handle, keeper: Option<Keeper>) -> Result<Self> {
        // SAFETY: the caller vouches for the context.
        unsafe { Context::adopt(context, keeper, forced_arch(call)?) }.and_then(Self::on)
    }

    /// The context that `argument`, which is another library's, has to be of.
    pub(crate) fn context_for(&self, argument: Argument) -> Result<&Context> {
        self.backend().context().ok_or_else(|| self.in_another_context(argument))
    }

    pub(crate) fn in_another_context(&self, argument: Argument) -> Error {
        let expected = format!("that of this `Device` ({})", self.properties());
        Error::WrongDevice(argument.has("its home in another CUDA context".to_owned(), expected))
    }

    /// # Safety
    /// `queue` must be a stream of the driver, and stay alive as long as `owner` is held.
    pub(crate) unsafe fn wrap(&self, call: &'static str, queue: Handle, owner: Owner) -> Result<Stream> {
        let argument = Argument(call, "stream");
        let context = self.context_for(argument)?;
        // SAFETY: the caller vouches for the stream, and neither call needs it to be of this context.
        unsafe {
            // The scratch memory would become part of the graph.
            if context.is_capturing(queue)? {
                return Err(Error::Capturing { call });
            }
            if !context.has_stream(queue)? {
                return Err(self.in_another_context(argument));
            }
        }
        Stream::new(Timeline::on(self, queue, owner))
    }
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
    /// do. The work queued meanwhile may be in its graph, so that capture is made to fail.
    pub fn require_still_open(&self) -> Result<()> {
        // The legacy default stream cannot be captured. cudarc names it by null.
        if [Handle::NULL, Handle::LEGACY_STREAM].contains(&self.queue) {
            return Ok(());
        }
        self.require_open().inspect_err(|_| {
            // SAFETY: the keeper holds the queue. Waiting for it is what invalidates its capture.
            let _ = unsafe { self.backend().synchronize(self.queue) };
        })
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

impl Stream {
    /// The `K` that this stream wraps, if work may be queued on it now.
    #[cfg_attr(not(any(feature = "cudarc", feature = "cust")), allow(dead_code))]
    pub(crate) fn wrapped<K: Any>(&self, call: &'static str, wrapper: &str) -> Result<&K> {
        let keeper = match &self.timeline().owner {
            Owner::Library { keeper, .. } => keeper.downcast_ref(),
            Owner::Us | Owner::Caller => None,
        };
        let keeper = keeper.ok_or_else(|| {
            let (got, expected) = ("another origin".to_owned(), format!("a stream from `{wrapper}`"));
            Error::WrongStream(Argument(call, "self").has(got, expected))
        })?;
        self.timeline().require_open().map(|()| keeper)
    }

    /// # Safety
    /// Whatever views of the memory at `address` cover must be ready for the work queued next on this stream, and
    /// stay allocated for all the work that `terms` allow.
    pub(crate) unsafe fn borrow_memory(&self, address: u64, terms: Terms) -> Result<Arc<Allocation>> {
        Allocation::borrowed(self.timeline(), address, terms)
    }
}
