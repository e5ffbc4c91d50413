//! `byway disk mirror`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use byway::Runtime;
use byway_functions::{Leg, MirrorStatus, mirroring};

use super::{BackingArgs, FormatArg, with_progress};
use crate::{printable, size};

#[derive(clap::Subcommand)]
pub enum Args {
    /// Copy the disk to a target and send every later write there too, even while it is served
    Add(AddArgs),
    /// Say whether the mirror is in step, and fail if it is degraded
    Status(DiskArg),
    /// Try a failed leg again, and copy what it has missed
    Resync {
        #[command(flatten)]
        disk: DiskArg,
        #[command(flatten)]
        backing: BackingArgs,
    },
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
    #[command(flatten)]
    backing: BackingArgs,
    /// Use the target even if it holds data
    #[arg(long)]
    overwrite: bool,
}

pub fn run(args: Args) -> Result<()> {
    let runtime = Runtime::new()?;
    let file = match args {
        Args::Add(args) => add(&runtime, &args).map(|()| args.file)?,
        Args::Resync { disk: DiskArg { file }, backing } => {
            with_progress("Copying", |progress| {
                mirroring::resynchronise_with(&runtime, &file, &backing.options(None), progress)
            })?;
            file
        }
        Args::Remove(DiskArg { file }) => mirroring::remove(&file).map(|()| file)?,
        Args::Status(DiskArg { file }) => return report(&file, mirroring::check(&runtime, &file)?),
    };
    // An NBD server has just been used, and may have ended with that connection.
    report(&file, mirroring::status(&runtime, &file)?)
}

fn add(runtime: &Runtime, args: &AddArgs) -> Result<()> {
    let (options, target) = (args.backing.options(args.format.format), &args.target);
    with_progress("Copying", |progress| {
        mirroring::add_and_fill(runtime, &args.file, &options, target, args.overwrite, progress)
    })
    .map_err(|error| match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::AlreadyExists) => anyhow!("{error}; --overwrite allows that"),
        _ => error.context(format!("cannot mirror to {target:?}")),
    })
}

fn report(file: &Path, mirror: Option<(String, MirrorStatus)>) -> Result<()> {
    let Some((target, status)) = mirror else { return Ok(say!("{file:?} has no mirror")?) };
    say!("{file:?} is mirrored to {}", printable(&describe(&target, status)))?;
    ensure!(!status.is_degraded(), "the mirror is degraded");
    Ok(())
}

pub fn describe(target: &str, status: MirrorStatus) -> String {
    let lag = format!(
        "is behind by up to {}; run `byway disk mirror resync`",
        size::show(status.dirty_bytes)
    );
    match (status.behind, status.fault) {
        (None, None) => format!("{target}: in step"),
        (Some(Leg::Copy), None) => format!("{target}: degraded, the copy {lag}"),
        (Some(Leg::Primary), None) => format!("{target}: degraded, the disk's own file {lag}"),
        (Some(Leg::Primary), Some(fault)) => {
            format!("{target}: degraded, only the copy has the latest writes, and {fault}")
        }
        (_, Some(fault)) => format!("{target}: degraded, {fault}"),
    }
}

pub fn warn_if_degraded(runtime: &Runtime, file: &Path) -> Result<()> {
    if let Some((target, status)) = mirroring::status(runtime, file)?
        && status.is_degraded()
    {
        writeln!(io::stderr(), "byway: mirror {}", printable(&describe(&target, status)))?;
    }
    Ok(())
}
