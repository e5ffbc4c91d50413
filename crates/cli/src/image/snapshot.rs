//! `byway disk snapshot`.

use std::path::PathBuf;

use anyhow::Result;
use byway::Runtime;
use byway_functions::snapshots;

use super::with_progress;
use crate::{printable, size};

#[derive(clap::Subcommand)]
pub enum Args {
    /// Freeze the disk's contents as the file FILE@NAME, even while it is served
    Create(Named),
    /// List the disk's snapshots, oldest first
    List {
        /// The disk's file
        file: PathBuf,
    },
    /// Return the disk to a snapshot, discarding what was written since the last one
    Revert(Named),
    /// Make a new disk that starts as a snapshot, and is backed by it
    Clone {
        #[command(flatten)]
        from: Named,
        /// The new disk's file
        new: PathBuf,
    },
    /// Copy what the disk reads from snapshots into its own file, so that it stands alone
    Merge {
        /// The disk's file
        file: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct Named {
    /// The disk's file
    file: PathBuf,
    /// The snapshot's name
    name: String,
}

pub fn run(args: Args) -> Result<()> {
    match args {
        Args::Create(Named { file, name }) => {
            snapshots::create(&file, &name)?;
            say!("Took snapshot {name:?} of {file:?}")?;
        }
        Args::List { file } => {
            for snapshot in snapshots::list(&Runtime::new()?, file)? {
                let (taken, allocated) = (
                    humantime::format_rfc3339_seconds(snapshot.taken),
                    size::show(snapshot.allocated),
                );
                let role = if snapshot.in_chain { "backs the disk" } else { "unused by it" };
                say!("{taken}  {allocated:>10}  {role:14}  {}", printable(&snapshot.name))?;
            }
        }
        Args::Revert(Named { file, name }) => {
            snapshots::revert(&file, &name)?;
            say!("Reverted {file:?} to {name:?}")?;
            super::mirror::warn_if_degraded(&Runtime::new()?, &file)?;
        }
        Args::Clone { from, new } => {
            snapshots::clone(&from.file, &from.name, &new)?;
            say!("Made {new:?} from snapshot {:?}", from.name)?;
        }
        Args::Merge { file } => {
            let runtime = Runtime::new()?;
            let unneeded =
                with_progress("Merging", |progress| snapshots::merge(&runtime, &file, progress))?;
            say!("{file:?} stands alone")?;
            for path in unneeded {
                say!("It no longer needs {path:?}, though clones and other snapshots may")?;
            }
        }
    }
    Ok(())
}
