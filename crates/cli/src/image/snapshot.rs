//! `byway disk snapshot`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use byway::Runtime;
use byway_functions::{DiskOptions, Format, snapshots};

use super::{BackingArgs, BuiltInKeyArg, with_progress};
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
        #[command(flatten)]
        rewrite: RewriteArgs,
    },
    /// Delete a snapshot that backs no clone. The disk and its other snapshots keep their contents
    Delete {
        #[command(flatten)]
        snapshot: Named,
        /// Delete it even if it may have a clone that cannot be found. A clone that is found still stops it
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        rewrite: RewriteArgs,
    },
}

/// The options of a command that copies from backing files.
#[derive(clap::Args)]
pub struct RewriteArgs {
    #[command(flatten)]
    backing: BackingArgs,
    #[command(flatten)]
    key: BuiltInKeyArg,
}

impl RewriteArgs {
    fn options(&self, runtime: &Runtime, disk: &Path) -> Result<DiskOptions> {
        // Listing gives the best words for a disk that is not qcow2.
        snapshots::list(runtime, disk)?;
        self.key.add_to(runtime, disk, self.backing.options(Some(Format::Qcow2)))
    }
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
        Args::Delete { snapshot: Named { file, name }, force, rewrite } => {
            let runtime = Runtime::new()?;
            let options = rewrite.options(&runtime, &file)?;
            with_progress("Merging", |progress| {
                snapshots::delete(&runtime, &file, &name, &options, force, progress)
            })?;
            say!("Deleted snapshot {name:?} of {file:?}")?;
        }
        Args::Merge { file, rewrite } => {
            let runtime = Runtime::new()?;
            let options = rewrite.options(&runtime, &file)?;
            let unneeded = with_progress("Merging", |progress| {
                snapshots::merge_with(&runtime, &file, &options, progress)
            })?;
            say!("{file:?} stands alone")?;
            for path in unneeded {
                say!("It no longer needs {path:?}, though clones and other snapshots may")?;
            }
        }
    }
    Ok(())
}
