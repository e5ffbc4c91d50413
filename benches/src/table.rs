//! Results as text for a terminal.

use std::fmt::{self, Display, Formatter};

pub(crate) use byway_units::{digits, rate, time};

use crate::{Figure, Machine, Outcome, Results, Role, Row, median};

/// The line above the first [`Outcome`].
pub fn heading() -> String {
    columns("", ["time/op", "ops/s", "CPU/op", "Byway is"], "target")
}

fn columns(name: &str, [time, rate, cpu, ratio]: [&str; 4], verdict: &str) -> String {
    let line = format!("  {name:<38} {time:>9} {rate:>8} {cpu:>9} {ratio:>9}  {verdict}");
    line.trim_end().into()
}

fn verdict(pass: Option<bool>) -> &'static str {
    if pass == Some(true) { "pass" } else { "MISS" }
}

impl Row {
    /// The contender's name, saying whether it is Byway.
    pub fn label(&self) -> String {
        match self.role {
            Role::Byway => format!("Byway {}", self.name),
            Role::Baseline => self.name.clone(),
            Role::Reference => format!("({})", self.name),
        }
    }

    /// Time, rate, CPU time and ratio, as the table shows them.
    pub fn numbers(&self) -> [String; 4] {
        let ratio = self.ratio.map(|ratio| format!("{}x", digits(ratio))).unwrap_or_default();
        [time(self.ns_per_op), rate(self.ns_per_op), time(self.cpu_ns_per_op), ratio]
    }

    /// The target and whether it was met; empty without one.
    pub fn verdict(&self) -> String {
        self.target.map(|target| format!("{target}x {}", verdict(self.pass))).unwrap_or_default()
    }
}

impl Display for Figure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let source = if self.published { "published: " } else { "" };
        write!(f, "{source}{}: {} {}", self.name, digits(self.value), self.unit)?;
        match self.at_most {
            Some(most) => write!(f, " (at most {most}: {})", verdict(self.pass)),
            None => Ok(()),
        }
    }
}

impl Outcome {
    /// What follows the cell's name: whether it is modelled, and how far apart the cores were.
    pub fn conditions(&self) -> String {
        let label = if self.modelled { " (modelled)" } else { "" };
        if self.round_trips_ns.is_empty() {
            return label.into();
        }
        format!("{label}  [core to core and back: {}]", time(median(self.round_trips_ns.clone())))
    }
}

impl Display for Outcome {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name, self.conditions())?;
        self.skipped.iter().try_for_each(|why| write!(f, ": skipped: {why}"))?;
        self.error.iter().try_for_each(|why| write!(f, ": FAILED: {why}"))?;
        for row in &self.rows {
            let numbers = row.numbers();
            let numbers = numbers.each_ref().map(String::as_str);
            write!(f, "\n{}", columns(&row.label(), numbers, &row.verdict()))?;
        }
        self.figures.iter().try_for_each(|figure| write!(f, "\n  {figure}"))?;
        self.notes.iter().try_for_each(|note| write!(f, "\n  Note: {note}"))
    }
}

impl Display for Machine {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} cores, Linux {}", self.cpu, self.cores, self.kernel)
    }
}

/// How many targets were met, and where Byway is slower than a baseline, worst first.
pub fn summary(results: &Results) -> String {
    let verdicts: Vec<bool> = results.cells.iter().flat_map(Outcome::verdicts).collect();
    let met = verdicts.iter().filter(|&&pass| pass).count();
    let mut lines = vec![match verdicts.len() {
        0 => "None of these cells has a target.".into(),
        all => format!("{met} of {all} targets met."),
    }];
    let missed = results.cells.iter().filter(|cell| cell.verdicts().any(|pass| !pass));
    let missed: Vec<&str> = missed.map(|cell| cell.name.as_str()).collect();
    if !missed.is_empty() {
        lines.push(format!("Missed in: {}", missed.join(" ")));
    }
    let measured = results.cells.iter().filter(|cell| !cell.modelled);
    let mut losses: Vec<_> = measured.filter_map(|c| Some((c, c.closest_baseline()?))).collect();
    losses.retain(|(_, (_, ratio))| *ratio < 1.0);
    losses.sort_by(|(_, a), (_, b)| a.1.total_cmp(&b.1));
    if !losses.is_empty() {
        lines.push("Slower than a baseline, worst first:".into());
    }
    for (cell, (row, ratio)) in losses {
        lines.push(format!("  {ratio:.2}x  {}, against {}", cell.name, row.name));
    }
    lines.join("\n")
}
