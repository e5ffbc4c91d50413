//! `byway bench`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use byway_benches::{MIB, Machine, Options, Suite, report, table};
use byway_volume::interrupt;
use indicatif::ProgressBar;

use crate::{size, time};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cells with these parts in their names, such as read/4KiB/qd32, qd1 or sweep
    filter: Vec<String>,
    /// Name the cells and run none
    #[arg(long)]
    list: bool,
    /// Print JSON instead of a table
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV instead of a table
    #[arg(long)]
    csv: bool,
    /// Rerun the papers' experiments on the timing model, and print CSV; filters choose among them
    #[arg(long)]
    paper: bool,
    /// Also write index.html, with plots, results.csv and results.json to this folder
    #[arg(long, value_name = "DIR")]
    report: Option<PathBuf>,
    /// How long each contender runs in each round
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = time::positive)]
    duration: Duration,
    /// How many rounds to take the median of
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The size of the file that random I/O ranges over
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = size::parse::<u64>)]
    file_size: u64,
    /// Measure in a temporary folder on this volume, instead of on temporary volumes
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Where temporary disk-backed volumes go
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    disk_dir: PathBuf,
    /// A build of SPDK to compare with [default: $SPDK_DIR]
    #[arg(long, value_name = "DIR")]
    spdk_dir: Option<PathBuf>,
}

/// In a child process of a benchmark or the demo, does its part and exits.
pub fn be_child_if_asked() {
    byway_benches::child::play_role_if_asked(&[crate::demo::CLIENT]);
}

pub fn run(args: Args) -> Result<()> {
    let filters = match (args.paper, args.filter.is_empty()) {
        (true, true) => vec!["paper".into()],
        (true, false) => args.filter.iter().map(|filter| format!("paper/{filter}")).collect(),
        (false, _) => args.filter,
    };
    let options = Options {
        filters,
        duration: args.duration,
        rounds: args.rounds.into(),
        dir: args.dir,
        disk_dir: args.disk_dir,
        file_size: args.file_size / MIB * MIB,
        spdk_dir: args.spdk_dir.or(Options::default().spdk_dir),
    };
    let plans = Suite::select(&options)?;
    if args.list {
        let plans = if options.filters.is_empty() { Suite::all() } else { plans };
        return plans.iter().try_for_each(|plan| Ok(say!("{}", plan.name)?));
    }
    check(&options)?;
    if let Some(dir) = &args.report {
        report::prepare(dir)?;
    }
    interrupt::catch()?;
    if cfg!(debug_assertions) {
        eprintln!("byway: this is a debug build, so its figures mean nothing");
    }
    if options.dir.as_deref().map_or(Ok(false), crate::drive::holds)? {
        eprintln!(
            "byway: on a PCI volume the kernel's figures include ublk, so its ratios flatter Byway; \
             take the baseline from a run with the drive on the kernel's driver"
        );
    }
    let is_table = !(args.json || args.csv || args.paper);
    if is_table {
        say!("{}\n\n{}", Machine::this(), table::heading())?;
    }
    let progress = ProgressBar::new(plans.len() as u64);
    let results = byway_benches::run(&options, |outcome| {
        if is_table {
            say!("{outcome}")?
        } else {
            progress.inc(1)
        }
        Ok(())
    })?;
    progress.finish_and_clear();
    if let Some(dir) = &args.report {
        report::write(dir, &results)?;
    }
    if is_table {
        say!("\n{}", table::summary(&results))?;
    } else if args.json {
        say!("{}", serde_json::to_string_pretty(&results)?)?;
    } else {
        say!("{}", report::csv(&results)?.trim_end())?;
    }
    let failed = results.cells.iter().filter(|cell| cell.error.is_some()).count();
    ensure!(failed == 0, "{failed} of the cells failed; `byway doctor` checks this host");
    Ok(())
}

fn check(options: &Options) -> Result<()> {
    ensure!(options.file_size > 0, "--file-size is too small; use 1M or more");
    match &options.dir {
        Some(dir) => ensure!(dir.is_dir(), "{dir:?} is not a folder; give --dir one on a volume"),
        None => ensure!(
            rustix::process::geteuid().is_root(),
            "temporary volumes need root; use sudo, or give --dir a folder that a daemon serves"
        ),
    }
    if let Some(dir) = &options.spdk_dir {
        let built = dir.join("build/bin/nvmf_tgt").exists();
        ensure!(built, "{dir:?} has no build/bin/nvmf_tgt; build SPDK there --with-vfio-user");
    }
    Ok(())
}
