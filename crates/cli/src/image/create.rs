//! `byway disk create`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use byway_functions::{CreateOptions, Disk, Format, LuksOptions, Qcow2};

use super::{KeyArgs, format_parser};
use crate::size;

#[derive(clap::Args)]
pub struct Args {
    /// The new file
    file: PathBuf,
    /// The size that a guest sees, such as 20G
    #[arg(long, value_parser = size::parse::<u64>)]
    size: u64,
    /// How the file holds the disk [default: qcow2 or luks if the name ends so, or raw]
    #[arg(long, short, value_parser = format_parser(), ignore_case = true)]
    format: Option<Format>,
    /// qcow2's unit of allocation and copying [default: 64K]
    #[arg(long, value_name = "BYTES", value_parser = size::parse::<u64>)]
    cluster_size: Option<u64>,
    #[command(flatten)]
    key: KeyArgs,
    /// Write a LUKS1 header, which QEMU reads too, and not LUKS2
    #[arg(long)]
    luks1: bool,
    /// How long it should take to try one passphrase [default: 2s]
    #[arg(long, value_name = "TIME", value_parser = crate::time::parse)]
    unlock_time: Option<Duration>,
}

pub fn run(args: Args) -> Result<()> {
    let named = match args.file.extension().and_then(|extension| extension.to_str()) {
        Some("qcow2") => Format::Qcow2,
        Some("luks") => Format::Luks,
        _ => Format::Raw,
    };
    let format = args.format.unwrap_or(named);
    let luks = matches!(format, Format::Luks | Format::Qcow2Luks);
    let options = [
        ("--cluster-size", args.cluster_size.is_some(), format.is_qcow2()),
        ("--sector-size", args.key.sector_size.is_some(), format.is_encrypted()),
        ("--iv-large-sectors", args.key.iv_large_sectors, format == Format::Plain),
        ("--luks1", args.luks1, luks),
        ("--unlock-time", args.unlock_time.is_some(), luks),
    ];
    for (option, given, applies) in options {
        ensure!(applies || !given, "{option} does not apply to the format {}", format.name());
    }
    let usual = LuksOptions::default();
    let options = CreateOptions {
        format,
        secret: args.key.secret(&args.file, format, true)?,
        cluster: args.cluster_size.unwrap_or(Qcow2::DEFAULT_CLUSTER),
        luks: LuksOptions {
            luks1: args.luks1,
            sector: args.key.sector_size.unwrap_or(if args.luks1 { 512 } else { usual.sector }),
            unlock_time: args.unlock_time.unwrap_or(usual.unlock_time),
        },
        plain: args.key.plain().unwrap_or_default(),
    };
    Disk::create(&args.file, args.size, &options)?;
    Ok(say!("Made {:?}: {}, {}", args.file, format.name(), size::show(args.size))?)
}
