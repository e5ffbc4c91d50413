//! Unmodified programs under `byway run`, with its default settings, against themselves without it.

mod databases;
mod scripts;

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub(super) use self::databases::wiredtiger;
use crate::child::{self, Child};
use crate::data::{self, Dataset, Shape};
use crate::load::{Load, blocking};
use crate::{Backing, Cell, Contender, KIB, Lab, MIB, Meter, Sample, SelfTimed, Site, Skip};

pub(super) fn cells(suite: &mut crate::Suite) {
    suite.add_extra("preload/pread", pread);
    for (name, arguments, target) in [
        ("read", "--ioengine=psync --rw=randread --bs=4k", 1.2),
        ("overwrite", "--ioengine=psync --rw=randwrite --bs=4k", 0.9),
        ("libaio", "--ioengine=libaio --iodepth=32 --rw=randread --bs=4k", 0.9),
        ("sequential", "--ioengine=psync --rw=read --bs=128k", 0.9),
        ("threads", "--ioengine=psync --rw=randread --bs=4k --thread --numjobs=2", 0.9),
    ] {
        suite.add_extra(format!("preload/fio/{name}"), move |lab| fio(lab, arguments, target));
    }
    for (backing, name) in [(Backing::Ram, "ram"), (Backing::Disk, "disk")] {
        suite.add_extra(format!("preload/rocksdb/{name}"), move |lab| {
            databases::rocksdb(lab, backing)
        });
        for workload in ['C', 'B', 'A', 'F', 'D', 'E'] {
            let name = format!("preload/wiredtiger/{name}/{workload}");
            suite.add_extra(name, move |lab| databases::ycsb(lab, backing, workload));
        }
    }
    for (name, script) in scripts::ALL {
        suite.add_extra(format!("preload/{name}"), move |lab| scripts::cell(lab, name, script));
    }
    suite.add_extra("preload/overhead/call", unserved);
    suite.add_extra("preload/overhead/start", start_up);
}

/// `byway run`, ready for the program and its arguments. The command is this program, or else was
/// built beside it.
fn byway_run(site: &Site, options: &[&str]) -> Result<Command> {
    let this = std::env::current_exe()?;
    let places = this.ancestors().skip(1).take(2).map(|dir| dir.join("byway"));
    let missing = Skip("it needs the byway command: cargo build --release".into());
    let mut command = Command::new({ places }.find(|path| path.is_file()).ok_or(missing)?);
    command.arg("run").args(options).arg("--socket").arg(&site.socket).arg("--");
    Ok(command)
}

/// What `byway run` adds to the environment. This program's own system calls never touch the files
/// that it measures.
fn variables(site: &Site) -> Result<Vec<(&'static str, String)>> {
    let names = ["LD_PRELOAD", "BYWAY_PRELOAD"];
    let values = output(byway_run(site, &["--assume-libc"])?.arg("printenv").args(names))?;
    Ok(names.into_iter().zip(values.lines().map(String::from)).collect())
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?}: {}", errors.lines().last().unwrap_or_default());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn require(program: &str) -> Result<()> {
    let is_installed = Command::new(program).arg("--version").output().is_ok();
    ensure!(is_installed, Skip(format!("{program} is not installed")));
    Ok(())
}

fn baseline_name(site: &Site) -> &'static str {
    if site.backing == Backing::Ram { "native, page cache" } else { "native, O_DIRECT" }
}

/// A program that times itself. `parse` finds its operations and seconds in its output, and it is
/// charged that share of the CPU time of its whole run.
fn program(mut command: Command, parse: fn(&str) -> Option<(f64, f64)>) -> impl Contender {
    SelfTimed(move |_, meter: &Meter| {
        let (mut text, before) = (String::new(), children_cpu_time()?);
        let whole = meter.time(1, || output(&mut command).map(|output| text = output))?;
        let (ops, seconds) = parse(&text).with_context(|| format!("unexpected output: {text}"))?;
        let share = seconds / whole.elapsed.as_secs_f64();
        let cpu = (whole.cpu + children_cpu_time()? - before).mul_f64(share);
        Ok(Sample { ops: ops as u64, elapsed: Duration::from_secs_f64(seconds), cpu })
    })
}

fn children_cpu_time() -> Result<Duration> {
    let status = fs::read_to_string("/proc/self/stat")?;
    let fields = status.rsplit(") ").next().unwrap_or_default().split(' ');
    let ticks: u64 = fields.skip(13).take(2).map(str::parse::<u64>).sum::<Result<_, _>>()?;
    Ok(Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32)
}

/// Has a role do `job` so many times.
fn request(child: &Rc<RefCell<Child>>, job: char) -> impl Contender + use<> {
    let child = child.clone();
    move |ops| {
        let mut child = child.borrow_mut();
        child.send(&format!("{job} {ops}"))?;
        let answer = child.receive()?;
        ensure!(answer == "done", "{answer}");
        Ok(())
    }
}

/// The role's side of [`request`].
fn serve_requests(mut run: impl FnMut(char, u64) -> Result<()>) -> Result<()> {
    for line in child::ready() {
        let (job, ops) = line.split_once(' ').context("no count")?;
        run(job.parse()?, ops.parse()?)?;
        println!("done");
    }
    Ok(())
}

/// The same role under Byway and natively.
struct Pair([Rc<RefCell<Child>>; 2], Rc<Site>);

impl Pair {
    fn new(site: &Rc<Site>, role: &str, [ours, plain]: [&Path; 2], how: &str) -> Result<Self> {
        let args = |path: &Path| [path.as_os_str(), OsStr::new(how)].map(OsString::from);
        let children = [
            Child::spawn_with(role, args(ours), &variables(site)?)?,
            Child::spawn(role, args(plain))?,
        ];
        Ok(Self(children.map(|child| Rc::new(child.into())), site.clone()))
    }

    fn cell(&self, job: char) -> Cell {
        let Self([ours, plain], site) = self;
        let cell = Cell::on(site).charge(ours.borrow().pid()).charge(plain.borrow().pid());
        cell.byway("byway run", request(ours, job))
            .baseline(baseline_name(site), request(plain, job))
    }
}

/// The role of a program that reads a file: `r` for 4 KiB at random, `n` for no bytes at all.
pub(super) fn reader(args: &[OsString]) -> Result<()> {
    let file = data::open_plain(args.first().context("no file")?.as_ref(), false)?;
    let size = file.metadata()?.len();
    let again = data::open_plain(args[0].as_ref(), false)?;
    let (mut reads, meter) = (blocking(again, Load::read(4 * KIB, 1), size)?, Meter::new(vec![]));
    serve_requests(|job, ops| match job {
        'r' => reads.run(ops, &meter).map(drop),
        _ => Ok((0..ops).try_for_each(|_| file.read_at(&mut [], 0).map(drop))?),
    })
}

fn pread(lab: &mut Lab) -> Result<Cell> {
    let size = lab.options.file_size;
    let data = Dataset::write(lab.site(Backing::Ram, 3 * size)?, Shape::fresh(Backing::Ram, size))?;
    let pair = Pair::new(&data.site, "reader", [&data.ours, &data.plain], "")?;
    // The reader may keep its file local, and so off the direct route for everyone.
    let copy = data.site.dir.join("copy");
    data::write_file(&copy, size, 1)?;
    let library =
        blocking(data::open_direct(&data.site.runtime, &copy)?, Load::read(4 * KIB, 1), size)?;
    warm(&data.ours)?;
    // Enough for the file to earn its move.
    request(&pair.0[0], 'r').run(size / 100, &Meter::new(vec![]))?;
    warm(&data.plain)?;
    Ok(pair.cell('r').target(1.2).reference("File::read_at, O_DIRECT", library))
}

fn unserved(lab: &mut Lab) -> Result<Cell> {
    let site = lab.site(Backing::Ram, MIB)?;
    let path = site.scratch_dir.join("unserved");
    data::write_file(&path, MIB, 1)?;
    let cell = Pair::new(&site, "reader", [&path, &path], "")?.cell('n');
    Ok(cell.note(
        "An empty pread of a file on no served volume; the difference should be under 20 ns.",
    ))
}

fn start_up(lab: &mut Lab) -> Result<Cell> {
    let site = lab.site(Backing::Ram, MIB)?;
    let starts = |mut command: Command| {
        move |ops| (0..ops).try_for_each(|_| Ok(command.status().map(drop)?))
    };
    let [mut preloaded, mut plain] = ["/bin/true"; 2].map(Command::new);
    preloaded.envs(variables(&site)?);
    plain.env("BYWAY_PRELOAD", "");
    let mut whole = byway_run(&site, &[])?;
    whole.arg("/bin/true");
    let cell = Cell::on(&site).byway("with the library", starts(preloaded));
    let cell = cell.baseline("native", starts(plain)).reference("byway run itself", starts(whole));
    Ok(cell.note("Starting /bin/true; the library should add under 1 ms."))
}

fn fio(lab: &mut Lab, arguments: &str, target: f64) -> Result<Cell> {
    require("fio")?;
    let shape = Shape { for_writing: true, ..Shape::fresh(Backing::Ram, lab.options.file_size) };
    let data = Dataset::get(lab, shape)?;
    let contender = |mut command: Command, path: &PathBuf| -> Result<_> {
        command.args(["fio", "--name=job", "--output-format=json", "--group_reporting"]);
        command.args(["--invalidate=0", "--norandommap", "--randrepeat=0", "--gtod_reduce=1"]);
        command.args(["--time_based", "--runtime=500ms"]);
        // Long enough for the file to earn its move.
        command.arg(format!("--ramp_time={}ms", 400 + data.size / 100_000));
        command
            .args(arguments.split(' '))
            .arg("--filename")
            .arg(path.file_name().context("no name")?);
        command.current_dir(path.parent().context("no folder")?);
        // Whatever an earlier cell did, both files are read into folios of the same sizes.
        fs::File::open(path)?.sync_data()?;
        data::drop_cache(path)?;
        let (mut run, path) = (program(command, parse_fio), path.clone());
        Ok(SelfTimed(move |ops, meter| {
            warm(&path)?;
            run.run(ops, meter)
        }))
    };
    let cell = Cell::on(&data.site)
        .byway("byway run", contender(byway_run(&data.site, &[])?, &data.ours)?);
    // The page caches of two like files can differ in speed by a tenth, so readers share one.
    let plain = if arguments.contains("write") { &data.plain } else { &data.ours };
    let native = contender(Command::new("env"), plain)?;
    Ok(cell.baseline(baseline_name(&data.site), native).target(target))
}

/// Both contenders start with their file cached and clean.
fn warm(path: &Path) -> Result<()> {
    let mut file = fs::File::open(path)?;
    std::io::copy(&mut file, &mut fs::File::create("/dev/null")?)?;
    Ok(file.sync_data()?)
}

fn parse_fio(text: &str) -> Option<(f64, f64)> {
    let report: serde_json::Value = serde_json::from_str(text).ok()?;
    let rate = |side: &str| report["jobs"][0][side]["iops"].as_f64();
    Some(((rate("read")? + rate("write")?) / 2.0, 0.5))
}
