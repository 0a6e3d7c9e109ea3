//! The seam between this crate and what runs its kernels: the driver or the simulator.

use std::any::Any;
use std::ffi::c_void;
use std::time::Duration;

use ferrokern_simt::Variant;
use ferrokern_simt::tma::{Im2col, TensorMap, TensorSpec};

use super::extent::Extent;
use super::properties::{Properties, Resources};
use crate::{PlannedLaunch, Result};

/// A backend's own name for a queue, an event or a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(pub usize);

impl Handle {
    pub const NULL: Self = Self(0);
    /// The driver's legacy default stream.
    pub const LEGACY_STREAM: Self = Self(1);
    /// Names a different stream of the driver on each thread.
    pub const PER_THREAD_STREAM: Self = Self(2);

    pub fn from_raw<T>(raw: *mut T) -> Self {
        Self(raw.expose_provenance())
    }

    pub fn raw(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub cluster: u32,
    pub shared_bytes: u32,
}

/// Work that a queue can run and a graph can hold.
#[derive(Clone, Copy)]
pub(crate) enum Command<'a> {
    Launch {
        variant: &'static Variant,
        grid: Grid,
        params: *const u8,
        #[cfg_attr(not(feature = "sim"), allow(dead_code, reason = "only the simulator checks accesses"))]
        extents: &'a [Extent],
    },
    Zero {
        address: u64,
        bytes: usize,
    },
    /// A graph from [`Backend::capture_foreign`]. Only another graph can hold it.
    Child(Handle),
    /// Only the simulator's graphs hold it.
    Host(#[cfg_attr(not(feature = "sim"), allow(dead_code))] &'a HostWork),
}

/// Work that the host does on the simulator's memory, in the order of the queue that it is given.
pub(crate) type HostWork = dyn Fn(Handle) -> Result<()> + Send + Sync;

/// Another library's work, which queues itself on the stream that it is given. It does not unwind.
pub(crate) type ForeignWork<'a> = &'a mut dyn FnMut(*mut c_void);

/// Another library's object, held so that the driver's handle inside it stays valid.
pub(crate) type Keeper = Box<dyn Any + Send + Sync>;

/// What a GPU's driver can say about another library's handles.
pub(crate) trait CudaContext {
    #[cfg(feature = "cudarc")]
    fn handle(&self) -> Handle;
    /// Whether it is the GPU's primary context, which the CUDA runtime uses.
    #[cfg(feature = "nccl")]
    fn is_primary(&self) -> Result<bool>;
    /// Whether `stream`, which must be alive, is of this context. The default streams are of every context.
    unsafe fn has_stream(&self, stream: Handle) -> Result<bool>;
    /// Whether `address` lies in memory that was allocated in this context. That of a pool is in none.
    #[cfg(feature = "cust")]
    fn has_memory(&self, address: u64) -> Result<bool>;
}

/// Every method can be called from any thread.
///
/// An `unsafe` method needs live handles from this backend, and memory that stays allocated until the
/// queue has passed the call.
pub(crate) trait Backend: Send + Sync {
    fn properties(&self) -> &Properties;
    /// A GPU's CUDA context.
    fn context(&self) -> Option<&dyn CudaContext> {
        None
    }
    fn is_loaded(&self, variant: &'static Variant) -> bool;
    fn load(&self, variant: &'static Variant) -> Result<()>;
    fn tensor_map(&self, spec: &TensorSpec, im2col: Option<Im2col>) -> Result<TensorMap>;
    fn resources(&self, _: &'static Variant, _: &PlannedLaunch) -> Result<Option<Resources>> {
        Ok(None)
    }
    fn pci_bus_id(&self) -> Result<Option<String>> {
        Ok(None)
    }
    fn free_memory(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    fn create_queue(&self) -> Result<Handle>;
    unsafe fn destroy_queue(&self, queue: Handle);
    /// Whether the queue's owner is capturing it.
    unsafe fn is_capturing(&self, queue: Handle) -> Result<bool>;
    unsafe fn synchronize(&self, queue: Handle) -> Result<()>;
    unsafe fn run(&self, queue: Handle, command: Command) -> Result<()>;
    unsafe fn run_foreign(&self, queue: Handle, work: ForeignWork) -> Result<()>;
    /// Sets one word of device memory once the queue has come this far.
    unsafe fn store(&self, queue: Handle, address: u64, word: u32) -> Result<()>;

    /// At least one byte, aligned to 256, usable by what is queued next.
    unsafe fn allocate(&self, queue: Handle, bytes: usize) -> Result<u64>;
    /// Frees the memory once the queue has come this far.
    unsafe fn free(&self, queue: Handle, address: u64, bytes: usize);
    /// At least one byte of page-locked host memory, aligned to 256. Kernels reach it at the same address.
    fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8>;
    /// No queued copy may use the memory.
    unsafe fn free_pinned(&self, memory: *mut u8, bytes: usize);
    /// The host's bytes must stay valid until the queue has passed the call.
    unsafe fn write(&self, queue: Handle, address: u64, source: *const [u8]) -> Result<()>;
    /// The host's bytes must stay valid until the queue has passed the call.
    unsafe fn read(&self, queue: Handle, address: u64, target: *mut [u8]) -> Result<()>;

    unsafe fn record_event(&self, queue: Handle) -> Result<Handle>;
    unsafe fn destroy_event(&self, event: Handle);
    unsafe fn wait_event(&self, queue: Handle, event: Handle) -> Result<()>;
    /// Does not block. It fails if the work before the event has.
    unsafe fn has_passed(&self, event: Handle) -> Result<bool>;
    unsafe fn synchronize_event(&self, event: Handle) -> Result<()>;
    /// Both events have passed. Zero if `end` came first.
    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration>;

    unsafe fn create_graph(&self, commands: &mut dyn Iterator<Item = Command>) -> Result<Handle>;
    /// What `work` queues, as a graph that is not executable.
    unsafe fn capture_foreign(&self, work: ForeignWork) -> Result<Handle>;
    unsafe fn destroy_child(&self, graph: Handle);
    /// No replay of it may be in flight.
    unsafe fn destroy_graph(&self, graph: Handle);
    /// `commands` are those that the graph was created from.
    unsafe fn replay(
        &self,
        queue: Handle,
        graph: Handle,
        commands: &mut dyn Iterator<Item = Command>,
    ) -> Result<()>;
}
