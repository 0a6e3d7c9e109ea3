//! What a profile wants to know of a kernel and of the GPU. No launch depends on it.

use std::ffi::CStr;

use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute};
use ferrokern_simt::Variant;

use super::Gpu;
use super::context::call;
use crate::{PlannedLaunch, Resources, Result};

pub(super) fn resources(gpu: &Gpu, variant: &'static Variant, launch: &PlannedLaunch) -> Result<Resources> {
    const REGISTERS: CUfunction_attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_NUM_REGS;
    const STATIC_SHARED: CUfunction_attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
    const SM_THREADS: CUdevice_attribute =
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR;

    let (build, threads, shared) = (gpu.build_of(variant)?, launch.threads as i32, launch.shared_bytes);
    let (mut registers, mut static_shared, mut blocks, mut device, mut sm_threads) = (0, 0, 0, 0, 0);
    // SAFETY: the context is current, the function is of a loaded module, and each pointer is to a local.
    gpu.context.enter(|library| unsafe {
        let function = gpu.modules.function(library, build, variant)?;
        call!(library, cuFuncGetAttribute(&mut registers, REGISTERS, function))?;
        call!(library, cuFuncGetAttribute(&mut static_shared, STATIC_SHARED, function))?;
        call!(
            library,
            cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, function, threads, shared as usize)
        )?;
        call!(library, cuCtxGetDevice(&mut device))?;
        call!(library, cuDeviceGetAttribute(&mut sm_threads, SM_THREADS, device))
    })?;
    Ok(Resources {
        registers: registers as u32,
        shared_bytes: shared.saturating_add(static_shared as u32),
        blocks_per_sm: blocks as u32,
        occupancy: f64::from(blocks) * f64::from(threads) / f64::from(sm_threads),
    })
}

pub(super) fn pci_bus_id(gpu: &Gpu) -> Result<String> {
    let (mut device, mut id) = (0, [0u8; 32]);
    // SAFETY: the context is current, and the driver is told the length of the local that it fills.
    gpu.context.enter(|library| unsafe {
        call!(library, cuCtxGetDevice(&mut device))?;
        call!(library, cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), id.len() as i32 - 1, device))
    })?;
    Ok(CStr::from_bytes_until_nul(&id).unwrap_or_default().to_string_lossy().into_owned())
}
