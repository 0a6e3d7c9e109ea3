//! What became of a case, as a line to print and as an entry in the results.

use std::fmt;
use std::sync::RwLock;
use std::time::Duration;

use ferrokern::{Error, Stream};
use serde_json::{Value, json};

use crate::kernels::Kernels;
use crate::method::Checked;
use crate::sensors::Sensors;
use crate::sustained::Sustained;
use crate::workload::{Failure, Workload};

/// What to measure beside a burst.
#[derive(Default)]
pub struct Extras {
    pub naive: bool,
    pub sustained: Option<Duration>,
    pub sensors: Option<Sensors>,
    pub kernels: bool,
}

#[derive(Debug)]
pub enum Outcome {
    Timed(Timing),
    /// With the reason.
    Unsupported(String),
    Failed(Failure),
}

#[derive(Debug, Default)]
pub struct Timing {
    pub microseconds: f64,
    pub bytes: usize,
    pub operations: Option<f64>,
    pub sustained: Option<Sustained>,
    pub kernels: Kernels,
    /// If asked for. A naive kernel can run out of memory where the tuned one does not.
    naive: Option<Result<f64, Failure>>,
}

impl Outcome {
    /// Checks the workload, and times it if it is right.
    ///
    /// Threads share the `gpu` while they prepare their cases, and have it alone while they time one.
    pub fn measure(stream: &Stream, workload: Option<&Workload>, extras: &Extras, gpu: &RwLock<()>) -> Self {
        let Some(workload) = workload else {
            return Self::Unsupported("ferrokern has no such op, type or option".to_owned());
        };
        let prepared = Checked::new(stream, workload, gpu);
        let _alone = gpu.write();
        let mut checked = match prepared {
            Ok(checked) => checked,
            Err(Failure::Library(Error::Shape(refusal))) => return Self::Unsupported(refusal.to_string()),
            Err(failure) => return Self::Failed(failure),
        };
        let mut time = || {
            let microseconds = checked.time()?;
            let sustain = |duration| checked.sustain(microseconds, duration, extras.sensors.as_ref());
            let sustained = extras.sustained.map(sustain).transpose()?;
            let plan = if extras.kernels { checked.plan()? } else { Default::default() };
            let naive = extras.naive.then(|| checked.time_naive());
            Ok(Timing {
                microseconds,
                bytes: checked.bytes,
                operations: workload.operations,
                sustained,
                kernels: Kernels::of(&plan, stream.device()),
                naive: naive.filter(|time| !matches!(time, Err(Failure::NoNaive))),
            })
        };
        time().map_or_else(Self::Failed, Self::Timed)
    }

    pub fn has_failure(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Timed(Timing { naive: Some(Err(_)), .. }))
    }
}

impl Timing {
    /// Microseconds by contender, rounded as the peers' are. `compare.py` reads only `ferrokern`.
    pub fn to_json(&self) -> Value {
        let rounded = |microseconds: f64| json!((microseconds * 100.0).round() / 100.0);
        let mut entry = json!({ "ferrokern": rounded(self.microseconds) });
        if let Some(Ok(naive)) = self.naive {
            entry["naive"] = rounded(naive);
        }
        if let Some(sustained) = self.sustained {
            entry["sustained"] = rounded(sustained.microseconds);
        }
        entry
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Timed(timing) => timing.fmt(f),
            Self::Unsupported(reason) => write!(f, "unsupported: {reason}"),
            Self::Failed(failure) => write!(f, "FAILED: {failure}"),
        }
    }
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let time = self.microseconds;
        write!(f, "{time:9.2} µs {:6.0} GB/s", self.bytes as f64 / time / 1e3)?;
        if let Some(operations) = self.operations {
            write!(f, " {:6.1} TFLOP/s", operations / time / 1e6)?;
        }
        match &self.naive {
            Some(Ok(naive)) => write!(f, "  {:.1}x naive ({naive:.2} µs)", naive / time),
            Some(Err(failure)) => write!(f, "  naive FAILED: {failure}"),
            None => Ok(()),
        }?;
        self.sustained.map_or(Ok(()), |sustained| write!(f, "  {sustained}"))
    }
}

#[cfg(test)]
mod tests {
    use ferrokern::{Arch, Device};

    use super::*;
    use crate::families;
    use crate::workload::{Action, Verdict};

    fn measure(workload: Option<Workload>) -> Outcome {
        Outcome::measure(
            &Device::simulated(Arch::Sm80).stream().unwrap(),
            workload.as_ref(),
            &Extras { naive: true, ..Extras::default() },
            &RwLock::new(()),
        )
    }

    #[test]
    fn a_timing_shows_in_hardware_units_and_in_the_results() {
        let timing = Timing {
            microseconds: 200.004,
            bytes: 100_000_000,
            operations: Some(1e11),
            naive: Some(Ok(5000.0)),
            ..Timing::default()
        };
        assert_eq!(timing.to_string(), "   200.00 µs    500 GB/s  500.0 TFLOP/s  25.0x naive (5000.00 µs)");
        assert_eq!(timing.to_json(), json!({ "ferrokern": 200.0, "naive": 5000.0 }));
        let plain = Timing { naive: None, ..timing };
        assert_eq!(plain.to_json(), json!({ "ferrokern": 200.0 }));

        // The peers are timed in bursts, so that figure stays.
        let sustained = Some(Sustained { microseconds: 240.0, drift: 0.0, reading: Default::default() });
        let both = Timing { sustained, ..plain };
        assert!(both.to_string().ends_with("TFLOP/s  sustained 240.00 µs"), "{both}");
        assert_eq!(both.to_json(), json!({ "ferrokern": 200.0, "sustained": 240.0 }));
    }

    #[test]
    fn a_missing_op_or_a_refused_shape_is_unsupported() {
        for name in ["fft/f32/8", "attention/f16/1x1x1x4x7"] {
            let outcome = measure(families::find(&name.parse().unwrap()).unwrap());
            assert!(
                matches!(outcome, Outcome::Unsupported(_)) && !outcome.has_failure(),
                "{name}: {outcome}"
            );
        }
    }

    #[test]
    fn a_case_that_fails_its_check_is_not_launched_again() {
        let wrong = |_: &Stream, action: Action| match action {
            Action::Check => Ok(Box::new(|| Err(Failure::Wrong(Default::default()))) as Verdict),
            _ => panic!("{action:?} after a failed check"),
        };
        let outcome =
            measure(Some(Workload { operations: None, buffer_set: Box::new(move |_| Ok(Box::new(wrong))) }));
        assert!(matches!(outcome, Outcome::Failed(Failure::Wrong(_))) && outcome.has_failure());
    }
}
