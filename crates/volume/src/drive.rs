//! Volumes on a PCI drive, whose block device a process of its own serves.

use std::fmt;
use std::fs::{DirBuilder, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;

use byway_media::pci;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::record::{Attachment, Record};
use crate::{FileSystem, Volume, refuse, tool};

/// How long a drive gets to write out its cache. NVMe lets it ask for about two minutes.
const SHUTDOWN_TIME: Timespec = Timespec { tv_sec: 150, tv_nsec: 0 };

/// A PCI function's address, such as `0000:01:00.0`. The domain may be left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciAddress(String);

impl FromStr for PciAddress {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let numbers = text.trim().rsplit_once('.').and_then(|(slot, function)| {
            let parts = slot.split(':').chain([function]);
            parts.map(|part| u32::from_str_radix(part, 16).ok()).collect::<Option<Vec<_>>>()
        });
        let (domain, bus, slot, function) = match numbers.as_deref() {
            Some(&[domain, bus, slot, function]) => (domain, bus, slot, function),
            Some(&[bus, slot, function]) => (0, bus, slot, function),
            _ => return Err(refuse("write a PCI address such as 0000:01:00.0")),
        };
        Ok(Self(format!("{domain:04x}:{bus:02x}:{slot:02x}.{function:x}")))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What [`create_on_drive`] is to make.
#[derive(Debug)]
pub struct DriveSpec {
    /// An NVMe controller that is bound to vfio-pci.
    pub address: PciAddress,
    /// Whether to make a new file system, on a drive that must be blank.
    pub format: bool,
    /// ext4 unless given. An existing file system must match one that is given.
    pub file_system: Option<FileSystem>,
    /// Bytes in a block of a new file system.
    pub block_size: u32,
    /// Runs the drive's holder. It must print one line, the block device's path or else
    /// what went wrong, and stop on SIGTERM.
    pub holder: Command,
}

/// As [`create`](crate::create), on a PCI drive. [`destroy`](crate::destroy) shuts the drive down
/// and keeps its files.
pub fn create_on_drive(dir: impl AsRef<Path>, mut spec: DriveSpec) -> io::Result<Volume> {
    crate::require_root()?;
    let dir = std::path::absolute(dir)?;
    let mut record = Record::begin()?;
    build(&dir, &mut spec, &mut record).inspect_err(|_| drop(crate::undo(record)))
}

fn build(dir: &Path, spec: &mut DriveSpec, record: &mut Record) -> io::Result<Volume> {
    let (dir, _lock) = crate::prepare_mount_point(dir, record)?;
    let device = start_holder(spec)?;
    record.drive = Some(spec.address.to_string());
    record.attachment = Some(Attachment::of(&device)?);
    record.save()?;

    let file_system = choose_file_system(spec, tool::signature(&device)?)?;
    if spec.format {
        tool::format(&device, file_system, spec.block_size)?;
    }
    crate::mount(&device, &dir, file_system, spec.format)?;
    let size = File::open(&device)?.seek(SeekFrom::End(0))?;
    let image = Path::new("/sys/bus/pci/devices").join(&spec.address.0);
    Ok(Volume { dir, image, device, file_system, size, in_ram: false, formatted: spec.format })
}

fn start_holder(spec: &mut DriveSpec) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(pci::RUN_DIR)?;
    let log = Path::new(pci::RUN_DIR).join(format!("{}.log", spec.address));
    let errors = File::options().append(true).create(true).open(&log)?;
    let holder = spec.holder.current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped());
    let mut holder = holder.stderr(errors).spawn()?;
    let mut line = String::new();
    BufReader::new(holder.stdout.take().expect("it is piped")).read_line(&mut line)?;
    if line.starts_with("/dev/") {
        return Ok(line.trim_end().into());
    }
    holder.wait()?;
    Err(match line.trim_end() {
        "" => io::Error::other(format!("the drive's holder failed; see {log:?}")),
        cause => refuse(cause),
    })
}

/// Formatting needs both the order and a blank drive, so that a command that is run again, as from
/// a boot script, cannot erase the volume that it made.
fn choose_file_system(spec: &DriveSpec, found: Option<String>) -> io::Result<FileSystem> {
    let address = &spec.address;
    let Some(found) = found else {
        let blank = || refuse(format!("{address} holds no file system; add --format to make one"));
        return spec.format.then(|| spec.file_system.unwrap_or_default()).ok_or_else(blank);
    };
    let erase = "to erase it, run `wipefs --all` on it under the kernel's driver";
    Err(refuse(match found.parse::<FileSystem>() {
        Err(_) => format!("{address} holds {found}, not ext4 or XFS; {erase}"),
        Ok(_) if spec.format => {
            format!("{address} already holds {found}: leave out --format to mount it, or, {erase}")
        }
        Ok(found) if spec.file_system.is_some_and(|asked| asked != found) => {
            format!("{address} holds {found}; leave out the file system to mount it")
        }
        Ok(found) => return Ok(found),
    }))
}

/// Tells the holder of `device` to exit, which it does once nothing has the device mounted. If
/// `is_gone` then holds, waits until the drive has shut down.
pub(crate) fn release(device: u64, is_gone: impl FnMut() -> bool) -> io::Result<()> {
    let Some(holder) = pci::holder_of(device)? else { return Ok(()) };
    let holder = pidfd_open(holder, PidfdFlags::empty())?;
    pidfd_send_signal(&holder, Signal::TERM)?;
    if crate::wait_until(is_gone) {
        let mut exit = [PollFd::new(&holder, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut exit, Some(&SHUTDOWN_TIME)))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_lspci_prints_them() {
        for text in ["0000:0a:00.1", "0A:00.1", "a:0.1\r\n"] {
            assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), "0000:0a:00.1");
        }
        for text in ["", "nvme0", "0a:00", "../0a:00.1", "0:0:0a:00.1"] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }
}
