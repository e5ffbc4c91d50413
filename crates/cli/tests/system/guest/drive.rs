//! The guest's NVMe drives, under the kernel's driver or under Byway's.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::need_guest;
use crate::support::*;

/// A drive that `tests/guest/run` provides, by its PCI address.
#[derive(Clone, Copy)]
pub struct Drive(pub &'static str);

pub const PLAIN: Drive = Drive("0000:00:10.0");
/// 4 KiB sectors, and at most 32 KiB in a command.
pub const NARROW: Drive = Drive("0000:00:11.0");
/// Writes 2 MB a second.
pub const SLOW: Drive = Drive("0000:00:12.0");

impl Drive {
    fn sysfs(self) -> PathBuf {
        Path::new("/sys/bus/pci/devices").join(self.0)
    }

    pub fn bind(self, driver: &str) -> Result<()> {
        need_guest()?;
        fs::write(self.sysfs().join("driver_override"), driver)?;
        fs::write(self.sysfs().join("driver/unbind"), self.0)?;
        Ok(fs::write("/sys/bus/pci/drivers_probe", self.0)?)
    }

    /// Gives the drive to the kernel's driver, and returns its block device.
    pub fn to_kernel(self, poll_queues: u32) -> Result<PathBuf> {
        need_guest()?;
        fs::write("/sys/module/nvme/parameters/poll_queues", poll_queues.to_string())?;
        self.bind("nvme")?;
        let mut device = PathBuf::new();
        eventually("the kernel has found the namespace", || {
            let found =
                sh(r#"cd "$1"/nvme/nvme* && ls -d nvme*n1 && ls -d ng*n1"#, &[&self.sysfs()]);
            device =
                Path::new("/dev").join(found.unwrap_or_default().lines().next().unwrap_or("-"));
            Ok(fs::File::open(&device).is_ok())
        })?;
        Ok(device)
    }

    /// As [`Self::to_kernel`], with everything on it erased.
    pub fn erased(self, poll_queues: u32) -> Result<PathBuf> {
        let device = self.to_kernel(poll_queues)?;
        sh(r#"blkdiscard --force "$1""#, &[&device])?;
        Ok(device)
    }

    /// As [`Self::erased`], then with an ext4 that took few writes to make.
    pub fn with_ext4(self, poll_queues: u32) -> Result<PathBuf> {
        let device = self.erased(poll_queues)?;
        sh(r#"mkfs.ext4 -q -b 4096 -N 512 -E lazy_journal_init=1 "$1""#, &[&device])?;
        Ok(device)
    }

    /// Sets whether the kernel grants the drive MSI and MSI-X.
    pub fn allow_msi(self, allow: bool) -> Result<()> {
        Ok(fs::write(self.sysfs().join("msi_bus"), u8::from(allow).to_string())?)
    }

    /// Has the kernel's driver reset the controller.
    pub fn reset(self) -> Result<()> {
        sh(r#"cd "$1"/nvme/nvme* && echo 1 > reset_controller"#, &[&self.sysfs()]).map(drop)
    }

    /// `byway volume create` on this drive.
    pub fn create(self, dir: &Path, options: &[&str]) -> Result<PciVolume> {
        run(byway().args(["volume", "create", "--pci", self.0]).arg(dir).args(options))?;
        Ok(PciVolume(dir.into()))
    }

    /// What the drive's holders have logged.
    pub fn log(self) -> Result<String> {
        Ok(fs::read_to_string(format!("/run/byway-drives/{}.log", self.0))?)
    }
}

/// A volume on a PCI drive, destroyed when dropped.
pub struct PciVolume(pub PathBuf);

impl PciVolume {
    pub fn destroy(&self) -> Result<()> {
        run(byway().args(["volume", "destroy"]).arg(&self.0)).map(drop)
    }
}

impl Drop for PciVolume {
    fn drop(&mut self) {
        if self.0.exists() {
            let _ = self.destroy();
        }
    }
}

/// Mounts `device` where every user may create files. The mount ends with the test.
pub fn mount(device: &Path) -> Result<PathBuf> {
    let dir = scratch().join("kernel");
    sh(r#"mkdir -p "$2"; mount "$1" "$2"; chmod 1777 "$2""#, &[device, &dir])?;
    Ok(dir)
}

/// Fails unless the unmounted file system on `device` is sound.
pub fn check_file_system(device: &Path, file_system: &str) -> Result<()> {
    let (program, option) =
        if file_system == "xfs" { ("xfs_repair", "-n") } else { ("e2fsck", "-fn") };
    run(Command::new(program).arg(option).arg(device)).map(drop)
}
