//! Daemons that run the timing model, and the model of a kernel above one.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::{Backing, Cell, Lab, MIB, Site, data};

pub(super) const OPTANE: &str = "optane";
pub(super) const UNTRANSLATED: &str = "round-trip-ns=0,walk-ns=0";
pub(super) const KERNEL: &str = "modelled kernel";
/// BypassD's Table 1: a read's 7,850 ns, less the device's 4,020.
pub(super) const KERNEL_TIME: Duration = Duration::from_nanos(3830);
pub(super) const FILE_SIZE: u64 = 4 * MIB;
const MOST_FILES: u64 = 48;

pub(super) fn site(lab: &Lab, model: &str, bytes: u64) -> Result<Rc<Site>> {
    Site::new(&lab.options, Backing::Ram, bytes, &[&format!("timing-model={model}")]).map(Rc::new)
}

/// A modelled device with a file for each client.
pub(super) struct Device {
    pub site: Rc<Site>,
}

impl Device {
    pub fn get(lab: &mut Lab, model: &str) -> Result<Rc<Self>> {
        lab.shared(model, |lab| Ok(Self { site: site(lab, model, MOST_FILES * FILE_SIZE)? }))
    }

    /// A client's file. Those that get overwritten are apart from those whose reads are checked.
    pub fn path(&self, client: usize, for_writing: bool) -> Result<PathBuf> {
        let path = self.site.dir.join(format!("{client}-{for_writing}"));
        if !path.exists() {
            data::write_file(&path, FILE_SIZE, 1)?;
        }
        Ok(path)
    }

    pub fn open(&self, client: usize, for_writing: bool) -> Result<byway::File> {
        data::open_direct(&self.site.runtime, &self.path(client, for_writing)?)
    }
}

/// A file whose every operation also spends the kernel's software time.
pub(super) struct ViaKernel(pub byway::File);

fn cross_kernel() {
    let start = Instant::now();
    while start.elapsed() < KERNEL_TIME {}
}

impl FileExt for ViaKernel {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        cross_kernel();
        self.0.read_at(buffer, offset)
    }

    fn write_at(&self, buffer: &[u8], offset: u64) -> io::Result<usize> {
        cross_kernel();
        self.0.write_at(buffer, offset)
    }
}

/// Adds the mean and the 99.9th percentile of `times`.
pub(super) fn with_latency(cell: Cell, who: &str, mut times: Vec<Duration>) -> Cell {
    times.sort_unstable();
    let mean = times.iter().sum::<Duration>().as_secs_f64() / times.len() as f64;
    let tail = times[times.len() * 999 / 1000].as_secs_f64();
    let cell = cell.figure(&format!("{who}, mean latency"), mean * 1e6, "µs", None);
    cell.figure(&format!("{who}, p99.9 latency"), tail * 1e6, "µs", None)
}
