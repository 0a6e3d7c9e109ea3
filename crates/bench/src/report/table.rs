//! A report as text.

use std::fmt;

use super::roofs::{Bound, Roofs};
use super::{Report, Row};
use crate::kernels::Kernel;

pub struct Table<'a> {
    pub report: &'a Report,
    pub roofs: &'a Roofs,
}

/// The columns of a case, and those of one of its kernels.
type Line = ([String; 6], [String; 5]);

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { report, roofs } = self;
        writeln!(f, "{}\n\nRoofs, as ferrokern's own kernels reach them:", report.device)?;
        writeln!(f, "  copy   {:7.0} GB/s", roofs.gigabytes_per_second)?;
        for (unit, teraflops) in &roofs.teraflops {
            writeln!(f, "  {:6} {teraflops:7.1} TFLOP/s", unit.name())?;
        }
        writeln!(f, "  launch {:7.2} µs\n", roofs.launch_microseconds)?;

        let width = report.rows.iter().map(|row| row.name.len()).fold(4, usize::max);
        let heading = (
            ["case", "µs", "GB/s", "TFLOP/s", "roof", "bound"].map(String::from),
            ["regs", "shared", "occupancy", "blocks", "kernel"].map(String::from),
        );
        write_line(f, width, heading)?;
        for row in &report.rows {
            let mut kernels = row.kernels.launched.iter().map(kernel_columns);
            let many = ["-", "-", "-", "-", "(many)"].map(String::from);
            write_line(f, width, (case_columns(row, roofs), kernels.next().unwrap_or(many)))?;
            kernels.try_for_each(|kernel| write_line(f, width, (Default::default(), kernel)))?;
            if let Some(sustained) = row.sustained {
                writeln!(f, "  burst {:.2} µs, {sustained}", row.microseconds)?;
            }
            row.kernels.warnings.iter().try_for_each(|warning| writeln!(f, "  {warning}"))?;
        }
        Ok(())
    }
}

fn write_line(f: &mut fmt::Formatter, width: usize, (case, kernel): Line) -> fmt::Result {
    let ([name, time, bandwidth, rate, share, bound], [registers, shared, occupancy, blocks, kernel]) =
        (case, kernel);
    write!(f, "{name:width$} {time:>8} {bandwidth:>5} {rate:>7} {share:>5} {bound:7} ")?;
    writeln!(f, "{registers:>4} {shared:>7} {occupancy:>9} {blocks:>6} {kernel}")
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".to_owned())
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn case_columns(row: &Row, roofs: &Roofs) -> [String; 6] {
    let (share, bound) = roofs.judge(row).unzip();
    let bound = bound.map(|bound| match bound {
        Bound::Memory => "memory",
        Bound::Compute => "compute",
        Bound::Latency => "latency",
    });
    [
        row.name.clone(),
        format!("{:.2}", row.time()),
        format!("{:.0}", row.gigabytes_per_second()),
        or_dash(row.teraflops().map(|rate| format!("{rate:.1}"))),
        or_dash(share.map(percent)),
        or_dash(bound.map(String::from)),
    ]
}

fn kernel_columns(Kernel { name, blocks, usage }: &Kernel) -> [String; 5] {
    [
        or_dash(usage.map(|usage| usage.registers.to_string())),
        or_dash(usage.map(|usage| format!("{} KiB", usage.shared_bytes.div_ceil(1024)))),
        or_dash(usage.map(|usage| percent(usage.occupancy))),
        blocks.to_string(),
        name.clone(),
    ]
}
