//! The few cells that `byway demo` shows.

use std::rc::Rc;

use anyhow::Result;

use crate::data::{Dataset, Shape};
use crate::groups::cached::{in_page_cache, warm};
use crate::groups::chains::{self, Database, chained, walked};
use crate::load::{Load, blocking, queued};
use crate::peers::{Submitter, uring};
use crate::{Backing, Cell, KIB, MIB, Outcome, Role, Site};

/// Larger than a processor's caches.
pub const FILE_SIZE: u64 = 256 * MIB;
const LEVELS: u32 = 3;

/// Sets each cell up on `site`, and gives it to `show` with its name.
pub fn cells(site: Site, mut show: impl FnMut(&str, Result<Cell>) -> Result<()>) -> Result<()> {
    let site = Rc::new(site);
    let data = Dataset::write(Rc::clone(&site), Shape::fresh(Backing::Ram, FILE_SIZE))?;
    let (plain, mut kept) = (in_page_cache(&data.plain)?, None);
    for (name, len) in [("cached, 512 B", 512), ("cached, 4 KiB", 4 * KIB)] {
        let load = Load::read(len, 1);
        let cell = warm(&data).and_then(|file| {
            let ours = blocking(kept.insert(file).try_clone()?, load, data.size)?;
            let theirs = blocking(plain.try_clone()?, load, data.size)?;
            Ok(Cell::on(&site).byway("File::read_at", ours).baseline("pread", theirs))
        });
        show(name, cell)?;
    }
    drop(kept);

    let load = Load::read(4 * KIB, 32);
    let cell =
        Cell::on(&site).byway("Queue", queued(&site.runtime, data.open()?, load, data.size)?);
    let cell = uring(&plain, load, Submitter::Caller).map(|it| cell.baseline("io_uring", it));
    show("by the device, 4 KiB, 32 at a time", cell)?;

    let db = Database::write(Rc::clone(&site), LEVELS)?;
    chains::write(&db.data.plain, LEVELS)?;
    let cell = warm(&db.data).and_then(|file| {
        let theirs = walked(in_page_cache(&db.data.plain)?, db.keys, false)?;
        Ok(Cell::on(&site).byway("one chain", chained(file, db.keys)).baseline("pread", theirs))
    });
    show("cached, a lookup in a B+-tree", cell)
}

/// Whether other work took a share of the CPUs. A baseline here never waits, so its CPU time should be
/// its elapsed time, and an undisturbed contender's rounds are alike.
pub fn was_disturbed(outcome: &Outcome) -> bool {
    outcome.rows.iter().any(|row| {
        let rounds = || row.rounds_ns.iter().copied();
        let spread = rounds().fold(0.0, f64::max) / rounds().fold(f64::MAX, f64::min);
        spread > 1.5 || (row.role == Role::Baseline && row.cpu_ns_per_op < 0.9 * row.ns_per_op)
    })
}
