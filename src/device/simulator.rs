//! The simulator as a backend. Work runs when it is queued, so every queue is always idle.

use std::alloc::{self, Layout};
use std::num::NonZeroU32;
use std::ptr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use ferrokern_simt::tma::{Im2col, TensorMap, TensorSpec};
use ferrokern_simt::{Variant, sim};

use super::backend::{Backend, Command, ForeignWork, Handle};
use super::extent::Extent;
use super::lock::lock;
use super::{Arch, Device, Properties};
use crate::{Error, Result};

/// Sets up a device that runs the real kernels on the CPU, to test code on a machine without a GPU.
///
/// It is a checking tool, thousands of times slower than a GPU. Optimise it in debug builds too:
///
/// ```toml
/// [profile.dev.package]
/// ferrokern-kernels.opt-level = 2
/// ferrokern-simt.opt-level = 3
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Simulator {
    arch: Arch,
    sm_count: u32,
    shared_bytes_per_block: u32,
    seed: u64,
}

impl Simulator {
    /// A small GPU of `arch`: eight SMs, with the least shared memory that the architecture promises.
    pub fn new(arch: Arch) -> Self {
        Self { arch, sm_count: 8, shared_bytes_per_block: 0, seed: 0 }
    }

    /// Sets the number of SMs, which the choice of kernels and grids depends on. No cluster has more blocks.
    pub fn sm_count(self, count: NonZeroU32) -> Self {
        Self { sm_count: count.get(), ..self }
    }

    /// Raises the most shared memory of a block to `bytes`, which the choice of kernels depends on too. It never has
    /// less than the architecture promises.
    pub fn shared_bytes_per_block(self, bytes: u32) -> Self {
        Self { shared_bytes_per_block: bytes, ..self }
    }

    /// Sets the seed of the order in which blocks and warps run.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The device.
    pub fn open(self) -> Device {
        let properties = Properties {
            name: "simulator".to_owned(),
            arch: self.arch,
            sm_count: self.sm_count,
            shared_bytes_per_block: self.shared_bytes_per_block.max(match self.arch {
                Arch::Sm80 => Variant::PORTABLE_SHARED_BYTES,
                Arch::Sm90 => Variant::HOPPER_SHARED_BYTES,
            }),
            blocks_per_cluster: match self.arch {
                Arch::Sm80 => 1,
                Arch::Sm90 => self.sm_count.min(Variant::MAX_CLUSTER),
            },
            // Such clusters leave 12 of an H100's 132 SMs idle.
            clustered_sm_count: self.sm_count - self.sm_count / 11,
            // An H100's share for each SM.
            memory_bytes_per_second: 25_400_000_000 * u64::from(self.sm_count),
            simulated: true,
        };
        Device::new(Simulated { properties, opened: Instant::now(), next_seed: Mutex::new(self.seed) })
    }
}

impl Device {
    /// A device that runs the kernels of `arch` on the CPU. See [`Simulator`].
    pub fn simulated(arch: Arch) -> Self {
        Simulator::new(arch).open()
    }
}

struct Simulated {
    properties: Properties,
    opened: Instant,
    /// Held during every access to the device's memory, so that host threads never race on it.
    next_seed: Mutex<u64>,
}

#[cfg(test)]
thread_local! {
    /// The queue that a test pretends another library is capturing.
    pub(super) static CAPTURED: std::cell::Cell<Option<Handle>> = const { std::cell::Cell::new(None) };
}

fn host(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

fn layout(bytes: usize) -> Result<Layout> {
    Layout::from_size_align(bytes, 256).map_err(|_| Error::OutOfMemory { bytes })
}

impl Backend for Simulated {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn is_loaded(&self, _: &'static Variant) -> bool {
        true
    }

    fn load(&self, _: &'static Variant) -> Result<()> {
        Ok(())
    }

    fn tensor_map(&self, spec: &TensorSpec, im2col: Option<Im2col>) -> Result<TensorMap> {
        Ok(sim::encode_tensor_map(spec, im2col))
    }

    fn create_queue(&self) -> Result<Handle> {
        Ok(Handle(0))
    }

    unsafe fn destroy_queue(&self, _: Handle) {}

    #[cfg_attr(not(test), allow(unused_variables))]
    unsafe fn is_capturing(&self, queue: Handle) -> Result<bool> {
        #[cfg(test)]
        return Ok(CAPTURED.get() == Some(queue));
        #[cfg(not(test))]
        Ok(false)
    }

    unsafe fn synchronize(&self, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn run(&self, queue: Handle, command: Command) -> Result<()> {
        let mut seed = lock(&self.next_seed);
        match command {
            Command::Host(work) => {
                // It waits for other ranks, which may be on this device.
                drop(seed);
                work(queue)
            }
            Command::Zero { address, bytes } => {
                // SAFETY: the caller vouches for the memory.
                unsafe { host(address).write_bytes(0, bytes) };
                Ok(())
            }
            Command::Child(_) => unreachable!("the simulator captures no foreign work"),
            Command::Launch { variant, grid, .. } if grid.cluster > self.properties.blocks_per_cluster => {
                Err(Error::KernelFault {
                    description: format!("{}: its cluster is too large for the device", variant.name),
                })
            }
            Command::Launch { variant, grid, params, extents } => {
                let region = |e: &Extent| sim::Region::new(e.address, e.element_bytes, &e.axes, e.writable);
                let regions: Vec<_> = extents.iter().map(region).collect();
                *seed = seed.wrapping_add(1);
                let launch = sim::Launch {
                    variant,
                    params,
                    blocks: grid.blocks,
                    threads: grid.threads,
                    cluster: grid.cluster,
                    shared_bytes: grid.shared_bytes,
                    shared_limit: self.properties.shared_bytes_per_block,
                    dependent: self.properties.arch.build_of(variant) == Some(Arch::Sm90),
                    regions: &regions,
                    seed: *seed,
                };
                // SAFETY: the caller vouches for the parameters and the memory, and the lock is held.
                unsafe { sim::run(&launch) }
                    .map_err(|fault| Error::KernelFault { description: fault.to_string() })
            }
        }
    }

    unsafe fn run_foreign(&self, _: Handle, work: ForeignWork) -> Result<()> {
        let _exclusive = lock(&self.next_seed);
        work(ptr::null_mut());
        Ok(())
    }

    unsafe fn store(&self, queue: Handle, address: u64, word: u32) -> Result<()> {
        // SAFETY: the caller vouches for the memory, and the copy is done at once.
        unsafe { self.write(queue, address, &word.to_ne_bytes()[..]) }
    }

    unsafe fn allocate(&self, _: Handle, bytes: usize) -> Result<u64> {
        // SAFETY: the size is not zero.
        let memory = unsafe { alloc::alloc(layout(bytes)?) };
        if memory.is_null() {
            return Err(Error::OutOfMemory { bytes });
        }
        // SAFETY: just allocated. All bits set is NaN, which shows up a kernel that reads before it writes.
        unsafe { memory.write_bytes(0xff, bytes) };
        Ok(memory.expose_provenance() as u64)
    }

    unsafe fn free(&self, _: Handle, address: u64, bytes: usize) {
        if let Ok(layout) = layout(bytes) {
            // SAFETY: it came from `allocate` with this size.
            unsafe { alloc::dealloc(host(address), layout) }
        }
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8> {
        // SAFETY: the simulator's memory is the host's, and it has no queues.
        unsafe { self.allocate(Handle(0), bytes) }.map(host).map_err(|_| Error::OutOfPinnedMemory { bytes })
    }

    unsafe fn free_pinned(&self, memory: *mut u8, bytes: usize) {
        // SAFETY: it came from `allocate` with this size.
        unsafe { self.free(Handle(0), memory.expose_provenance() as u64, bytes) }
    }

    unsafe fn write(&self, _: Handle, address: u64, source: *const [u8]) -> Result<()> {
        let _exclusive = lock(&self.next_seed);
        // SAFETY: the caller vouches for both sides, which are different allocations, and the lock is held.
        unsafe { ptr::copy_nonoverlapping(source.cast(), host(address), source.len()) };
        Ok(())
    }

    unsafe fn read(&self, _: Handle, address: u64, target: *mut [u8]) -> Result<()> {
        let _exclusive = lock(&self.next_seed);
        // SAFETY: the caller vouches for both sides, which are different allocations, and the lock is held.
        unsafe { ptr::copy_nonoverlapping(host(address), target.cast(), target.len()) };
        Ok(())
    }

    /// An event is the time at which it was recorded.
    unsafe fn record_event(&self, _: Handle) -> Result<Handle> {
        Ok(Handle(self.opened.elapsed().as_nanos() as usize))
    }

    unsafe fn destroy_event(&self, _: Handle) {}

    unsafe fn wait_event(&self, _: Handle, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn has_passed(&self, _: Handle) -> Result<bool> {
        Ok(true)
    }

    unsafe fn synchronize_event(&self, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        Ok(Duration::from_nanos(end.0.saturating_sub(start.0) as u64))
    }

    unsafe fn create_graph(&self, _: &mut dyn Iterator<Item = Command>) -> Result<Handle> {
        Ok(Handle(0))
    }

    unsafe fn capture_foreign(&self, _: ForeignWork) -> Result<Handle> {
        let (found, needed) =
            ("the simulator".to_owned(), "a GPU, to record another library's work,".to_owned());
        Err(Error::Unsupported { found, needed })
    }

    unsafe fn destroy_child(&self, _: Handle) {}

    unsafe fn destroy_graph(&self, _: Handle) {}

    unsafe fn replay(
        &self,
        queue: Handle,
        _: Handle,
        commands: &mut dyn Iterator<Item = Command>,
    ) -> Result<()> {
        for command in commands {
            // SAFETY: the caller vouches for each command.
            unsafe { self.run(queue, command) }?;
        }
        Ok(())
    }
}
