//! The NVIDIA driver as a backend.

mod context;
mod foreign;
mod graph;
mod library;
mod modules;
mod queries;
mod support;
mod sys;

use std::ptr;
use std::time::Duration;

pub(super) use context::Context;
use ferrokern_simt::Variant;
use ferrokern_simt::tma::{Im2col, ROW_BYTES, TensorMap, TensorSpec};
pub(super) use foreign::is_due_to_a_capture;
use library::{Library, call};
use modules::Modules;
use sys::{AlignedMap, INVALID_VALUE, LaunchAttribute, LaunchConfig, OUT_OF_MEMORY};

use super::backend::{Backend, Command, CudaContext, ForeignWork, Grid, Handle};
use crate::{Arch, Error, PlannedLaunch, Properties, Resources, Result};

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
    pub fn new(context: Context) -> Result<Self> {
        let mut gpu = Self { modules: Modules::default(), context };
        if gpu.properties().arch == Arch::Sm90 {
            let (limits, properties) = (queries::cluster_limits(&gpu)?, &mut gpu.context.properties);
            (properties.blocks_per_cluster, properties.clustered_sm_count) = limits;
        }
        Ok(gpu)
    }

    fn build_of(&self, variant: &Variant) -> Result<Arch> {
        self.properties().arch.build_of(variant).ok_or_else(|| Error::Unsupported {
            found: self.properties().to_string(),
            needed: format!("Hopper, for {},", variant.name),
        })
    }

    /// Loads the kernel on its first use. The context must be current.
    unsafe fn function(&self, variant: &'static Variant) -> Result<Handle> {
        // SAFETY: the context is current.
        unsafe { self.modules.function(self.context.library, self.build_of(variant)?, variant) }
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
        let (Grid { blocks, threads, cluster, shared_bytes }, none) = (grid, ptr::null());
        // SAFETY: the caller vouches for the queue and the parameters, which the driver copies at once.
        unsafe {
            let function = self.function(variant)?;
            if self.build_of(variant)? == Arch::Sm80 {
                return call!(
                    library,
                    cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, queue, &params, none)
                );
            }
            let attributes = [LaunchAttribute::dependent_launch(), LaunchAttribute::cluster(cluster)];
            let config = LaunchConfig {
                grid: [blocks, 1, 1],
                block: [threads, 1, 1],
                shared_bytes,
                stream: queue,
                attributes: attributes.as_ptr(),
                attribute_count: if cluster > 1 { 2 } else { 1 },
            };
            call!(library, cuda12.cuLaunchKernelEx(&config, function, &params, none))
        }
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

    fn context(&self) -> Option<&dyn CudaContext> {
        Some(&self.context)
    }

    fn is_loaded(&self, variant: &'static Variant) -> bool {
        self.modules.get(variant).is_some()
    }

    fn load(&self, variant: &'static Variant) -> Result<()> {
        // SAFETY: the context is current.
        self.context.enter(|_| unsafe { self.function(variant) }.map(drop))
    }

    fn resources(&self, variant: &'static Variant, launch: &PlannedLaunch) -> Result<Option<Resources>> {
        queries::resources(self, variant, launch).map(Some)
    }

    fn pci_bus_id(&self) -> Result<Option<String>> {
        queries::pci_bus_id(self).map(Some)
    }

    fn free_memory(&self) -> Result<Option<usize>> {
        let (mut free, mut total) = (0, 0);
        driver!(self, cuMemGetInfo_v2(&mut free, &mut total)).map(|()| Some(free))
    }

    fn tensor_map(&self, spec: &TensorSpec, im2col: Option<Im2col>) -> Result<TensorMap> {
        const SWIZZLE_128: u32 = 3;
        // Fetching 256 bytes at a time costs a stream of weights 3% on an H200, and gains nothing elsewhere.
        const PROMOTE_128: u32 = 2;
        const TF32: u32 = 11;
        // Other copies move bits, so the unsigned type of the right size serves: 1 is 16 bits, 2 is 32.
        let data_type = if spec.tf32 { TF32 } else { spec.element_bytes.ilog2() };
        let box_sizes = [ROW_BYTES / spec.element_bytes, spec.box_rows, spec.box_atoms, 1];
        // Each array has the length that a rank of 4 asks for.
        let (mut map, steps) = (AlignedMap([0; 16]), [1; 4]);
        if let Some(Im2col { lower, upper, steps: [across, down] }) = im2col {
            let steps = [1, across, down, 1];
            let encoded = driver!(
                self,
                cuda12.cuTensorMapEncodeIm2col(
                    &mut map,
                    data_type,
                    4,
                    spec.address,
                    spec.sizes.as_ptr(),
                    spec.strides.as_ptr(),
                    lower.as_ptr(),
                    upper.as_ptr(),
                    box_sizes[0],
                    spec.box_rows,
                    steps.as_ptr(),
                    0,
                    SWIZZLE_128,
                    PROMOTE_128,
                    0,
                )
            );
            return encoded.map(|()| TensorMap(map.0));
        }
        driver!(
            self,
            cuda12.cuTensorMapEncodeTiled(
                &mut map,
                data_type,
                4,
                spec.address,
                spec.sizes.as_ptr(),
                spec.strides.as_ptr(),
                box_sizes.as_ptr(),
                steps.as_ptr(),
                0,
                SWIZZLE_128,
                PROMOTE_128,
                0,
            )
        )?;
        Ok(TensorMap(map.0))
    }

    fn create_queue(&self) -> Result<Handle> {
        let mut stream = Handle::NULL;
        driver!(self, cuStreamCreate(&mut stream, sys::STREAM_NON_BLOCKING)).map(|()| stream)
    }

    unsafe fn is_capturing(&self, queue: Handle) -> Result<bool> {
        // SAFETY: the caller vouches for the queue.
        unsafe { self.context.is_capturing(queue) }
    }

    unsafe fn destroy_queue(&self, queue: Handle) {
        let _ = driver!(self, cuStreamDestroy_v2(queue));
    }

    unsafe fn synchronize(&self, queue: Handle) -> Result<()> {
        driver!(self, cuStreamSynchronize(queue))
    }

    unsafe fn run(&self, queue: Handle, command: Command) -> Result<()> {
        match command {
            Command::Zero { address, bytes } => {
                driver!(self, cuMemsetD8Async(address, 0, bytes, queue))
            }
            Command::Child(_) | Command::Host(_) => unreachable!("only a graph holds these"),
            Command::Launch { variant, grid, params, .. } => {
                // SAFETY: the context is current, and the caller vouches for the rest.
                self.context.enter(|library| unsafe { self.launch(library, queue, variant, grid, params) })
            }
        }
    }

    unsafe fn run_foreign(&self, queue: Handle, work: ForeignWork) -> Result<()> {
        self.context.enter(|_| {
            work(queue.raw());
            Ok(())
        })
    }

    unsafe fn store(&self, queue: Handle, address: u64, word: u32) -> Result<()> {
        // Driver 580 refuses `cuStreamWriteValue32` for this memory, which comes from a pool.
        driver!(self, cuMemsetD32Async(address, word, 1, queue))
    }

    unsafe fn allocate(&self, queue: Handle, bytes: usize) -> Result<u64> {
        let mut address = 0;
        if self.context.has_pools {
            match driver!(self, cuMemAllocAsync(&mut address, bytes, queue)) {
                // A pool has a limit of its own, which on Jetson is far below the device's memory.
                Err(Error::Driver { code: OUT_OF_MEMORY, .. }) => {}
                outcome => return outcome.map(|()| address),
            }
            // Memory from outside the pool is released only by a wait after its free.
            driver!(self, cuStreamSynchronize(queue))?;
        }
        match driver!(self, cuMemAlloc_v2(&mut address, bytes)) {
            Err(Error::Driver { code: OUT_OF_MEMORY, .. }) => Err(Error::OutOfMemory { bytes }),
            outcome => outcome.map(|()| address),
        }
    }

    unsafe fn free(&self, queue: Handle, address: u64, _: usize) {
        // `cuMemFreeAsync` also takes memory from outside a pool.
        let _ = if self.context.has_pools {
            driver!(self, cuMemFreeAsync(address, queue))
        } else {
            driver!(self, cuStreamSynchronize(queue)).and_then(|()| driver!(self, cuMemFree_v2(address)))
        };
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8> {
        let mut memory = ptr::null_mut();
        driver!(self, cuMemHostAlloc(&mut memory, bytes, 0)).map_err(|error| match error {
            Error::Driver { code: OUT_OF_MEMORY | INVALID_VALUE, .. } => Error::OutOfPinnedMemory { bytes },
            error => error,
        })?;
        Ok(memory)
    }

    unsafe fn free_pinned(&self, memory: *mut u8, _: usize) {
        let _ = driver!(self, cuMemFreeHost(memory));
    }

    unsafe fn write(&self, queue: Handle, address: u64, source: *const [u8]) -> Result<()> {
        driver!(self, cuMemcpyHtoDAsync_v2(address, source.cast(), source.len(), queue))
    }

    unsafe fn read(&self, queue: Handle, address: u64, target: *mut [u8]) -> Result<()> {
        driver!(self, cuMemcpyDtoHAsync_v2(target.cast(), address, target.len(), queue))
    }

    unsafe fn record_event(&self, queue: Handle) -> Result<Handle> {
        let mut event = Handle::NULL;
        driver!(self, cuEventCreate(&mut event, 0))?;
        driver!(self, cuEventRecord(event, queue))
            .inspect_err(|_| drop(driver!(self, cuEventDestroy_v2(event))))?;
        Ok(event)
    }

    unsafe fn has_passed(&self, event: Handle) -> Result<bool> {
        // Not through `call!`, since building the error for "not yet" would allocate inside a launch.
        // SAFETY: the caller vouches for the event.
        self.context.enter(|library| match unsafe { (library.functions.cuEventQuery)(event) } {
            sys::NOT_READY => Ok(false),
            code => library.check("cuEventQuery", code).map(|()| true),
        })
    }

    unsafe fn destroy_event(&self, event: Handle) {
        let _ = driver!(self, cuEventDestroy_v2(event));
    }

    unsafe fn wait_event(&self, queue: Handle, event: Handle) -> Result<()> {
        driver!(self, cuStreamWaitEvent(queue, event, 0))
    }

    unsafe fn synchronize_event(&self, event: Handle) -> Result<()> {
        driver!(self, cuEventSynchronize(event))
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        let mut milliseconds = 0.0;
        driver!(self, cuEventElapsedTime(&mut milliseconds, start, end))?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    unsafe fn create_graph(&self, commands: &mut dyn Iterator<Item = Command>) -> Result<Handle> {
        // SAFETY: the context is current, and the caller vouches for the commands.
        self.context.enter(|library| unsafe { self.build_graph(library, commands) })
    }

    unsafe fn capture_foreign(&self, work: ForeignWork) -> Result<Handle> {
        // SAFETY: the context is current.
        self.context.enter(|library| unsafe { Self::capture(library, work) })
    }

    unsafe fn destroy_child(&self, graph: Handle) {
        let _ = driver!(self, cuGraphDestroy(graph));
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        let _ = driver!(self, cuGraphExecDestroy(graph));
    }

    unsafe fn replay(
        &self,
        queue: Handle,
        graph: Handle,
        _: &mut dyn Iterator<Item = Command>,
    ) -> Result<()> {
        driver!(self, cuGraphLaunch(graph, queue))
    }
}
