//! A disk that `byway disk serve` is serving, and a host that knows what it should hold.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};

use byway_benches::guest::Guest;
use byway_nvme::spec::{Status, nvm};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

pub const SIZE: u64 = 12 * MIB;
pub const DEPTH: usize = 96;
pub const LONGEST: usize = 128 << 10;
pub const KEY: &str = "--key-file key";

/// Runs a script in `dir`, with `byway` as a command.
pub fn script(dir: &Path, socket: &Path, text: &str) -> Result<String> {
    let prelude = r#"cd "$1"; export BYWAY_SOCKET="$2"; B=$3; byway() { "$B" "$@"; }; fails() { ! "$@" 2>&1; }"#;
    sh(&format!("{prelude}\n{text}"), &[dir, socket, byway().get_program().as_ref()])
}

pub fn on(rig: &Rig, text: &str) -> Result<String> {
    script(rig.volume.dir(), rig.daemon.socket(), text)
}

/// Makes the disk `vm` with seeded contents.
pub fn create(rig: &Rig, format: &str) -> Result<Vec<u8>> {
    let (model, encrypted) = (bytes(1, SIZE), !matches!(format, "raw" | "qcow2"));
    fs::write(rig.volume.path("key"), bytes(2, 64))?;
    fs::write(scratch().join("model"), &model)?;
    let (key, fast) = (
        if encrypted { KEY } else { "" },
        if format.contains("luks") { "--unlock-time 1ms" } else { "" },
    );
    let source = scratch().join("model");
    on(
        rig,
        &format!(
            "rm -f vm*; byway disk create vm --size 12M -f {format} {key} {fast}; byway disk write vm {key} < {source:?}"
        ),
    )?;
    Ok(model)
}

pub fn contents_of(rig: &Rig, arguments: &str) -> Result<Vec<u8>> {
    let copy = scratch().join("contents");
    on(rig, &format!("byway disk read {arguments} > {copy:?}"))?;
    Ok(fs::read(copy)?)
}

/// `byway disk serve vm`.
pub struct Server {
    process: process::Child,
    socket: PathBuf,
}

impl Server {
    pub fn start(rig: &Rig, options: &str) -> Result<Self> {
        let socket = scratch().join("vm.sock");
        _ = fs::remove_file(&socket);
        let mut command = rig.daemon.command();
        command
            .args(["disk", "serve", "vm", "--listen"])
            .arg(&socket)
            .args(options.split_whitespace());
        let mut process = command.current_dir(rig.volume.dir()).stdin(Stdio::null()).spawn()?;
        eventually("the disk listens", || match process.try_wait()? {
            Some(status) => bail!("disk serve ended: {status}"),
            None => Ok(UnixStream::connect(&socket).is_ok()),
        })?;
        Ok(Self { process, socket })
    }

    pub fn host(&self, model: Vec<u8>) -> Result<Host> {
        let guest = Guest::connect(&self.socket, DEPTH, LONGEST)?;
        Ok(Host { guest, model, random: fastrand::Rng::with_seed(seed() + 2) })
    }

    pub fn function(&self) -> Result<Pid> {
        let (id, mut found) = (self.process.id(), None);
        eventually("there is a function", || {
            let threads = fs::read_dir(format!("/proc/{id}/task"))?.flatten();
            let mut children =
                threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
            found = children.find_map(|children| Pid::from_raw(children.trim().parse().ok()?));
            Ok(found.is_some())
        })?;
        found.context("just found")
    }

    pub fn freeze_function(&self) -> Result<()> {
        let function = self.function()?;
        kill_process(function, Signal::STOP)?;
        let status = format!("/proc/{function}/status");
        eventually("it has stopped", || Ok(fs::read_to_string(&status)?.contains("State:\tT")))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }

    pub fn stop(mut self) -> Result<()> {
        self.signal(Signal::TERM)?;
        let status = self.process.wait()?;
        ensure!(status.success(), "disk serve ended badly: {status}");
        Ok(())
    }
}

/// A host that knows what its disk should hold.
pub struct Host {
    pub guest: Guest,
    pub model: Vec<u8>,
    pub random: fastrand::Rng,
}

impl Host {
    pub fn one(&mut self, opcode: u8, offset: u64, len: usize) -> Result<Status> {
        self.guest.push(0, opcode, offset, len, 0);
        Ok(self.guest.wait()?.1)
    }

    pub fn check(&self, slot: usize, offset: usize, len: usize) -> Result<()> {
        let mut found = vec![0; len];
        self.guest.buffer(slot).copy_to(&mut found);
        same(&found, &self.model[offset..][..len])
            .with_context(|| format!("{len} bytes at {offset}"))
    }

    pub fn verify(&mut self) -> Result<()> {
        (0..self.model.len()).step_by(LONGEST / 2).try_for_each(|offset| {
            ensure!(self.one(nvm::READ, offset as u64, LONGEST / 2)? == Status::SUCCESS);
            self.check(0, offset, LONGEST / 2)
        })
    }

    /// Sends a queue's worth of commands that do not overlap, calls `meanwhile`, and checks them all.
    pub fn burst(&mut self, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
        let (block, share) = (self.guest.block_size() as usize, self.model.len() / DEPTH);
        let mut sent = Vec::new();
        for slot in 0..DEPTH {
            let blocks = if self.random.u8(..8) == 0 { LONGEST / block } else { 8192 / block };
            let len = self.random.usize(1..=blocks) * block;
            let offset = slot * share + self.random.usize(..=(share - len) / block) * block;
            let (opcode, flags) = match self.random.u8(..100) {
                0 => (nvm::FLUSH, 0),
                1 => (nvm::WRITE_ZEROES, 0),
                2 => (nvm::WRITE, nvm::FUA),
                3..50 => (nvm::WRITE, 0),
                _ => (nvm::READ, 0),
            };
            let place = &mut self.model[offset..][..len];
            match opcode {
                nvm::WRITE_ZEROES => place.fill(0),
                nvm::WRITE => {
                    self.random.fill(place);
                    self.guest.buffer(slot).copy_from(place);
                }
                _ => {}
            }
            self.guest.push(slot, opcode, offset as u64, len, flags);
            sent.push((opcode, offset, len));
        }
        self.guest.submit();
        meanwhile()?;
        (0..DEPTH).try_for_each(|_| {
            let (slot, status) = self.guest.wait()?;
            ensure!(status == Status::SUCCESS, "{:?}: {status}", sent[slot]);
            match sent[slot] {
                (nvm::READ, offset, len) => {
                    count(VERIFIED, "reads of routed disks", 1);
                    self.check(slot, offset, len)
                }
                // A write must leave its buffer as it was.
                (nvm::WRITE, offset, len) => self.check(slot, offset, len),
                _ => Ok(()),
            }
        })
    }

    pub fn work(&mut self, bursts: u32) -> Result<()> {
        (0..bursts).try_for_each(|_| self.burst(|| Ok(())))
    }

    /// Keeps working for as long as `other` takes.
    pub fn work_during(&mut self, other: impl FnOnce() -> Result<String> + Send) -> Result<String> {
        std::thread::scope(|scope| {
            let other = scope.spawn(other);
            while !other.is_finished() {
                self.work(1)?;
            }
            other.join().expect("it does not panic")
        })
    }
}
