//! The part of cuda.h that this crate uses.
//!
//! cudarc has all of it, but its build runs any `nvcc` on the path, and fails on a version that it does not know.

#![allow(non_snake_case, reason = "the functions have the driver's names")]

use std::ffi::{c_char, c_void};
use std::mem::transmute_copy;

use crate::device::Handle;

pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
pub const STUB_LIBRARY: u32 = 34;
pub const NO_DEVICE: u32 = 100;
pub const NOT_READY: u32 = 600;
/// The errors `CUDA_ERROR_STREAM_CAPTURE_*`.
pub const CAPTURE_ERRORS: std::ops::RangeInclusive<u32> = 900..=908;
/// The legacy default stream's answer while a stream that it waits for is capturing.
pub const CAPTURE_IMPLICIT: u32 = 906;

pub const STREAM_NON_BLOCKING: u32 = 1;
pub const CAPTURE_MODE_RELAXED: u32 = 2;
pub const CAPTURE_STATUS_NONE: u32 = 0;
#[cfg(feature = "cust")]
pub const POINTER_CONTEXT: u32 = 1;

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum DeviceAttribute {
    MultiprocessorCount = 16,
    /// In kilohertz.
    MemoryClockRate = 36,
    /// In bits.
    GlobalMemoryBusWidth = 37,
    MaxThreadsPerMultiprocessor = 39,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
    MaxSharedMemoryPerBlockOptin = 97,
    MemoryPoolsSupported = 115,
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum FunctionAttribute {
    SharedSizeBytes = 1,
    NumRegs = 4,
    MaxDynamicSharedSizeBytes = 8,
}

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: u32,
    padding: u32,
    pub value: [u32; 16],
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
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// `CUDA_KERNEL_NODE_PARAMS_v1`.
#[repr(C)]
pub struct KernelNode {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub params: *const *const u8,
    pub extra: *const *const u8,
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[repr(C)]
pub struct MemsetNode {
    pub address: u64,
    pub pitch: usize,
    pub value: u32,
    pub element_bytes: u32,
    pub width: usize,
    pub height: usize,
}

/// `CUgraphEdgeData`.
#[repr(C)]
pub struct EdgeData([u8; 8]);

impl EdgeData {
    /// Dependent launch: the programmatic port of the first kernel, and the programmatic type.
    pub const PROGRAMMATIC: Self = Self([1, 0, 1, 0, 0, 0, 0, 0]);
}

/// `CUtensorMap`.
#[repr(C, align(128))]
pub struct AlignedMap(pub [u64; 16]);

/// The address of a function. Looking up each by its own type would compile libloading's code once for each.
fn symbol(driver: &libloading::Library, name: &str) -> Result<*const c_void, libloading::Error> {
    // SAFETY: any symbol's address is a pointer.
    unsafe { driver.get(name).map(|symbol| *symbol) }
}

/// Declares a table of the driver's functions. Each field has the name of its symbol, and returns a `CUresult`.
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($(#[$only:meta])* $name:ident($($argument:ty),*);)+ }) => {
        $(#[$doc])*
        pub struct $table {
            $($(#[$only])* pub $name: unsafe extern "system" fn($($argument),*) -> u32,)+
        }

        impl $table {
            /// # Safety
            /// `driver` must be NVIDIA's, and stay loaded while the table is used.
            pub unsafe fn load(driver: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each symbol is given the type that cuda.h declares for it.
                Ok(unsafe { Self { $($(#[$only])* $name: transmute_copy(&symbol(driver, stringify!($name))?),)+ } })
            }
        }
    };
}

functions! {
    /// What every driver has, however old.
    Basics {
        cuDriverGetVersion(*mut i32);
        cuGetErrorString(u32, *mut *const c_char);
    }
}

functions! {
    /// What a driver for CUDA 11.4 has.
    Functions {
        cuInit(u32);
        cuDeviceGetCount(*mut i32);
        cuDeviceGet(*mut i32, i32);
        cuDeviceGetName(*mut u8, i32, i32);
        cuDeviceGetAttribute(*mut i32, DeviceAttribute, i32);
        cuDeviceGetPCIBusId(*mut u8, i32, i32);
        cuDevicePrimaryCtxRetain(*mut Handle, i32);
        cuDevicePrimaryCtxRelease_v2(i32);
        cuCtxGetCurrent(*mut Handle);
        cuCtxSetCurrent(Handle);
        cuCtxGetDevice(*mut i32);
        cuThreadExchangeStreamCaptureMode(*mut u32);

        cuModuleLoadData(*mut Handle, *const c_char);
        cuModuleGetFunction(*mut Handle, Handle, *const c_char);
        cuModuleUnload(Handle);
        cuFuncGetAttribute(*mut i32, FunctionAttribute, Handle);
        cuFuncSetAttribute(Handle, FunctionAttribute, i32);
        cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut i32, Handle, i32, usize);
        cuLaunchKernel(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *const *const u8, *const *const u8);

        cuStreamCreate(*mut Handle, u32);
        cuStreamDestroy_v2(Handle);
        cuStreamSynchronize(Handle);
        cuStreamWaitEvent(Handle, Handle, u32);
        cuStreamGetCtx(Handle, *mut Handle);
        cuStreamIsCapturing(Handle, *mut u32);
        cuStreamBeginCapture_v2(Handle, u32);
        cuStreamEndCapture(Handle, *mut Handle);
        cuEventCreate(*mut Handle, u32);
        cuEventDestroy_v2(Handle);
        cuEventRecord(Handle, Handle);
        cuEventQuery(Handle);
        cuEventSynchronize(Handle);
        cuEventElapsedTime(*mut f32, Handle, Handle);

        cuMemGetInfo_v2(*mut usize, *mut usize);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemFree_v2(u64);
        cuMemAllocAsync(*mut u64, usize, Handle);
        cuMemFreeAsync(u64, Handle);
        cuMemHostAlloc(*mut *mut u8, usize, u32);
        cuMemFreeHost(*mut u8);
        cuMemsetD8Async(u64, u8, usize, Handle);
        cuMemsetD32Async(u64, u32, usize, Handle);
        cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle);
        cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Handle);
        #[cfg(feature = "cust")]
        cuPointerGetAttribute(*mut Handle, u32, u64);

        cuGraphCreate(*mut Handle, u32);
        cuGraphDestroy(Handle);
        cuGraphAddKernelNode(*mut Handle, Handle, *const Handle, usize, *const KernelNode);
        cuGraphAddMemsetNode(*mut Handle, Handle, *const Handle, usize, *const MemsetNode, Handle);
        cuGraphAddChildGraphNode(*mut Handle, Handle, *const Handle, usize, Handle);
        cuGraphKernelNodeSetAttribute(Handle, u32, *const [u32; 16]);
        cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
        cuGraphExecDestroy(Handle);
        cuGraphLaunch(Handle, Handle);
    }
}

functions! {
    /// What a driver for CUDA 12.3 has too. Hopper's kernels need it.
    Cuda12Functions {
        cuLibraryLoadData(
            *mut Handle, *const c_char, *mut c_void, *mut c_void, u32, *mut c_void, *mut c_void, u32
        );
        cuLibraryGetModule(*mut Handle, Handle);
        cuLibraryUnload(Handle);
        cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const u8, *const *const u8);
        cuOccupancyMaxActiveClusters(*mut i32, Handle, *const LaunchConfig);
        cuOccupancyMaxPotentialClusterSize(*mut i32, Handle, *const LaunchConfig);
        cuGraphAddDependencies_v2(Handle, *const Handle, *const Handle, *const EdgeData, usize);
        cuTensorMapEncodeTiled(
            *mut AlignedMap, u32, u32, u64, *const u64, *const u64, *const u32, *const u32, u32, u32, u32, u32
        );
        cuTensorMapEncodeIm2col(
            *mut AlignedMap, u32, u32, u64, *const u64, *const u64, *const i32, *const i32, u32, u32, *const u32,
            u32, u32, u32, u32
        );
    }
}
