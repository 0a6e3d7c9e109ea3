//! A GPU's clocks, power and temperature. NVML is loaded at run time, and only read.

use std::fmt;

use anyhow::{Context, Result};
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use serde::{Deserialize, Serialize};

/// What holds a busy GPU below its top clock.
const CAUSES: [(ThrottleReasons, &str); 5] = [
    (ThrottleReasons::SW_POWER_CAP, "its power limit"),
    (ThrottleReasons::SW_THERMAL_SLOWDOWN.union(ThrottleReasons::HW_THERMAL_SLOWDOWN), "heat"),
    (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, "its power supply"),
    (ThrottleReasons::HW_SLOWDOWN, "a hardware slowdown"),
    (
        ThrottleReasons::APPLICATIONS_CLOCKS_SETTING
            .union(ThrottleReasons::DISPLAY_CLOCK_SETTING)
            .union(ThrottleReasons::SYNC_BOOST),
        "a clock setting",
    ),
];

pub struct Sensors {
    nvml: Nvml,
    index: u32,
}

/// Not every GPU has every sensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub sm_mhz: Option<u32>,
    pub top_sm_mhz: Option<u32>,
    pub memory_mhz: Option<u32>,
    pub watts: Option<u32>,
    pub celsius: Option<u32>,
    /// NVML's mask of reasons.
    pub throttling: Option<u64>,
}

impl Sensors {
    pub fn open(device: &ferrokern::Device) -> Result<Self> {
        let nvml = Nvml::init()?;
        let index = match nvml.device_count()? {
            1 => 0,
            // NVML numbers the GPUs in its own way, and ignores CUDA_VISIBLE_DEVICES.
            _ => nvml.device_by_pci_bus_id(device.pci_bus_id()?.context("this is no GPU")?)?.index()?,
        };
        nvml.device_by_index(index)?;
        Ok(Self { nvml, index })
    }

    pub fn read(&self) -> Reading {
        let Ok(gpu) = self.nvml.device_by_index(self.index) else { return Reading::default() };
        Reading {
            sm_mhz: gpu.clock_info(Clock::SM).ok(),
            top_sm_mhz: gpu.max_clock_info(Clock::SM).ok(),
            memory_mhz: gpu.clock_info(Clock::Memory).ok(),
            watts: gpu.power_usage().ok().map(|milliwatts| milliwatts / 1000),
            celsius: gpu.temperature(TemperatureSensor::Gpu).ok(),
            throttling: gpu.current_throttle_reasons().ok().map(|reasons| reasons.bits()),
        }
    }
}

/// Each part starts with a comma, so that a reading of nothing adds nothing to a line.
impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let values = [
            (", SMs at ", self.sm_mhz, " MHz"),
            (" of ", self.sm_mhz.and(self.top_sm_mhz), ""),
            (", memory at ", self.memory_mhz, " MHz"),
            (", ", self.watts, " W"),
            (", ", self.celsius, " °C"),
        ];
        for (before, value, unit) in values {
            value.map_or(Ok(()), |value| write!(f, "{before}{value}{unit}"))?;
        }
        let reasons = ThrottleReasons::from_bits_truncate(self.throttling.unwrap_or(0));
        let causes: Vec<_> =
            CAUSES.iter().filter(|(mask, _)| mask.intersects(reasons)).map(|&(_, cause)| cause).collect();
        if causes.is_empty() { Ok(()) } else { write!(f, ", THROTTLED by {}", causes.join(" and ")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_shows_the_sensors_that_answered_and_each_cause() {
        let with = |reasons: ThrottleReasons| Reading {
            sm_mhz: Some(1400),
            top_sm_mhz: Some(1980),
            celsius: Some(71),
            throttling: Some(reasons.bits()),
            ..Reading::default()
        };
        assert_eq!(Reading::default().to_string(), "");
        assert_eq!(with(ThrottleReasons::GPU_IDLE).to_string(), ", SMs at 1400 MHz of 1980, 71 °C");
        assert_eq!(
            with(ThrottleReasons::SW_POWER_CAP | ThrottleReasons::HW_THERMAL_SLOWDOWN).to_string(),
            ", SMs at 1400 MHz of 1980, 71 °C, THROTTLED by its power limit and heat"
        );
    }
}
