//! What the daemon costs while its clients do nothing.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::scale::attached_clients;
use crate::{Backing, Cell, Lab, MIB, Suite, sys};

const CLIENTS: usize = 16;

pub(super) fn cells(suite: &mut Suite) {
    suite.add("idle/ram", |lab| idle(lab, Backing::Ram));
    suite.add("idle/disk", |lab| idle(lab, Backing::Disk));
}

fn idle(lab: &mut Lab, backing: Backing) -> Result<Cell> {
    let site = lab.site(backing, lab.options.file_size)?;
    site.require_own_daemon()?;
    let _clients = attached_clients(&site, CLIENTS)?;
    let (start, before) = (Instant::now(), sys::cpu_time(site.daemon_pid)?);
    std::thread::sleep(Duration::from_secs(2));
    let busy = (sys::cpu_time(site.daemon_pid)? - before).div_duration_f64(start.elapsed());
    let memory = site.daemon_memory()? as f64 / MIB as f64;
    Ok(Cell::default()
        .figure(&format!("CPU with {CLIENTS} clients"), busy * 100.0, "% of a core", Some(1.0))
        .figure("memory beyond the medium and their buffers", memory, "MiB", Some(32.0)))
}
