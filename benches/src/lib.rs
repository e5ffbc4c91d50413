//! Byway's benchmarks: one set of workloads behind both `cargo bench` and `byway bench`.
//!
//! A [`Cell`] is one question, such as 4 KiB reads at depth 32, put to Byway and to its baselines
//! in turn, round after round. The modules of `groups` declare the cells; a [`Lab`] provides the
//! volumes, daemons and files that they need, and removes them afterwards.
//!
//! To add a group, write a module in `groups` and list it there:
//!
//! ```
//! use byway_benches::{Backing, Cell, Suite};
//!
//! fn cells(suite: &mut Suite) {
//!     suite.add("metadata/stat", |lab| {
//!         let site = lab.site(Backing::Ram, 1 << 20)?;
//!         let ours = site.runtime.create(site.dir.join("ours"))?;
//!         let plain = std::fs::File::create(site.plain_dir.join("plain"))?;
//!         Ok(Cell::on(&site)
//!             .byway("File", move |ops| (0..ops).try_for_each(|_| Ok(ours.metadata().map(drop)?)))
//!             .baseline("std", move |ops| (0..ops).try_for_each(|_| Ok(plain.metadata().map(drop)?)))
//!             .target(0.9))
//!     });
//! }
//! ```

mod cell;
pub mod child;
mod cores;
pub mod data;
pub mod demo;
mod groups;
pub mod guest;
mod lab;
pub mod load;
mod measure;
mod outcome;
pub mod peers;
pub mod report;
mod site;
mod suite;
mod sys;
pub mod table;
pub mod wiredtiger;

use std::path::PathBuf;
use std::time::Duration;

use byway_volume::interrupt;
pub use cell::{Cell, Entry, Role};
pub(crate) use groups::random::against_kernel;
pub use lab::{Lab, Skip};
pub use measure::{Contender, Meter, Sample, SelfTimed, measure, median};
pub use outcome::{Figure, Machine, Outcome, Point, Results, Row};
pub use site::{Backing, Site};
pub use suite::{Plan, Suite};

/// 2^10 bytes.
pub const KIB: u64 = 1 << 10;
/// 2^20 bytes.
pub const MIB: u64 = 1 << 20;
/// 2^30 bytes.
pub const GIB: u64 = 1 << 30;

/// Which cells to run, where, and for how long.
#[derive(Clone, Debug)]
pub struct Options {
    /// Run the cells whose name has every `/`-separated part of one of these; all if empty.
    pub filters: Vec<String>,
    /// How long each contender runs in each round.
    pub duration: Duration,
    /// How many rounds the medians are taken over.
    pub rounds: usize,
    /// A folder on an existing volume, to use in place of temporary volumes.
    pub dir: Option<PathBuf>,
    /// A folder on a disk, for temporary images and their baselines.
    pub disk_dir: PathBuf,
    /// The size of the file that random I/O ranges over.
    pub file_size: u64,
    /// A build of SPDK to compare with.
    pub spdk_dir: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            filters: Vec::new(),
            duration: Duration::from_millis(100),
            rounds: 5,
            dir: None,
            disk_dir: "/var/tmp".into(),
            file_size: GIB,
            spdk_dir: std::env::var_os("SPDK_DIR").filter(|dir| !dir.is_empty()).map(Into::into),
        }
    }
}

/// Runs the selected cells, showing each outcome to `progress` as it comes. A cell that fails or
/// cannot run says so in its outcome, and the rest go on.
///
/// The program must begin with [`child::play_role_if_asked`].
pub fn run(
    options: &Options,
    mut progress: impl FnMut(&Outcome) -> anyhow::Result<()>,
) -> anyhow::Result<Results> {
    let plans = Suite::select(options)?;
    let mut lab = Lab::new(options.clone());
    let mut cells = Vec::new();
    for plan in plans {
        let measured = lab.build(&plan).and_then(|cell| measure(&plan.name, cell, options));
        interrupt::check()?;
        let outcome = measured.unwrap_or_else(|error| Outcome::not_run(&plan.name, &error));
        progress(&outcome)?;
        cells.push(outcome);
    }
    Ok(Results { version: 1, machine: Machine::this(), cells })
}

/// A byte count as it appears in the names of cells: `512B`, `4KiB`, `1GiB`.
pub fn size_name(bytes: u64) -> String {
    let units = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")];
    let fits = |(unit, _): &(u64, _)| bytes >= *unit && bytes.is_multiple_of(*unit);
    let (unit, suffix) = units.into_iter().find(fits).unwrap_or((1, "B"));
    format!("{}{suffix}", bytes / unit)
}
