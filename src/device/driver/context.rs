//! A CUDA context: a GPU's primary one, which every library in the process shares, or a caller's own.

use std::ffi::CStr;

use super::library::{Library, call};
use super::support;
use super::sys::{self, DeviceAttribute};
use crate::device::backend::{Handle, Keeper};
use crate::{Arch, Error, Properties, Result};

pub(crate) struct Context {
    pub(super) library: &'static Library,
    pub(super) device: i32,
    pub(super) properties: Properties,
    /// Whether memory can be allocated and freed in stream order.
    pub(super) has_pools: bool,
    pub(super) handle: Handle,
    /// Keeps the context alive, unless the caller does.
    _keeper: Option<Keeper>,
}

/// One reference to a device's primary context.
struct Retained(&'static Library, i32);

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: this balances the retain in `Context::open`.
        let _ = unsafe { call!(self.0, cuDevicePrimaryCtxRelease_v2(self.1)) };
    }
}

pub(super) fn attribute(library: &Library, device: i32, which: DeviceAttribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(library, cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as u32)
}

fn describe(library: &Library, device: i32, wanted: Option<Arch>) -> Result<Properties> {
    let mut name = [0u8; 256];
    // SAFETY: the driver is told the length of the local that it fills.
    unsafe { call!(library, cuDeviceGetName(name.as_mut_ptr(), name.len() as i32 - 1, device)) }?;
    let attribute = |which| attribute(library, device, which);
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    let capability = (
        attribute(DeviceAttribute::ComputeCapabilityMajor)?,
        attribute(DeviceAttribute::ComputeCapabilityMinor)?,
    );
    // Memory transfers on both edges of its clock.
    let transfers = 2 * 1000 * u64::from(attribute(DeviceAttribute::MemoryClockRate)?);
    Ok(Properties {
        arch: support::choose_arch(library.version, &name, capability, wanted)?,
        name,
        sm_count: attribute(DeviceAttribute::MultiprocessorCount)?,
        shared_bytes_per_block: attribute(DeviceAttribute::MaxSharedMemoryPerBlockOptin)?,
        // Asking for it takes a loaded kernel, so `Gpu::new` does that.
        blocks_per_cluster: 1,
        clustered_sm_count: 0,
        memory_bytes_per_second: transfers * u64::from(attribute(DeviceAttribute::GlobalMemoryBusWidth)? / 8),
        simulated: false,
    })
}

/// Runs `work` with `context` current, and leaves the thread's context as it was.
///
/// The thread is in the relaxed capture mode meanwhile. Otherwise the driver would refuse our waits, allocations and
/// frees while another library captures any stream, and would make that capture fail.
///
/// # Safety
/// `context` must be alive.
unsafe fn enter<T>(
    library: &Library,
    context: Handle,
    work: impl FnOnce(&Library) -> Result<T>,
) -> Result<T> {
    // SAFETY: the caller vouches for the context.
    let theirs = unsafe { Outside::leave(library, context) }?;
    let outcome = work(library);
    theirs.restore(library).and(outcome)
}

/// What [`enter`] changes of a thread. Its two halves are apart from it, so that they are compiled only once.
struct Outside {
    /// The thread's context, unless that is ours.
    context: Option<Handle>,
    mode: u32,
}

impl Outside {
    /// # Safety
    /// `context` must be alive.
    unsafe fn leave(library: &Library, context: Handle) -> Result<Self> {
        let (mut theirs, mut mode) = (Handle::NULL, sys::CAPTURE_MODE_RELAXED);
        // SAFETY: our context is alive, theirs was current a moment ago, and each pointer is to a local.
        unsafe {
            call!(library, cuCtxGetCurrent(&mut theirs))?;
            let other = (theirs != context).then_some(theirs);
            switch(library, other.and(Some(context)))?;
            if let Err(error) = call!(library, cuThreadExchangeStreamCaptureMode(&mut mode)) {
                return switch(library, other).and(Err(error));
            }
            Ok(Self { context: other, mode })
        }
    }

    fn restore(mut self, library: &Library) -> Result<()> {
        // SAFETY: the context was current a moment ago, and the pointer is to a local.
        unsafe {
            let exchanged = call!(library, cuThreadExchangeStreamCaptureMode(&mut self.mode));
            switch(library, self.context).and(exchanged)
        }
    }
}

/// # Safety
/// `context` must be alive.
unsafe fn switch(library: &Library, context: Option<Handle>) -> Result<()> {
    // SAFETY: the caller vouches for the context.
    context.map_or(Ok(()), |context| unsafe { call!(library, cuCtxSetCurrent(context)) })
}

impl Context {
    /// The primary context of GPU number `ordinal`.
    pub fn open(ordinal: usize, wanted: Option<Arch>) -> Result<Self> {
        let library = Library::get()?;
        let (mut count, mut device, mut handle) = (0, 0, Handle::NULL);
        // SAFETY: each pointer is to a local.
        unsafe {
            match call!(library, cuInit(0)) {
                Ok(()) => call!(library, cuDeviceGetCount(&mut count))?,
                Err(Error::Driver { code: sys::NO_DEVICE, .. }) => {}
                Err(error) => return Err(Error::NoDriver { cause: error.to_string() }),
            }
            if ordinal >= count as usize {
                return Err(Error::NoDevice { ordinal, count: count as usize });
            }
            call!(library, cuDeviceGet(&mut device, ordinal as i32))?;
        }
        let properties = describe(library, device, wanted)?;
        // SAFETY: as above.
        unsafe { call!(library, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        Self::new(library, device, properties, handle, Some(Box::new(Retained(library, device))))
    }

    /// A context that exists already. Nothing about it is changed.
    ///
    /// # Safety
    /// It must stay alive as long as the result, which `keeper` may see to.
    pub unsafe fn adopt(handle: Handle, keeper: Option<Keeper>, wanted: Option<Arch>) -> Result<Self> {
        let (library, mut device) = (Library::get()?, 0);
        // SAFETY: the caller vouches for the context, and the pointer is to a local.
        unsafe { enter(library, handle, |library| call!(library, cuCtxGetDevice(&mut device))) }?;
        Self::new(library, device, describe(library, device, wanted)?, handle, keeper)
    }

    fn new(
        library: &'static Library,
        device: i32,
        properties: Properties,
        handle: Handle,
        keeper: Option<Keeper>,
    ) -> Result<Self> {
        let has_pools = attribute(library, device, DeviceAttribute::MemoryPoolsSupported)? != 0;
        Ok(Self { library, device, properties, has_pools, handle, _keeper: keeper })
    }

    /// Runs `work` with this context current, and leaves the thread's context as it was.
    pub(super) fn enter<T>(&self, work: impl FnOnce(&Library) -> Result<T>) -> Result<T> {
        // SAFETY: the context lives as long as `self`.
        unsafe { enter(self.library, self.handle, work) }
    }
}
