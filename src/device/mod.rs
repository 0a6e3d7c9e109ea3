//! Devices, streams, events and graphs, over a GPU or the simulator.

mod backend;
mod deferred;
mod driver;
mod event;
mod faults;
mod foreign;
mod graph;
mod memory;
mod pinned;
mod properties;
mod resources;
#[cfg(feature = "sim")]
mod simulator;
mod stream;
mod timeline;
mod transfer;

use std::fmt;
use std::ptr;
use std::sync::{Arc, Mutex};

use backend::Backend;
pub(crate) use backend::{Grid, Handle};
use driver::{Context, Gpu};
pub use event::Event;
pub use faults::BadRow;
use faults::{LOG_BYTES, Taint};
pub(crate) use faults::{Role, Ticket, Turn};
use ferrokern_simt::tma::{TensorMap, TensorSpec};
pub(crate) use foreign::{Keeper, Owner, Terms};
pub use graph::Graph;
pub(crate) use memory::{Allocation, Extent, Operand, Operands};
pub use pinned::Pinned;
pub use properties::{Arch, Properties};
pub use resources::Resources;
#[cfg(feature = "sim")]
pub use simulator::Simulator;
pub use stream::Stream;
use timeline::{Timeline, lock};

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

    /// A device that runs the kernels of `arch` on the CPU. See [`Simulator`].
    #[cfg(feature = "sim")]
    pub fn simulated(arch: Arch) -> Self {
        Simulator::new(arch).open()
    }

    /// What the device is.
    pub fn properties(&self) -> &Properties {
        self.backend().properties()
    }

    /// A new stream. It allocates [`Properties::scratch_bytes`].
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(Timeline::new(self)?)
    }

    /// Loads every kernel now. Otherwise each is loaded by its first launch.
    ///
    /// The driver compiles a kernel the first time a machine loads it, and keeps the result on disk.
    pub fn preload(&self) -> Result<()> {
        let arch = self.properties().arch;
        let mut variants = ferrokern_kernels::variants().filter(|variant| arch.build_of(variant).is_some());
        variants.try_for_each(|variant| self.backend().load(variant))
    }

    pub(crate) fn tensor_map(&self, spec: &TensorSpec) -> Result<TensorMap> {
        self.backend().tensor_map(spec)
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
