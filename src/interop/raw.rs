//! The driver's own handles, from any library or language.

use std::ffi::c_void;

use super::borrowed::{Borrowed, BorrowedMut};
use crate::device::{Handle, Owner, Terms};
use crate::error::Argument;
use crate::tensor::Layout;
use crate::{Device, Element, Result, Stream};

impl Device {
    /// The device of a `CUcontext`, which it does not change or destroy.
    ///
    /// The CUDA runtime uses the primary context, as [`open`](Self::open) does, so its programs do not need this.
    ///
    /// # Safety
    /// The context must stay alive until the device, and all that was made on it, has been dropped, in the
    /// sense of [`wrap_raw`](Self::wrap_raw).
    ///
    /// # Errors
    /// As [`open`](Self::open), and [`Error::Value`](crate::Error::Value) for null.
    pub unsafe fn from_raw(context: *mut c_void) -> Result<Self> {
        const CALL: &str = "Device::from_raw";
        if context.is_null() {
            return Err(Argument(CALL, "context").bad_value(context, "a CUDA context"));
        }
        // SAFETY: the caller vouches for the context.
        unsafe { Self::adopt(CALL, Handle::from_raw(context), None) }
    }

    /// A stream whose work goes onto a `CUstream` or `cudaStream_t`, which it does not destroy. Null is the legacy
    /// default stream.
    ///
    /// It allocates [`scratch_bytes`](crate::Properties::scratch_bytes), and waits for the stream when it is
    /// dropped, so wrap a stream once and keep the result.
    ///
    /// # Safety
    /// - `stream` must stay alive until the result has been dropped, with all that was made or used on it. What is
    ///   dropped while a stream that used it is being captured counts only from this thread's first
    ///   [`Stream::synchronize`] after that capture.
    /// - If it is the per-thread default stream, those must be used and dropped on this thread alone.
    /// - While the driver captures it, it may only borrow and [`launch`](crate::Op::launch), on memory that no other
    ///   stream is using. The result and that memory must then outlive the graph's last replay, and every replay
    ///   must be on this stream. Destroy that graph only after its replays have ended, or Hopper can hang.
    ///
    /// # Errors
    /// [`Error::WrongDevice`](crate::Error::WrongDevice) for a stream of another context, and
    /// [`Error::Capturing`](crate::Error::Capturing) if it is being captured now.
    pub unsafe fn wrap_raw(&self, stream: *mut c_void) -> Result<Stream> {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.wrap("Device::wrap_raw", Handle::from_raw(stream), Owner::Caller) }
    }
}

impl Stream {
    /// The memory at `address` as a tensor of `shape`, whose neighbours are `strides` elements apart.
    ///
    /// Any stream of the device may use it, after the work queued on this one so far, and so may a graph. Once it
    /// and those graphs have been dropped, this stream waits for the others' use.
    ///
    /// # Safety
    /// All from the first element to the last must be memory that this device can read: on the simulator, the
    /// host's. It must be ready for the work queued next on this stream, and be neither freed nor written in any
    /// other way until the work that uses it is done, a graph's replays included.
    ///
    /// # Errors
    /// [`Error::Value`](crate::Error::Value) for a null address, unless the shape is empty.
    /// [`Error::Layout`](crate::Error::Layout) for one that is not aligned for `T`, or for axes that overlap
    /// other than by a stride of zero.
    pub unsafe fn borrow_raw<'a, T: Element, const R: usize>(
        &self,
        address: u64,
        shape: [usize; R],
        strides: [usize; R],
    ) -> Result<Borrowed<'a, T, R>> {
        const CALL: &str = "Stream::borrow_raw";
        let layout = Layout::strided::<T>(CALL, shape, strides, true)?;
        // SAFETY: the caller vouches for the memory.
        unsafe { Borrowed::new(self, Argument(CALL, "address"), address, layout, Terms::Vouched) }
    }

    /// [`borrow_raw`](Self::borrow_raw), to write. No two elements may share memory.
    ///
    /// # Safety
    /// As there, and the elements must be writable, and not be read in any other way for that time.
    pub unsafe fn borrow_raw_mut<'a, T: Element, const R: usize>(
        &self,
        address: u64,
        shape: [usize; R],
        strides: [usize; R],
    ) -> Result<BorrowedMut<'a, T, R>> {
        const CALL: &str = "Stream::borrow_raw_mut";
        let layout = Layout::strided::<T>(CALL, shape, strides, false)?;
        // SAFETY: the caller vouches for the memory.
        unsafe { Borrowed::new(self, Argument(CALL, "address"), address, layout, Terms::Vouched) }
            .map(BorrowedMut)
    }
}
