//! cust's streams and buffers.
//!
//! Only `DeviceBuffer` is taken: a `DeviceSlice` is `Copy`, and can outlive its memory.

use std::sync::Arc;

use cust::memory::{DeviceBuffer, DeviceCopy};

use super::borrowed::{Borrowed, BorrowedMut, packed_within};
use crate::device::{Handle, Owner, Terms};
use crate::error::Argument;
use crate::{Device, Element, Error, Result, Stream, bf16, e4m3, f16};

/// An [`Element`] as cust's buffers hold it.
pub trait CustElement: Element {
    /// The type itself, or where cust does not know it, its bits: `u16` for `f16` and `bf16`, `u8` for `e4m3`.
    type Stored: DeviceCopy;
}

macro_rules! stored_as {
    ($($element:ty: $stored:ty),+) => {$(
        const _: () = assert!(size_of::<$element>() == size_of::<$stored>());

        impl CustElement for $element {
            type Stored = $stored;
        }
    )+};
}
stored_as!(f32: f32, i32: i32, i8: i8, u8: u8, f16: u16, bf16: u16, e4m3: u8);

impl Device {
    /// A stream whose work goes onto cust's `stream`, in order with cust's own.
    ///
    /// It allocates [`scratch_bytes`](crate::Properties::scratch_bytes), and waits for the stream when it is
    /// dropped, so wrap a stream once and keep the result.
    ///
    /// A `cust::context::Context` is the GPU's primary context, which [`open`](Self::open) uses too. One from
    /// `cust::context::legacy` can be destroyed at any time, so it needs [`from_raw`](Self::from_raw).
    ///
    /// # Errors
    /// [`Error::WrongDevice`] for a stream of another context.
    pub fn wrap_cust(&self, stream: &Arc<cust::stream::Stream>) -> Result<Stream> {
        // cust makes only blocking streams, and `DeviceBuffer::drop_async` takes any of them.
        let owner = Owner::Library { keeper: Box::new(stream.clone()), frees_on_any_stream: true };
        // SAFETY: the keeper holds the stream.
        unsafe { self.wrap("Device::wrap_cust", Handle::from_raw(stream.as_inner()), owner) }
    }
}

impl Stream {
    /// The start of a cust buffer as a packed tensor of `shape`, for work on this stream and outside any capture.
    ///
    /// The stream must come from [`Device::wrap_cust`]. Any of cust's streams may free the buffer, so what is
    /// queued on them after an op that uses it waits for that op. [`borrow_raw`](Self::borrow_raw) adds no wait.
    ///
    /// # Errors
    /// [`Error::WrongDevice`] for a buffer of another context or from cust's `_async` constructors,
    /// [`Error::Shape`] if it is too short, and [`Error::Layout`] if it is not aligned for `T`.
    pub fn borrow_cust<'a, T: CustElement, const R: usize>(
        &self,
        buffer: &'a DeviceBuffer<T::Stored>,
        shape: [usize; R],
    ) -> Result<Borrowed<'a, T, R>> {
        self.borrow_buffer("Stream::borrow_cust", buffer, shape)
    }

    /// [`borrow_cust`](Self::borrow_cust), to write.
    pub fn borrow_cust_mut<'a, T: CustElement, const R: usize>(
        &self,
        buffer: &'a mut DeviceBuffer<T::Stored>,
        shape: [usize; R],
    ) -> Result<BorrowedMut<'a, T, R>> {
        self.borrow_buffer("Stream::borrow_cust_mut", buffer, shape).map(BorrowedMut)
    }

    fn borrow_buffer<'a, T: CustElement, const R: usize>(
        &self,
        call: &'static str,
        buffer: &'a DeviceBuffer<T::Stored>,
        shape: [usize; R],
    ) -> Result<Borrowed<'a, T, R>> {
        let (argument, address) = (Argument(call, "buffer"), buffer.as_device_ptr().as_raw());
        self.wrapped::<Arc<cust::stream::Stream>>(call, "Device::wrap_cust")?;
        let layout = packed_within::<T, R>(call, shape, buffer.len())?;
        // Dropping a pool's memory would not wait for the device.
        if layout.len() > 0 && !self.device().context_for(argument)?.has_memory(address)? {
            let got = "its home in another CUDA context, or in a pool".to_owned();
            return Err(Error::WrongDevice(argument.has(got, "a plain allocation in that of the stream")));
        }
        // SAFETY: the buffer holds the layout, and is borrowed for 'a. Dropping it waits for the device, and cust's
        // safe copies and `drop_async` follow the legacy stream, which waits for each of our steps. That it owns
        // its memory is cust's promise, which `*a = *b` between two buffers breaks for cust's own calls too.
        unsafe { Borrowed::new(self, argument, address, layout, Terms::Confined) }
    }
}
