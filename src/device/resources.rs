//! What the driver knows about a kernel and a GPU, for profiling.

use super::Device;
use crate::error::Argument;
use crate::{PlannedLaunch, Result};

/// What a kernel takes of an SM, as the driver has compiled it for one GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resources {
    /// Registers of a thread, when its block starts.
    pub registers: u32,
    /// Shared memory of a block.
    pub shared_bytes: u32,
    /// The blocks that fit an SM together.
    pub blocks_per_sm: u32,
    /// The share of an SM's threads that those blocks take, up to 1.
    pub occupancy: f64,
}

impl Device {
    /// Loads the kernel of `launch`, and asks the driver what it takes. The simulator gives `None`.
    ///
    /// ```
    /// use ferrokern::{Op, Softmax};
    ///
    /// # let device = ferrokern::Device::simulated(ferrokern::Arch::Sm80);
    /// let x = device.stream()?.zeros::<f32, 2>([4, 64])?;
    /// for launch in Softmax::new(&x).plan(&x)?.launches {
    ///     println!("{launch}: {:?}", device.resources(&launch)?);
    /// }
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn resources(&self, launch: &PlannedLaunch) -> Result<Option<Resources>> {
        let unknown = || Argument("Device::resources", "launch").bad_value(launch.kernel, "a plan's kernel");
        let variant = ferrokern_kernels::variants().find(|variant| variant.name == launch.kernel);
        self.backend().resources(variant.ok_or_else(unknown)?, launch)
    }

    /// The GPU's address, such as `0000:1B:00.0`, by which NVML and `nvidia-smi` find it: they may number the
    /// GPUs otherwise than CUDA does. The simulator gives `None`.
    pub fn pci_bus_id(&self) -> Result<Option<String>> {
        self.backend().pci_bus_id()
    }
}
