//! A CUDA context: a GPU's primary one, which every library in the process shares, or a caller's own.

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::library::Library;
use super::support;
use crate::device::{Handle, Keeper};
use crate::{Arch, Error, Properties, Result};

/// Calls a function of the driver through cudarc, and checks its result.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $library.check(stringify!($function), sys::$function($($argument),*) as u32)
    };
}
pub(super) use call;

pub(crate) struct Context {
    pub(super) library: &'static Library,
    pub(super) properties: Properties,
    /// Whether memory can be allocated and freed in stream order.
    pub(super) has_pools: bool,
    pub handle: Handle,
    /// Keeps the context alive, unless the caller does.
    _keeper: Option<Keeper>,
}

/// One reference to a device's primary context.
struct Retained(sys::CUdevice);

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: this balances the retain in `Context::open`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.0) };
    }
}

/// Every symbol that cudarc looks up for us is in the driver that this returns.
fn supported_library() -> Result<&'static Library> {
    let library = Library::get()?;
    support::require_driver(library.version).map(|()| library)
}

/// The device's properties, and whether it has memory pools.
fn describe(library: &Library, device: sys::CUdevice, wanted: Option<Arch>) -> Result<(Properties, bool)> {
    let mut name = [0u8; 256];
    // SAFETY: the driver is loaded, and each pointer is to a local of the size the call expects.
    unsafe { call!(library, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device)) }?;
    let attribute = |which: Attribute| {
        let mut value = 0;
        // SAFETY: as above.
        unsafe { call!(library, cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as u32)
    };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    let capability = (
        attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
    );
    let properties = Properties {
        arch: support::choose_arch(library.version, &name, capability, wanted)?,
        name,
        sm_count: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes_per_block: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        simulated: false,
    };
    Ok((properties, attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0))
}

/// Runs `work` with `context` current, and leaves the thread's context as it was.
///
/// # Safety
/// `context` must be alive.
unsafe fn enter<T>(
    library: &Library,
    context: Handle,
    work: impl FnOnce(&Library) -> Result<T>,
) -> Result<T> {
    let (ours, mut theirs) = (context.raw(), ptr::null_mut());
    // SAFETY: our context is alive, and theirs was current a moment ago.
    unsafe {
        call!(library, cuCtxGetCurrent(&mut theirs))?;
        if theirs == ours {
            return work(library);
        }
        call!(library, cuCtxSetCurrent(ours))?;
        let outcome = work(library);
        call!(library, cuCtxSetCurrent(theirs))?;
        outcome
    }
}

impl Context {
    /// The primary context of GPU number `ordinal`.
    pub fn open(ordinal: usize, wanted: Option<Arch>) -> Result<Self> {
        let library = supported_library()?;
        let (mut count, mut device, mut handle) = (0, 0, ptr::null_mut());
        // SAFETY: the driver is loaded, and each pointer is to a local of the size the call expects.
        unsafe {
            match call!(library, cuInit(0)) {
                Ok(()) => call!(library, cuDeviceGetCount(&mut count))?,
                Err(Error::Driver { code, .. }) if code == sys::CUresult::CUDA_ERROR_NO_DEVICE as u32 => {}
                Err(error) => return Err(Error::NoDriver { cause: error.to_string() }),
            }
            if ordinal >= count as usize {
                return Err(Error::NoDevice { ordinal, count: count as usize });
            }
            call!(library, cuDeviceGet(&mut device, ordinal as i32))?;
        }
        let (properties, has_pools) = describe(library, device, wanted)?;
        // SAFETY: as above.
        unsafe { call!(library, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        let (handle, keeper) = (Handle::from_raw(handle), Box::new(Retained(device)));
        Ok(Self { library, properties, has_pools, handle, _keeper: Some(keeper) })
    }

    /// A context that exists already. Nothing about it is changed.
    ///
    /// # Safety
    /// It must stay alive as long as the result, which `keeper` may see to.
    pub unsafe fn adopt(handle: Handle, keeper: Option<Keeper>, wanted: Option<Arch>) -> Result<Self> {
        let (library, mut device) = (supported_library()?, 0);
        // SAFETY: the caller vouches for the context, and the pointer is to a local.
        unsafe { enter(library, handle, |library| call!(library, cuCtxGetDevice(&mut device))) }?;
        let (properties, has_pools) = describe(library, device, wanted)?;
        Ok(Self { library, properties, has_pools, handle, _keeper: keeper })
    }

    /// Runs `work` with this context current, and leaves the thread's context as it was.
    pub(super) fn enter<T>(&self, work: impl FnOnce(&Library) -> Result<T>) -> Result<T> {
        // SAFETY: the context lives as long as `self`.
        unsafe { enter(self.library, self.handle, work) }
    }
}
