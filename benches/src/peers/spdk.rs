//! SPDK's vfio-user target over a RAM disk, driven by SPDK's own `spdk_nvme_perf`.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use byway_nvme::memory::HUGE_PAGE;
use rustix::process::{Pid, PidfdFlags, Signal};
use serde_json::json;
use tempfile::TempDir;

use crate::load::{Load, ZIPF_THETA};
use crate::{Contender, Lab, MIB, Sample, SelfTimed, interrupt, sys};

const SUBSYSTEM: &str = "nqn.2016-06.io.spdk:bench";

/// A running target. It polls without rest, so it is stopped whenever it is not being timed.
pub struct Spdk {
    target: Child,
    programs: PathBuf,
    client_core: usize,
    has_huge_pages: bool,
    dir: TempDir,
}

impl Spdk {
    /// The target with a disk of `size` bytes, if the options name a build of SPDK.
    pub fn get(lab: &mut Lab, size: u64) -> Result<Option<Rc<Self>>> {
        let Some(build) = lab.options.spdk_dir.clone() else { return Ok(None) };
        lab.shared(&format!("SPDK {size}"), |_| Self::start(&build, size)).map(Some)
    }

    /// Its label in the table.
    pub fn name(&self) -> &'static str {
        if self.has_huge_pages { "SPDK vfio-user" } else { "SPDK vfio-user, on small pages" }
    }

    fn start(build: &Path, size: u64) -> Result<Self> {
        let allowed = rustix::thread::sched_getaffinity(None)?;
        let mut cores = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let (client_core, core) = cores.next().zip(cores.next()).context("SPDK needs two cores")?;
        let dir = tempfile::Builder::new().prefix("byway-spdk-").tempdir()?;
        let config = dir.path().join("config.json");
        fs::write(&config, configuration(dir.path(), size).to_string())?;

        let programs = build.join("build/bin");
        let log = dir.path().join("log");
        let mut command = spdk_command(&programs.join("nvmf_tgt"), dir.path(), memory_mib(size));
        command.args(["-m", &format!("[{core}]"), "--num-trace-entries", "0"]);
        command.args(["--no-pci", "--no-rpc-server", "--disable-cpumask-locks", "-c"]).arg(config);
        let target = command.stdout(Stdio::null()).stderr(File::create(&log)?).spawn();
        let target = target.context("cannot run build/bin/nvmf_tgt under SPDK_DIR")?;
        let mut spdk = Self { target, programs, client_core, has_huge_pages: false, dir };

        let start = Instant::now();
        while !spdk.dir.path().join("cntrl").exists() {
            interrupt::check()?;
            let is_starting = spdk.target.try_wait()?.is_none() && start.elapsed().as_secs() < 60;
            ensure!(is_starting, "SPDK's target did not start: {}", fs::read_to_string(&log)?);
            std::thread::sleep(Duration::from_millis(20));
        }
        // Writing the whole disk keeps page faults out of the timings.
        spdk.perf(None, &["-w", "write", "-o", "131072", "-q", "8", "-d", "100%", "-t", "60"])?;
        spdk.has_huge_pages = spdk.collapse()? >= size;
        Ok(spdk)
    }

    /// Gives the target huge pages, as Byway's medium has, on a host with none reserved. Returns
    /// the bytes that now have them.
    fn collapse(&self) -> Result<u64> {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.target.id()))?;
        let line = maps.lines().find(|line| line.contains("memfd:nohuge"));
        let range = line.and_then(|line| line.split(' ').next()?.split_once('-'));
        let Some((start, end)) = range else { return Ok(0) };
        let (start, end) = (usize::from_str_radix(start, 16)?, usize::from_str_radix(end, 16)?);
        let process = rustix::process::pidfd_open(self.pid(), PidfdFlags::empty())?;
        let collapse =
            |&page: &usize| sys::collapse(process.as_fd(), page..page + HUGE_PAGE).is_ok();
        Ok(((start..end).step_by(HUGE_PAGE).filter(collapse).count() * HUGE_PAGE) as u64)
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.target)
    }

    /// Runs the client against the controller in the folder `other`, or else against the target,
    /// and returns its operations a second.
    fn perf(&self, other: Option<&Path>, args: &[&str]) -> Result<f64> {
        let dir = self.dir.path();
        let address =
            format!("trtype:VFIOUSER traddr:{} subnqn:{SUBSYSTEM}", other.unwrap_or(dir).display());
        let mut command = spdk_command(&self.programs.join("spdk_nvme_perf"), dir, 128);
        command.args(["-c", &format!("[{}]", self.client_core), "-r", &address]).args(args);
        if other.is_none() {
            rustix::process::kill_process(self.pid(), Signal::CONT)?;
        }
        let output = command.output();
        rustix::process::kill_process(self.pid(), Signal::STOP)?;
        let output = output.context("cannot run build/bin/spdk_nvme_perf under SPDK_DIR")?;
        let text = String::from_utf8_lossy(&output.stdout);
        let total = text.lines().find_map(|line| line.strip_prefix("Total")?.split_once(':'));
        total.and_then(|(_, row)| row.split_whitespace().next()?.parse().ok()).with_context(|| {
            format!("spdk_nvme_perf failed: {}", String::from_utf8_lossy(&output.stderr).trim())
        })
    }

    /// One second of `load`, its shortest run. Unlike the others it never looks at what it reads.
    pub fn contender(self: Rc<Self>, load: Load) -> impl Contender {
        self.timed(None, load)
    }

    /// The same client and load, against the controller that listens in `folder`.
    pub fn client_of(self: Rc<Self>, folder: PathBuf, load: Load) -> impl Contender {
        self.timed(Some(folder), load)
    }

    fn timed(self: Rc<Self>, other: Option<PathBuf>, load: Load) -> impl Contender {
        let pattern = if load.is_write { "randwrite" } else { "randread" };
        // Reaping a part of the queue at a time keeps the target busy: up to 1.5 times the rate.
        let (len, depth, batch) = (load.len, load.depth, load.batch());
        let mut args = format!("-w {pattern} -o {len} -q {depth} -C {batch} -t 1");
        if load.is_skewed {
            args += &format!(" -F {ZIPF_THETA}");
        }
        SelfTimed(move |_, _| {
            let rate = self.perf(other.as_deref(), &args.split(' ').collect::<Vec<_>>())?;
            let second = Duration::from_secs(1);
            // Client and target each poll on a core for the whole second.
            Ok(Sample { ops: rate as u64, elapsed: second, cpu: 2 * second })
        })
    }
}

impl Drop for Spdk {
    fn drop(&mut self) {
        let _ = self.target.kill();
        let _ = self.target.wait();
    }
}

fn spdk_command(program: &Path, dir: &Path, memory_mib: u64) -> Command {
    let mut command = Command::new(program);
    command.args(["--no-huge", "-s", &memory_mib.to_string()]).env("RUNTIME_DIRECTORY", dir);
    command.stdin(Stdio::null()).process_group(0);
    command
}

/// Room for the disk and SPDK's pools, in an amount that DPDK 25.11 maps at a huge page's boundary:
/// it lays out 46 pages of its own first, and then 48 bytes and a bit for each page of the memory.
fn memory_mib(disk: u64) -> u64 {
    let least = disk / MIB + 400;
    let is_aligned =
        |mib: &u64| (46 + (mib * 256 * 385 / 8 + 8).div_ceil(4096)).is_multiple_of(512);
    (least..least + 2048).find(is_aligned).unwrap_or(least)
}

fn configuration(dir: &Path, size: u64) -> serde_json::Value {
    let call = |method: &str, params| json!({ "method": method, "params": params });
    let disk = json!({ "name": "ram", "num_blocks": size / 512, "block_size": 512 });
    let address = json!({ "trtype": "VFIOUSER", "traddr": dir.to_string_lossy(), "trsvcid": "0" });
    let (nqn, namespace) = (SUBSYSTEM, json!({ "bdev_name": "ram" }));
    json!({ "subsystems": [
        { "subsystem": "bdev", "config": [call("bdev_malloc_create", disk)] },
        { "subsystem": "nvmf", "config": [
            call("nvmf_create_transport", json!({ "trtype": "VFIOUSER" })),
            call("nvmf_create_subsystem", json!({ "nqn": nqn, "allow_any_host": true })),
            call("nvmf_subsystem_add_ns", json!({ "nqn": nqn, "namespace": namespace })),
            call("nvmf_subsystem_add_listener", json!({ "nqn": nqn, "listen_address": address })),
        ] },
    ] })
}
