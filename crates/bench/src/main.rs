//! `ferrokern-bench`: checks, then times, the cases of a list such as `yardstick/cases.txt`.

mod case;
mod families;
mod inputs;
mod method;
mod outcome;
mod workload;

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Mutex, RwLock, mpsc};
use std::{fs, iter, thread};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use ferrokern::Device;
use serde_json::{Map, Value};

use outcome::Outcome;

/// Checks each case against its f64 reference, then times it on GPU 0 by the method of yardstick/peers.py.
///
/// Skips the cases that ferrokern does not support. Fails if a check does, or if there is no GPU.
#[derive(Parser)]
struct Arguments {
    /// A case list in the grammar of yardstick/cases.txt.
    cases: PathBuf,
    /// Gets {case: {"ferrokern": microseconds}}, for yardstick/compare.py.
    #[arg(value_name = "OUT.json")]
    out: PathBuf,
    /// Takes only the cases whose names contain one of these.
    #[arg(value_name = "SUBSTRING")]
    filters: Vec<String>,
    /// Also times one launch of the naive kernel, which can take seconds, as "naive".
    #[arg(long)]
    naive: bool,
    /// Prepares and checks this many cases at once, which takes more memory. Each is still timed alone.
    #[arg(long, env = "FERROKERN_JOBS", default_value = "1")]
    jobs: NonZero<usize>,
}

fn main() -> ExitCode {
    if let Err(error) = run(&Arguments::parse()) {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(Arguments { cases: list, out, filters, naive, jobs }: &Arguments) -> Result<()> {
    let text = fs::read_to_string(list).with_context(|| format!("cannot read {}", list.display()))?;
    let mut cases = case::parse_list(&text, |case| families::find(&case).map(|_| case))
        .with_context(|| list.display().to_string())?;
    cases.retain(|case| filters.is_empty() || filters.iter().any(|filter| case.name.contains(filter)));
    ensure!(!cases.is_empty(), "no case of {} is chosen", list.display());

    let device = Device::open(0).context("no GPU, so nothing is timed")?;
    let streams = (0..jobs.get().min(cases.len())).map(|_| device.stream()).collect::<Result<Vec<_>, _>>()?;
    println!("{}", device.properties());

    let (mut results, mut failed) = (Map::new(), Vec::new());
    save(out, &results)?;
    let (waiting, gpu) = (&Mutex::new(cases.into_iter()), &RwLock::new(()));
    thread::scope(|scope| {
        let (sender, outcomes) = mpsc::channel();
        for (stream, sender) in streams.iter().zip(iter::repeat(sender)) {
            scope.spawn(move || {
                iter::from_fn(|| waiting.lock().ok()?.next()).try_for_each(|case| {
                    let workload = families::find(&case).expect("the list was checked");
                    sender.send((Outcome::measure(stream, workload.as_ref(), *naive, gpu), case.name)).ok()
                })
            });
        }
        for (outcome, name) in outcomes {
            println!("{name:44} {outcome}");
            if outcome.has_failure() {
                failed.push(name.clone());
            }
            if let Outcome::Timed(timing) = outcome {
                results.insert(name, timing.to_json());
                save(out, &results)?;
            }
        }
        ensure!(failed.is_empty(), "these cases failed: {}", failed.join(", "));
        Ok(())
    })
}

fn save(path: &Path, results: &Map<String, Value>) -> Result<()> {
    let text = serde_json::to_string_pretty(results)? + "\n";
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
