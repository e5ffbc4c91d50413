//! The state that a run starts from, made alike for both sides, and the timing of the run.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::FallocateFlags;
use tempfile::TempDir;

use super::comparison::{Checksum, Run, Side};
use super::file::{Clients, Close, Ended, Job};
use crate::child::Child;
use crate::groups::attach::beside_visits;
use crate::groups::busy::Hogs;
use crate::{KIB, MIB, Meter, Sample, data};

/// The mean size of [`Contents::SmallFiles`].
pub const SMALL_FILE: u64 = 4 * KIB;
const VISIT_PERIOD: Duration = Duration::from_millis(20);

/// A habit with its file type chosen.
pub type Work = fn(&Job) -> Ended<Box<dyn Close>>;

/// What a side's folder holds. All but the first two are the one file at [`Job::path`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    Nothing,
    /// Files at [`Job::numbered`].
    SmallFiles,
    Data,
    /// Data in extents of two blocks.
    Fragmented,
    /// Lines of ASCII.
    Text,
    Hole,
    /// Unwritten extents.
    Allocated,
}

/// What else goes on during a run. For the baseline, a client is a plain open of the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Neighbour {
    None,
    /// A CPU-bound process for each core.
    BusyCores,
    /// Another connection has the file open with default options.
    IdleClient,
    /// Another connection has the file open on the direct route.
    DirectClient,
    StayingOutsider,
    /// A process opens and closes the file every [`VISIT_PERIOD`].
    VisitingOutsider,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Start {
    pub contents: Contents,
    pub size: u64,
    /// The contents are all in the page cache, and clean. Otherwise none of them is.
    pub is_warm: bool,
    /// A run changes the folder, so it is checksummed afterwards and made anew for the next.
    pub is_changed: bool,
    pub is_served: bool,
    pub neighbour: Neighbour,
}

impl Default for Start {
    fn default() -> Self {
        Self {
            contents: Contents::Nothing,
            size: 0,
            is_warm: true,
            is_changed: true,
            is_served: true,
            neighbour: Neighbour::None,
        }
    }
}

/// A folder for each side, so that the baseline's files are never known to the daemon.
pub struct Setup {
    start: Start,
    clients: Arc<Clients>,
    hogs: Option<Hogs>,
    root: TempDir,
}

impl Setup {
    pub fn new(parent: &Path, clients: &Arc<Clients>, start: Start) -> Result<Self> {
        let root = tempfile::Builder::new().prefix("byway-").tempdir_in(parent);
        let root = root.with_context(|| format!("cannot make a folder in {parent:?}"))?;
        let hogs = (start.neighbour == Neighbour::BusyCores).then(Hogs::new).transpose()?;
        Ok(Self { start, clients: Arc::clone(clients), hogs, root })
    }

    /// Restores the starting state, and times `count` operations from the first open to the last
    /// close.
    pub fn run(
        &mut self,
        side: Side,
        count: u64,
        meter: &Meter,
        work: impl Fn(&Job) -> Ended<Box<dyn Close>>,
    ) -> Result<Run> {
        let (dir, paused) = (self.root.path().join((side as u8).to_string()), Mutex::default());
        let (clients, [runtime, second]) = (&*self.clients, &self.clients.runtimes);
        let job =
            Job { clients, runtime, dir: &dir, size: self.start.size, count, paused: &paused };
        restore(&job, self.start)?;
        let timed = || time(&job, meter, &work);
        let mut run = match (self.start.neighbour, side) {
            (Neighbour::None, _) => timed(),
            (Neighbour::BusyCores, _) => self.hogs.as_mut().context("no hogs")?.beside(timed),
            (Neighbour::IdleClient, Side::Byway) => holding(second.open(job.path())?, timed),
            (Neighbour::DirectClient, Side::Byway) => {
                holding(data::cached_options(second).open(job.path())?, timed)
            }
            (Neighbour::IdleClient | Neighbour::DirectClient | Neighbour::StayingOutsider, _) => {
                holding(File::open(job.path())?, timed)
            }
            (Neighbour::VisitingOutsider, _) => {
                beside_visits(&mut Child::spawn("outsider", [job.path()])?, VISIT_PERIOD, timed)
            }
        }?;
        if self.start.is_changed {
            run.checksum.merge(checksum_files(&dir)?);
            // Now, so that its dirty pages are not written back during the other side's run.
            fs::remove_dir_all(&dir)?;
        }
        Ok(run)
    }
}

fn holding<T>(_file: impl Sized, work: impl FnOnce() -> T) -> T {
    work()
}

fn time(job: &Job, meter: &Meter, work: impl Fn(&Job) -> Ended<Box<dyn Close>>) -> Result<Run> {
    let (body, (checksum, file)) = meter.time_value(job.count, || work(job))?;
    let route = file.route(job.clients)?;
    let close = meter.time(0, || Ok(file.close(job.clients)?))?;
    let paused = *job.paused.lock().expect("no holder panics");
    let (elapsed, cpu) = (body.elapsed + close.elapsed - paused, body.cpu + close.cpu);
    Ok(Run { sample: Sample { ops: job.count, elapsed, cpu }, checksum, route })
}

fn restore(job: &Job, start: Start) -> Result<()> {
    let is_new = !job.dir.exists();
    if is_new {
        fs::create_dir(job.dir)?;
        create(job, start.contents)?;
        rustix::fs::syncfs(File::open(job.dir)?)?;
    }
    for path in files(job.dir)? {
        // A warm cache is always filled by readahead, so that both sides get folios of one size,
        // whether or not the last run dropped them.
        if is_new || !start.is_warm {
            data::drop_cache(&path)?;
        }
        if start.is_warm && !matches!(start.contents, Contents::Hole | Contents::Allocated) {
            io::copy(&mut File::open(&path)?, &mut io::sink())?;
        }
    }
    Ok(())
}

fn create(job: &Job, contents: Contents) -> Result<()> {
    let (path, size, mut random) = (job.path(), job.size, fastrand::Rng::with_seed(0));
    match contents {
        Contents::Nothing => {}
        Contents::SmallFiles => {
            for number in 0..size / SMALL_FILE {
                let len = random.usize(100..2 * SMALL_FILE as usize - 100);
                fs::write(job.numbered(number), job.clients.payload(number, len))?;
            }
        }
        Contents::Data => data::write_file(&path, size, 1)?,
        Contents::Fragmented => data::write_file(&path, size, size / (8 * KIB))?,
        Contents::Text => {
            let byte = |_| if random.u8(..60) == 0 { b'\n' } else { random.u8(b' '..=b'~') };
            fs::write(path, (0..size).map(byte).collect::<Vec<_>>())?;
        }
        Contents::Hole => File::create(path)?.set_len(size)?,
        Contents::Allocated => {
            rustix::fs::fallocate(File::create(path)?, FallocateFlags::empty(), 0, size)?
        }
    }
    Ok(())
}

fn files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(dir)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// The names and bytes of the files in `dir`, as the kernel shows them.
fn checksum_files(dir: &Path) -> Result<Checksum> {
    let (mut checksum, mut chunk) = (Checksum::default(), Vec::new());
    for path in files(dir)? {
        checksum.add(path.strip_prefix(dir)?.as_os_str().as_encoded_bytes());
        let file = File::open(&path)?;
        while (&file).take(MIB).read_to_end(&mut chunk)? > 0 {
            // Sector by sector, since a sum does not notice bytes that have moved within it.
            chunk.chunks(512).for_each(|sector| checksum.add(sector));
            chunk.clear();
        }
    }
    Ok(checksum)
}
