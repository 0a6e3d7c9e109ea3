//! What only the driver can say of a kernel and of the GPU.

use std::ffi::CStr;
use std::ptr;

use ferrokern_kernels::cast;
use ferrokern_simt::Variant;

use super::Gpu;
use super::context::attribute;
use super::library::call;
use super::sys::{DeviceAttribute, FunctionAttribute, LaunchAttribute, LaunchConfig};
use crate::device::Handle;
use crate::{PlannedLaunch, Resources, Result};

pub(super) fn resources(gpu: &Gpu, variant: &'static Variant, launch: &PlannedLaunch) -> Result<Resources> {
    let (threads, shared) = (launch.threads as i32, launch.shared_bytes);
    let (mut registers, mut static_shared, mut blocks) = (0, 0, 0);
    // SAFETY: the context is current, the function is of a loaded module, and each pointer is to a local.
    let sm_threads = gpu.context.enter(|library| unsafe {
        let function = gpu.function(variant)?;
        call!(library, cuFuncGetAttribute(&mut registers, FunctionAttribute::NumRegs, function))?;
        call!(library, cuFuncGetAttribute(&mut static_shared, FunctionAttribute::SharedSizeBytes, function))?;
        call!(
            library,
            cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, function, threads, shared as usize)
        )?;
        attribute(library, gpu.context.device, DeviceAttribute::MaxThreadsPerMultiprocessor)
    })?;
    Ok(Resources {
        registers: registers as u32,
        shared_bytes: shared.saturating_add(static_shared as u32),
        blocks_per_sm: blocks as u32,
        occupancy: f64::from(blocks) * f64::from(threads) / f64::from(sm_threads),
    })
}

/// For blocks that each fill an SM: the largest cluster, and the SMs that large clusters can fill. A small MIG slice or
/// green context allows fewer than eight blocks.
pub(super) fn cluster_limits(gpu: &Gpu) -> Result<(u32, u32)> {
    // The driver answers only for a kernel. Any will do, and this one is quick to compile.
    let (variant, mut blocks, mut clusters) = (&cast::TABLE[0][0], 0, 0);
    let config = LaunchConfig {
        grid: [Variant::MAX_CLUSTER, 1, 1],
        block: [variant.threads, 1, 1],
        shared_bytes: gpu.context.properties.shared_bytes_per_block,
        stream: Handle::NULL,
        attributes: ptr::null(),
        attribute_count: 0,
    };
    // SAFETY: the context is current, the function is of a loaded module, and each pointer is to a local.
    gpu.context.enter(|library| unsafe {
        let (function, limit) = (gpu.function(variant)?, FunctionAttribute::MaxDynamicSharedSizeBytes);
        call!(library, cuFuncSetAttribute(function, limit, config.shared_bytes as i32))?;
        call!(library, cuda12.cuOccupancyMaxPotentialClusterSize(&mut blocks, function, &config))?;
        let most = (blocks as u32).clamp(1, Variant::MAX_CLUSTER);
        // Any smaller power of two then fills at least as many SMs.
        let size = 1 << most.ilog2();
        let attributes = &LaunchAttribute::cluster(size);
        let config = LaunchConfig { attributes, attribute_count: 1, ..config };
        call!(library, cuda12.cuOccupancyMaxActiveClusters(&mut clusters, function, &config))?;
        Ok((most, clusters as u32 * size))
    })
}

pub(super) fn pci_bus_id(gpu: &Gpu) -> Result<String> {
    let (context, mut id) = (&gpu.context, [0u8; 32]);
    // SAFETY: the driver is told the length of the local that it fills.
    unsafe {
        call!(context.library, cuDeviceGetPCIBusId(id.as_mut_ptr(), id.len() as i32 - 1, context.device))
    }?;
    Ok(CStr::from_bytes_until_nul(&id).unwrap_or_default().to_string_lossy().into_owned())
}
