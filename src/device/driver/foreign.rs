//! What the driver knows about another library's handles.

use super::context::Context;
use super::library::call;
use super::sys;
use crate::device::backend::{CudaContext, Handle};
use crate::{Error, Result};

/// Whether a capture refused the call. Unlike after a fault, the work that was queued before it still runs.
pub fn is_due_to_a_capture(error: &Error) -> bool {
    match error {
        Error::Driver { code, .. } => sys::CAPTURE_ERRORS.contains(code),
        error => matches!(error, Error::Capturing { .. }),
    }
}

impl Context {
    /// Whether the driver is capturing `stream`, which must be alive.
    pub unsafe fn is_capturing(&self, stream: Handle) -> Result<bool> {
        let mut status = sys::CAPTURE_STATUS_NONE;
        // SAFETY: the caller vouches for the stream, and the pointer is to a local.
        match self.enter(|library| unsafe { call!(library, cuStreamIsCapturing(stream, &mut status)) }) {
            Err(Error::Driver { code: sys::CAPTURE_IMPLICIT, .. }) => Ok(true),
            outcome => outcome.map(|()| status != sys::CAPTURE_STATUS_NONE),
        }
    }
}

impl CudaContext for Context {
    #[cfg(feature = "cudarc")]
    fn handle(&self) -> Handle {
        self.handle
    }

    #[cfg(feature = "nccl")]
    fn is_primary(&self) -> Result<bool> {
        let mut primary = Handle::NULL;
        // SAFETY: the pointer is to a local, and the release balances the retain.
        unsafe {
            call!(self.library, cuDevicePrimaryCtxRetain(&mut primary, self.device))?;
            call!(self.library, cuDevicePrimaryCtxRelease_v2(self.device))?;
        }
        Ok(primary == self.handle)
    }

    unsafe fn has_stream(&self, stream: Handle) -> Result<bool> {
        let mut home = Handle::NULL;
        // SAFETY: the caller vouches for the stream, and the pointer is to a local.
        self.enter(|library| unsafe { call!(library, cuStreamGetCtx(stream, &mut home)) })?;
        Ok(home == self.handle)
    }

    #[cfg(feature = "cust")]
    fn has_memory(&self, address: u64) -> Result<bool> {
        let (mut home, which) = (Handle::NULL, sys::POINTER_CONTEXT);
        // SAFETY: any address may be asked about, and this attribute is a `CUcontext`.
        let ask = |library: &super::Library| unsafe {
            call!(library, cuPointerGetAttribute(&mut home, which, address))
        };
        match self.enter(ask) {
            Err(Error::Driver { code: sys::INVALID_VALUE, .. }) => Ok(false),
            outcome => outcome.map(|()| home == self.handle),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_captures_refusal_is_told_from_a_fault() {
        let driver = |code| Error::Driver { call: "cuStreamSynchronize", code, description: String::new() };
        assert!(is_due_to_a_capture(&Error::Capturing { call: "a wait" }));
        assert_eq!(
            [900, 906, 700, 719].map(|code| is_due_to_a_capture(&driver(code))),
            [true, true, false, false]
        );
    }
}
