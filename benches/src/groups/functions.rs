//! Disks with functions, served through the router, beside a plain disk and beside QEMU.
//!
//! Every Byway row is a polling NVMe host on a vfio-user socket. QEMU's tools do their I/O themselves,
//! on a copy of the same image in the page cache, so they pay for no transport. Neither looks at the data.

use std::ffi::OsString;
use std::io::{self, PipeWriter, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use byway::Runtime;
use byway::disk::{Listener, Shape};
use byway_functions::{
    Classifier, CreateOptions, Disk, DiskOptions, Format, Function, LuksOptions, Secret,
    Supervisor, mirroring, snapshots,
};
use byway_nvme::spec::{Status, nvm};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::guest::Guest;
use crate::load::{Cursor, Load};
use crate::{
    Backing, Cell, Contender, KIB, Lab, MIB, Meter, Sample, SelfTimed, Site, Skip, Suite, child,
    data, interrupt, sys,
};

const CLUSTER: u64 = 64 * KIB;
const PASSPHRASE: &str = "benchmark";

pub(super) fn cells(suite: &mut Suite) {
    suite.add("function/classifier/512B/qd32", classifier);
    suite.add("function/snapshot/read/4KiB/qd32", snapshot_reads);
    for (name, backed) in [("empty", false), ("backed", true)] {
        suite.add(format!("function/snapshot/first-write/{name}"), move |lab| {
            first_writes(lab, backed)
        });
    }
    for (len, depth) in [(4 * KIB, 32), (4 * KIB, 1), (128 * KIB, 32)] {
        for (name, load) in [("read", Load::read(len, depth)), ("write", Load::write(len, depth))] {
            suite.add(format!("function/luks/{name}/{}", load.name()), move |lab| {
                encrypted(lab, load)
            });
        }
    }
    for (name, load) in [("read", Load::read(4 * KIB, 32)), ("write", Load::write(4 * KIB, 32))] {
        suite
            .add(format!("function/mirror/{name}/{}", load.name()), move |lab| mirrored(lab, load));
    }
    suite.add("function/16-disks", sixteen);
}

/// The role of a disk's function.
pub(super) fn function(_: &[OsString]) -> Result<()> {
    Ok(byway_functions::run_function(Ok)?)
}

/// A disk that is served on a socket.
struct Served {
    socket: PathBuf,
    supervisor: Option<Supervisor>,
    listening: Option<(PipeWriter, JoinHandle<io::Result<()>>)>,
}

impl Served {
    /// Through the router if there is a classifier.
    fn new(site: &Site, disk: &Path, classifier: Option<Classifier>) -> Result<Self> {
        let socket = site.scratch_dir.join(format!("{:x}.sock", fastrand::u32(..)));
        let (listener, (stop, stopper)) = (Listener::bind(&socket, 0o600)?, io::pipe()?);
        let start = |classifier| {
            Supervisor::start(
                &site.socket,
                disk,
                &options(site, disk)?,
                child::command("function"),
                classifier,
            )
        };
        let supervisor = classifier.map(start).transpose()?;
        let thread = if let Some(supervisor) = &supervisor {
            let attach = supervisor.attacher(supervisor.shape());
            std::thread::spawn(move || listener.run(stop.as_fd(), attach))
        } else {
            let file = data::open_direct(&Runtime::connect(&site.socket)?, disk)?;
            let shape = Shape::new(file.metadata()?.len());
            std::thread::spawn(move || {
                listener.run(stop.as_fd(), |host| file.attach_disk(shape, host))
            })
        };
        Ok(Self { socket, supervisor, listening: Some((stopper, thread)) })
    }

    fn function_id(&self) -> Option<u32> {
        self.supervisor.as_ref()?.function_id()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        if let Some((stopper, thread)) = self.listening.take() {
            drop(stopper);
            _ = thread.join();
        }
    }
}

fn options(site: &Site, disk: &Path) -> io::Result<DiskOptions> {
    let secret =
        Disk::format(&site.runtime, disk, None)?.is_encrypted().then(|| Secret::new(PASSPHRASE));
    Ok(DiskOptions { secret, writable: true, ..DiskOptions::default() })
}

/// Makes a disk, and writes all of it unless `empty`.
fn make(
    site: &Site,
    name: &str,
    format: Format,
    luks1: bool,
    size: u64,
    empty: bool,
) -> Result<PathBuf> {
    let (path, secret) =
        (site.dir.join(name), format.is_encrypted().then(|| Secret::new(PASSPHRASE)));
    let luks =
        LuksOptions { luks1, sector: if luks1 { 512 } else { 4096 }, unlock_time: Duration::ZERO };
    Disk::create(&path, size, &CreateOptions { format, secret, luks, ..CreateOptions::default() })?;
    let mut disk = Disk::open(&Runtime::local(), &path, &options(site, &path)?)?;
    let mut chunk = vec![0; MIB as usize];
    for offset in (0..if empty { 0 } else { size }).step_by(chunk.len()) {
        data::fill(&mut chunk, offset);
        disk.write(&chunk, offset)?;
    }
    disk.close()?;
    Ok(path)
}

/// A site with room for `disks` disks, and the size of each.
fn site(lab: &mut Lab, disks: u64) -> Result<(Rc<Site>, u64)> {
    let size = lab.options.file_size.next_multiple_of(16 * MIB);
    Ok((lab.site(Backing::Ram, disks * (size + 64 * MIB))?, size))
}

/// Does `ops` operations at the offsets that `next` gives, keeping every guest's queue full.
fn drive(guests: &mut [Guest], load: Load, ops: u64, mut next: impl FnMut() -> u64) -> Result<()> {
    let opcode = if load.is_write { nvm::WRITE } else { nvm::READ };
    let (mut unsent, mut unfinished) = (ops, ops);
    let mut refill = |guest: &mut Guest, slot| {
        if unsent > 0 {
            unsent -= 1;
            guest.push(slot, opcode, next(), load.len, 0);
        }
    };
    for guest in guests.iter_mut() {
        (0..load.depth).for_each(|slot| refill(guest, slot));
        guest.submit();
    }
    let mut idle = 0u32;
    while unfinished > 0 {
        for guest in guests.iter_mut() {
            for _ in 0..load.batch() {
                let Some((slot, status)) = guest.poll() else { break };
                ensure!(status == Status::SUCCESS, "a command failed: {status}");
                (unfinished, idle) = (unfinished - 1, 0);
                refill(guest, slot);
            }
            guest.submit();
        }
        idle += 1;
        if idle.is_multiple_of(4096) {
            interrupt::check()?;
            std::thread::yield_now();
        }
    }
    Ok(())
}

/// Adds a row of random I/O to the disks, after reading all of each to check it and to warm it.
fn random(
    cell: Cell,
    add: Add,
    name: &str,
    disks: Vec<Served>,
    load: Load,
    size: u64,
) -> Result<Cell> {
    let mut guests = Vec::new();
    let mut found = vec![0; load.len];
    for disk in &disks {
        let mut guest = Guest::connect(&disk.socket, load.depth, load.len)?;
        for offset in (0..size).step_by(CLUSTER.max(load.len as u64) as usize) {
            guest.push(0, nvm::READ, offset, load.len, 0);
            let (_, status) = guest.wait()?;
            guest.buffer(0).copy_to(&mut found);
            ensure!(
                status == Status::SUCCESS
                    && (load.is_write || data::belongs(&found[..512], offset)),
                "wrong bytes at {offset}"
            );
        }
        guests.push(guest);
    }
    let mut cursor = Cursor::new(load, size);
    let cell = disks.iter().filter_map(Served::function_id).fold(cell, Cell::charge).keep(disks);
    let work = move |ops| drive(&mut guests, load, ops, || cursor.offset());
    Ok(match add {
        Add::Byway => cell.byway(name, work),
        Add::Reference => cell.reference(name, work),
    })
}

enum Add {
    Byway,
    Reference,
}

fn plain(cell: Cell, site: &Site, load: Load, size: u64) -> Result<Cell> {
    let disk = Served::new(site, &make(site, "reference", Format::Raw, false, size, false)?, None)?;
    random(cell, Add::Reference, "a plain disk", vec![disk], load, size)
}

fn routed(cell: Cell, site: &Site, name: &str, disk: &Path, load: Load, size: u64) -> Result<Cell> {
    random(
        cell,
        Add::Byway,
        name,
        vec![Served::new(site, disk, Some(Classifier::cache()))?],
        load,
        size,
    )
}

/// Runs a tool to its end: its output, and the time and CPU time that it took.
fn run_tool(command: &mut Command) -> Result<(String, Duration, Duration)> {
    let start = Instant::now();
    let mut child = match command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(Skip(format!("{:?} is not installed", command.get_program())))?
        }
        child => child?,
    };
    let mut output = String::new();
    child.stdout.take().context("no pipe")?.read_to_string(&mut output)?;
    waitid(WaitId::Pid(Pid::from_child(&child)), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)?;
    let (elapsed, cpu) = (start.elapsed(), sys::cpu_time(child.id())?);
    ensure!(child.wait()?.success(), "{:?} failed: {output}", command.get_program());
    Ok((output, elapsed, cpu))
}

/// `qemu-img bench`, by its own clock. Its CPU time is taken to be spread evenly over its run.
fn qemu_bench(image: &Path, load: Load, step: u64, ops: u64) -> Result<Sample> {
    let mut command = Command::new("qemu-img");
    command
        .args(["bench", "-f", "qcow2", "-i", "io_uring", "-t", "writeback"])
        .args(load.is_write.then_some("-w"));
    for (flag, value) in
        [("-c", ops), ("-d", load.depth as u64), ("-s", load.len as u64), ("-S", step)]
    {
        command.args([flag, &value.to_string()]);
    }
    let (output, whole, cpu) = run_tool(command.arg(image))?;
    let seconds = output
        .split_once("completed in ")
        .and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    let elapsed =
        Duration::from_secs_f64(seconds.with_context(|| format!("qemu-img said {output:?}"))?);
    Ok(Sample { ops, elapsed, cpu: cpu.mul_f64(elapsed.div_duration_f64(whole)) })
}

/// A contender whose unit of work is a whole run of fixed length.
fn in_runs(mut run: impl FnMut(&Meter) -> Result<Sample>) -> impl Contender {
    SelfTimed(move |ops, meter: &Meter| {
        let mut total = run(meter)?;
        for _ in 1..ops.min(1 << 10) {
            let sample = run(meter)?;
            total = Sample {
                ops: total.ops + sample.ops,
                elapsed: total.elapsed + sample.elapsed,
                cpu: total.cpu + sample.cpu,
            };
        }
        Ok(total)
    })
}

fn classifier(lab: &mut Lab) -> Result<Cell> {
    let ((site, size), load) = (site(lab, 2)?, Load::read(512, 32));
    let disk = Served::new(
        &site,
        &make(&site, "routed", Format::Raw, false, size, false)?,
        Some(Classifier::pass_through()),
    )?;
    let cell =
        random(Cell::on(&site), Add::Byway, "pass-through classifier", vec![disk], load, size)?;
    Ok(plain(cell, &site, load, size)?.note("the classifier should add under 30 ns to a command"))
}

fn snapshot_reads(lab: &mut Lab) -> Result<Cell> {
    let ((site, size), load) = (site(lab, 3)?, Load::read(4 * KIB, 32));
    let (disk, theirs) =
        (make(&site, "ours", Format::Qcow2, false, size, false)?, site.plain_dir.join("theirs"));
    std::fs::copy(&disk, &theirs)?;
    snapshots::create(&disk, "base")?;
    snapshots::create(&theirs, "base")?;
    // qemu-img has no random order, so it strides by a prime number of blocks.
    let qemu = in_runs(move |_| qemu_bench(&theirs, load, 104_729 * 4 * KIB % size, 50_000));
    let cell = routed(Cell::on(&site), &site, "qcow2 over a snapshot", &disk, load, size)?;
    Ok(plain(cell.baseline("qemu-img bench", qemu).target(3.0), &site, load, size)?.target(0.85))
}

fn first_writes(lab: &mut Lab, backed: bool) -> Result<Cell> {
    const CLUSTERS: u64 = 2048;
    let (site, load) = (lab.site(Backing::Ram, 6 * CLUSTERS * CLUSTER)?, Load::write(4 * KIB, 32));
    let (ours, theirs) = (
        make(&site, "ours", Format::Qcow2, false, CLUSTERS * CLUSTER, !backed)?,
        site.plain_dir.join("theirs"),
    );
    std::fs::copy(&ours, &theirs)?;
    snapshots::create(&ours, "base")?;
    snapshots::create(&theirs, "base")?;
    let place = Rc::clone(&site);
    let byway = in_runs(move |_| {
        snapshots::revert(&ours, "base")?;
        let disk = Served::new(&place, &ours, Some(Classifier::cache()))?;
        let mut guests = [Guest::connect(&disk.socket, load.depth, load.len)?];
        let mut offsets = (0..).step_by(CLUSTER as usize);
        let meter = Meter::new(disk.function_id().into_iter().chain([place.daemon_pid]).collect());
        meter.time(CLUSTERS, || {
            drive(&mut guests, load, CLUSTERS, || offsets.next().unwrap_or_default())
        })
    });
    let qemu = in_runs(move |_| {
        snapshots::revert(&theirs, "base")?;
        qemu_bench(&theirs, load, CLUSTER, CLUSTERS)
    });
    let cell = Cell::on(&site)
        .byway("4 KiB into a new 64 KiB cluster", byway)
        .baseline("qemu-img bench", qemu);
    Ok(cell
        .target(2.0)
        .note("QEMU's writes stay in the page cache, unflushed; Byway's reach the volume"))
}

/// `qemu-io` with many commands, less its time to start.
fn qemu_luks(image: &Path, load: Load, cursor: &mut Cursor) -> Result<Sample> {
    let ops = (256 * MIB / load.len as u64).min(16_384);
    let verb = match (load.depth, load.is_write) {
        (1, false) => "read",
        (1, true) => "write",
        (_, false) => "aio_read",
        (_, true) => "aio_write",
    };
    let mut run = |ops: u64| {
        let mut command = Command::new("qemu-io");
        let file = image.to_string_lossy().replace(',', ",,");
        command.args([
            "--object",
            &format!("secret,id=s,data={PASSPHRASE}"),
            "-t",
            "writeback",
            "--image-opts",
        ]);
        command.arg(format!("driver=luks,key-secret=s,file.aio=io_uring,file.filename={file}"));
        for op in 1..=ops {
            command.args(["-c", &format!("{verb} -q {} {}", cursor.offset(), load.len)]);
            command.args(
                (load.depth > 1 && op % load.depth as u64 == 0)
                    .then_some(["-c", "aio_flush"])
                    .into_iter()
                    .flatten(),
            );
        }
        run_tool(command.args(["-c", "length"]))
    };
    let ((_, idle, idle_cpu), (_, elapsed, cpu)) = (run(0)?, run(ops)?);
    Ok(Sample { ops, elapsed: elapsed.saturating_sub(idle), cpu: cpu.saturating_sub(idle_cpu) })
}

fn openssl(len: usize) -> Result<Sample> {
    let arguments =
        ["speed", "-mr", "-seconds", "1", "-evp", "aes-256-xts", "-bytes", &len.to_string()];
    let (output, ..) = run_tool(Command::new("openssl").args(arguments).stderr(Stdio::null()))?;
    let rate = output
        .lines()
        .find(|line| line.starts_with("+F:"))
        .and_then(|line| line.rsplit(':').next()?.parse::<f64>().ok());
    let ops = rate.with_context(|| format!("openssl said {output:?}"))? / len as f64;
    Ok(Sample { ops: ops as u64, elapsed: Duration::from_secs(1), cpu: Duration::from_secs(1) })
}

fn encrypted(lab: &mut Lab, load: Load) -> Result<Cell> {
    let (site, size) = site(lab, 3)?;
    let (one, theirs) =
        (make(&site, "one", Format::Luks, true, size, false)?, site.plain_dir.join("theirs"));
    std::fs::copy(&one, &theirs)?;
    let mut cursor = Cursor::new(load, size);
    let cell = routed(Cell::on(&site), &site, "LUKS1, 512 B sectors", &one, load, size)?
        .baseline("qemu-io, the same image", in_runs(move |_| qemu_luks(&theirs, load, &mut cursor)))
        .target((load.len == 4096 && load.depth > 1).then_some(2.0))
        .note("qemu-io parses a command and fills a buffer for each request, and drains its queue after each 32");
    let cell = routed(
        cell,
        &site,
        "LUKS2, 4 KiB sectors",
        &make(&site, "two", Format::Luks, false, size, false)?,
        load,
        size,
    )?;
    Ok(match load.len as u64 > CLUSTER {
        true => cell
            .reference("openssl speed, one core, no I/O", in_runs(move |_| openssl(load.len)))
            .target(0.5),
        false => cell,
    })
}

fn mirrored(lab: &mut Lab, load: Load) -> Result<Cell> {
    let (site, size) = site(lab, 3)?;
    let disk = make(&site, "mirrored", Format::Raw, false, size, false)?;
    mirroring::add(&site.runtime, &disk, None, &site.dir.join("copy").to_string_lossy(), false)?;
    mirroring::resynchronise(&Runtime::local(), &disk, &mut |_, _| {})?;
    let cell =
        routed(Cell::on(&site), &site, "mirrored to a file on the volume", &disk, load, size)?;
    Ok(plain(cell, &site, load, size)?.target(if load.is_write { 0.4 } else { 0.95 }))
}

fn sixteen(lab: &mut Lab) -> Result<Cell> {
    let ((site, size), load) = (site(lab, 3)?, Load::read(4 * KIB, 32));
    let serve = |name: String, size| {
        Served::new(
            &site,
            &make(&site, &name, Format::Qcow2, false, size, false)?,
            Some(Classifier::cache()),
        )
    };
    let many = (0..16).map(|number| serve(number.to_string(), size / 16)).collect::<Result<_>>()?;
    let cell =
        random(Cell::on(&site), Add::Byway, "16 qcow2 disks, one poller", many, load, size / 16)?;
    Ok(random(
        cell,
        Add::Reference,
        "one as large as them all",
        vec![serve("one".into(), size)?],
        load,
        size,
    )?
    .target(0.8))
}
