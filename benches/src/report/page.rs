//! The report's HTML.

use std::fmt::Write;

use anyhow::Result;
use html_escape::encode_text as text;

use super::{SIGNATURE, plot};
use crate::{Outcome, Results, Role, table};

const STYLE: &str = "
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 1040px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.8em } svg { max-width: 100%; height: auto }
figure { display: inline-block; margin: 0 0 1em; max-width: 100%; vertical-align: top }
figcaption { font-weight: 600 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 1px .6em; text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left; white-space: normal }
tbody th { padding-top: .9em; border-bottom: 1px solid #d5dae1 }
thead th { position: sticky; top: 0; background: #fff }
.bar { width: 22% } .bar div { height: .75em; min-width: 1px; background: #9aa5b1 }
.byway { font-weight: 600 } .byway .bar div { background: #0072b2 }
.reference, .note { color: #626d7a; font-weight: 400 } .reference .bar div { background: #d5dae1 }
.pass { color: #00714f } .miss { color: #b8430b; font-weight: 600 }
";

pub(super) fn render(results: &Results) -> Result<String> {
    let mut page = format!(
        "<!doctype html><html lang=en><meta charset=utf-8>{SIGNATURE}\
         <meta name=viewport content='width=device-width'><title>Byway benchmarks</title>\
         <style>{STYLE}</style><h1>Byway benchmarks</h1><p>{}. {}\
         <p>Each figure is the median of rounds in which the contenders took turns. CPU time is \
         that of client and daemon together. Rows in brackets are for scale only. Cells marked \
         <em>modelled</em> ran on the timing model; all others are measured.",
        text(&results.machine.to_string()),
        text(table::summary(results).lines().next().unwrap_or_default()),
    );
    if let Some(svg) = plot::ratios(results)? {
        write!(page, "<h2>Byway's speed over its fastest baseline's</h2>{svg}")?;
    }
    let series = plot::series(results)?;
    if !series.is_empty() {
        page += "<h2>Series</h2>";
    }
    for (title, svg) in series {
        write!(page, "<figure><figcaption>{}</figcaption>{svg}</figure>", text(&title))?;
    }
    page += "<h2>Every cell</h2><table><thead><tr><th><th>time/op<th><th>ops/s<th>CPU/op\
             <th>Byway is<th>target</thead>";
    results.cells.iter().try_for_each(|outcome| cell(&mut page, outcome))?;
    Ok(page + "</table></html>\n")
}

fn class(pass: Option<bool>) -> &'static str {
    pass.map_or("", |pass| if pass { "pass" } else { "miss" })
}

fn cell(page: &mut String, cell: &Outcome) -> std::fmt::Result {
    let (name, conditions) = (text(&cell.name), cell.conditions());
    write!(page, "<tbody><tr><th colspan=7>{name}<span class=note>{conditions}</span>")?;
    // A reference can be a hundred times slower than the rest, so it does not set the scale.
    let racing =
        cell.rows.iter().filter(|row| row.role != Role::Reference || row.ratio < Some(4.0));
    let slowest = racing.map(|row| row.ns_per_op).fold(0.0, f64::max);
    for row in &cell.rows {
        let [time, rate, cpu, ratio] = row.numbers();
        let role = format!("{:?}", row.role).to_lowercase();
        let width = (100.0 * row.ns_per_op / slowest).min(100.0);
        write!(
            page,
            "<tr class={role}><td>{}<td>{time}<td class=bar><div style='width:{width:.1}%'></div>\
             <td>{rate}<td>{cpu}<td>{ratio}<td class='{}'>{}",
            text(&row.label()),
            class(row.pass),
            row.verdict(),
        )?;
    }
    let figures = cell.figures.iter().map(|figure| (class(figure.pass), figure.to_string()));
    let notes = cell.notes.iter().map(|note| ("note", note.clone()));
    let skipped = cell.skipped.iter().map(|why| ("note", format!("Skipped: {why}")));
    let failed = cell.error.iter().map(|why| ("miss", format!("Failed: {why}")));
    for (class, line) in figures.chain(notes).chain(skipped).chain(failed) {
        write!(page, "<tr><td colspan=7 class='{class}'>{}", text(&line))?;
    }
    Ok(())
}
