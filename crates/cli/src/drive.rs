//! `byway volume create --pci`, and the process that it leaves holding the drive.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use byway_volume::{DriveSpec, FileSystem, PciAddress, Volume};

const LOOP_OPTIONS: [&str; 3] = ["size", "image", "sector_size"];
const LACKS_FEATURE: &str = "this build lacks the `pci` feature; `make build` has it";

#[derive(clap::Args)]
pub struct Args {
    /// Keep it on this NVMe drive, which must be bound to vfio-pci
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = LOOP_OPTIONS)]
    pub pci: Option<PciAddress>,
    /// Make a file system on a blank drive; without this, mount the one that is there
    #[arg(long, requires = "pci", conflicts_with_all = LOOP_OPTIONS)]
    format: bool,
    /// Reset the drive's controller when a command takes longer than this
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = crate::time::positive)]
    #[arg(requires = "pci", conflicts_with_all = LOOP_OPTIONS)]
    timeout: Duration,
}

#[derive(clap::Args)]
pub struct Hold {
    address: PciAddress,
    #[arg(value_parser = crate::time::positive)]
    timeout: Duration,
}

pub fn create(
    dir: &Path,
    address: &PciAddress,
    &Args { format, timeout, .. }: &Args,
    file_system: Option<FileSystem>,
    block_size: u32,
) -> Result<Volume> {
    ensure!(cfg!(feature = "pci"), LACKS_FEATURE);
    let mut holder = Command::new(std::env::current_exe()?);
    holder.args(["volume", "hold", &address.to_string(), &timeout.as_secs_f64().to_string()]);
    let spec = DriveSpec { address: address.clone(), format, file_system, block_size, holder };
    Ok(byway_volume::create_on_drive(dir, spec)?)
}

#[cfg(feature = "pci")]
pub fn hold(Hold { address, timeout }: Hold) -> Result<()> {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

    // The volume's unwritten data would go with this process, so it leaves the terminal's session,
    // and asks to be the last that is killed for memory.
    let _ = rustix::process::setsid();
    let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
    // Not `init`, which in some builds would add libublk's and vfio-ioctls' `log` messages to the drive's log.
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr);
    tracing::subscriber::set_global_default(log.finish())?;
    let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let holder = byway_holder::Holder::start(&address.to_string(), timeout)
        .inspect_err(|error| drop(say!("{error}")))?;
    if say!("{}", holder.device().display()).is_ok() {
        signals.forever().next();
    }
    Ok(holder.stop()?)
}

#[cfg(not(feature = "pci"))]
pub fn hold(_: Hold) -> Result<()> {
    anyhow::bail!(LACKS_FEATURE)
}

/// For `bench`: whether the kernel reaches `dir` only through a drive's holder.
pub fn holds(dir: &Path) -> Result<bool> {
    Ok(byway_media::pci::holder_of(rustix::fs::stat(dir)?.st_dev).unwrap_or(None).is_some())
}

/// For `doctor`: whether a PCI volume can be made.
pub fn check() -> Result<String> {
    ensure!(cfg!(feature = "pci"), LACKS_FEATURE);
    let groups = std::fs::read_dir("/sys/kernel/iommu_groups").map_or(0, Iterator::count);
    ensure!(groups > 0, "there is no IOMMU; turn it on in the firmware and the kernel");
    for (node, module) in [("/dev/vfio/vfio", "vfio-pci"), ("/dev/ublk-control", "ublk_drv")] {
        ensure!(Path::new(node).exists(), "there is no {node}; run `modprobe {module}`");
    }
    Ok("IOMMU, VFIO and ublk are ready for `volume create --pci`".into())
}

/// For `doctor`: whether the kernel's NVMe driver can be polled.
pub fn check_polling() -> Result<String> {
    let queues = std::fs::read_to_string("/sys/module/nvme/parameters/poll_queues");
    let queues = queues.map_err(|_| anyhow::anyhow!("the kernel's NVMe driver is not loaded"))?;
    ensure!(queues.trim() != "0", "drives use interrupts; boot with nvme.poll_queues=1");
    Ok(format!("nvme.poll_queues={}", queues.trim()))
}
