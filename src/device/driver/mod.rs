//! The NVIDIA driver as a backend.

mod context;
mod foreign;
mod library;
mod modules;
mod queries;
mod support;

use std::ptr;
use std::time::Duration;

pub(crate) use context::Context;
use context::call;
use cudarc::driver::sys;
use ferrokern_simt::Variant;
use ferrokern_simt::tma::{ROW_BYTES, TensorMap, TensorSpec};
pub(super) use foreign::is_due_to_a_capture;
use library::{AlignedMap, HopperCalls, LaunchAttribute, LaunchConfig, Library};
use modules::Modules;

use super::backend::{Backend, Command, Grid, Handle};
use crate::{Arch, Error, PlannedLaunch, Properties, Resources, Result};

const OUT_OF_MEMORY: u32 = sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
const INVALID_VALUE: u32 = sys::CUresult::CUDA_ERROR_INVALID_VALUE as u32;

pub(super) struct Gpu {
    modules: Modules,
    context: Context,
}

/// One checked call of the driver, with the context current.
macro_rules! driver {
    ($gpu:expr, $($call:tt)+) => {
        // SAFETY: the caller of the enclosing `Backend` method vouches for the handles, and for the memory
        // that it passed, the host's too; every other pointer is to a local.
        $gpu.context.enter(|library| unsafe { call!(library, $($call)+) })
    };
}

impl Gpu {
    pub fn new(context: Context) -> Self {
        Self { modules: Modules::default(), context }
    }

    fn build_of(&self, variant: &Variant) -> Result<Arch> {
        self.properties().arch.build_of(variant).ok_or_else(|| Error::Unsupported {
            found: self.properties().to_string(),
            needed: format!("Hopper, for {},", variant.name),
        })
    }

    fn hopper(&self) -> Result<&HopperCalls> {
        let missing = || Error::NoDriver { cause: "it lacks the functions of CUDA 12".to_owned() };
        self.context.library.hopper.as_ref().ok_or_else(missing)
    }

    /// The context must be current.
    unsafe fn launch(
        &self,
        library: &Library,
        queue: Handle,
        variant: &'static Variant,
        grid: Grid,
        params: *const u8,
    ) -> Result<()> {
        let build = self.build_of(variant)?;
        let Grid { blocks, threads, cluster, shared_bytes } = grid;
        let (mut params, stream, none) = ([params.cast_mut().cast()], queue.raw(), ptr::null_mut());
        // SAFETY: the caller vouches for the queue and the parameters, which the driver copies at once.
        unsafe {
            let function = self.modules.function(library, build, variant)?;
            let params = params.as_mut_ptr();
            if build == Arch::Sm80 {
                return call!(
                    library,
                    cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, params, none)
                );
            }
            let attributes = [LaunchAttribute::dependent_launch(), LaunchAttribute::cluster(cluster)];
            let config = LaunchConfig {
                grid: [blocks, 1, 1],
                block: [threads, 1, 1],
                shared_bytes,
                stream,
                attributes: attributes.as_ptr(),
                attribute_count: if cluster > 1 { 2 } else { 1 },
            };
            library
                .check("cuLaunchKernelEx", (self.hopper()?.launch_kernel_ex)(&config, function, params, none))
        }
    }

    /// Has the driver record `commands` on `queue`, which nothing else uses.
    unsafe fn capture(&self, queue: Handle, commands: &[Command]) -> Result<Handle> {
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        driver!(self, cuStreamBeginCapture_v2(queue.raw(), mode))?;
        // SAFETY: the caller vouches for the commands.
        let recorded = commands.iter().try_for_each(|&command| unsafe { self.run(queue, command) });
        let ended = driver!(self, cuStreamEndCapture(queue.raw(), &mut graph));
        let built = recorded
            .and(ended)
            .and_then(|()| driver!(self, cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
        if !graph.is_null() {
            let _ = driver!(self, cuGraphDestroy(graph));
        }
        built.map(|()| Handle::from_raw(executable))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _ = self.context.enter(|_| {
            // SAFETY: every queue holds the device, and was synchronised when it was dropped.
            unsafe { self.modules.unload() };
            Ok(())
        });
    }
}

impl Backend for Gpu {
    fn properties(&self) -> &Properties {
        &self.context.properties
    }

    fn context(&self) -> Option<&Context> {
        Some(&self.context)
    }

    fn load(&self, variant: &'static Variant) -> Result<()> {
        let build = self.build_of(variant)?;
        // SAFETY: the context is current.
        self.context.enter(|library| unsafe { self.modules.function(library, build, variant) }.map(drop))
    }

    fn resources(&self, variant: &'static Variant, launch: &PlannedLaunch) -> Result<Option<Resources>> {
        queries::resources(self, variant, launch).map(Some)
    }

    fn pci_bus_id(&self) -> Result<Option<String>> {
        queries::pci_bus_id(self).map(Some)
    }

    fn tensor_map(&self, spec: &TensorSpec) -> Result<TensorMap> {
        const SWIZZLE_128: u32 = 3;
        // Fetching 256 bytes at a time costs a stream of weights 3% on an H200, and gains nothing elsewhere.
        const PROMOTE_128: u32 = 2;
        const TF32: u32 = 11;
        // Other copies move bits, so the unsigned type of the right size serves: 1 is 16 bits, 2 is 32.
        let data_type = if spec.tf32 { TF32 } else { spec.element_bytes.ilog2() };
        let box_sizes = [ROW_BYTES / spec.element_bytes, spec.box_rows, spec.box_slabs, 1];
        let (mut map, encode) = (AlignedMap([0; 16]), self.hopper()?.encode_tiled);
        self.context.enter(|library| {
            let (sizes, strides, box_sizes, steps) =
                (spec.sizes.as_ptr(), spec.strides.as_ptr(), box_sizes.as_ptr(), [1; 4]);
            // SAFETY: each array has the length that a rank of 4 asks for.
            let code = unsafe {
                encode(
                    &mut map,
                    data_type,
                    4,
                    spec.address,
                    sizes,
                    strides,
                    box_sizes,
                    steps.as_ptr(),
                    0,
                    SWIZZLE_128,
                    PROMOTE_128,
                    0,
                )
            };
            library.check("cuTensorMapEncodeTiled", code)
        })?;
        Ok(TensorMap(map.0))
    }

    fn create_queue(&self) -> Result<Handle> {
        let mut stream = ptr::null_mut();
        driver!(self, cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Handle::from_raw(stream))
    }

    unsafe fn destroy_queue(&self, queue: Handle) {
        let _ = driver!(self, cuStreamDestroy_v2(queue.raw()));
    }

    unsafe fn synchronize(&self, queue: Handle) -> Result<()> {
        driver!(self, cuStreamSynchronize(queue.raw()))
    }

    unsafe fn run(&self, queue: Handle, command: Command) -> Result<()> {
        match command {
            Command::Zero { address, bytes } => {
                driver!(self, cuMemsetD8Async(address, 0, bytes, queue.raw()))
            }
            Command::Launch { variant, grid, params, .. } => {
                // SAFETY: the context is current, and the caller vouches for the rest.
                self.context.enter(|library| unsafe { self.launch(library, queue, variant, grid, params) })
            }
        }
    }

    unsafe fn allocate(&self, queue: Handle, bytes: usize) -> Result<u64> {
        let mut address = 0;
        let outcome = if self.context.has_pools {
            driver!(self, cuMemAllocAsync(&mut address, bytes, queue.raw()))
        } else {
            driver!(self, cuMemAlloc_v2(&mut address, bytes))
        };
        match outcome {
            Err(Error::Driver { code: OUT_OF_MEMORY, .. }) => Err(Error::OutOfMemory { bytes }),
            outcome => outcome.map(|()| address),
        }
    }

    unsafe fn free(&self, queue: Handle, address: u64, _: usize) {
        let _ = if self.context.has_pools {
            driver!(self, cuMemFreeAsync(address, queue.raw()))
        } else {
            driver!(self, cuStreamSynchronize(queue.raw()))
                .and_then(|()| driver!(self, cuMemFree_v2(address)))
        };
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8> {
        let mut memory = ptr::null_mut();
        driver!(self, cuMemHostAlloc(&mut memory, bytes, 0)).map_err(|error| match error {
            Error::Driver { code: OUT_OF_MEMORY | INVALID_VALUE, .. } => Error::OutOfPinnedMemory { bytes },
            error => error,
        })?;
        Ok(memory.cast())
    }

    unsafe fn free_pinned(&self, memory: *mut u8, _: usize) {
        let _ = driver!(self, cuMemFreeHost(memory.cast()));
    }

    unsafe fn write(&self, queue: Handle, address: u64, source: *const [u8]) -> Result<()> {
        driver!(self, cuMemcpyHtoDAsync_v2(address, source.cast(), source.len(), queue.raw()))
    }

    unsafe fn read(&self, queue: Handle, address: u64, target: *mut [u8]) -> Result<()> {
        driver!(self, cuMemcpyDtoHAsync_v2(target.cast(), address, target.len(), queue.raw()))
    }

    unsafe fn record_event(&self, queue: Handle) -> Result<Handle> {
        let mut event = ptr::null_mut();
        driver!(self, cuEventCreate(&mut event, 0))?;
        driver!(self, cuEventRecord(event, queue.raw()))
            .inspect_err(|_| drop(driver!(self, cuEventDestroy_v2(event))))?;
        Ok(Handle::from_raw(event))
    }

    unsafe fn destroy_event(&self, event: Handle) {
        let _ = driver!(self, cuEventDestroy_v2(event.raw()));
    }

    unsafe fn wait_event(&self, queue: Handle, event: Handle) -> Result<()> {
        driver!(self, cuStreamWaitEvent(queue.raw(), event.raw(), 0))
    }

    unsafe fn synchronize_event(&self, event: Handle) -> Result<()> {
        driver!(self, cuEventSynchronize(event.raw()))
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        let mut milliseconds = 0.0;
        self.context.enter(|library| {
            // SAFETY: the caller vouches for the events.
            let code = unsafe { (library.event_elapsed_time)(&mut milliseconds, start.raw(), end.raw()) };
            library.check("cuEventElapsedTime", code)
        })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    unsafe fn create_graph(&self, commands: &mut dyn Iterator<Item = Command>) -> Result<Handle> {
        let commands: Vec<Command> = commands.collect();
        for command in &commands {
            if let Command::Launch { variant, .. } = command {
                self.load(variant)?;
            }
        }
        // A queue of its own, so that nothing that another thread queues can stray into the graph.
        let queue = self.create_queue()?;
        // SAFETY: the queue is new, and the caller vouches for the commands.
        unsafe {
            let graph = self.capture(queue, &commands);
            self.destroy_queue(queue);
            graph
        }
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        let _ = driver!(self, cuGraphExecDestroy(graph.raw()));
    }

    unsafe fn replay(
        &self,
        queue: Handle,
        graph: Handle,
        _: &mut dyn Iterator<Item = Command>,
    ) -> Result<()> {
        driver!(self, cuGraphLaunch(graph.raw(), queue.raw()))
    }
}
