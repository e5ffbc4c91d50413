//! `byway disk mirror`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use byway::Runtime;
use byway_functions::{Leg, MirrorStatus, mirroring};

use super::{FormatArg, with_progress};
use crate::{printable, size};

#[derive(clap::Subcommand)]
pub enum Args {
    /// Copy the disk to a target and send every later write there too, even while it is served
    Add(AddArgs),
    /// Say whether the mirror is whole
    Status(DiskArg),
    /// Try a failed leg again, and copy what it has missed
    Resync(DiskArg),
    /// Stop mirroring, and leave the copy as it is
    Remove(DiskArg),
}

#[derive(clap::Args)]
pub struct DiskArg {
    /// The disk's file
    file: PathBuf,
}

#[derive(clap::Args)]
pub struct AddArgs {
    /// The disk's file
    file: PathBuf,
    /// A file, a block device, nbd://HOST[:PORT][/EXPORT] or nbd+unix:///[EXPORT]?socket=PATH
    target: String,
    #[command(flatten)]
    format: FormatArg,
    /// Use the target even if it holds data
    #[arg(long)]
    overwrite: bool,
}

pub fn run(args: Args) -> Result<()> {
    let runtime = Runtime::new()?;
    let resynchronise = |file: PathBuf| {
        with_progress("Copying", |progress| mirroring::resynchronise(&runtime, &file, progress))
            .map(|()| file)
    };
    let file = match args {
        Args::Add(args) => {
            match mirroring::add(
                &runtime,
                &args.file,
                args.format.format,
                &args.target,
                args.overwrite,
            ) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    Err(anyhow!("{error}; --overwrite allows that"))
                }
                result => result.with_context(|| format!("cannot mirror to {:?}", args.target)),
            }?;
            resynchronise(args.file)?
        }
        Args::Resync(DiskArg { file }) => resynchronise(file)?,
        Args::Status(DiskArg { file }) => file,
        Args::Remove(DiskArg { file }) => mirroring::remove(&file).map(|()| file)?,
    };
    Ok(match mirroring::status(&runtime, &file)? {
        Some((target, status)) => {
            say!("{file:?} is mirrored to {}", printable(&describe(&target, status)))
        }
        None => say!("{file:?} has no mirror"),
    }?)
}

pub fn describe(target: &str, status: MirrorStatus) -> String {
    let dirty = size::show(status.dirty_bytes);
    match status.behind {
        None => format!("{target}: in step"),
        Some(Leg::Copy) => format!("{target}: degraded, the copy is behind by up to {dirty}"),
        Some(Leg::Primary) => {
            format!("{target}: degraded, the disk's own file is behind by up to {dirty}")
        }
    }
}

pub fn warn_if_degraded(runtime: &Runtime, file: &Path) -> Result<()> {
    if let Some((target, status @ MirrorStatus { behind: Some(_), .. })) =
        mirroring::status(runtime, file)?
    {
        writeln!(
            io::stderr(),
            "byway: mirror {}; run `byway disk mirror resync`",
            printable(&describe(&target, status))
        )?;
    }
    Ok(())
}
