//! The part of nccl.h that this crate uses, and finding the library.
//!
//! cudarc has all of it, but it panics if the library is missing, and its build runs any `nvcc` on the path.

#![allow(non_snake_case, reason = "the functions have NCCL's names")]

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::OnceLock;

use crate::device::Handle;
use crate::{Error, Result};

pub const IN_PROGRESS: u32 = 7;
pub const SUM: u32 = 0;
pub const UINT8: u32 = 1;
pub const FLOAT16: u32 = 6;
pub const FLOAT32: u32 = 7;
pub const BFLOAT16: u32 = 9;

/// The version of [`Config`]'s layout. Later ones read only as much of it as it says that it has.
const CONFIG_VERSION: u32 = 21700;
/// Older ones can block in a nonblocking call, and keep a call's state in its thread after it has ended.
const OLDEST: i32 = 22700;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t`.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
    cga_cluster_size: i32,
    min_ctas: i32,
    max_ctas: i32,
    net_name: *const c_char,
}

impl Config {
    /// Only a communicator whose calls never block can be aborted at any time.
    pub fn nonblocking() -> Self {
        const UNDEFINED: i32 = i32::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: CONFIG_VERSION,
            blocking: 0,
            cga_cluster_size: UNDEFINED,
            min_ctas: UNDEFINED,
            max_ctas: UNDEFINED,
            net_name: ptr::null(),
        }
    }
}

/// Declares the table of NCCL's functions. Each field has the name of its symbol.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl Functions {
            unsafe fn load(nccl: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each symbol is given the type that nccl.h declares for it.
                Ok(unsafe { Self { $($name: *nccl.get(stringify!($name))?,)+ } })
            }
        }
    };
}

functions! {
    ncclGetErrorString(u32) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> u32;
    ncclCommInitRankConfig(*mut Handle, i32, UniqueId, i32, *mut Config) -> u32;
    ncclCommGetAsyncError(Handle, *mut u32) -> u32;
    ncclCommFinalize(Handle) -> u32;
    ncclCommDestroy(Handle) -> u32;
    ncclCommAbort(Handle) -> u32;
    ncclAllReduce(u64, u64, usize, u32, u32, Handle, Handle) -> u32;
    ncclReduceScatter(u64, u64, usize, u32, u32, Handle, Handle) -> u32;
    ncclAllGather(u64, u64, usize, u32, Handle, Handle) -> u32;
}

pub struct Library {
    /// As in `NCCL 2.27.3`.
    pub name: String,
    pub functions: Functions,
    _loaded: libloading::Library,
}

fn name_of(version: i32) -> String {
    // Up to 2.8 the minor version had one digit.
    let major = if version < 10_000 { 1000 } else { 10_000 };
    format!("NCCL {}.{}.{}", version / major, version % major / 100, version % 100)
}

fn require_version(version: i32) -> Result<()> {
    if version < OLDEST {
        return Err(Error::Unsupported { found: name_of(version), needed: name_of(OLDEST) + " or later" });
    }
    Ok(())
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        LIBRARY.get_or_init(|| Self::load("libnccl.so.2")).as_ref().map_err(Error::clone)
    }

    fn load(file: &str) -> Result<Self> {
        let missing = |what: &str| Error::NoNccl { cause: format!("{file} {what}") };
        let incomplete = |_| missing("lacks some of NCCL's functions");
        // SAFETY: this is NCCL, which stays loaded beside the table. The pointer is to a local.
        unsafe {
            let loaded = libloading::Library::new(file).map_err(|_| {
                missing("could not be loaded; install it, or add its folder to LD_LIBRARY_PATH")
            })?;
            let mut version = 0;
            loaded.get::<unsafe extern "C" fn(*mut i32) -> u32>("ncclGetVersion").map_err(incomplete)?(
                &mut version,
            );
            require_version(version)?;
            let functions = Functions::load(&loaded).map_err(incomplete)?;
            Ok(Self { name: name_of(version), functions, _loaded: loaded })
        }
    }

    /// Turns the `ncclResult_t` of `call` into ours.
    pub fn check(&self, call: &'static str, code: u32) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: NCCL has a static string for every code, unknown ones too.
        let description = unsafe { CStr::from_ptr((self.functions.ncclGetErrorString)(code)) };
        Err(Error::Nccl { call, code, description: description.to_string_lossy().into_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_an_error_that_names_it() {
        let missing = Library::load("libnccl-that-is-not-there.so.2");
        assert!(
            matches!(missing, Err(Error::NoNccl { cause }) if cause.contains("not-there.so.2 could not"))
        );
    }

    #[test]
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    fn so_is_another_library_in_its_place() {
        assert!(
            matches!(Library::load("libm.so.6"), Err(Error::NoNccl { cause }) if cause.contains("lacks"))
        );
    }

    #[test]
    fn an_old_version_is_named_in_either_encoding() {
        for (version, name) in [(2708, "2.7.8"), (22605, "2.26.5")] {
            let expected = format!("found NCCL {name}, but NCCL 2.27.0 or later is needed");
            assert_eq!(require_version(version).unwrap_err().to_string(), expected);
        }
        assert!(require_version(22703).is_ok());
    }
}
