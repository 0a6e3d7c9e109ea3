//! `ferrokern-bench`: checks, then times, the cases of a list such as `yardstick/cases.txt`.

mod case;
mod families;
mod formats;
mod inputs;
mod kernels;
mod method;
mod outcome;
mod report;
mod runner;
mod sensors;
mod sustained;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use runner::{Results, Runner};

/// Checks each case against its f64 reference, then times it on GPU 0 by the method of yardstick/peers.py.
///
/// Skips the cases that ferrokern does not support. Fails if a check does, or if there is no GPU.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// A case list in the grammar of yardstick/cases.txt.
    #[arg(required = true)]
    cases: Option<PathBuf>,
    /// Gets {case: {"ferrokern": microseconds}}, for yardstick/compare.py.
    #[arg(value_name = "OUT.json", required = true)]
    out: Option<PathBuf>,
    #[command(flatten)]
    options: runner::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Also measures the GPU's roofs, says what bounds each case, and draws a roofline.
    Report(report::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse() {
        Arguments { command: Some(Command::Report(arguments)), .. } => report::run(&arguments),
        Arguments { cases: Some(list), out: Some(out), options, .. } => time_list(list, out, &options),
        _ => unreachable!("clap requires a command, or both paths"),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn time_list(list: PathBuf, out: PathBuf, options: &runner::Options) -> Result<()> {
    let cases = options.choose(&runner::read(&list)?, &list)?;
    let mut runner = Runner::new(runner::open_gpu()?, options);
    println!("{}", runner.device.properties());
    let mut results = Results::create(out)?;
    runner.measure(cases, |case, outcome| {
        println!("{:44} {outcome}", case.name);
        results.add(case, outcome)
    })?;
    runner.verdict()
}
