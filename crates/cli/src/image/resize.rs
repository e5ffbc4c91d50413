//! `byway disk resize`.

use std::path::PathBuf;

use anyhow::Result;
use byway::Runtime;
use byway_functions::Disk;

use super::{BuiltInKeyArg, FilesArgs};
use crate::size;

#[derive(clap::Args)]
pub struct Args {
    /// The disk's file
    file: PathBuf,
    /// The new size that a guest sees, such as 40G
    #[arg(long, value_parser = size::parse::<u64>)]
    size: u64,
    /// Allow a smaller size, and lose what lies past it
    #[arg(long)]
    shrink: bool,
    #[command(flatten)]
    files: FilesArgs,
    #[command(flatten)]
    key: BuiltInKeyArg,
}

pub fn run(args: Args) -> Result<()> {
    let runtime = Runtime::new()?;
    let options = args.key.add_to(&runtime, &args.file, args.files.options())?;
    Disk::set_size(&runtime, &args.file, &options, args.size, args.shrink)?;
    Ok(say!("{:?} now has {}", args.file, size::show(args.size))?)
}
