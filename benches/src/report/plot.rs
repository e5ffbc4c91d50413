//! The report's plots, as SVG.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::{Outcome, Point, Results, size_name, table};

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];
const GRID: RGBColor = RGBColor(228, 232, 237);
const FONT: (&str, u32) = ("sans-serif", 16);

fn bounds(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::MAX, f64::MIN), |(least, most), value| (least.min(value), most.max(value)))
}

/// A bar for each measured cell, from parity to its ratio, worst first.
pub(super) fn ratios(results: &Results) -> Result<Option<String>> {
    let measured = results.cells.iter().filter(|cell| !cell.modelled);
    let mut bars: Vec<_> = measured.filter_map(|c| Some((c, c.closest_baseline()?))).collect();
    if bars.is_empty() {
        return Ok(None);
    }
    bars.sort_by(|(_, a), (_, b)| b.1.total_cmp(&a.1));
    let (least, most) = bounds(bars.iter().map(|(_, (_, ratio))| ratio.log2()).chain([0.0]));
    let (left, right, top) = (least.floor(), most.ceil().max(1.0), bars.len() as f64);

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (1000, 20 * bars.len() as u32 + 40));
    let area = area.into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin_left(310)
        .margin_right(300)
        .build_cartesian_2d(left..right, -2.0..top)?;
    let label = |text: String, side, at: (f64, f64), shift: i32| {
        let style = TextStyle::from(FONT).pos(Pos::new(side, VPos::Center));
        EmptyElement::at(at) + Text::new(text, (shift, 0), style)
    };
    for x in (left as i32..=right as i32).map(f64::from) {
        let colour = if x == 0.0 { BLACK } else { GRID };
        chart.draw_series(LineSeries::new([(x, 0.0), (x, top)], colour))?;
        let times = format!("{}{}", if x < 0.0 { "1/" } else { "" }, x.abs().exp2());
        chart.draw_series([label(times, HPos::Center, (x, -1.0), 0)])?;
    }
    for (line, (cell, (baseline, ratio))) in bars.into_iter().enumerate() {
        let (y, colour) = (line as f64 + 0.5, COLOURS[usize::from(ratio < 1.0)]);
        let corners = [(0.0, y - 0.3), (ratio.log2(), y + 0.3)];
        chart.draw_series([Rectangle::new(corners, colour.filled())])?;
        chart.draw_series([
            label(cell.name.clone(), HPos::Right, (left, y), -10),
            label(format!("{ratio:.2}x {}", baseline.name), HPos::Left, (right, y), 10),
        ])?;
    }
    drop((chart, area));
    Ok(Some(svg))
}

/// A title and a plot for each series of cells.
pub(super) fn series(results: &Results) -> Result<Vec<(String, String)>> {
    let timed = results.cells.iter().filter(|cell| !cell.rows.is_empty());
    let mut cells: Vec<_> = timed.filter_map(|cell| Some((cell.point.as_ref()?, cell))).collect();
    cells.sort_by_key(|(point, _)| (&point.plot, point.x));
    let plots = cells.chunk_by(|(a, _), (b, _)| a.plot == b.plot).filter(|cells| cells.len() > 1);
    let plot = |cells: &[(&Point, &Outcome)]| {
        let (point, first) = cells[0];
        let label = if first.modelled { " (modelled)" } else { "" };
        Ok((format!("{}{label}", point.plot), lines(cells)?))
    };
    plots.map(plot).collect()
}

/// Each contender's time per operation, on a logarithmic scale, with the cells evenly spaced.
fn lines(cells: &[(&Point, &Outcome)]) -> Result<String> {
    let rows = || cells.iter().flat_map(|(_, cell)| &cell.rows);
    let (least, most) = bounds(rows().map(|row| row.ns_per_op));
    let (axis, last) = (cells[0].0.axis, cells.len() - 1);
    let names: Vec<String> = cells[0].1.rows.iter().map(|row| row.label()).collect();
    let legend_height = 18 * names.len() as u32;

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (510, 290 + legend_height)).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin_top(legend_height + 14)
        .margin_right(30)
        .x_label_area_size(44)
        .y_label_area_size(84)
        .build_cartesian_2d(0..last, (least / 1.2).log2()..(most * 1.2).log2())?;
    let x_label = |&index: &usize| match cells[index.min(last)].0.x {
        x if axis.starts_with("bytes") => size_name(x),
        x => x.to_string(),
    };
    chart
        .configure_mesh()
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .bold_line_style(GRID)
        .label_style(FONT)
        .x_desc(axis)
        .y_desc("time/op")
        .x_labels(cells.len())
        .y_labels(7)
        .x_label_formatter(&x_label)
        .y_label_formatter(&|nanos| table::time(nanos.exp2()))
        .draw()?;
    for (line, (name, colour)) in names.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let points = cells.iter().enumerate().filter_map(|(x, (_, cell))| {
            Some((x, cell.rows.iter().find(|row| row.label() == *name)?.ns_per_op.log2()))
        });
        chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?;
        let y = 6 + 18 * line as i32;
        area.draw(&Rectangle::new([(74, y + 3), (90, y + 8)], colour.filled()))?;
        area.draw(&Text::new(name.as_str(), (96, y), FONT))?;
    }
    drop((chart, area));
    Ok(svg)
}
