//! How fast the GPU can go, and how near a case comes.
//!
//! Every roof is measured with ferrokern's own kernels, so it is a rate that was reached, not the data sheet's.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Report, Row};
use crate::case::{Case, Dtype};
use crate::families;

/// Long enough that its start and its end do not show.
pub const COPY: &str = "copy/f32/8192x8192";
pub const LAUNCH: &str = "copy/f32/1x4";
/// A case under this share of its roof keeps neither the memory nor the arithmetic busy.
const BUSY: f64 = 0.5;

/// What multiplies a case's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Unit {
    I8,
    E4m3,
    Half,
    Tf32,
    F32,
}

impl Unit {
    pub fn of(case: &Case) -> Self {
        match case.dtype {
            // Quantized weights alone are decoded to 16 bits.
            Dtype::F16 | Dtype::Bf16 | Dtype::W4a16 | Dtype::WeightOnly(_) => Self::Half,
            Dtype::F32 if case.option.as_deref() == Some("tf32") => Self::Tf32,
            Dtype::F32 => Self::F32,
            Dtype::I8 => Self::I8,
            // Attention widens an FP8 cache.
            Dtype::E4m3 if ["serve", "mla"].contains(&case.op.as_str()) => Self::Half,
            Dtype::E4m3 | Dtype::E4m3Blocks => Self::E4m3,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::I8 => "i8",
            Self::E4m3 => "e4m3",
            Self::Half => "16-bit",
            Self::Tf32 => "tf32",
            Self::F32 => "f32",
        }
    }

    fn probe(self) -> &'static str {
        match self {
            Self::I8 => "linear/i8/4096x4096x4096",
            Self::E4m3 => "linear/e4m3/4096x4096x4096",
            Self::Half => "linear/bf16/4096x4096x4096",
            Self::Tf32 => "linear/f32/4096x4096x4096/tf32",
            Self::F32 => "linear/f32/4096x4096x4096",
        }
    }
}

/// The cases that measure the roofs of `cases`, and the 16-bit one in any event.
pub fn probes(cases: &[Case]) -> Vec<Case> {
    let multiplies =
        |case: &&Case| matches!(families::find(case), Ok(Some(work)) if work.operations.is_some());
    let units: BTreeSet<_> = cases.iter().filter(multiplies).map(Unit::of).chain([Unit::Half]).collect();
    let names = [COPY, LAUNCH].into_iter().chain(units.into_iter().map(Unit::probe));
    names.map(|name| name.parse().expect("a probe is well formed")).collect()
}

#[derive(Debug)]
pub struct Roofs {
    pub gigabytes_per_second: f64,
    /// Of a kernel that does next to nothing, in a graph.
    pub launch_microseconds: f64,
    /// The best rate of the probe or of any case, for each unit whose probe was timed.
    pub teraflops: BTreeMap<Unit, f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    Memory,
    Compute,
    Latency,
}

impl Roofs {
    pub fn of(Report { probes, rows, .. }: &Report) -> Result<Self> {
        let probe = |name: &str| {
            probes
                .iter()
                .find(|row| row.name == name)
                .with_context(|| format!("no roof: {name} was not timed"))
        };
        let rate = |row: &Row| Some((row.arithmetic?.unit, row.teraflops()?));
        let mut teraflops: BTreeMap<_, _> = probes.iter().filter_map(rate).collect();
        for (unit, reached) in rows.iter().filter_map(rate) {
            teraflops.entry(unit).and_modify(|roof| *roof = roof.max(reached));
        }
        Ok(Self {
            gigabytes_per_second: probe(COPY)?.gigabytes_per_second(),
            launch_microseconds: probe(LAUNCH)?.time(),
            teraflops,
        })
    }

    /// The row's share of its nearer roof, and what bounds it. `None` if its unit has no roof.
    pub fn judge(&self, row: &Row) -> Option<(f64, Bound)> {
        let of_memory = row.gigabytes_per_second() / self.gigabytes_per_second;
        let of_compute = match row.arithmetic {
            Some(arithmetic) => row.teraflops()? / self.teraflops.get(&arithmetic.unit)?,
            None => 0.0,
        };
        let (share, nearer) =
            if of_compute > of_memory { (of_compute, Bound::Compute) } else { (of_memory, Bound::Memory) };
        Some((share, if share < BUSY { Bound::Latency } else { nearer }))
    }
}

#[cfg(test)]
mod tests {
    use super::super::Arithmetic;
    use super::*;

    /// A case that takes 1000 µs.
    fn row(name: &str, gigabytes_per_second: usize, rate: Option<(Unit, f64)>) -> Row {
        Row {
            name: name.to_owned(),
            microseconds: 1000.0,
            bytes: gigabytes_per_second * 1_000_000,
            arithmetic: rate.map(|(unit, teraflops)| Arithmetic { unit, operations: teraflops * 1e9 }),
            sustained: None,
            kernels: Default::default(),
        }
    }

    #[test]
    fn a_case_is_held_against_the_nearer_roof_of_its_own_type() {
        let product = |rate| row("", 100, Some(rate));
        let (half, exact) = (product((Unit::Half, 700.0)), product((Unit::F32, 50.0)));
        let probes = vec![row(COPY, 4000, None), row(LAUNCH, 0, None), half, exact];
        let rows = vec![product((Unit::Half, 800.0)), product((Unit::I8, 10.0))];
        let roofs = Roofs::of(&Report { device: String::new(), probes, rows }).unwrap();
        for (row, verdict) in [
            (row("", 3000, None), Some((0.75, Bound::Memory))),
            (row("", 1000, None), Some((0.25, Bound::Latency))),
            (row("", 3000, Some((Unit::Half, 400.0))), Some((0.75, Bound::Memory))),
            (product((Unit::Half, 600.0)), Some((0.75, Bound::Compute))),
            (product((Unit::Half, 40.0)), Some((0.05, Bound::Latency))),
            (product((Unit::F32, 40.0)), Some((0.8, Bound::Compute))),
            (product((Unit::I8, 10.0)), None),
        ] {
            assert_eq!(roofs.judge(&row), verdict, "{row:?}");
        }
    }

    #[test]
    fn only_the_units_that_the_cases_multiply_on_are_probed() {
        let cases = ["softmax/f32/8x8", "linear/f32/8x8x8/tf32", "linear/w4a16/1x8x128", "linear/i8/8x8x16"];
        let probes = probes(&cases.map(|name| name.parse().unwrap()));
        let units = [Unit::I8, Unit::Half, Unit::Tf32];
        assert!(
            probes.iter().map(|case| &case.name).eq([COPY, LAUNCH].into_iter().chain(units.map(Unit::probe)))
        );
    }

    #[test]
    fn every_probe_is_a_case_of_its_unit() {
        for unit in [Unit::I8, Unit::E4m3, Unit::Half, Unit::Tf32, Unit::F32] {
            let case = unit.probe().parse().unwrap();
            assert!(Unit::of(&case) == unit && families::find(&case).unwrap().is_some(), "{unit:?}");
        }
    }
}
