//! The command: who may have the disk, and what it outlives.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;

use byway_client::host::iova;
use byway_nvme::spec::{Command, Status, nvm};

use super::*;
use crate::support::host::held;

tests![
    io_is_direct(ext4),
    io_is_direct(xfs),
    io_is_direct(ext4_on_disk),
    an_outsider_may_use_the_file_meanwhile,
    hosts_come_and_go_one_at_a_time,
    a_user_serves_only_what_they_may_open,
    a_read_only_disk_is_write_protected,
    blocks_may_have_4_kib,
    mistakes_get_one_line,
];

pub fn await_direct_disk(rig: &Rig) -> Result<()> {
    eventually("the disk is direct", || Ok(rig.rt.status()?.files[0].route.is_direct()))
}

fn io_is_direct(volume: Spec) -> Result<()> {
    let mut served = Served::new(volume, &[])?;
    await_direct_disk(&served.rig)?;
    let mut host = served.disk.host()?;
    let mut pair = host.pair(1, 8)?;
    // The first write is checked against the file's mode.
    host.write(&mut pair, 0, &served.model[..512])?;
    served.rig.directly(|| {
        for (seed, (offset, len)) in (2..).zip([(512, 512), (MIB, MIB), (SIZE - 4608, 4608)]) {
            host.write(&mut pair, offset, &bytes(seed, len))?;
            patch(&mut served.model, offset, &bytes(seed, len));
        }
        same(&host.read(&mut pair, 0, 4 << 20)?, &served.model[..4 << 20])
    })?;
    let status = served.rig.rt.status()?;
    assert_eq!((status.clients[0].queues, status.files.len()), (1, 1));
    served.finish()
}

fn an_outsider_may_use_the_file_meanwhile() -> Result<()> {
    let mut served = Served::new(ext4(), &[])?;
    let mut host = served.disk.guest()?;
    let mut pair = host.pair(1, 8)?;
    host.write(&mut pair, 0, &bytes(2, 4096))?;
    let outsider =
        promptly(|| Ok(fs::File::options().read(true).write(true).open(&served.path)?))?;
    outsider.write_all_at(&bytes(3, 4096), 4096)?;
    host.write(&mut pair, 8192, &bytes(4, 4096))?;
    patch(&mut served.model, 0, &[2, 3, 4].map(|seed| bytes(seed, 4096)).concat());
    same(&contents(&outsider)?, &served.model)?;
    drop(outsider);
    await_direct_disk(&served.rig)?;
    same(&host.read(&mut pair, 0, 16384)?, &served.model[..16384])?;
    served.finish()
}

fn hosts_come_and_go_one_at_a_time() -> Result<()> {
    let mut served = Served::new(ext4(), &[])?;
    let descriptors =
        |rig: &Rig| fs::read_dir(format!("/proc/{}/fd", rig.daemon.pid())).map(Iterator::count);
    let mut counts = Vec::new();
    for round in 0..20 {
        let mut host = if round % 2 == 0 { served.disk.host() } else { served.disk.guest() }?;
        ensure!(served.disk.host().is_err(), "two hosts have one disk");
        let mut pair = host.pair(1, 8)?;
        same(&host.read(&mut pair, 0, 4096)?, &served.model[..4096])?;
        host.write(&mut pair, 0, &bytes(round, 4096))?;
        patch(&mut served.model, 0, &bytes(round, 4096));
        counts.push(descriptors(&served.rig)?);
    }
    ensure!(counts[19] <= counts[1] + 8, "descriptors leak: {counts:?}");
    // The next host sees that the file has grown, and that it is the same disk.
    let serial = served.disk.host()?.identify(1, 0)?[4..24].to_vec();
    fs::File::options().write(true).open(&served.path)?.set_len(2 * SIZE)?;
    served.model.resize(2 * SIZE as usize, 0);
    let mut host = served.disk.host()?;
    assert_eq!(field(&host.identify(0, 1)?, 0, 8), 2 * SIZE / 512);
    assert_eq!(host.identify(1, 0)?[4..24], serial);
    let other = served.rig.volume.file("other", &served.model)?;
    let other = ServedDisk::start(&served.rig.daemon, &other, &[])?.host()?.identify(1, 0);
    assert_ne!(other?[4..24], serial);
    served.finish()
}

fn a_user_serves_only_what_they_may_open() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("disk", &bytes(1, MIB))?;
    let socket = rig.volume.path("socket");
    let as_user = || {
        let mut command = rig.daemon.command();
        command.uid(1001).gid(1001);
        command
    };
    let serve = |options: &[&str]| ServedDisk::run(as_user(), &path, &socket, options);
    fs::set_permissions(rig.volume.dir(), Permissions::from_mode(0o1777))?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    ensure!(serve(&["--read-only"]).is_err(), "a stranger's file is served");
    fs::set_permissions(&path, Permissions::from_mode(0o644))?;
    ensure!(serve(&[]).is_err(), "a stranger's file is served for writing");
    drop(serve(&["--read-only"])?);

    // It was killed, and has left its socket behind.
    chown(&path, Some(1001), None)?;
    rustix::process::umask(rustix::fs::Mode::empty());
    for (options, mode) in [(&[][..], 0o600), (&["--listen-mode", "0660"], 0o660)] {
        let disk = serve(options)?;
        let mut host = disk.host()?;
        assert_eq!((socket.metadata()?.mode() & 0o777, socket.metadata()?.uid()), (mode, 1001));
        let mut pair = host.pair(1, 8)?;
        host.write(&mut pair, 0, &bytes(2, MIB))?;
    }
    same(&stored(&path)?, &bytes(2, MIB))
}

fn a_read_only_disk_is_write_protected() -> Result<()> {
    let served = Served::new(ext4(), &["--read-only"])?;
    let mut host = served.disk.host()?;
    let (mut pair, page) = (host.pair(1, 8)?, host.allocate(4096)?);
    assert_eq!(host.identify(0, 1)?[99], 1);
    for opcode in [nvm::WRITE, nvm::WRITE_ZEROES] {
        let command = host.blocks(opcode, 0, 8).with_buffer(iova(&page), 4096);
        host.expect(&mut pair, command, Status::WRITE_PROTECTED)?;
    }
    host.expect(&mut pair, Command::new(nvm::FLUSH, 1), Status::SUCCESS)?;
    same(&host.read(&mut pair, 0, 4096)?, &served.model[..4096])?;
    served.finish()
}

fn blocks_may_have_4_kib() -> Result<()> {
    let mut served = Served::new(ext4_on_disk(), &["--block-size", "4K"])?;
    let mut host = served.disk.host()?;
    let (mut pair, pages) = (host.pair(1, 8)?, host.allocate(8192)?);
    let (namespace, last) = (host.identify(0, 1)?, SIZE / 4096 - 1);
    assert_eq!((field(&namespace, 0, 8), namespace[130]), (last + 1, 12));
    let on = |opcode, lba| Command::blocks(opcode, 1, lba, 2).with_buffer(iova(&pages), 8192);
    host.expect(&mut pair, on(nvm::READ, last - 1), Status::SUCCESS)?;
    same(&held(&pages), &served.model[SIZE as usize - 8192..])?;
    host.expect(&mut pair, on(nvm::WRITE, last), Status::LBA_OUT_OF_RANGE)?;
    host.expect(&mut pair, on(nvm::WRITE, 1), Status::SUCCESS)?;
    patch(&mut served.model, 4096, &held(&pages));
    served.finish()
}

fn mistakes_get_one_line() -> Result<()> {
    let served = Served::new(ext4(), &[])?;
    let (volume, socket) = (&served.rig.volume, scratch().join("socket"));
    let (good, outside) = (volume.file("good", &[0; 512])?, scratch().join("outside"));
    fs::write(&outside, [1; 512])?;
    for (file, listen, options, words) in [
        (&volume.path("missing"), &socket, &[][..], "missing"),
        (&volume.dir().to_owned(), &socket, &[], "not a regular file"),
        (&volume.file("empty", &[])?, &socket, &[], "multiple of 512"),
        (&volume.file("odd", &[0; 1000])?, &socket, &[], "multiple of 512"),
        (&good, &socket, &["--block-size", "4K"], "multiple of 4096"),
        (&good, &socket, &["--block-size", "1K"], "512 or 4096"),
        (&good, &socket, &["--listen-mode", "999"], "octal"),
        (&good, &socket, &["--socket", "/nonexistent"], "no daemon"),
        (&outside, &socket, &[], "not under a served folder"),
        (&good, &outside, &[], "not a socket"),
        (&good, &served.disk.socket, &[], "in use"),
    ] {
        let mut command = served.rig.daemon.command();
        let output = command.args(["disk", "serve"]).arg(file).arg("--listen").arg(listen);
        let output = output.args(options).output()?;
        let text = String::from_utf8(output.stderr)?;
        ensure!(!output.status.success() && text.lines().count() == 1, "{command:?}: {text}");
        ensure!(text.contains(words) && !socket.exists(), "{command:?}: {text}");
    }
    same(&fs::read(outside)?, &[1; 512])?;
    served.disk.host()?;
    served.finish()
}
