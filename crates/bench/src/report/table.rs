//! A report as text.

use std::fmt;

use comfy_table::CellAlignment::{Left, Right};
use comfy_table::presets;

use super::roofs::{Bound, Roofs};
use super::{Report, Row};
use crate::kernels::Kernel;

pub struct Table<'a> {
    pub report: &'a Report,
    pub roofs: &'a Roofs,
}

const HEADINGS: [&str; 11] =
    ["case", "µs", "GB/s", "TFLOP/s", "roof", "bound", "regs", "shared", "occupancy", "blocks", "kernel"];

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { report, roofs } = self;
        writeln!(f, "{}\n\nRoofs, as ferrokern's own kernels reach them:", report.device)?;
        writeln!(f, "  copy   {:7.0} GB/s", roofs.gigabytes_per_second)?;
        for (unit, teraflops) in &roofs.teraflops {
            writeln!(f, "  {:6} {teraflops:7.1} TFLOP/s", unit.name())?;
        }
        writeln!(f, "  launch {:7.2} µs\n", roofs.launch_microseconds)?;

        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING).set_header(HEADINGS);
        for (column, heading) in table.column_iter_mut().zip(HEADINGS) {
            let is_text = ["case", "bound", "kernel"].contains(&heading);
            column.set_padding((0, 1)).set_cell_alignment(if is_text { Left } else { Right });
        }
        for row in &report.rows {
            let mut kernels = row.kernels.launched.iter().map(kernel_columns);
            let first = kernels.next().unwrap_or(["-", "-", "-", "-", "(many)"].map(String::from));
            table.add_row(case_columns(row, roofs).into_iter().chain(first));
            table.add_rows(kernels.map(|kernel| <[String; 6]>::default().into_iter().chain(kernel)));
        }
        writeln!(f, "{}", table.trim_fmt())?;

        // These are too long for a column.
        for row in &report.rows {
            let sustained = row.sustained.map(|it| format!("burst {:.2} µs, {it}", row.microseconds));
            let notes: Vec<_> = sustained.iter().chain(&row.kernels.warnings).collect();
            if !notes.is_empty() {
                writeln!(f, "\n{}", row.name)?;
            }
            notes.iter().try_for_each(|note| writeln!(f, "  {note}"))?;
        }
        Ok(())
    }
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
