//! Many random workloads, each beside `std`, in search of one that is under the target.
//!
//! `byway bench generated` runs `BYWAY_BENCH_COUNT` of them, on consecutive seeds from
//! `BYWAY_BENCH_SEED`. `generated-control` puts `std` on both sides, which shows the noise.

use std::env::VarError;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use super::comparison::{Comparison, Side};
use super::file::Job;
use super::setup::Setup;
use super::workload::Workload;
use super::{Scale, TARGET, Volume};
use crate::{Backing, Cell, Lab, Meter, Suite, interrupt, measure, median};

const DEFAULT_COUNT: u64 = 100;
const WORST_SHOWN: usize = 10;
/// A workload that is under the target gets this many times its rounds again.
const EXTRA_ROUNDS: usize = 2;

pub fn cells(suite: &mut Suite) {
    suite.add_extra("generated", |lab| survey(lab, false));
    suite.add_extra("generated-control", |lab| survey(lab, true));
}

/// What came of one workload.
struct Finding {
    /// The medians, over all rounds, of the baseline's time and CPU time over Byway's.
    ratio: f64,
    cpu_ratio: f64,
    was_repeated: bool,
    line: String,
}

fn variable(name: &str) -> Result<Option<u64>> {
    match std::env::var(name) {
        Err(VarError::NotPresent) => Ok(None),
        text => {
            let number = text.ok().and_then(|text| text.trim().parse().ok());
            number.map(Some).with_context(|| format!("set {name} to a whole number, or unset it"))
        }
    }
}

fn survey(lab: &mut Lab, is_control: bool) -> Result<Cell> {
    let first = variable("BYWAY_BENCH_SEED")?.unwrap_or_else(|| fastrand::u64(..1_000_000_000));
    let count = variable("BYWAY_BENCH_COUNT")?.unwrap_or(DEFAULT_COUNT);
    ensure!(count > 0, "set BYWAY_BENCH_COUNT to 1 or more");
    let again = format!("BYWAY_BENCH_SEED={first} BYWAY_BENCH_COUNT={count}");
    eprintln!("{again}");

    let (scale, rounds) = (Scale::of(&lab.options), lab.options.rounds);
    let mut findings = Vec::new();
    for seed in (0..count).map(|index| first.wrapping_add(index)) {
        let mut workload = Workload::new(seed, scale);
        let volume = match Volume::get(lab, workload.backing) {
            // The volume under `--dir` is of one kind, and serves for the workloads of both.
            Err(_) if lab.options.dir.is_some() && workload.backing == Backing::Ram => {
                Volume::get(lab, Backing::Disk)
            }
            Err(_) if lab.options.dir.is_some() => Volume::get(lab, Backing::Ram),
            volume => volume,
        }?;
        workload.backing = volume.site.backing;
        let finding = compare(&volume, seed, workload.clone(), rounds, is_control)
            .with_context(|| format!("seed {seed} ({workload})"))?;
        eprintln!("{}", finding.line);
        findings.push(finding);
    }

    findings.sort_by(|a, b| a.ratio.total_cmp(&b.ratio));
    let ratios: Vec<f64> = findings.iter().map(|finding| finding.ratio).collect();
    let cpu_ratios = findings.iter().map(|finding| finding.cpu_ratio).collect();
    let under = ratios.iter().filter(|&&ratio| ratio < TARGET).count();
    let repeated = findings.iter().filter(|finding| finding.was_repeated).count();
    let unit =
        if is_control { "times std's speed, with std on both sides" } else { "times std's speed" };
    let cell = Cell::default()
        .figure("lowest", ratios[0], unit, None)
        .figure("median", median(ratios.clone()), unit, None)
        .figure("highest", ratios[ratios.len() - 1], unit, None)
        .figure(
            "median for a second of CPU time, the daemon's included",
            median(cpu_ratios),
            unit,
            None,
        )
        .figure(&format!("under {TARGET}x"), under as f64, "workloads", Some(0.0))
        .note(format!("to run these again: {again}"))
        .note(format!(
            "cores are noisy, so the {repeated} under {TARGET}x after {rounds} rounds got {} more; \
             each ratio is the median of all of a workload's rounds. The worst:",
            EXTRA_ROUNDS * rounds
        ));
    Ok(findings.into_iter().take(WORST_SHOWN).fold(cell, |cell, finding| cell.note(finding.line)))
}

fn compare(
    volume: &Rc<Volume>,
    seed: u64,
    workload: Workload,
    rounds: usize,
    is_control: bool,
) -> Result<Finding> {
    let mut setup = Setup::new(&volume.site.dir, &volume.clients, workload.start)?;
    let (count, description) = (calibrate(&mut setup, &workload)?, workload.to_string());
    let mut comparison = Comparison::new(move |side, meter| {
        setup.run(side, count, meter, |job| match side {
            Side::Byway if !is_control => job.run::<byway::File>(|job| workload.run(job)),
            _ => job.run::<std::fs::File>(|job| workload.run(job)),
        })
    });
    let meter = Meter::new(vec![volume.site.daemon_pid]);
    let (mut ratios, mut cpu_ratios, mut millis) = (Vec::new(), Vec::new(), Vec::new());
    let mut wanted = rounds;
    while ratios.len() < wanted {
        let mut run = |side| measure::between_turns().and_then(|()| comparison.run(side, &meter));
        // The seed has a say in who starts, since an odd number of rounds favours one side.
        let (ours, theirs) = if (seed ^ ratios.len() as u64) & 1 == 0 {
            (run(Side::Byway)?, run(Side::Baseline)?)
        } else {
            let theirs = run(Side::Baseline)?;
            (run(Side::Byway)?, theirs)
        };
        ratios.push(theirs.elapsed.div_duration_f64(ours.elapsed));
        cpu_ratios.push(theirs.cpu.div_duration_f64(ours.cpu));
        millis.push(theirs.elapsed.as_secs_f64() * 1e3);
        if ratios.len() == rounds && median(ratios.clone()) < TARGET {
            wanted += EXTRA_ROUNDS * rounds;
        }
    }
    let (ratio, cpu_ratio, millis) = (median(ratios), median(cpu_ratios), median(millis));
    let route = if is_control { String::new() } else { format!("; ends {}", comparison.routes()) };
    let line = format!(
        "{ratio:.2}x  seed {seed}  {description}  [std {millis:.0} ms; {wanted} rounds{route}]"
    );
    Ok(Finding { ratio, cpu_ratio, was_repeated: wanted > rounds, line })
}

/// The amount of work that takes `std` about the workload's duration.
fn calibrate(setup: &mut Setup, workload: &Workload) -> Result<u64> {
    let work = |job: &Job| job.run::<std::fs::File>(|job| workload.run(job));
    let mut count = workload.duration.as_micros() as u64 / 8 + 1;
    // Time is not in proportion to work: a cold cache warms, and holes fill.
    for _ in 0..5 {
        interrupt::check()?;
        let took = setup.run(Side::Baseline, count, &Meter::without_cpu(), work)?.sample.elapsed;
        let factor = workload.duration.div_duration_f64(took).min(20.0);
        count = (count as f64 * factor).ceil() as u64;
        if (0.67..1.5).contains(&factor) {
            break;
        }
    }
    Ok(count)
}
