//! `ferrokern-bench report`: why each case takes as long as it does.

mod plot;
mod roofs;
mod table;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::case::Case;
use crate::kernels::Kernels;
use crate::outcome::Outcome;
use crate::runner::{self, Results, Runner};
use crate::sustained::Sustained;
use roofs::{Roofs, Unit};

const YARDSTICK: &str = include_str!("../../../../yardstick/cases.txt");

#[derive(clap::Args)]
pub struct Arguments {
    /// A case list. The default is a built-in copy of yardstick/cases.txt.
    #[arg(long, value_name = "FILE")]
    cases: Option<PathBuf>,
    /// Gets the times, for yardstick/compare.py.
    #[arg(long, value_name = "OUT.json")]
    json: Option<PathBuf>,
    /// Gets the roofline.
    #[arg(long, value_name = "FILE", default_value = "roofline.svg")]
    svg: PathBuf,
    /// Gets all that was measured, for --load.
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Prints and draws the chosen cases of a saved report, which needs no GPU.
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["cases", "json", "save", "naive", "sustained", "batch_invariant"])]
    load: Option<PathBuf>,
    #[command(flatten)]
    options: runner::Options,
}

/// All that a run measured.
#[derive(Debug, Serialize, Deserialize)]
struct Report {
    device: String,
    /// The cases that measure the roofs, chosen or not.
    probes: Vec<Row>,
    rows: Vec<Row>,
}

/// A case that was timed.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Row {
    name: String,
    /// In a burst.
    microseconds: f64,
    bytes: usize,
    arithmetic: Option<Arithmetic>,
    sustained: Option<Sustained>,
    #[serde(default)]
    kernels: Kernels,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Arithmetic {
    unit: Unit,
    operations: f64,
}

impl Row {
    fn new(case: &Case, outcome: &Outcome) -> Option<Self> {
        let Outcome::Timed(timing) = outcome else { return None };
        Some(Self {
            name: case.name.clone(),
            microseconds: timing.microseconds,
            bytes: timing.bytes,
            arithmetic: timing.operations.map(|operations| Arithmetic { unit: Unit::of(case), operations }),
            sustained: timing.sustained,
            kernels: timing.kernels.clone(),
        })
    }

    /// In microseconds, and under a lasting load if that was measured.
    fn time(&self) -> f64 {
        self.sustained.map_or(self.microseconds, |sustained| sustained.microseconds)
    }

    fn gigabytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.time() / 1e3
    }

    fn teraflops(&self) -> Option<f64> {
        self.arithmetic.map(|arithmetic| arithmetic.operations / self.time() / 1e6)
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { cases, json, svg, save, load, options } = arguments;
    if let Some(saved) = load {
        let mut report: Report = serde_json::from_str(&runner::read(saved)?)
            .with_context(|| format!("{} is not a report from --save", saved.display()))?;
        let roofs = Roofs::of(&report)?;
        report.rows.retain(|row| options.takes(&row.name));
        ensure!(!report.rows.is_empty(), "no case of {} is chosen", saved.display());
        return present(&report, &roofs, svg);
    }
    let cases = match cases {
        Some(list) => options.choose(&runner::read(list)?, list)?,
        None => options.choose(YARDSTICK, Path::new("the yardstick"))?,
    };
    let mut runner = Runner::new(runner::open_gpu()?, options);
    let mut results = json.clone().map(Results::create).transpose()?;
    let report = measure(&mut runner, &roofs::probes(&cases), &cases, results.as_mut(), save.as_deref())?;
    let presented = Roofs::of(&report).and_then(|roofs| present(&report, &roofs, svg));
    runner.verdict().and(presented)
}

/// Times each case once, even if it is a probe too. The probes go first, so that a run cut short has its roofs.
fn measure(
    runner: &mut Runner,
    probes: &[Case],
    chosen: &[Case],
    mut results: Option<&mut Results>,
    save: Option<&Path>,
) -> Result<Report> {
    let device = runner.device.properties().to_string();
    let cases: Vec<Case> =
        probes.iter().chain(chosen.iter().filter(|case| !probes.contains(case))).cloned().collect();
    eprintln!("{device}: checking and timing {} cases, {} of them for the roofs", cases.len(), probes.len());

    let (mut report, mut done, count) = (Report { device, probes: vec![], rows: vec![] }, 0, cases.len());
    let keep = |report: &Report| {
        save.map_or(Ok(()), |path| runner::write(path, &serde_json::to_string_pretty(report)?))
    };
    keep(&report)?;
    runner.extras.kernels = true;
    runner.measure(cases, |case, outcome| {
        done += 1;
        eprintln!("[{done:2}/{count}] {:44} {outcome}", case.name);
        if probes.contains(case) {
            report.probes.extend(Row::new(case, outcome));
        }
        if chosen.contains(case) {
            report.rows.extend(Row::new(case, outcome));
            report.rows.sort_by_key(|row| chosen.iter().position(|case| case.name == row.name));
            results.as_mut().map_or(Ok(()), |results| results.add(case, outcome))?;
        }
        keep(&report)
    })?;
    Ok(report)
}

fn present(report: &Report, roofs: &Roofs, svg: &Path) -> Result<()> {
    print!("{}", table::Table { report, roofs });
    ensure!(!report.rows.is_empty(), "no chosen case was timed");
    runner::write(svg, &plot::draw(report, roofs)?)?;
    println!("\nThe roofline is in {}.", svg.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};
    use ferrokern::{Arch, Device};

    use super::*;

    /// The simulator's times mean nothing, so this looks only at where they go.
    #[test]
    fn a_run_keeps_the_probes_apart_and_the_cases_in_order() {
        let matches = runner::Options::augment_args(Command::new("")).get_matches_from([
            "",
            "--jobs=2",
            "--batch-invariant",
        ]);
        let options = runner::Options::from_arg_matches(&matches).unwrap();
        let mut runner = Runner::new(Device::simulated(Arch::Sm80), &options);
        assert!(runner.device.is_batch_invariant());
        let [launch, copy, product, missing] =
            [roofs::LAUNCH, "copy/f32/2x8", "linear/f16/1x8x7", "fft/f32/8"]
                .map(|name| name.parse().unwrap());
        let (probes, chosen): ([Case; 2], [Case; 3]) =
            ([launch, Case::clone(&copy)], [product, missing, copy]);

        let folder = tempfile::tempdir().unwrap();
        let (json, saved) = (folder.path().join("ours.json"), folder.path().join("report.json"));
        let mut results = Results::create(json.clone()).unwrap();
        measure(&mut runner, &probes, &chosen, Some(&mut results), Some(&saved)).unwrap();
        runner.verdict().unwrap();

        let report: Report = serde_json::from_str(&runner::read(&saved).unwrap()).unwrap();
        let [product, copy] = &report.rows[..] else { panic!("{report:?}") };
        assert_eq!((report.probes.len(), &*copy.name, copy.bytes), (2, "copy/f32/2x8", 128));
        assert_eq!(product.kernels.launched[0].name, "gemm_sm80_m16_f16");
        assert!(product.kernels.warnings[0].contains("element by element"));
        let times: serde_json::Map<_, _> = serde_json::from_str(&runner::read(&json).unwrap()).unwrap();
        assert!(times.len() == 2 && report.rows.iter().all(|row| times[&row.name]["ferrokern"].is_number()));
    }
}
