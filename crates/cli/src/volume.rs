//! `byway volume`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use byway_volume::{FileSystem, Grown, Scratch, Spec, interrupt};

use crate::daemon::Socket;
use crate::{drive, size};

#[derive(clap::Subcommand)]
pub enum Args {
    /// Make a volume and mount it, or mount an image or a drive made earlier
    Create(Create),
    /// Make a volume that `create` made larger, while it is in use
    Grow {
        /// Where it is mounted
        dir: PathBuf,
        /// Its new size, such as 4G
        #[arg(long, value_parser = size::parse::<u64>)]
        size: u64,
    },
    /// Unmount a volume that `create` made. One in RAM loses its files; an image or a drive keeps them
    Destroy {
        /// Where it is mounted
        dir: PathBuf,
    },
    /// Take a served volume's files off the direct route, as before `fsfreeze` or a snapshot
    Pause(Served),
    /// Let a paused volume's files be direct again
    Resume(Served),
    /// Serve a PCI drive's block device; `create --pci` starts this
    #[command(hide = true)]
    Hold(drive::Hold),
}

#[derive(clap::Args)]
pub struct Create {
    /// Where to mount it: a new or empty folder
    dir: PathBuf,
    /// Its size, such as 512M or 2G; an existing image needs none
    #[arg(long, value_parser = size::parse::<u64>)]
    size: Option<u64>,
    /// Keep it in this file; without one it lives in RAM
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// Its file system [default: ext4]
    #[arg(long, value_name = "ext4|xfs")]
    fs: Option<FileSystem>,
    /// The file system's block size
    #[arg(long, value_name = "SIZE", default_value = "4K", value_parser = size::parse::<u32>)]
    block_size: u32,
    /// The loop device's sector size
    #[arg(long, value_name = "SIZE", default_value = "512", value_parser = size::parse::<u32>)]
    sector_size: u32,
    #[command(flatten, next_help_heading = "On a PCI drive")]
    drive: drive::Args,
}

#[derive(clap::Args)]
pub struct Served {
    /// A folder that the daemon serves
    dir: PathBuf,
    #[command(flatten)]
    socket: Socket,
}

pub fn run(args: Args) -> Result<()> {
    // Ctrl-C must not leave half a volume.
    if matches!(args, Args::Create(_) | Args::Grow { .. } | Args::Destroy { .. }) {
        interrupt::catch()?;
    }
    match args {
        Args::Create(args) => create(args),
        Args::Grow { dir, size } => grow(&dir, size),
        Args::Destroy { dir } => destroy(&dir),
        Args::Hold(args) => drive::hold(args),
        Args::Pause(Served { dir, socket }) => {
            socket.connect()?.pause(&dir).with_context(|| format!("cannot pause {dir:?}"))?;
            Ok(say!("Paused {dir:?}: none of its files is direct until it is resumed.")?)
        }
        Args::Resume(Served { dir, socket }) => {
            socket.connect()?.resume(&dir).with_context(|| format!("cannot resume {dir:?}"))?;
            Ok(say!("Resumed {dir:?}.")?)
        }
    }
}

fn create(Create { dir, size, image, fs, block_size, sector_size, drive }: Create) -> Result<()> {
    let spec = Spec { size, image, file_system: fs, block_size, sector_size };
    let made = match &drive.pci {
        Some(address) => drive::create(&dir, address, &drive, fs, block_size)?,
        None => byway_volume::create(dir, &spec)?,
    };
    if let Err(interrupted) = interrupt::check() {
        drop(Scratch::from(made));
        return Err(interrupted.into());
    }
    let (dir, image) = (&made.dir, &made.image);
    let place =
        drive.pci.map_or_else(|| format!("in {image:?}"), |address| format!("on {address}"));
    let what = format!("{} {} volume", size::show(made.size), made.file_system);
    match (made.in_ram, made.formatted) {
        (true, _) => say!("Made a {what} at {dir:?}, in RAM: its files go with it, or on reboot."),
        (false, true) => say!("Made a {what} at {dir:?}, kept {place}."),
        (false, false) => say!("Mounted the {what} {place} at {dir:?}, with its files."),
    }?;
    Ok(())
}

fn grow(dir: &Path, size: u64) -> Result<()> {
    let Grown { from, to } = byway_volume::grow(dir, size)?;
    match from == to {
        true => say!("{dir:?} has {}, and its file system fills that.", size::show(to)),
        false => say!("Grew {dir:?} from {} to {}.", size::show(from), size::show(to)),
    }?;
    Ok(())
}

fn destroy(dir: &Path) -> Result<()> {
    let left = byway_volume::destroy(dir)?;
    match (&left.image, &left.drive) {
        (_, Some(address)) => say!(
            "Unmounted {dir:?}. Its files stay on the drive: mount that again with \
             `byway volume create DIR --pci {address}`."
        ),
        (None, _) => say!("Destroyed the volume at {dir:?}, and its files with it."),
        (Some(image), _) => say!(
            "Unmounted {dir:?}. Its files stay in {image:?}: mount that again with \
             `byway volume create DIR --image FILE`, or delete it."
        ),
    }?;
    ensure!(
        !left.still_in_use,
        "its device is still held, by a daemon, a container or another mount; stop that to free it"
    );
    Ok(())
}
