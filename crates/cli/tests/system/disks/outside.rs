//! Hosts that others wrote: the `vfio_user` crate's client, SPDK, and Linux under QEMU.

use std::os::fd::AsRawFd;
use std::path::Path;
use std::{env, fs, process};

use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::spec::{Command, Status, nvm};
use rustix::event::{EventfdFlags, eventfd};
use serde_json::json;

use super::*;
use crate::support::host::{Pair, await_interrupt, held};

tests![
    the_vfio_user_crate_attaches,
    spdk_attaches(ext4),
    spdk_attaches(ext4_on_disk),
    linux_attaches
];

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn the_vfio_user_crate_attaches() -> Result<()> {
    let (bar, config, msix, base) = (0, 7, 2, 1u64 << 32);
    let mut served = Served::new(ext4(), &[])?;
    let mut client = vfio_user::Client::new(&served.disk.socket)?;
    let mut space = [0; 256];
    client.region_read(config, 0, &mut space)?;
    assert_eq!(field(&space, 9, 3), 0x01_08_02, "the class of an NVMe controller");
    let list = std::iter::successors(Some(space[0x34]), |at| Some(space[usize::from(*at) + 1]));
    let capability = list.take_while(|at| *at != 0).find(|at| space[usize::from(*at)] == 0x11);
    let capability = usize::from(capability.context("no MSI-X")?);
    let (vectors, table) = (field(&space, capability + 2, 2) + 1, space[capability + 4] & 7);
    assert_eq!(u64::from(client.get_irq_info(msix)?.count), vectors);
    ensure!(client.region(table.into()).is_some_and(|table| table.size >= 16 * vectors));

    // Four rings and a buffer, a page each.
    let (memory, fd) = SharedMemory::create("dma", 5 * 4096)?;
    let (memory, at) = (Span::from(memory), |page: u64| base + 4096 * page);
    let page = |page: usize| memory.slice(4096 * page, 4096);
    client.dma_map(0, base, 5 * 4096, fd.as_raw_fd())?;
    let events = [eventfd(0, EventfdFlags::NONBLOCK)?, eventfd(0, EventfdFlags::NONBLOCK)?];
    client.set_irqs(msix, 0x24, 0, 2, &events.each_ref().map(AsRawFd::as_raw_fd))?;
    client.region_write(bar, 0x24, &0x7_0007_u32.to_le_bytes())?;
    client.region_write(bar, 0x28, &at(0).to_le_bytes())?;
    client.region_write(bar, 0x30, &at(1).to_le_bytes())?;
    client.region_write(bar, 0x14, &0x46_0001_u32.to_le_bytes())?;
    let mut cap = [0; 8];
    client.region_read(bar, 0, &mut cap)?;

    let mut pairs = [Pair::new(0, 8, page(0), page(1)), Pair::new(1, 8, page(2), page(3))];
    let io = |opcode, lba| Command { dptr: [at(4), 0], ..Command::blocks(opcode, 1, lba, 8) };
    for (id, command) in [
        (0, Command::create_cq(1, 8, at(3), Some(1))),
        (0, Command::create_sq(1, 8, at(2), 1)),
        (1, io(nvm::READ, 8)),
        (1, io(nvm::WRITE, 0)),
        (1, Command::new(nvm::FLUSH, 1)),
    ] {
        pairs[id].push(command);
        let doorbell = 0x1000 + ((8 * id as u64) << (cap[4] & 0xf));
        client.region_write(bar, doorbell, &pairs[id].tail().to_le_bytes())?;
        await_interrupt(&events[id])?;
        assert_eq!(pairs[id].pop().map(|done| done.status()), Some(Status::SUCCESS));
    }
    same(&held(&page(4)), &served.model[4096..8192])?;
    patch(&mut served.model, 0, &held(&page(4)));
    client.reset()?;
    client.dma_unmap(base, 5 * 4096)?;
    assert_eq!(served.rig.rt.status()?.clients[0].dma_bytes, 0);
    served.finish()
}

fn named_by(variable: &str, what: &str) -> Result<PathBuf> {
    match env::var_os(variable).filter(|path| !path.is_empty()) {
        Some(path) => Ok(path.into()),
        None => skip(format!("{variable} does not name {what}")),
    }
}

/// Runs a command, and meanwhile kills or stops the daemon whenever it has served `commands`.
/// Returns how often that was.
fn restart_during(
    daemon: &mut Daemon,
    commands: u64,
    host: &mut process::Command,
) -> Result<usize> {
    let (mut host, mut restarts) = (host.spawn()?, 0);
    let mut restart = || loop {
        std::thread::sleep(std::time::Duration::from_millis(20));
        match host.try_wait()? {
            Some(status) if status.code() == Some(77) => return skip("no guest can run here"),
            Some(status) if status.success() => return Ok(restarts),
            Some(status) => bail!("the host ended with {status} after {restarts} restarts"),
            None => {}
        }
        let status = daemon.connect()?.status()?;
        if status.direct_ops + status.kernel_ops >= commands {
            [Daemon::kill, Daemon::kill, Daemon::stop][restarts % 3](daemon)?;
            daemon.start()?;
            restarts += 1;
        }
    };
    restart().inspect_err(|_| drop(host.kill().and(host.wait())))
}

fn spdk_attaches(volume: Spec) -> Result<()> {
    let programs = named_by("SPDK_DIR", "a build of SPDK")?.join("build/bin");
    let mut served = Served::new(volume, &[])?;
    let folder = served.disk.socket.parent().context("no folder")?.to_owned();
    let spdk = |program: &str, options: &str| {
        let mut command = process::Command::new(programs.join(program));
        command.arg("--no-huge").args(options.split(' '));
        command.env("RUNTIME_DIRECTORY", &folder).current_dir(&folder);
        command
    };
    let address = format!("trtype:VFIOUSER traddr:{} subnqn:disk", folder.display());
    let report = run(spdk("spdk_nvme_identify", "-d 128 -r").arg(&address))?;
    ensure!(report.contains("Byway disk") && report.contains("16384 (0GiB)"), "{report}");
    let load = "-s 128 -w randread -o 131072 -q 16 -t 1 -r";
    served.rig.directly(|| run(spdk("spdk_nvme_perf", load).arg(&address)))?;

    let params = json!({ "name": "disk", "trtype": "VFIOUSER", "traddr": folder });
    let attach = json!({ "method": "bdev_nvme_attach_controller", "params": params });
    let config = json!({ "subsystems": [{ "subsystem": "bdev", "config": [attach] }] });
    fs::write(folder.join("config"), config.to_string())?;
    let common = "-s 512 --no-pci --no-rpc-server --disable-cpumask-locks -c config --aio --qd 8";
    run(&mut spdk("spdk_dd", &format!("{common} --bs 65536 --ib diskn1 --of copy")))?;
    same(&fs::read(folder.join("copy"))?, &served.model)?;
    served.model = bytes(2, SIZE);
    fs::write(folder.join("copy"), &served.model)?;
    run(&mut spdk("spdk_dd", &format!("{common} --bs 65536 --if copy --ob diskn1")))?;
    let verify = "-s 512 --no-pci --no-rpc-server --disable-cpumask-locks -c config -w verify -q 32 -o 4096 -t 5";
    same(&stored(&served.path)?, &served.model)?;
    let restarts =
        restart_during(&mut served.rig.daemon, 1000, &mut spdk("../examples/bdevperf", verify))?;
    ensure!(restarts >= 3, "only {restarts} restarts");
    Ok(())
}

fn linux_attaches() -> Result<()> {
    let qemu = named_by("QEMU", "QEMU 10.1 or newer")?;
    let help = run(process::Command::new(&qemu).args(["-device", "vfio-user-pci,help"]));
    if !help.is_ok_and(|help| help.contains("socket")) {
        return skip(format!("{qemu:?} has no vfio-user-pci"));
    }
    ["nvme", "fio", "e2fsck", "debugfs"].into_iter().try_for_each(need_tool)?;
    let mut rig = Rig::on(ext4().size(160 * MIB))?;
    let mut guest = process::Command::new(Path::new(ROOT).join("tests/guest/run"));
    let mut disks = Vec::new();
    for (slot, options) in [("14", &[][..]), ("15", &["--block-size", "4K", "--map-doorbells"])] {
        let path = rig.volume.file(slot, &bytes(1, 32 * MIB))?;
        let disk = ServedDisk::start(&rig.daemon, &path, options)?;
        let socket = json!({ "type": "unix", "path": disk.socket });
        let device = json!({ "driver": "vfio-user-pci", "addr": slot, "socket": socket });
        guest.args(["--qemu", "-device", "--qemu", &device.to_string()]);
        disks.push((disk, path));
    }
    guest.args(["--timeout", &patience(std::time::Duration::from_secs(170)).as_secs().to_string()]);
    guest.arg("bash").arg(Path::new(ROOT).join("tests/guest/disk"));
    let restarts = restart_during(&mut rig.daemon, 300, &mut guest)?;
    ensure!(restarts >= 6, "only {restarts} restarts");
    let check = r#"e2fsck -fn "$1"; debugfs -R 'cat shell' "$1" | cmp - /bin/bash"#;
    disks.iter().try_for_each(|(_, path)| sh(check, &[path]).map(drop))
}
