//! The system programs that format, grow and identify an image.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use crate::FileSystem;

/// The label of every file system made here. Its number is the version of the image's layout.
const LABEL: &str = "byway-v1";

pub(crate) fn is_attached(image: &Path) -> io::Result<bool> {
    Ok(!run(command("losetup").arg("--associated").arg(image))?.is_empty())
}

/// Formats `device` completely, leaving the kernel nothing to initialise in the background.
pub(crate) fn format(device: &Path, file_system: FileSystem, block_size: u32) -> io::Result<()> {
    let options = match file_system {
        FileSystem::Ext4 => {
            format!("-b {block_size} -m 0 -E nodiscard,lazy_itable_init=0,lazy_journal_init=0")
        }
        // Deduplication can free the blocks of a leased file, so no reflinks.
        FileSystem::Xfs => format!("-b size={block_size} -m reflink=0 -K"),
    };
    let mut mkfs = command(&format!("mkfs.{file_system}"));
    run(mkfs.args(["-q", "-L", LABEL]).args(options.split(' ')).arg(device)).map(drop)
}

/// Grows the file system that is mounted at `dir` to fill `device`. The kernel does that, through
/// its journal.
pub(crate) fn grow(device: &Path, dir: &Path, file_system: FileSystem) -> io::Result<()> {
    match file_system {
        FileSystem::Ext4 => run(command("resize2fs").arg(device)),
        FileSystem::Xfs => run(command("xfs_growfs").arg("-d").arg(dir)),
    }
    .map(drop)
}

/// The file system in `image`, if it is one that [`format`] made.
pub(crate) fn identify(image: &Path) -> io::Result<Option<FileSystem>> {
    // blkid fails on a file that holds nothing it knows.
    let tags = output(command("blkid").args(["--probe", "--output", "export"]).arg(image))?.stdout;
    let tags = String::from_utf8_lossy(&tags);
    let tag = |name| tags.lines().find_map(|line| line.strip_prefix(name));
    Ok(tag("TYPE=").filter(|_| tag("LABEL=") == Some(LABEL)).and_then(|name| name.parse().ok()))
}

/// What `device` holds, such as `ext4` or `gpt`, or `None` if blkid finds nothing on it.
pub(crate) fn signature(device: &Path) -> io::Result<Option<String>> {
    // To blkid, a device that cannot be read holds nothing either.
    io::Read::read_exact(&mut File::open(device)?, &mut [0; 4096])?;
    let tags = ["--probe", "--output", "value", "--match-tag", "TYPE", "--match-tag", "PTTYPE"];
    let found = output(command("blkid").args(tags).arg(device))?;
    let name = String::from_utf8_lossy(&found.stdout).lines().next().map(String::from);
    Ok((found.status.code() != Some(2)).then(|| name.unwrap_or("something unknown".into())))
}

fn command(program: &str) -> Command {
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    path.push(":/usr/sbin:/sbin");
    let mut command = Command::new(program);
    // In a process group of its own, Ctrl-C cannot stop it halfway through a step.
    command.env("PATH", path).stdin(Stdio::null()).process_group(0);
    command
}

fn output(command: &mut Command) -> io::Result<Output> {
    command.output().map_err(|error| {
        let program = command.get_program().to_string_lossy();
        let package = match &*program {
            "mkfs.ext4" | "resize2fs" => "e2fsprogs",
            "mkfs.xfs" | "xfs_growfs" => "xfsprogs",
            "losetup" => "mount",
            _ => "util-linux",
        };
        let message = match error.kind() {
            ErrorKind::NotFound => format!("{program} is missing; install the package {package}"),
            _ => format!("cannot run {program}: {error}"),
        };
        io::Error::new(error.kind(), message)
    })
}

fn run(command: &mut Command) -> io::Result<String> {
    let Output { status, stdout, stderr } = output(command)?;
    if status.success() {
        return Ok(String::from_utf8_lossy(&stdout).into_owned());
    }
    let stderr = String::from_utf8_lossy(&stderr);
    // resize2fs starts with its version.
    let cause = stderr
        .lines()
        .find(|line| !line.is_empty() && !line.starts_with("resize2fs 1"))
        .unwrap_or("no message");
    Err(io::Error::other(format!("{} failed: {cause}", command.get_program().display())))
}
