//! Contexts, queues and memory that belong to another library, whichever it is.

use std::any::Any;
use std::sync::Arc;

use super::backend::{CudaContext, Handle, Keeper};
use super::driver::Context;
use super::memory::{Allocation, Terms};
use super::timeline::{Owner, Timeline};
use super::{Device, Stream, forced_arch};
use crate::error::Argument;
use crate::{Error, Result};

impl Device {
    /// # Safety
    /// `context` must stay alive as long as the device, which `keeper` may see to.
    pub(crate) unsafe fn adopt(call: &'static str, context: Handle, keeper: Option<Keeper>) -> Result<Self> {
        // SAFETY: the caller vouches for the context.
        unsafe { Context::adopt(context, keeper, forced_arch(call)?) }.and_then(Self::on)
    }

    /// The CUDA context that `argument`, which is another library's, has to be of.
    pub(crate) fn context_for(&self, argument: Argument) -> Result<&dyn CudaContext> {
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
            if self.backend().is_capturing(queue)? {
                return Err(Error::Capturing { call });
            }
            if !context.has_stream(queue)? {
                return Err(self.in_another_context(argument));
            }
        }
        Stream::new(Timeline::on(self, queue, owner))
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
