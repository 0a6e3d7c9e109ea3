//! Finds the driver, and calls it.

use std::ffi::CStr;
use std::sync::OnceLock;

use super::support;
use super::sys::{self, Basics, Cuda12Functions, Functions};
use crate::{Error, Result};

/// Calls a function of the driver, and checks its result.
macro_rules! call {
    ($library:expr, cuda12.$function:ident($($argument:expr),* $(,)?)) => {
        $library.cuda12().and_then(|table| $library.check(stringify!($function), (table.$function)($($argument),*)))
    };
    ($library:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $library.check(stringify!($function), ($library.functions.$function)($($argument),*))
    };
}
pub(super) use call;

/// A driver that is new enough for the portable kernels.
pub(super) struct Library {
    /// The newest CUDA version it supports, as 1000 × major + 10 × minor.
    pub version: i32,
    pub functions: Functions,
    cuda12: Option<Cuda12Functions>,
    basics: Basics,
    _loaded: libloading::Library,
}

impl Library {
    pub fn get() -> Result<&'static Library> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        // The name without a version is often the toolkit's stub.
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        LIBRARY.get_or_init(|| Self::load(name)).as_ref().map_err(Error::clone)
    }

    fn load(name: &str) -> Result<Library> {
        let no_driver = |what: &str| Error::NoDriver { cause: format!("{name} {what}") };
        let incomplete = |_| no_driver("lacks some of the driver's functions");
        // SAFETY: this is NVIDIA's driver, which stays loaded beside the tables.
        unsafe {
            let loaded = libloading::Library::new(name).map_err(|_| no_driver("could not be loaded"))?;
            let (basics, mut version) = (Basics::load(&loaded).map_err(incomplete)?, 0);
            if (basics.cuDriverGetVersion)(&mut version) == sys::STUB_LIBRARY {
                return Err(no_driver("is the CUDA toolkit's stub; take its folder off the library path"));
            }
            support::require_driver(version)?;
            Ok(Library {
                version,
                functions: Functions::load(&loaded).map_err(incomplete)?,
                cuda12: Cuda12Functions::load(&loaded).ok(),
                basics,
                _loaded: loaded,
            })
        }
    }

    pub fn has_cuda12(&self) -> bool {
        self.cuda12.is_some()
    }

    pub fn cuda12(&self) -> Result<&Cuda12Functions> {
        let missing = || Error::NoDriver { cause: "it lacks the functions of CUDA 12.3".to_owned() };
        self.cuda12.as_ref().ok_or_else(missing)
    }

    /// Turns the `CUresult` of `call` into ours.
    pub fn check(&self, call: &'static str, code: u32) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver sets the pointer to a static string, or to null for an unknown code.
        let description = unsafe {
            (self.basics.cuGetErrorString)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Err(Error::Driver { call, code, description: description.to_string_lossy().into_owned() })
    }
}
