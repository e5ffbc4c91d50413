//! Hosts that others wrote: the `vfio_user` crate's client, SPDK, and Linux under QEMU.

use std::path::Path;
use std::{env, fs, process};

use serde_json::json;

use super::*;

tests![spdk_attaches(ext4), spdk_attaches(ext4_on_disk), linux_attaches];

fn named_by(variable: &str, what: &str) -> Result<PathBuf> {
    match env::var_os(variable).filter(|path| !path.is_empty()) {
        Some(path) => Ok(path.into()),
        None => skip(format!("{variable} does not name {what}")),
    }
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
    served.finish()
}

fn linux_attaches() -> Result<()> {
    let qemu = named_by("QEMU", "QEMU 10.1 or newer")?;
    let help = run(process::Command::new(&qemu).args(["-device", "vfio-user-pci,help"]));
    if !help.is_ok_and(|help| help.contains("socket")) {
        return skip(format!("{qemu:?} has no vfio-user-pci"));
    }
    ["nvme", "fio", "e2fsck", "debugfs"].into_iter().try_for_each(need_tool)?;
    let rig = Rig::on(ext4().size(160 * MIB))?;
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
    match guest.arg("bash").arg(Path::new(ROOT).join("tests/guest/disk")).status()?.code() {
        Some(77) => return skip("no guest can run here"),
        status => ensure!(status == Some(0), "the guest ended with {status:?}"),
    }
    ensure!(rig.rt.status()?.direct_ops > 500, "the guest's I/O was not direct");
    let check = r#"e2fsck -fn "$1"; debugfs -R 'cat shell' "$1" | cmp - /bin/bash"#;
    disks.iter().try_for_each(|(_, path)| sh(check, &[path]).map(drop))
}

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
