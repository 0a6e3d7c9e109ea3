//! Devices, streams, events and graphs, over a GPU or the simulator.
//!
//! The modules stand in three groups, and none uses a later group.

// What runs kernels.
mod backend;
mod driver;
mod extent;
mod faults;
mod lock;
mod properties;
pub(crate) mod ptx;

// The order of work, and the life of memory.
mod checks;
mod deferred;
mod memory;
mod ranks;
mod recording;
mod stream;
mod timeline;

// The rest of the methods of `Device` and `Stream`, and the types that those return.
mod collectives;
mod communicator;
mod event;
mod foreign;
mod graph;
mod mapped;
mod pinned;
mod preload;
mod rendezvous;
mod resources;
#[cfg(feature = "sim")]
mod simulator;
mod transfer;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{fmt, ptr};

use backend::Backend;
pub(crate) use backend::{Grid, Handle};
pub(crate) use checks::{Ticket, Turn};
pub use communicator::Communicator;
use driver::{Context, Gpu};
pub use event::Event;
pub(crate) use extent::Extent;
pub use faults::BadRow;
pub(crate) use faults::Role;
use faults::{LOG_BYTES, Taint};
use ferrokern_simt::tma::{Im2col, TensorMap, TensorSpec};
pub use graph::Graph;
use lock::lock;
pub use mapped::Mapped;
pub(crate) use memory::{Allocation, Operand, Operands, Terms};
pub use pinned::Pinned;
pub use properties::{Arch, Properties, Resources};
pub(crate) use recording::Params;
pub use rendezvous::Rendezvous;
#[cfg(feature = "sim")]
pub use simulator::Simulator;
pub use stream::Stream;
pub(crate) use timeline::Owner;

use crate::Result;
use crate::error::Argument;

/// A GPU, or a simulated one. Clones are handles to the same device.
///
/// Tensors and streams belong to the `Device` that made them; opening one GPU twice gives two.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    backend: Box<dyn Backend>,
    /// The memory of dropped streams' fault logs. Freeing page-locked memory would wait for every stream.
    spare_logs: Mutex<Vec<usize>>,
    /// The taint of other libraries' memory, which has to outlast each borrow of it.
    borrowed: Arc<Taint>,
    is_batch_invariant: AtomicBool,
}

impl Drop for Shared {
    fn drop(&mut self) {
        for &address in lock(&self.spare_logs).iter() {
            // SAFETY: it came from this backend with this size, and its stream is gone.
            unsafe { self.backend.free_pinned(ptr::with_exposed_provenance_mut(address), LOG_BYTES) }
        }
    }
}

impl Device {
    /// Opens GPU number `ordinal` with the fastest kernels it can run.
    ///
    /// Setting the environment variable `FERROKERN_ARCH` to `sm_80` forces the portable kernels.
    ///
    /// # Errors
    /// If there is no driver, no such GPU, or either is too old: ferrokern needs compute capability
    /// 8.0 and a driver for CUDA 11.4.
    pub fn open(ordinal: usize) -> Result<Self> {
        Context::open(ordinal, forced_arch("Device::open")?).and_then(Self::on)
    }

    /// Opens GPU number `ordinal` with the kernels of `arch`.
    ///
    /// # Errors
    /// As [`open`](Self::open), and if the GPU or its driver cannot run `arch`.
    pub fn open_as(ordinal: usize, arch: Arch) -> Result<Self> {
        Context::open(ordinal, Some(arch)).and_then(Self::on)
    }

    fn on(context: Context) -> Result<Self> {
        Gpu::new(context).map(Self::new)
    }

    fn new(backend: impl Backend + 'static) -> Self {
        Self(Arc::new(Shared {
            backend: Box::new(backend),
            spare_logs: Mutex::default(),
            borrowed: Arc::default(),
            is_batch_invariant: AtomicBool::new(false),
        }))
    }

    fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    /// Page-locked zeros, for a stream's fault log.
    fn take_log_memory(&self) -> Result<usize> {
        let spare = lock(&self.0.spare_logs).pop();
        spare.map_or_else(|| self.pinned_zeros(LOG_BYTES), Ok)
    }

    /// The memory must hold zeros again, and no kernel may use it.
    fn return_log_memory(&self, address: usize) {
        lock(&self.0.spare_logs).push(address);
    }

    fn pinned_zeros(&self, bytes: usize) -> Result<usize> {
        let memory = self.backend().allocate_pinned(bytes)?;
        // SAFETY: just allocated.
        unsafe { memory.write_bytes(0, bytes) };
        Ok(memory.expose_provenance())
    }

    /// What the device is.
    pub fn properties(&self) -> &Properties {
        self.backend().properties()
    }

    /// Makes every op give a row the same bits whatever else is in its batch, wherever it stands there, and however its
    /// prompt was cut into chunks. It is off at first, since it costs some speed.
    ///
    /// It holds for later calls and plans on all of this device's streams. A graph keeps the kernels that it captured.
    pub fn set_batch_invariant(&self, is_on: bool) {
        self.0.is_batch_invariant.store(is_on, Ordering::Relaxed);
    }

    /// Whether [`set_batch_invariant`](Self::set_batch_invariant) is on.
    pub fn is_batch_invariant(&self) -> bool {
        self.0.is_batch_invariant.load(Ordering::Relaxed)
    }

    pub(crate) fn tensor_map(&self, spec: &TensorSpec) -> Result<TensorMap> {
        self.backend().tensor_map(spec, None)
    }

    pub(crate) fn im2col_map(&self, spec: &TensorSpec, im2col: Im2col) -> Result<TensorMap> {
        self.backend().tensor_map(spec, Some(im2col))
    }

    /// Requires `argument`, which lives on `other`, to live on this device.
    pub(crate) fn require_owns(&self, argument: Argument, other: &Device) -> Result<()> {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ok(());
        }
        let got = format!("its home on another `Device` ({})", other.properties());
        let expected = format!("the one that runs this call ({})", self.properties());
        Err(crate::Error::WrongDevice(argument.has(got, expected)))
    }
}

/// The kernels that the environment asks for.
fn forced_arch(call: &'static str) -> Result<Option<Arch>> {
    const VARIABLE: &str = "FERROKERN_ARCH";
    match std::env::var_os(VARIABLE).unwrap_or_default() {
        name if name.is_empty() => Ok(None),
        name if name == "sm_80" => Ok(Some(Arch::Sm80)),
        name if name == "sm_90a" || name == "sm_90" => Ok(Some(Arch::Sm90)),
        name => Err(Argument(call, VARIABLE).bad_value(name, "sm_80 or sm_90a")),
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Device").field(self.properties()).finish()
    }
}
