//! Whatever a host sends on real queues fails that command or that host, and nobody else.
//!
//! Each test runs against a disk's controller and an ordinary client's, on both media, beside a
//! bystander who must notice nothing.

mod addresses;
mod memory;
mod messages;
mod queues;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use byway_nvme::control::Request;

use crate::support::host::{Host, Pair, ServedDisk};
use crate::support::raw::Control;
use crate::support::*;

/// Registers tests that take a [`Setup`], once for each.
macro_rules! on_every_controller {
    ($($name:ident),* $(,)?) => {
        tests![$(
            $name(disk_in_ram), $name(disk_on_disk), $name(files_in_ram), $name(files_on_disk),
        )*];
    };
}
use on_every_controller;

const SIZE: u64 = 8 * MIB;

struct Setup {
    is_disk: bool,
    volume: Spec,
}

fn disk_in_ram() -> Setup {
    Setup { is_disk: true, volume: ext4() }
}

fn disk_on_disk() -> Setup {
    Setup { is_disk: true, volume: ext4_on_disk() }
}

fn files_in_ram() -> Setup {
    Setup { is_disk: false, volume: ext4() }
}

fn files_on_disk() -> Setup {
    Setup { is_disk: false, volume: ext4_on_disk() }
}

/// A file to go wrong on, and a bystander with another.
struct Fixture {
    /// What the file should hold.
    model: Vec<u8>,
    path: PathBuf,
    disk: Option<ServedDisk>,
    /// The connections that the ordinary clients' controllers belong to.
    controls: Vec<Control>,
    bystander: byway::File,
    rig: Rig,
}

impl Fixture {
    fn new(setup: Setup) -> Result<Self> {
        let (rig, model) = (Rig::on(setup.volume)?, bytes(1, SIZE));
        let path = rig.volume.file("subject", &model)?;
        let bystander = rig.direct(&rig.volume.file("bystander", &bytes(2, MIB))?)?;
        let disk = setup.is_disk.then(|| ServedDisk::start(&rig.daemon, &path, &[])).transpose()?;
        let fixture = Self { model, path, disk, controls: Vec::new(), bystander, rig };
        fixture.check_bystander().map(|()| fixture)
    }

    /// A new host with the file, and its first queue pair.
    fn connect(&mut self) -> Result<(Host, Pair)> {
        let mut host = match &self.disk {
            Some(disk) => disk.host()?,
            None => self.client(File::options().read(true).write(true).open(&self.path)?)?,
        };
        let pair = host.pair(1, 64)?;
        Ok((host, pair))
    }

    /// An ordinary client that has handed `file` to the daemon.
    fn client(&mut self, file: File) -> Result<Host> {
        let control = Control::connect(self.rig.daemon.socket())?;
        let handle = control.open(file)?;
        control.ask(&Request::Attach { window: handle.window, needs_lease: false }, &[])?;
        let fds = control.ask(&Request::Controller, &[])?.1;
        let [link, _kick] = <[OwnedFd; 2]>::try_from(fds).ok().context("no controller")?;
        let mut host = Host::new(link.into(), false)?;
        host.file = Some(handle);
        self.controls.push(control);
        Ok(host)
    }

    fn check_bystander(&self) -> Result<()> {
        same(&contents(&self.bystander)?, &bytes(2, MIB))?;
        // Without the daemon it would have read the same bytes through the kernel.
        await_direct(&self.bystander)
    }

    /// The host still works, and [`finish`](Self::finish) passes.
    fn finish_with(self, mut host: Host, mut pair: Pair) -> Result<()> {
        same(&host.read(&mut pair, 4096, 8192)?, &self.model[4096..][..8192])?;
        drop(host);
        self.finish()
    }

    /// A newcomer works, the file is as the model says, and the hosts that have left hold nothing.
    fn finish(mut self) -> Result<()> {
        let (mut host, mut pair) = self.connect()?;
        same(&host.read(&mut pair, 0, 4096)?, &self.model[..4096])?;
        drop(host);
        self.check_bystander()?;
        let queues = || Ok(self.rig.rt.status()?.clients.iter().map(|c| c.queues).sum::<u64>());
        eventually("only the bystander has a queue", || queues().map(|queues| queues == 1))?;
        same(&stored(&self.path)?, &self.model)
    }
}
