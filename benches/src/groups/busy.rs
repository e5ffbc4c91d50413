//! Waiting under load: more threads than cores, competing processes, and a low rate of reads.

use std::ffi::OsString;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::child::{self, Child};
use crate::data::{self, Dataset, Shape};
use crate::load::{Cursor, Load, blocking};
use crate::{Backing, Cell, Contender, KIB, Lab, SelfTimed, Suite, sys};

const THREADS: usize = 16;
/// Many of the scheduler's time slices for each thread.
const RUN: Duration = Duration::from_secs(1);
const TURN: Duration = Duration::from_millis(300);

pub(super) fn cells(suite: &mut Suite) {
    suite.add("busy/16-threads", many_threads);
    suite.add("busy/one-core", one_core);
    suite.add("busy/1000-a-second", low_rate);
    suite.add("busy/hogs/ram", hogs_on_ram);
    suite.add("busy/hogs/disk", hogs_on_disk);
}

pub(super) fn dataset(lab: &mut Lab, backing: Backing) -> Result<Rc<Dataset>> {
    Dataset::get(lab, Shape::fresh(backing, lab.options.file_size))
}

fn load() -> Load {
    Load::read(4 * KIB, 1)
}

/// The nanoseconds that operations took.
pub(super) struct Latencies(pub Histogram<u64>);

impl Latencies {
    pub fn new() -> Result<Self> {
        Ok(Self(Histogram::new_with_max(60_000_000_000, 2)?))
    }

    pub fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_nanos() as u64);
    }

    pub fn micros(&self, percentile: f64) -> f64 {
        self.0.value_at_percentile(percentile) as f64 / 1e3
    }
}

/// Reads for `duration`. Every moment counts towards some read, so no stall is left out.
fn timed_reads(file: &impl FileExt, size: u64, duration: Duration) -> Result<Latencies> {
    let (mut cursor, mut buffer) = (Cursor::new(load(), size), data::buffer(load().len)?);
    let (mut latencies, start) = (Latencies::new()?, Instant::now());
    let mut last = start;
    while last - start < duration {
        let offset = cursor.offset();
        file.read_exact_at(&mut buffer, offset)?;
        cursor.look(&buffer, offset)?;
        let now = Instant::now();
        latencies.record(now - std::mem::replace(&mut last, now));
    }
    Ok(latencies)
}

/// What some threads did together.
pub(super) struct Readers {
    pub latencies: Latencies,
    /// The mean of the threads' reads over the least.
    imbalance: f64,
    cpu_micros_per_read: f64,
}

pub(super) fn read_on_threads(
    data: &Dataset,
    file: &(impl FileExt + Sync),
    threads: usize,
) -> Result<Readers> {
    let cpu =
        || anyhow::Ok(sys::cpu_time(data.site.daemon_pid)? + sys::cpu_time(std::process::id())?);
    let (size, barrier, before) = (data.size, Barrier::new(threads), cpu()?);
    let thread = || {
        let first = file.read_exact_at(&mut data::buffer(load().len)?, 0);
        barrier.wait();
        first.map(|()| timed_reads(file, size, RUN))?
    };
    let each = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(thread)).collect();
        threads.into_iter().map(|it| it.join().expect("a reader")).collect::<Result<Vec<_>>>()
    })?;
    let (cpu, mut latencies) = (cpu()? - before, Latencies::new()?);
    each.iter().try_for_each(|one| latencies.0.add(&one.0))?;
    let (reads, least) = (latencies.0.len() as f64, each.iter().map(|one| one.0.len()).min());
    let imbalance = reads / threads as f64 / least.context("no threads")? as f64;
    Ok(Readers { latencies, imbalance, cpu_micros_per_read: cpu.as_secs_f64() * 1e6 / reads })
}

fn many_threads(lab: &mut Lab) -> Result<Cell> {
    let data = dataset(lab, Backing::Ram)?;
    let file = data.open()?;
    let (one, ours) = (read_on_threads(&data, &file, 1)?, read_on_threads(&data, &file, THREADS)?);
    let kernel = read_on_threads(&data, &data.open_plain()?, THREADS)?;
    let rate = |readers: &Readers| readers.latencies.0.len() as f64 / RUN.as_secs_f64() / 1e6;
    let mut cell = Cell::default().figure("one thread", rate(&one), "M/s", None).figure(
        "one thread's throughput over 16 threads'",
        rate(&one) / rate(&ours),
        "times",
        Some(2.0),
    );
    for (name, readers, is_ours) in [("Byway", ours, true), ("pread, page cache", kernel, false)] {
        let (most, tail) = (|most| is_ours.then_some(most), |at| readers.latencies.micros(at));
        cell = cell
            .figure(&format!("{name}: 16 threads"), rate(&readers), "M/s", None)
            .figure(&format!("{name}: CPU for a read"), readers.cpu_micros_per_read, "µs", None)
            .figure(&format!("{name}: 99.9th percentile"), tail(99.9), "µs", most(200.0))
            .figure(&format!("{name}: 99.99th percentile"), tail(99.99), "µs", None)
            .figure(
                &format!("{name}: mean thread over slowest"),
                readers.imbalance,
                "times",
                most(2.0),
            );
    }
    Ok(cell)
}

/// Runs `contender` with this thread and all of process `pid`'s on one CPU.
pub(super) fn confined(pid: u32, mut contender: impl Contender) -> impl Contender {
    SelfTimed(move |ops, meter| {
        let move_to = |cpus: &CpuSet| -> Result<()> {
            for task in std::fs::read_dir(format!("/proc/{pid}/task"))? {
                let thread = Pid::from_raw(task?.file_name().to_string_lossy().parse()?);
                // A worker may have just ended.
                let _ = sched_setaffinity(thread, cpus);
            }
            Ok(sched_setaffinity(None, cpus)?)
        };
        let (all, mut one) = (sched_getaffinity(None)?, CpuSet::new());
        one.set(sched_getcpu());
        move_to(&one)?;
        let sample = contender.run(ops, meter);
        move_to(&all).and(sample)
    })
}

fn one_core(lab: &mut Lab) -> Result<Cell> {
    let data = dataset(lab, Backing::Ram)?;
    data.site.require_own_daemon()?;
    let ours = || blocking(data.open()?, load(), data.size);
    Ok(Cell::on(&data.site)
        .byway("client and poller on one core", confined(data.site.daemon_pid, ours()?))
        .baseline("pread, page cache", blocking(data.open_plain()?, load(), data.size)?)
        .reference("on two cores", ours()?))
}

fn low_rate(lab: &mut Lab) -> Result<Cell> {
    let data = dataset(lab, Backing::Ram)?;
    data.site.require_own_daemon()?;
    let (file, pid, mut latencies) = (data.open()?, data.site.daemon_pid, Latencies::new()?);
    let (mut cursor, mut buffer) = (Cursor::new(load(), data.size), data::buffer(load().len)?);
    file.read_exact_at(&mut buffer, 0)?;
    let (start, before) = (Instant::now(), sys::cpu_time(pid)?);
    for read in 1..=1000 {
        std::thread::sleep(Duration::from_millis(read).saturating_sub(start.elapsed()));
        let asked = Instant::now();
        file.read_exact_at(&mut buffer, cursor.offset())?;
        latencies.record(asked.elapsed());
    }
    let busy = (sys::cpu_time(pid)? - before).div_duration_f64(start.elapsed());
    Ok(Cell::default().figure("the daemon's CPU", busy * 100.0, "% of a core", Some(5.0)).figure(
        "median read, which has to wake the poller",
        latencies.micros(50.0),
        "µs",
        None,
    ))
}

/// The role of a process that wants a whole core while it is told `on`.
pub(super) fn hog(_: &[OsString]) -> Result<()> {
    let (sender, commands) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        while let Ok(true) = commands.recv() {
            while commands.try_recv().is_err() {
                std::hint::black_box((0..1000u64).map(std::hint::black_box).sum::<u64>());
            }
        }
    });
    child::ready().try_for_each(|line| Ok(sender.send(line == "on")?))
}

/// A CPU-bound process for each core.
pub(super) struct Hogs(Vec<Child>);

impl Hogs {
    pub fn new() -> Result<Self> {
        let hogs =
            (0..std::thread::available_parallelism()?.get()).map(|_| Child::spawn("hog", [""; 0]));
        Ok(Self(hogs.collect::<Result<_>>()?))
    }

    /// Runs `work` while they spin.
    pub fn beside<T>(&mut self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.0.iter_mut().try_for_each(|hog| hog.send("on"))?;
        std::thread::sleep(Duration::from_millis(20));
        let result = work();
        self.0.iter_mut().try_for_each(|hog| hog.send("off")).and(result)
    }
}

pub(super) fn beside_hogs(mut contender: impl Contender) -> Result<impl Contender> {
    let mut hogs = Hogs::new()?;
    Ok(SelfTimed(move |ops, meter| hogs.beside(|| contender.run(ops, meter))))
}

const HOGS_NOTE: &str = "A CPU-bound process for each core runs beside the reads.";

fn hogs_on_ram(lab: &mut Lab) -> Result<Cell> {
    let data = dataset(lab, Backing::Ram)?;
    let ours = || blocking(data.open()?, load(), data.size);
    let kernel = blocking(data.open_plain()?, load(), data.size)?;
    Ok(Cell::on(&data.site)
        .byway("File::read_at", beside_hogs(ours()?)?)
        .baseline("pread, page cache", beside_hogs(kernel)?)
        .reference("File::read_at with the machine to itself", ours()?)
        .target(0.25)
        .note(HOGS_NOTE)
        .at_least(TURN))
}

fn hogs_on_disk(lab: &mut Lab) -> Result<Cell> {
    let data = dataset(lab, Backing::Disk)?;
    let (ours, plain, size) = (data.open()?, data.open_plain()?, data.size);
    let (mut our_times, mut kernel_times) = (Latencies::new()?, Latencies::new()?);
    Hogs::new()?.beside(|| {
        (0..4).try_for_each(|_| {
            our_times.0.add(timed_reads(&ours, size, TURN)?.0)?;
            Ok(kernel_times.0.add(timed_reads(&plain, size, TURN)?.0)?)
        })
    })?;
    let tails = [our_times.micros(99.0), kernel_times.micros(99.0)];
    Ok(Cell::on(&data.site)
        .byway("File::read_at", beside_hogs(blocking(ours, load(), size)?)?)
        .baseline("pread, O_DIRECT", beside_hogs(blocking(plain, load(), size)?)?)
        .target(0.9)
        .figure("99th percentile", tails[0], "µs", Some(tails[1] * 1.1))
        .figure("pread's 99th percentile", tails[1], "µs", None)
        .note(HOGS_NOTE)
        .at_least(TURN))
}
