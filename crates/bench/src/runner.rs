//! Takes the cases of a list through their checks and timings, on several threads.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, RwLock, mpsc};
use std::time::Duration;
use std::{fs, iter, thread};

use anyhow::{Context, Result, ensure};
use ferrokern::Device;
use serde_json::{Map, Value};

use crate::case::{self, Case};
use crate::families;
use crate::outcome::{Extras, Outcome};
use crate::sensors::Sensors;

/// What both forms of the command take.
#[derive(clap::Args)]
pub struct Options {
    /// Takes only the cases whose names contain one of these.
    #[arg(value_name = "SUBSTRING")]
    filters: Vec<String>,
    /// Also times one launch of the naive kernel, which can take seconds, as "naive".
    #[arg(long)]
    naive: bool,
    /// Also runs each case for this long without a pause, and times the end of that as "sustained". With NVML,
    /// shows the clocks and warns of throttling.
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    sustained: Option<Duration>,
    /// Runs every case under `Device::set_batch_invariant`.
    #[arg(long)]
    batch_invariant: bool,
    /// Prepares and checks this many cases at once, which takes more memory. Each is still timed alone.
    #[arg(long, env = "FERROKERN_JOBS", default_value = "1")]
    jobs: NonZero<usize>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a positive number of seconds")
}

impl Options {
    pub fn takes(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }

    /// The chosen cases of `text`, which was read from `list`.
    pub fn choose(&self, text: &str, list: &Path) -> Result<Vec<Case>> {
        let mut cases = case::parse_list(text, |case| families::find(&case).map(|_| case))
            .with_context(|| list.display().to_string())?;
        cases.retain(|case| self.takes(&case.name));
        ensure!(!cases.is_empty(), "no case of {} is chosen", list.display());
        Ok(cases)
    }
}

pub fn open_gpu() -> Result<Device> {
    Device::open(0).context("no GPU, so nothing is timed")
}

pub struct Runner {
    pub device: Device,
    pub extras: Extras,
    jobs: NonZero<usize>,
    failed: Vec<String>,
}

impl Runner {
    pub fn new(device: Device, &Options { naive, sustained, batch_invariant, jobs, .. }: &Options) -> Self {
        device.set_batch_invariant(batch_invariant);
        let sensors = sustained.and_then(|_| {
            let complain = |error: &_| eprintln!("warning: NVML gives no clocks or throttling: {error:#}");
            Sensors::open(&device).inspect_err(complain).ok()
        });
        Self {
            device,
            extras: Extras { naive, sustained, sensors, kernels: false },
            jobs,
            failed: Vec::new(),
        }
    }

    /// Hands each outcome to `receive` as soon as it is known.
    pub fn measure(
        &mut self,
        cases: Vec<Case>,
        mut receive: impl FnMut(&Case, &Outcome) -> Result<()>,
    ) -> Result<()> {
        let streams = iter::repeat_with(|| self.device.stream()).take(self.jobs.get().min(cases.len()));
        let streams = streams.collect::<Result<Vec<_>, _>>()?;
        let (waiting, gpu, extras) = (&Mutex::new(cases.into_iter()), &RwLock::new(()), &self.extras);
        thread::scope(|scope| {
            let (sender, outcomes) = mpsc::channel();
            for (stream, sender) in streams.iter().zip(iter::repeat(sender)) {
                scope.spawn(move || {
                    iter::from_fn(|| waiting.lock().ok()?.next()).try_for_each(|case| {
                        let workload = families::find(&case).expect("the list was checked");
                        sender.send((Outcome::measure(stream, workload.as_ref(), extras, gpu), case)).ok()
                    })
                });
            }
            outcomes.into_iter().try_for_each(|(outcome, case)| {
                if outcome.has_failure() {
                    self.failed.push(case.name.clone());
                }
                receive(&case, &outcome)
            })
        })
    }

    pub fn verdict(self) -> Result<()> {
        ensure!(self.failed.is_empty(), "these cases failed: {}", self.failed.join(", "));
        Ok(())
    }
}

/// The file for `compare.py`. It is written after every case, so a run that is cut short leaves what it had.
pub struct Results {
    path: PathBuf,
    entries: Map<String, Value>,
}

impl Results {
    pub fn create(path: PathBuf) -> Result<Self> {
        let results = Self { path, entries: Map::new() };
        results.save().map(|()| results)
    }

    pub fn add(&mut self, case: &Case, outcome: &Outcome) -> Result<()> {
        let Outcome::Timed(timing) = outcome else { return Ok(()) };
        self.entries.insert(case.name.clone(), timing.to_json());
        self.save()
    }

    fn save(&self) -> Result<()> {
        write(&self.path, &(serde_json::to_string_pretty(&self.entries)? + "\n"))
    }
}

pub fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn write(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
