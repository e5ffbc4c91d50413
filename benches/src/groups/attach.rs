//! Moving a file onto the direct route, and off it for an outsider.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::FallocateFlags;

use crate::child::{self, Child};
use crate::data::{Dataset, Shape, direct_options};
use crate::load::{Load, blocking};
use crate::{Backing, Cell, Contender, GIB, KIB, Lab, SelfTimed, Site, Suite, interrupt, median};

const TRIALS: usize = 101;
/// Between trials: long enough for the daemon to be asleep again, as it would be.
const PAUSE: Duration = Duration::from_millis(2);

pub(super) fn cells(suite: &mut Suite) {
    suite.add("attach/16GiB", attach);
    suite.add("outsider/delay", delay);
    suite.add("outsider/10-a-second", visited);
    suite.add("outsider/staying", kept_open);
}

/// The median of the times that `trial` reports, in microseconds.
fn median_micros(mut trial: impl FnMut() -> Result<Duration>) -> Result<f64> {
    let times = (0..TRIALS).map(|_| {
        interrupt::check()?;
        std::thread::sleep(PAUSE);
        Ok(trial()?.as_secs_f64() * 1e6)
    });
    times.collect::<Result<_>>().map(median)
}

/// Makes a file of `size` bytes, unwritten but in as many extents as a written one.
pub(super) fn allocate(site: &Site, size: u64) -> Result<PathBuf> {
    let path = site.dir.join("allocated");
    let file = File::create(&path)?;
    rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size)?;
    file.sync_all()?;
    Ok(path)
}

/// The microseconds to open a file: plainly, direct as its only client, and direct as its second.
pub(super) fn open_micros(site: &Site, path: &Path) -> Result<[f64; 3]> {
    fn timed<T>(open: impl Fn() -> std::io::Result<T>) -> Result<f64> {
        median_micros(|| {
            let start = Instant::now();
            Ok(open().map(|_file| start.elapsed())?)
        })
    }
    let direct = || direct_options(&site.runtime).write(true).open(path);
    let (plain, only) = (timed(|| File::open(path))?, timed(direct)?);
    let _other = direct_options(&byway::Runtime::connect(&site.socket)?).open(path)?;
    Ok([plain, only, timed(direct)?])
}

fn attach(lab: &mut Lab) -> Result<Cell> {
    let site = lab.site(Backing::Disk, 16 * GIB)?;
    let [plain, only, second] = open_micros(&site, &allocate(&site, 16 * GIB)?)?;
    Ok(Cell::default()
        .figure("a plain open", plain, "µs", None)
        .figure("open and attach, as the only client", only, "µs", Some(250.0))
        .figure("open and attach, joining another client", second, "µs", Some(250.0))
        .note("the file is allocated but unwritten, in as many extents as a written one"))
}

/// The role of a program that knows nothing of Byway: for each line, it opens and closes a file and
/// says how many nanoseconds the open took.
pub(super) fn outsider(args: &[OsString]) -> Result<()> {
    let path = args.first().context("expected a file")?;
    for _ in child::ready() {
        let start = Instant::now();
        let took = File::open(path).map(|_file| start.elapsed())?;
        println!("{}", took.as_nanos());
    }
    Ok(())
}

fn visit(outsider: &mut Child) -> Result<Duration> {
    outsider.send("open")?;
    let answer = outsider.receive()?;
    answer.parse().map(Duration::from_nanos).map_err(|_| anyhow!("an outsider failed: {answer}"))
}

/// Runs `work` while `outsider` opens and closes its file once in each `period`.
pub(super) fn beside_visits<T>(
    outsider: &mut Child,
    period: Duration,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (running, stopped) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let visits = scope.spawn(move || {
            let mut next = Instant::now() + period / 2;
            while stopped.recv_timeout(next - Instant::now()) == Err(RecvTimeoutError::Timeout) {
                visit(outsider)?;
                next += period;
            }
            anyhow::Ok(())
        });
        let result = work();
        drop(running);
        visits.join().map_err(|_| anyhow!("the outsider's thread panicked"))?.and(result)
    })
}

fn dataset(lab: &mut Lab) -> Result<std::rc::Rc<Dataset>> {
    Dataset::get(lab, Shape::fresh(Backing::Ram, lab.options.file_size))
}

fn delay(lab: &mut Lab) -> Result<Cell> {
    let data = dataset(lab)?;
    let file = data.open()?;
    let mut outsider = Child::spawn("outsider", [&data.ours])?;
    let attached = median_micros(|| {
        let route = file.route();
        ensure!(route.is_direct(), "the file did not return to the direct route: {route}");
        std::thread::sleep(PAUSE);
        visit(&mut outsider)
    })?;
    let mut outsider = Child::spawn("outsider", [&data.plain])?;
    let plain = median_micros(|| visit(&mut outsider))?;
    Ok(Cell::default().figure("an outsider's open waits", attached - plain, "µs", Some(250.0)))
}

fn visited(lab: &mut Lab) -> Result<Cell> {
    const PERIOD: Duration = Duration::from_millis(100);
    let data = dataset(lab)?;
    let load = Load::read(4 * KIB, 1);
    let mut outsider = Child::spawn("outsider", [&data.ours])?;
    let mut reader = blocking(data.open()?, load, data.size)?;
    let disturbed = SelfTimed(move |ops, meter| {
        beside_visits(&mut outsider, PERIOD, || reader.run(ops, meter))
    });
    Ok(Cell::on(&data.site)
        .byway("4 KiB reads, ten opens a second", disturbed)
        .reference("the same, undisturbed", blocking(data.open()?, load, data.size)?)
        .target(0.95)
        .at_least(5 * PERIOD))
}

fn kept_open(lab: &mut Lab) -> Result<Cell> {
    let (data, load) = (dataset(lab)?, Load::read(4 * KIB, 1));
    let (ours, mut outsider) = (data.open()?, File::open(&data.ours)?);
    std::io::copy(&mut outsider, &mut std::io::sink())?;
    Ok(Cell::on(&data.site)
        .byway("4 KiB reads on the relayed route", blocking(ours, load, data.size)?)
        .baseline("pread, page cache", blocking(data.open_plain()?, load, data.size)?)
        .keep(outsider))
}
