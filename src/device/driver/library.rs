//! Finds the driver, and the few of its functions that cudarc binds only for some CUDA versions.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys;

use crate::{Error, Result};

#[repr(C)]
pub(super) struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

impl LaunchAttribute {
    fn new(id: u32, start: [u32; 3]) -> Self {
        Self { id, padding: 0, value: std::array::from_fn(|index| start.get(index).copied().unwrap_or(0)) }
    }

    pub fn cluster(blocks: u32) -> Self {
        Self::new(4, [blocks, 1, 1])
    }

    pub fn dependent_launch() -> Self {
        Self::new(6, [1, 0, 0])
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(super) struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: sys::CUstream,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// `CUtensorMap`.
#[repr(C, align(128))]
pub(super) struct AlignedMap(pub [u64; 16]);

type LaunchKernelEx =
    unsafe extern "C" fn(*const LaunchConfig, sys::CUfunction, *mut *mut c_void, *mut *mut c_void) -> u32;

type EncodeTiled = unsafe extern "C" fn(
    map: *mut AlignedMap,
    data_type: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    box_sizes: *const u32,
    element_strides: *const u32,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    fill: u32,
) -> u32;

/// What only drivers for CUDA 12 and later have.
pub(super) struct HopperCalls {
    pub launch_kernel_ex: LaunchKernelEx,
    pub encode_tiled: EncodeTiled,
}

pub(super) struct Library {
    /// The newest CUDA version it supports, as 1000 × major + 10 × minor.
    pub version: i32,
    pub event_elapsed_time: unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> u32,
    pub hopper: Option<HopperCalls>,
    error_string: unsafe extern "C" fn(u32, *mut *const std::ffi::c_char) -> u32,
    _loaded: libloading::Library,
}

impl Library {
    /// cudarc panics if the driver is missing, so this comes before any call through it.
    pub fn get() -> Result<&'static Library> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        let library =
            LIBRARY.get_or_init(|| Self::load(name).map_err(|_| format!("{name} could not be loaded")));
        library.as_ref().map_err(|cause| Error::NoDriver { cause: cause.clone() })
    }

    fn load(name: &str) -> Result<Library, libloading::Error> {
        // SAFETY: this is NVIDIA's driver, and each symbol is given the type that cuda.h declares for it.
        unsafe {
            let loaded = libloading::Library::new(name)?;
            let mut version = 0;
            loaded.get::<unsafe extern "C" fn(*mut i32) -> u32>("cuDriverGetVersion")?(&mut version);
            let hopper = || {
                let launch_kernel_ex = *loaded.get("cuLaunchKernelEx").ok()?;
                Some(HopperCalls {
                    launch_kernel_ex,
                    encode_tiled: *loaded.get("cuTensorMapEncodeTiled").ok()?,
                })
            };
            Ok(Library {
                version,
                event_elapsed_time: *loaded.get("cuEventElapsedTime")?,
                hopper: hopper(),
                error_string: *loaded.get("cuGetErrorString")?,
                _loaded: loaded,
            })
        }
    }

    /// Turns the `CUresult` of `call` into ours.
    pub fn check(&self, call: &'static str, code: u32) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver sets the pointer to a static string, or to null for an unknown code.
        let description = unsafe {
            (self.error_string)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Err(Error::Driver { call, code, description: description.to_string_lossy().into_owned() })
    }
}
