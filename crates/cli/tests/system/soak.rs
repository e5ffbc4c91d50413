//! `make soak`: rounds of the randomised tests on fresh seeds, several at once, for a given time.

use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, thread};

use clap::Parser;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::support::runner::{self, Ending};
use crate::support::*;

tests![adds_up_its_rounds, names_a_failing_seed];

/// The first argument that makes this program the soak.
pub const COMMAND: &str = "--soak";
/// Marks the tests of `byway-functions`, whose program lies beside this one.
const SIMULATED: &str = "simulated::";
const CASES: &str = "BYWAY_PROPTEST_CASES";
/// A round takes seconds, unless it hangs.
const ROUND_LIMIT: Duration = Duration::from_secs(180);

/// Each test, the cases in one round of it, and its share of the time.
const PLAN: &[(&str, u32, u32)] = &[
    ("races::among_writers::ext4", 10, 40),
    ("races::among_writers::xfs", 10, 40),
    ("races::among_writers::ext4_on_disk", 10, 20),
    ("races::in_a_small_cache::ext4", 10, 15),
    ("races::through_revocations::ext4", 20, 100),
    ("races::through_revocations::xfs", 20, 100),
    ("races::through_revocations::xfs_on_disk", 10, 15),
    ("races::through_kills::ext4", 10, 65),
    ("races::through_kills::xfs_on_disk", 10, 25),
    ("races::disks::keep_their_contents::ext4", 3, 12),
    ("races::disks::keep_their_contents::xfs_on_disk", 2, 6),
    ("model::matches_a_plain_file::ext4", 150, 6),
    ("model::matches_a_plain_file::xfs", 150, 6),
    ("model::matches_a_plain_file::ext4_on_disk", 100, 4),
    ("model::matches_a_plain_file::small_blocks_on_a_partition", 150, 4),
    ("model::matches_a_plain_file::large_sectors_through_the_device", 100, 4),
    ("model::matches_with_default_options::ext4", 150, 6),
    ("model::matches_with_default_options::xfs_on_disk", 100, 4),
    ("preload::random::calls_agree::ext4", 1, 2),
    ("preload::random::calls_agree::xfs", 1, 2),
    ("isolation::reused_blocks_stay_private::ext4", 120, 4),
    ("isolation::reused_blocks_stay_private::xfs", 120, 4),
    ("isolation::reused_blocks_stay_private::ext4_on_disk", 60, 4),
    ("isolation::forged_commands_reach_nothing::ext4", 60, 1),
    ("isolation::forged_commands_reach_nothing::ext4_on_disk", 60, 1),
    ("locks::model::match_the_kernels::ext4", 20, 6),
    ("locks::model::match_the_kernels::xfs", 20, 6),
    ("crash::synced_writes_survive_power_loss::ext4_on_disk", 10, 20),
    ("crash::synced_writes_survive_power_loss::xfs_on_disk", 5, 8),
    ("crash::synced_writes_survive_power_loss::through_the_device", 10, 6),
    ("crash::synced_writes_survive_with_default_options::ext4_on_disk", 10, 6),
    ("functions::power_cuts::flushed_writes_survive_the_snapshot_stays_and_the_legs_agree", 2, 6),
    ("simulated::power_cuts::flushed_writes_survive_snapshots_stay_and_legs_agree", 300, 4),
    ("simulated::power_cuts::a_resize_leaves_one_size_or_the_other", 300, 1),
];

#[derive(Parser)]
#[command(name = "make soak")]
struct Options {
    /// For how long to start rounds, such as 90s, 10m or 2h
    #[arg(long = "for", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Only the test of this name, or else those whose names contain it
    #[arg(long, default_value = "")]
    only: String,
    /// The seed of every round, to replay one. The soak then ends at the first failure
    #[arg(long)]
    seed: Option<u32>,
    /// Rounds at once [default: one for each CPU]
    #[arg(long)]
    jobs: Option<usize>,
}

struct Entry {
    test: &'static str,
    cases: u32,
    share: u32,
    spent: Duration,
    running: u32,
}

#[derive(Default)]
struct Soak {
    entries: Vec<Entry>,
    totals: Totals,
    passed: u32,
    /// The commands that replay the rounds that failed.
    failed: Vec<String>,
    skipped: Vec<String>,
}

impl Soak {
    /// Starts a round of the test that is furthest behind its share.
    fn next(&mut self) -> Option<(&'static str, u32)> {
        let behind = |it: &&mut Entry| (it.spent + Duration::from_secs(4) * it.running) / it.share;
        let entry = self.entries.iter_mut().min_by_key(behind)?;
        entry.running += 1;
        Some((entry.test, entry.cases))
    }

    fn record(&mut self, test: &str, seed: u32, took: Duration, ending: Result<Ending>) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.test == test) {
            (entry.spent, entry.running) = (entry.spent + took, entry.running - 1);
        }
        match ending {
            Ok(Ending::Passed(output)) => {
                println!("ok {:5.1} s  {test}, seed {seed}", took.as_secs_f32());
                self.totals.add_from(&output);
                self.passed += 1;
            }
            Ok(Ending::Skipped(reason)) => {
                self.entries.retain(|entry| entry.test != test);
                self.skipped.push(format!("{test}: {reason}"));
            }
            Ok(Ending::Interrupted) => {}
            Err(error) => {
                let replay = format!("make soak ONLY={test} SEED={seed}");
                println!("FAILED  {test}, seed {seed}: {error:#}\nReplay it with: {replay}");
                self.failed.push(replay);
            }
        }
    }
}

fn round(test: &str, cases: u32, seed: u32, interrupted: &AtomicBool) -> Result<Ending> {
    let mut command = match test.strip_prefix(SIMULATED) {
        Some(test) => {
            let mut command = Command::new(env::current_exe()?.with_file_name("functions"));
            command.args(["--exact", test]);
            command
        }
        None => runner::command(test)?,
    };
    command.env(CASES, env::var(CASES).unwrap_or(cases.to_string()));
    command.env("BYWAY_PROPTEST_SEED", seed.to_string());
    runner::supervise(command, true, patience(ROUND_LIMIT), interrupted)
}

pub fn main() -> Result<ExitCode> {
    let Options { time, only, seed, jobs } = Options::parse_from(env::args().skip(1));
    let is_exact = PLAN.iter().any(|(test, ..)| *test == only);
    let plan = PLAN
        .iter()
        .filter(|(test, ..)| if is_exact { *test == only } else { test.contains(&only) });
    let entry =
        |&(test, cases, share)| Entry { test, cases, share, spent: Duration::ZERO, running: 0 };
    let soak = Soak { entries: plan.map(entry).collect(), ..Soak::default() };
    ensure!(!soak.entries.is_empty(), "the soak has no test whose name contains {only:?}");
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
    }

    let (soak, started) = (Mutex::new(soak), Instant::now());
    let lock = || soak.lock().expect("no holder panics");
    let job = || loop {
        let Some((test, cases)) = lock().next() else { break };
        let (round_seed, began) = (seed.unwrap_or_else(|| fastrand::u32(..)), Instant::now());
        let ending = round(test, cases, round_seed, &interrupted);
        lock().record(test, round_seed, began.elapsed(), ending);
        let has_replayed = seed.is_some() && !lock().failed.is_empty();
        if started.elapsed() >= time || interrupted.load(Relaxed) || has_replayed {
            break;
        }
    };
    let jobs = jobs.map_or_else(|| thread::available_parallelism().map(usize::from), Ok)?;
    thread::scope(|scope| (0..jobs).for_each(|_| drop(scope.spawn(job))));

    let Soak { totals, passed, failed, skipped, .. } = soak.into_inner().expect("no holder panics");
    let (seconds, failures) = (started.elapsed().as_secs(), failed.len());
    println!(
        "{totals}\n{passed} rounds passed and {failures} failed, in {seconds} s, {jobs} at a time."
    );
    skipped.iter().for_each(|reason| println!("Skipped {reason}"));
    failed.iter().for_each(|replay| println!("Failed: {replay}"));
    Ok(if passed > 0 && failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

const QUICK: &str = "isolation::forged_commands_reach_nothing::ext4";

/// One round of a quick test.
fn one_round() -> Result<Command> {
    need_root()?;
    let mut command = Command::new(env::current_exe()?);
    command.args([COMMAND, "--for=0s", "--jobs=1", "--seed=7", "--only", QUICK]);
    command.env("TMPDIR", scratch()).env(CASES, "2");
    Ok(command)
}

fn adds_up_its_rounds() -> Result<()> {
    for (test, ..) in PLAN.iter().filter(|(test, ..)| !test.starts_with(SIMULATED)) {
        ensure!(runner::names().contains(test), "there is no test {test}");
    }
    let output = run(&mut one_round()?)?;
    let total = output.lines().find_map(|line| line.strip_suffix(VERIFIED)?.trim().parse().ok());
    ensure!(total > Some(1_u64) && output.contains("1 rounds passed and 0 failed"), "{output}");
    Ok(())
}

fn names_a_failing_seed() -> Result<()> {
    let output = one_round()?.env("BYWAY_TEST_BIN", "/bin/false").output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    ensure!(!output.status.success(), "{text}");
    ensure!(text.contains(&format!("Failed: make soak ONLY={QUICK} SEED=7")), "{text}");
    let mut left = std::fs::read_dir(scratch())?.flatten().map(|entry| entry.file_name());
    ensure!(left.all(|name| name == "output.log"), "the round left its folder behind");
    Ok(())
}
