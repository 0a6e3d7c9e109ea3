//! The choice between a GPU and the simulator.

use ferrokern::{Arch, Device};

use crate::{Error, Result};

/// Where a model runs. Either takes the portable kernels if `FERROKERN_ARCH` is `sm_80`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The first NVIDIA GPU
    #[default]
    Gpu,
    /// The same kernels, simulated on the CPU: slow, for checking
    Sim,
}

impl DeviceKind {
    /// Opens the device. A missing GPU is an error, never a reason to simulate.
    pub fn open(self) -> Result<Device> {
        self.open_nth(0)
    }

    /// The same for GPU number `ordinal`. The simulator has any number of devices.
    pub fn open_nth(self, ordinal: usize) -> Result<Device> {
        use ferrokern::Error::{NoDevice, NoDriver, Unsupported};
        match self {
            Self::Gpu => Device::open(ordinal).map_err(|error| match error {
                NoDriver { .. } | NoDevice { .. } | Unsupported { .. } => Error::NoGpu(error),
                _ => Error::Device(error),
            }),
            Self::Sim => {
                let portable = std::env::var_os("FERROKERN_ARCH").is_some_and(|name| name == "sm_80");
                Ok(Device::simulated(if portable { Arch::Sm80 } else { Arch::Sm90 }))
            }
        }
    }
}
