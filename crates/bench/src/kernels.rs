//! The kernels of a case, and what each takes of an SM.

use ferrokern::{Device, Plan};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Kernels {
    /// Each kernel once, in order. Empty for a case of many ops.
    pub launched: Vec<Kernel>,
    /// The plan's slow paths, and whatever the driver would not say.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kernel {
    pub name: String,
    pub blocks: u32,
    pub usage: Option<Usage>,
}

/// As in [`ferrokern::Resources`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub registers: u32,
    pub shared_bytes: u32,
    pub occupancy: f64,
}

impl Kernels {
    pub fn of(plan: &Plan, device: &Device) -> Self {
        let mut warnings: Vec<_> = plan.warnings.iter().map(|advice| format!("slow: {advice}")).collect();
        let mut launched = Vec::<Kernel>::new();
        for launch in &plan.launches {
            if launched.iter().any(|kernel| kernel.name == launch.kernel) {
                continue;
            }
            // The time is worth keeping without these.
            let resources = device.resources(launch).inspect_err(|error| warnings.push(error.to_string()));
            let usage = resources.ok().flatten().map(|resources| Usage {
                registers: resources.registers,
                shared_bytes: resources.shared_bytes,
                occupancy: resources.occupancy,
            });
            launched.push(Kernel { name: launch.kernel.to_owned(), blocks: launch.blocks, usage });
        }
        Self { launched, warnings }
    }
}
