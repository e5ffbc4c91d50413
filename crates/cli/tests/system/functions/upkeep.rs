//! What an operator does to a disk that is in use: QEMU's tools, growing it, and giving space back.

use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use byway_client::host::iova;
use byway_nvme::spec::{Command, Status, admin, feature, log, nvm};

use super::served::{SIZE, Server, contents_of, create, on};
use crate::support::host::{Host, ServedDisk};
use crate::support::*;

tests![
    qemu_is_kept_out_of_a_served_disk(raw),
    qemu_is_kept_out_of_a_served_disk(qcow2),
    qemus_locks_are_honoured,
    a_served_disk_grows(raw),
    a_served_disk_grows(qcow2),
    discards_give_an_images_space_back,
];

const OK: Status = Status::SUCCESS;

fn raw() -> &'static str {
    "raw"
}

fn qcow2() -> &'static str {
    "qcow2"
}

fn await_all_direct(rig: &Rig) -> Result<()> {
    eventually("the disk's files are direct", || {
        let files = rig.daemon.connect()?.status()?.files;
        Ok(!files.is_empty() && files.iter().all(|file| file.route.is_direct()))
    })
}

fn qemu_is_kept_out_of_a_served_disk(format: &str) -> Result<()> {
    need_tool("qemu-io")?;
    let mut rig = Rig::new()?;
    let model = create(&rig, format)?;
    let server = Server::start(&rig, "")?;
    let mut host = server.host(model)?;
    let refused = |rig: &Rig, file: &str, format: &str| {
        let text =
            format!("fails qemu-io -f {format} -c 'write 0 512' {file} | grep 'Failed to get'");
        on(rig, &text).map(drop)
    };
    refused(&rig, "vm", format)?;
    on(
        &rig,
        "B() { unshare -n \"$B\" \"$@\"; }; fails B disk write vm </dev/null | grep 'in use'",
    )?;
    await_all_direct(&rig)?;
    rig.daemon.kill()?;
    refused(&rig, "vm", format)?;
    rig.daemon.start()?;
    host.work(1)?;
    await_all_direct(&rig)?;
    if format == "qcow2" {
        on(
            &rig,
            "byway disk snapshot create vm a; qemu-img check -q vm@a; byway disk mirror add vm copy",
        )?;
        [("vm", format), ("vm@a", format), ("copy", "raw")]
            .iter()
            .try_for_each(|it| refused(&rig, it.0, it.1))?;
        on(&rig, "byway disk mirror remove vm; qemu-io -f raw -c 'write 0 512' copy")?;
    }
    await_all_direct(&rig)?;
    host.verify()?;
    server.stop()?;
    on(&rig, &format!("qemu-io -f {format} -c 'read 0 512' vm")).map(drop)
}

fn qemus_locks_are_honoured() -> Result<()> {
    need_tool("qemu-io")?;
    let rig = Rig::new()?;
    create(&rig, "qcow2")?;
    on(&rig, "byway disk snapshot create vm a; byway disk create other --size 12M")?;
    let changes =
        ["write vm", "serve vm --listen s", "resize vm --size 1G", "snapshot create vm b"];
    for (options, refused, allowed) in [
        (
            "-f qcow2 vm",
            &["read vm", changes[0], changes[1], changes[2], changes[3]][..],
            "read vm@a -f qcow2",
        ),
        ("-r -f qcow2 vm", &changes, "read vm"),
        ("-f qcow2 vm@a", &["read vm", "snapshot merge vm"], "info vm"),
        ("-f raw other", &["mirror add vm other", "write other"], "read other"),
    ] {
        let mut qemu = std::process::Command::new("qemu-io");
        qemu.args(options.split(' ')).current_dir(rig.volume.dir());
        // It ends with its input, and prompts once it has its locks.
        let mut qemu = qemu.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        std::io::Read::read_exact(qemu.stdout.as_mut().context("no pipe")?, &mut [0])?;
        for command in refused {
            on(&rig, &format!("fails byway disk {command} </dev/null | grep -a 'in use'"))?;
        }
        on(&rig, &format!("byway disk {allowed} >/dev/null"))?;
        qemu.wait()?;
    }
    Ok(())
}

fn serve(rig: &Rig) -> Result<(ServedDisk, Host)> {
    let disk = ServedDisk::start(&rig.daemon, &rig.volume.path("vm"), &[])?;
    disk.guest().map(|host| (disk, host))
}

fn a_served_disk_grows(format: &str) -> Result<()> {
    let rig = Rig::new()?;
    let mut model = create(&rig, format)?;
    let (mut disk, mut host) = serve(&rig)?;
    let mut pair = host.pair(1, 8)?;
    let notices = Command {
        cdw10: feature::EVENTS.into(),
        cdw11: 1 << 8,
        ..Command::new(admin::SET_FEATURES, 0)
    };
    host.admin(notices, OK)?;
    for size in [SIZE + MIB, 2 * SIZE] {
        let request =
            host.with_admin(|host, it| host.submit(it, Command::new(admin::ASYNC_EVENT, 0)))?;
        on(&rig, &format!("byway disk resize vm --size {size}"))?;
        let event = host.with_admin(Host::complete)?;
        assert_eq!((event.cid, event.result), (request, 0x04_00_02));
        assert_eq!(
            [host.log(log::CHANGED_NAMESPACES)?[0], host.log(log::CHANGED_NAMESPACES)?[0]],
            [1, 0]
        );
        assert_eq!(host.identify(0, 1)?[..8], (size / 512).to_le_bytes());
        host.write(&mut pair, size - 4096, &bytes(size, 4096))?;
        model.resize(size as usize, 0);
        patch(&mut model, size - 4096, &bytes(size, 4096));
    }
    on(&rig, "fails byway disk resize vm --size 1M --shrink | grep 'can only grow'")?;
    await_all_direct(&rig)?;
    ensure!(disk.stop()?.success());
    same(&contents_of(&rig, "vm")?, &model)
}

fn discards_give_an_images_space_back() -> Result<()> {
    let rig = Rig::new()?;
    let mut model = create(&rig, "qcow2")?;
    let (mut disk, mut host) = serve(&rig)?;
    let (mut pair, list) = (host.pair(1, 8)?, host.allocate(4096)?);
    let (piece, space) =
        (64 << 10, || rig.volume.path("vm").metadata().map(|it| it.blocks() * 512));
    let mut discard = |ranges: [(u64, u64); 2], status, model: &[u8]| {
        list.view().write(0, &ranges.map(|(offset, len)| [(len / 512) << 32, offset / 512]));
        let command = Command {
            cdw10: 1,
            cdw11: nvm::DEALLOCATE,
            ..Command::new(nvm::DATASET_MANAGEMENT, 1)
        };
        host.expect(&mut pair, Command { dptr: [iova(&list), 0], ..command }, status)?;
        host.expect(&mut pair, Command::new(nvm::FLUSH, 1), OK)?;
        // This also leaves every cluster in the classifier's cache.
        (0..SIZE).step_by(piece).try_for_each(|at| {
            same(&host.read(&mut pair, at, piece)?, &model[at as usize..][..piece])
        })
    };
    discard([(0, MIB), (SIZE - 512, 1024)], Status::LBA_OUT_OF_RANGE, &model)?;
    let (before, ranges) = (space()?, [(512, 2 * MIB), (4 * MIB, 6 * MIB)]);
    ranges.iter().for_each(|&(offset, len)| patch(&mut model, offset, &vec![0; len as usize]));
    discard(ranges, OK, &model)?;
    ensure!(space()? < before - 7 * MIB, "the image still takes {} bytes", space()?);
    ensure!(disk.stop()?.success());
    same(&contents_of(&rig, "vm")?, &model)
}
