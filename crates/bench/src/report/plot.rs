//! A report as a roofline.
//!
//! Only products and attention count their operations. The other ops get a panel of bandwidth against size, whose
//! sloping roof is the time of a launch.

use std::ops::Range;

use anyhow::{Result, ensure};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::roofs::Roofs;
use super::{Report, Row};

const PANEL: (u32, u32) = (450, 310);
const LEGEND_ENTRY: (u32, u32) = (140, 17);
const LEGEND_COLUMNS: usize = 3;
const TITLE_HEIGHT: u32 = 36;
const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(60, 60, 60);
const GRID: RGBColor = RGBColor(232, 232, 232);
/// Paul Tol's "muted" scheme, which most colour-blind readers can tell apart.
const COLOURS: [RGBColor; 9] = [
    RGBColor(136, 34, 85),
    RGBColor(153, 153, 51),
    RGBColor(51, 34, 136),
    RGBColor(68, 170, 153),
    RGBColor(204, 102, 119),
    RGBColor(17, 119, 51),
    RGBColor(136, 204, 238),
    RGBColor(170, 68, 153),
    RGBColor(221, 204, 119),
];

/// A chart whose roofs are `min(slope · x, height)`.
struct Panel {
    title: String,
    axes: [&'static str; 2],
    slope: f64,
    series: Vec<Series>,
}

struct Series {
    label: String,
    colour: RGBColor,
    /// The height of its roof.
    roof: Option<f64>,
    points: Vec<Point>,
}

#[derive(Clone, Copy)]
struct Point {
    at: (f64, f64),
    is_attention: bool,
}

pub fn draw(report: &Report, roofs: &Roofs) -> Result<String> {
    let mut panels = vec![arithmetic(report, roofs), bandwidth(report, roofs)];
    panels.retain(|panel| panel.points().next().is_some());
    ensure!(!panels.is_empty(), "no case has a roof, so there is no roofline");
    let mut svg = String::new();
    {
        let entries = panels.iter().map(|panel| panel.series.len()).fold(0, usize::max);
        let legend_height = entries.div_ceil(LEGEND_COLUMNS) as u32 * LEGEND_ENTRY.1;
        let size = (PANEL.0 * panels.len() as u32, TITLE_HEIGHT + PANEL.1 + legend_height);
        let whole = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        whole.fill(&WHITE)?;
        let is_sustained = report.rows.iter().any(|row| row.sustained.is_some());
        let title = format!("{}{}", report.device, if is_sustained { ", sustained" } else { "" });
        let areas = whole.margin(8, 0, 0, 0).titled(&title, (FONT, 18))?.split_evenly((1, panels.len()));
        panels.iter().zip(&areas).try_for_each(|(panel, area)| panel.draw(area))?;
        whole.present()?;
    }
    Ok(svg)
}

fn op(row: &Row) -> &str {
    row.name.split('/').next().unwrap_or_default()
}

fn arithmetic(report: &Report, roofs: &Roofs) -> Panel {
    let series = roofs.teraflops.iter().map(|(&unit, &roof)| {
        let points = report.rows.iter().filter_map(|row| {
            let operations = row.arithmetic.filter(|arithmetic| arithmetic.unit == unit)?.operations;
            let at = (operations / row.bytes as f64, row.teraflops()?);
            Some(Point { at, is_attention: matches!(op(row), "attention" | "mla") })
        });
        let (label, colour) = (format!("{}: {} TFLOP/s", unit.name(), short(roof)), COLOURS[unit as usize]);
        Series { label, colour, roof: Some(roof), points: points.collect() }
    });
    Panel {
        title: "Products (dots) and attention (triangles)".to_owned(),
        axes: ["FLOP per byte", "TFLOP/s"],
        slope: roofs.gigabytes_per_second / 1e3,
        series: series.filter(|series| !series.points.is_empty()).collect(),
    }
}

fn bandwidth(report: &Report, roofs: &Roofs) -> Panel {
    let roof = roofs.gigabytes_per_second;
    let mut series = vec![Series {
        label: format!("copy: {roof:.0} GB/s"),
        colour: INK,
        roof: Some(roof),
        points: vec![],
    }];
    for row in report.rows.iter().filter(|row| row.arithmetic.is_none()) {
        let index = series.iter().position(|series| series.label == op(row)).unwrap_or_else(|| {
            let colour = COLOURS[(series.len() - 1) % COLOURS.len()];
            series.push(Series { label: op(row).to_owned(), colour, roof: None, points: vec![] });
            series.len() - 1
        });
        let at = (row.bytes as f64 / 1e6, row.gigabytes_per_second());
        series[index].points.push(Point { at, is_attention: false });
    }
    Panel {
        title: format!("Other ops; a launch takes {:.1} µs", roofs.launch_microseconds),
        axes: ["MB moved", "GB/s"],
        slope: 1e3 / roofs.launch_microseconds,
        series,
    }
}

/// No decimals from 10 on, and no more than it takes below.
fn short(value: f64) -> String {
    let decimals = (1.0 - value.log10().floor()).max(0.0) as usize;
    let text = format!("{value:.decimals$}");
    if decimals > 0 { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
}

/// A logarithmic axis with room around `values`.
fn span(values: impl Iterator<Item = f64>) -> Result<Range<f64>> {
    let (mut least, mut most) = (f64::INFINITY, 0f64);
    for value in values {
        ensure!(value.is_normal() && value > 0.0, "cannot draw a size or a rate of {value}");
        (least, most) = (least.min(value), most.max(value));
    }
    Ok((least / 2.0).min(most / 20.0)..most * 2.0)
}

impl Panel {
    fn points(&self) -> impl Iterator<Item = (f64, f64)> {
        self.series.iter().flat_map(|series| &series.points).map(|point| point.at)
    }

    fn draw(&self, area: &DrawingArea<SVGBackend, Shift>) -> Result<()> {
        let ridges =
            self.series.iter().filter_map(|series| series.roof).map(|roof| (roof / self.slope, roof));
        let (xs, ys): (Vec<_>, Vec<_>) = self.points().chain(ridges).unzip();
        let (x, y) = (span(xs.into_iter())?, span(ys.into_iter())?);
        let (area, legend) = area.split_vertically(PANEL.1);
        let mut chart = ChartBuilder::on(&area)
            .caption(&self.title, (FONT, 16).into_font().color(&INK))
            .margin(10)
            .x_label_area_size(38)
            .y_label_area_size(52)
            .build_cartesian_2d(x.clone().log_scale(), y.clone().log_scale())?;
        chart
            .configure_mesh()
            .x_desc(self.axes[0])
            .y_desc(self.axes[1])
            .x_label_formatter(&|&value| short(value))
            .y_label_formatter(&|&value| short(value))
            .label_style((FONT, 15).into_font().color(&INK))
            .bold_line_style(GRID)
            .max_light_lines(0)
            .draw()?;

        let start = x.start.max(y.start / self.slope);
        if let Some(top) = self.series.iter().filter_map(|series| series.roof).reduce(f64::max) {
            let slope = vec![(start, start * self.slope), (top / self.slope, top)];
            chart.draw_series([PathElement::new(slope, INK.stroke_width(2))])?;
        }
        chart.draw_series(self.series.iter().filter_map(|series| {
            let flat = vec![(series.roof? / self.slope, series.roof?), (x.end, series.roof?)];
            Some(PathElement::new(flat, series.colour.stroke_width(2)))
        }))?;
        for Series { colour, points, .. } in &self.series {
            let (attention, others): (Vec<Point>, _) = points.iter().partition(|point| point.is_attention);
            chart
                .draw_series(others.iter().map(|point| Circle::new(point.at, 4, colour.mix(0.8).filled())))?;
            let triangle = |point: &Point| TriangleMarker::new(point.at, 6, colour.mix(0.6).filled());
            chart.draw_series(attention.iter().map(triangle))?;
        }
        self.draw_legend(&legend)
    }

    /// Below the chart, where it hides no point and passes for none.
    fn draw_legend(&self, area: &DrawingArea<SVGBackend, Shift>) -> Result<()> {
        for (index, Series { label, colour, roof, .. }) in self.series.iter().enumerate() {
            let (column, line) = ((index % LEGEND_COLUMNS) as i32, (index / LEGEND_COLUMNS) as i32);
            let (x, y) = (20 + column * LEGEND_ENTRY.0 as i32, 6 + line * LEGEND_ENTRY.1 as i32);
            let half_height = if roof.is_some() { 1 } else { 4 };
            area.draw(&Rectangle::new([(x, y - half_height), (x + 10, y + half_height)], colour.filled()))?;
            let style = (FONT, 14).into_font().color(&INK).pos(Pos::new(HPos::Left, VPos::Center));
            area.draw_text(label, &style, (x + 14, y))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn labels_have_no_needless_digits() {
        assert_eq!(
            [0.001, 0.1, 1.0, 2.54, 10.0, 789.6].map(super::short),
            ["0.001", "0.1", "1", "2.5", "10", "790"]
        );
    }
}
