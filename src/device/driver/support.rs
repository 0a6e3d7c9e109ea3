//! Which kernels a driver and a GPU can run.

use crate::{Arch, Error, Result};

/// The portable kernels are PTX 7.4.
const PORTABLE_DRIVER: i32 = 11040;
/// Dependent launch inside a graph came with CUDA 12.3.
const HOPPER_DRIVER: i32 = 12030;

fn driver(version: i32) -> String {
    format!("a driver for CUDA {}.{}", version / 1000, version % 1000 / 10)
}

fn require_version(version: i32, oldest: i32) -> Result<()> {
    if version < oldest {
        return Err(Error::Unsupported { found: driver(version), needed: driver(oldest) + " or later" });
    }
    Ok(())
}

pub(super) fn require_driver(version: i32) -> Result<()> {
    require_version(version, PORTABLE_DRIVER)
}

/// The best kernels for the GPU, or the `wanted` ones if it can run them.
pub(super) fn choose_arch(
    version: i32,
    name: &str,
    capability: (u32, u32),
    wanted: Option<Arch>,
) -> Result<Arch> {
    let unsupported = |needed: &str| Error::Unsupported {
        found: format!("{name} with compute capability {}.{}", capability.0, capability.1),
        needed: needed.to_owned(),
    };
    if capability < (8, 0) {
        return Err(unsupported("compute capability 8.0 or later"));
    }
    // Code for sm_90a runs on Hopper alone, not on what came after it.
    let is_hopper = capability == (9, 0);
    match wanted {
        None if is_hopper && version >= HOPPER_DRIVER => Ok(Arch::Sm90),
        None | Some(Arch::Sm80) => Ok(Arch::Sm80),
        Some(Arch::Sm90) if is_hopper => require_version(version, HOPPER_DRIVER).map(|()| Arch::Sm90),
        Some(Arch::Sm90) => Err(unsupported("compute capability 9.0, for the sm_90a kernels,")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_driver_or_gpu_is_named_with_what_is_needed() {
        let driver = require_driver(11020).unwrap_err().to_string();
        assert_eq!(driver, "found a driver for CUDA 11.2, but a driver for CUDA 11.4 or later is needed");
        assert!(require_driver(11040).is_ok());
        let gpu = choose_arch(13000, "Tesla T4", (7, 5), None).unwrap_err().to_string();
        assert_eq!(
            gpu,
            "found Tesla T4 with compute capability 7.5, but compute capability 8.0 or later is needed"
        );
    }

    #[test]
    fn only_hopper_on_a_new_driver_gets_its_own_kernels() {
        let arch = |version, capability| choose_arch(version, "GPU", capability, None).unwrap();
        assert_eq!(arch(12030, (9, 0)), Arch::Sm90);
        for (version, capability) in
            [(11080, (9, 0)), (12020, (9, 0)), (11040, (8, 7)), (13000, (10, 0)), (13000, (12, 0))]
        {
            assert_eq!(arch(version, capability), Arch::Sm80, "{version} {capability:?}");
        }
    }

    #[test]
    fn a_forced_target_is_honoured_or_refused() {
        assert_eq!(choose_arch(13000, "H100", (9, 0), Some(Arch::Sm80)).unwrap(), Arch::Sm80);
        for (version, capability) in [(13000, (8, 0)), (12000, (9, 0))] {
            let refused = choose_arch(version, "GPU", capability, Some(Arch::Sm90));
            assert!(matches!(refused, Err(Error::Unsupported { .. })));
        }
    }
}
