//! Timing a cell's contenders in interleaved rounds.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::{Cell, Options, Outcome, Role, Row, cores, interrupt, sys};

/// Long enough for the previous contender's polling threads to go to sleep.
const PAUSE: Duration = Duration::from_millis(10);

/// Lets the machine go idle, and fails if a signal has come.
pub(crate) fn between_turns() -> Result<()> {
    std::thread::sleep(PAUSE);
    Ok(interrupt::check()?)
}

/// What some operations cost.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// How many there were.
    pub ops: u64,
    /// The time that they took.
    pub elapsed: Duration,
    /// The CPU time of every process that worked on them.
    pub cpu: Duration,
}

impl Sample {
    /// The inverse of the rate.
    pub fn seconds_per_op(&self) -> f64 {
        self.elapsed.as_secs_f64() / self.ops as f64
    }
}

/// Measures time, and the CPU time of this process and some others.
pub struct Meter(Vec<u32>);

impl Meter {
    /// A meter that is charged for `pids` as well as for this process.
    pub fn new(mut pids: Vec<u32>) -> Self {
        pids.push(std::process::id());
        Self(pids)
    }

    /// A meter of elapsed time alone, light enough for single operations.
    pub fn without_cpu() -> Self {
        Self(Vec::new())
    }

    /// Times `work`, which does `ops` operations.
    pub fn time(&self, ops: u64, work: impl FnOnce() -> Result<()>) -> Result<Sample> {
        self.time_value(ops, work).map(|(sample, ())| sample)
    }

    /// As [`time`](Self::time), for work that returns something.
    pub fn time_value<T>(&self, ops: u64, work: impl FnOnce() -> Result<T>) -> Result<(Sample, T)> {
        let cpu = || self.0.iter().map(|&pid| sys::cpu_time(pid)).sum::<Result<Duration>>();
        let before = cpu()?;
        let start = Instant::now();
        let value = work()?;
        let elapsed = start.elapsed();
        Ok((Sample { ops, elapsed, cpu: cpu()? - before }, value))
    }
}

/// Work that can be timed. Any closure that does the given number of operations is one.
pub trait Contender {
    /// Does about `ops` operations and says what they cost.
    fn run(&mut self, ops: u64, meter: &Meter) -> Result<Sample>;
}

impl<F: FnMut(u64) -> Result<()>> Contender for F {
    fn run(&mut self, ops: u64, meter: &Meter) -> Result<Sample> {
        meter.time(ops, || self(ops))
    }
}

/// A contender that calls the meter itself, so as to leave set-up and clean-up out.
pub struct SelfTimed<F: FnMut(u64, &Meter) -> Result<Sample>>(pub F);

impl<F: FnMut(u64, &Meter) -> Result<Sample>> Contender for SelfTimed<F> {
    fn run(&mut self, ops: u64, meter: &Meter) -> Result<Sample> {
        self.0(ops, meter)
    }
}

/// One contender's samples, and how many operations fill its turn.
#[derive(Clone, Default)]
struct Tally {
    ops: u64,
    samples: Vec<Sample>,
    /// Its shortest run is several turns long, so it skips every other round.
    is_slow: bool,
}

impl Tally {
    /// Runs ever more operations until they fill the turn; the shorter runs are the warm-up.
    fn take_turn(&mut self, who: &mut dyn Contender, meter: &Meter, turn: Duration) -> Result<()> {
        loop {
            interrupt::check()?;
            let ops = self.ops.max(1);
            let start = Instant::now();
            let sample = who.run(ops, meter)?;
            // A first operation can include one-off work, such as compiling a program.
            let is_cold = self.ops == 0 && sample.ops == 1;
            let share = start.elapsed().div_duration_f64(turn);
            self.ops = (ops as f64 / share.max(0.1)).ceil() as u64;
            // A contender that does fewer than it is asked for has reached its limit.
            if (share >= 0.6 || sample.ops < ops) && !is_cold {
                self.is_slow = ops == 1 && share > 4.0;
                self.samples.push(sample);
                return Ok(());
            }
        }
    }

    fn nanos(&self, seconds: impl Fn(&Sample) -> f64) -> Vec<f64> {
        self.samples.iter().map(|sample| seconds(sample) * 1e9).collect()
    }
}

/// Times `cell`: every contender once in each round, and the median of the rounds for each.
pub fn measure(name: &str, mut cell: Cell, options: &Options) -> Result<Outcome> {
    let meter = Meter::new(cell.charged.clone());
    let turn = options.duration.max(cell.least_duration);
    let mut tallies = vec![Tally::default(); cell.entries.len()];
    let mut round_trips_ns = Vec::new();
    for round in 0..options.rounds {
        if !cell.entries.is_empty() {
            between_turns()?;
            round_trips_ns.extend(cores::round_trip());
        }
        let is_odd = round % 2 == 1;
        let mut order: Vec<_> = cell.entries.iter_mut().zip(&mut tallies).collect();
        order.retain(|(_, tally)| !(tally.is_slow && is_odd));
        if cell.is_fixed_work && is_odd {
            order.reverse();
        }
        for (entry, tally) in order {
            between_turns()?;
            let taken = if cell.is_fixed_work {
                entry.contender.run(1, &meter).map(|sample| tally.samples.push(sample))
            } else {
                tally.take_turn(&mut *entry.contender, &meter, turn)
            };
            taken.with_context(|| entry.name.clone())?;
        }
    }

    let mut byway = None;
    let rows = cell.entries.iter().zip(&tallies).map(|(entry, tally)| {
        let rounds_ns = tally.nanos(Sample::seconds_per_op);
        let ns_per_op = median(rounds_ns.clone());
        let ratio = byway.filter(|_| entry.role != Role::Byway).map(|ours| ns_per_op / ours);
        if entry.role == Role::Byway {
            byway = Some(ns_per_op);
        }
        Row {
            name: entry.name.clone(),
            role: entry.role,
            ns_per_op,
            cpu_ns_per_op: median(tally.nanos(|s| s.cpu.as_secs_f64() / s.ops as f64)),
            rounds_ns,
            ratio,
            target: entry.target,
            pass: entry.target.zip(ratio).map(|(target, ratio)| ratio >= target),
        }
    });
    Ok(Outcome {
        name: name.into(),
        modelled: cell.is_modelled,
        rows: rows.collect(),
        round_trips_ns,
        figures: cell.figures.clone(),
        notes: cell
            .notes
            .iter()
            .cloned()
            .chain(cell.later_notes.iter().map(|note| note()))
            .collect(),
        point: cell.point.clone(),
        ..Outcome::default()
    })
}

/// The median of at least one value.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn costing(nanos: u64) -> impl Contender {
        SelfTimed(move |ops, _| {
            let elapsed = Duration::from_nanos(nanos * ops);
            Ok(Sample { ops, elapsed, cpu: elapsed * 2 })
        })
    }

    #[test]
    fn a_contender_that_cannot_fill_its_turn_still_ends() {
        let capped = SelfTimed(|ops: u64, meter: &Meter| meter.time(ops.min(100), || Ok(())));
        let options = Options { duration: Duration::from_secs(3600), ..Options::default() };
        let rows = measure("cell", Cell::default().byway("a", capped), &options).unwrap().rows;
        assert_eq!(rows[0].rounds_ns.len(), options.rounds);
    }

    #[test]
    fn fixed_work_runs_once_a_round_in_alternating_order() {
        let order = std::rc::Rc::new(std::cell::RefCell::new(String::new()));
        let logging = |name| {
            let order = order.clone();
            move |_| {
                order.borrow_mut().push(name);
                Ok(())
            }
        };
        let cell = Cell::default().byway("a", logging('a')).baseline("x", logging('x'));
        let cell = cell.fixed_work().note_afterwards(move || order.borrow().clone());
        let options = Options { rounds: 3, ..Options::default() };
        assert_eq!(measure("cell", cell, &options).unwrap().notes, ["axxaax"]);
    }

    #[test]
    fn each_baseline_is_held_against_the_byway_entry_before_it() {
        let cell = Cell::default().byway("a", costing(100)).baseline("x", costing(200)).target(1.5);
        let cell = cell.byway("b", costing(400)).baseline("y", costing(200)).target(1.0);
        let options = Options { duration: Duration::from_nanos(1), ..Options::default() };
        let rows = measure("cell", cell, &options).unwrap().rows;
        let verdicts: Vec<_> = rows.iter().map(|row| (row.ratio, row.pass)).collect();
        let (win, loss) = ((Some(2.0), Some(true)), (Some(0.5), Some(false)));
        assert_eq!(verdicts, [(None, None), win, (None, None), loss]);
    }
}
