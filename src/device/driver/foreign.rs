//! What the driver knows about another library's handles.

use std::ptr;

use cudarc::driver::sys::{self, CUstreamCaptureStatus as Status};

use super::context::{Context, call};
use crate::device::Handle;
use crate::{Error, Result};

/// The legacy default stream's answer while a stream that it waits for is capturing.
const CAPTURE_IMPLICIT: u32 = sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as u32;

/// Whether a capture refused the call. Unlike after a fault, the work that was queued before it still runs.
pub fn is_due_to_a_capture(error: &Error) -> bool {
    const FIRST: u32 = sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED as u32;
    const LAST: u32 = sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD as u32;
    matches!(error, Error::Capturing { .. } | Error::Driver { code: FIRST..=LAST, .. })
}

impl Context {
    /// Whether `stream`, which must be alive, is of this context. The default streams are of every context.
    pub unsafe fn has_stream(&self, stream: Handle) -> Result<bool> {
        let mut home = ptr::null_mut();
        // SAFETY: the caller vouches for the stream, and the pointer is to a local.
        self.enter(|library| unsafe { call!(library, cuStreamGetCtx(stream.raw(), &mut home)) })?;
        Ok(Handle::from_raw(home) == self.handle)
    }

    /// Whether the driver is capturing `stream`, which must be alive.
    pub unsafe fn is_capturing(&self, stream: Handle) -> Result<bool> {
        let mut status = Status::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the caller vouches for the stream, and the pointer is to a local.
        match self.enter(|library| unsafe { call!(library, cuStreamIsCapturing(stream.raw(), &mut status)) })
        {
            Err(Error::Driver { code: CAPTURE_IMPLICIT, .. }) => Ok(true),
            outcome => outcome.map(|()| status != Status::CU_STREAM_CAPTURE_STATUS_NONE),
        }
    }

    /// Whether `address` lies in memory that was allocated in this context. That of a pool is in none.
    #[cfg(feature = "cust")]
    pub fn has_memory(&self, address: u64) -> Result<bool> {
        let mut home: sys::CUcontext = ptr::null_mut();
        let (answer, which) =
            ((&raw mut home).cast(), sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT);
        // SAFETY: any address may be asked about, and this attribute is a `CUcontext`.
        match self.enter(|library| unsafe { call!(library, cuPointerGetAttribute(answer, which, address)) }) {
            Err(Error::Driver { code: super::INVALID_VALUE, .. }) => Ok(false),
            outcome => outcome.map(|()| Handle::from_raw(home) == self.handle),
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
