//! A GPU's primary context, which every CUDA library in the process shares.

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::library::Library;
use super::support;
use crate::{Arch, Error, Properties, Result};

/// Calls a function of the driver through cudarc, and checks its result.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $library.check(stringify!($function), sys::$function($($argument),*) as u32)
    };
}
pub(super) use call;

pub(super) struct Context {
    pub library: &'static Library,
    pub properties: Properties,
    /// Whether memory can be allocated and freed in stream order.
    pub has_pools: bool,
    device: sys::CUdevice,
    handle: usize,
}

impl Context {
    pub fn open(ordinal: usize, wanted: Option<Arch>) -> Result<Self> {
        let library = Library::get()?;
        // Every symbol that cudarc looks up for us is in a driver of this age.
        support::require_driver(library.version)?;
        let (mut count, mut device, mut name, mut handle) = (0, 0, [0u8; 256], ptr::null_mut());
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
            call!(library, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
        }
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
            shared_bytes_per_block: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
            simulated: false,
        };
        let has_pools = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        // SAFETY: as above.
        unsafe { call!(library, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        Ok(Self { library, properties, has_pools, device, handle: handle.expose_provenance() })
    }

    /// Runs `work` with this context current, and leaves the thread's context as it was.
    pub fn enter<T>(&self, work: impl FnOnce(&Library) -> Result<T>) -> Result<T> {
        let (ours, mut theirs) = (ptr::with_exposed_provenance_mut(self.handle), ptr::null_mut());
        // SAFETY: our context is retained, and theirs was current a moment ago.
        unsafe {
            call!(self.library, cuCtxGetCurrent(&mut theirs))?;
            if theirs == ours {
                return work(self.library);
            }
            call!(self.library, cuCtxSetCurrent(ours))?;
            let outcome = work(self.library);
            call!(self.library, cuCtxSetCurrent(theirs))?;
            outcome
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this balances the retain in `open`.
        let _ = unsafe { call!(self.library, cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}
