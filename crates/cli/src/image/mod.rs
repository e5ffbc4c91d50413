//! The `byway disk` commands that work on a disk's files.

mod contents;
mod create;
mod mirror;
mod serve;
mod snapshot;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use byway::Runtime;
use byway_functions::{Disk, DiskOptions, Format, Layout, Secret};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{printable, size};

#[derive(clap::Subcommand)]
pub enum Args {
    /// Serve a disk as an NVMe controller over vfio-user, for a virtual machine or SPDK
    Serve(serve::Args),
    /// Be a served disk's function process
    #[command(hide = true)]
    Function,
    /// Make a raw, qcow2 or encrypted disk
    Create(create::Args),
    /// Show a disk's format, size, backing files and mirror
    Info(InfoArgs),
    /// Copy a disk's contents to standard output
    Read(contents::ReadArgs),
    /// Copy standard input onto a disk
    Write(contents::WriteArgs),
    /// Take, list, revert to, clone or merge snapshots of a qcow2 disk
    #[command(subcommand)]
    Snapshot(snapshot::Args),
    /// Keep a copy of a disk on a file, a block device or an NBD server
    #[command(subcommand)]
    Mirror(mirror::Args),
}

pub fn run(args: Args) -> Result<()> {
    match args {
        Args::Serve(args) => serve::run(args),
        Args::Function => serve::routed::function(),
        Args::Create(args) => create::run(args),
        Args::Info(args) => info(args),
        Args::Read(args) => contents::read(args),
        Args::Write(args) => contents::write(args),
        Args::Snapshot(args) => snapshot::run(args),
        Args::Mirror(args) => mirror::run(args),
    }
}

fn format_parser() -> impl TypedValueParser<Value = Format> {
    PossibleValuesParser::new(Format::ALL.map(Format::name)).try_map(|name| name.parse::<Format>())
}

#[derive(clap::Args)]
struct FormatArg {
    /// How the file holds the disk [default: as recorded by `disk create`, or raw]
    #[arg(long, short, value_parser = format_parser(), ignore_case = true)]
    format: Option<Format>,
}

/// The options of an encrypted disk.
#[derive(clap::Args)]
struct KeyArgs {
    /// A file that holds the passphrase, or a plain disk's 32- or 64-byte key [default: ask]
    #[arg(long, value_name = "PATH")]
    key_file: Option<PathBuf>,
    /// The unit of encryption of a plain or new disk [default: 4096 for LUKS2, else 512]
    #[arg(long, value_name = "BYTES", value_parser = size::parse::<u32>)]
    sector_size: Option<u32>,
    /// Count a plain disk's IVs in whole sectors, as cryptsetup's option of this name does
    #[arg(long, requires = "sector_size")]
    iv_large_sectors: bool,
}

impl KeyArgs {
    /// Reads the key file, or asks on the terminal: twice for a `new` disk.
    fn secret(&self, disk: &Path, format: Format, new: bool) -> Result<Option<Secret>> {
        if let Some(path) = &self.key_file {
            return Ok(Some(
                Secret::from_file(path)
                    .with_context(|| format!("cannot read the key in {path:?}"))?,
            ));
        }
        match format {
            Format::Raw | Format::Qcow2 => return Ok(None),
            Format::Plain => bail!("a plain disk needs --key-file"),
            Format::Luks | Format::Qcow2Luks => {}
        }
        let ask = |prompt: String| {
            let answer = rpassword::prompt_password(prompt).map(Secret::new);
            answer.context("cannot ask for the passphrase; give --key-file")
        };
        let secret = ask(format!("Passphrase for {disk:?}: "))?;
        ensure!(!new || secret == ask("The same again: ".into())?, "the passphrases differ");
        Ok(Some(secret))
    }

    fn plain(&self) -> Option<Layout> {
        self.sector_size.map(|sector| Layout {
            sector,
            iv_large_sectors: self.iv_large_sectors,
            ..Layout::default()
        })
    }
}

/// The options of each command that opens a disk's contents.
#[derive(clap::Args)]
pub struct OpenArgs {
    #[command(flatten)]
    format: FormatArg,
    #[command(flatten)]
    key: KeyArgs,
}

impl OpenArgs {
    pub fn options(&self, runtime: &Runtime, disk: &Path, writable: bool) -> Result<DiskOptions> {
        let format = Disk::format(runtime, disk, self.format.format)?;
        let plain = self.key.plain();
        ensure!(
            plain.is_none() || format == Format::Plain,
            "--sector-size applies only to the format plain"
        );
        Ok(DiskOptions {
            format: Some(format),
            secret: self.key.secret(disk, format, false)?,
            plain,
            writable,
        })
    }
}

/// Runs `work` with a bar that it moves by reporting bytes done and in all. Only a terminal shows it.
fn with_progress<T>(
    label: &'static str,
    work: impl FnOnce(&mut dyn FnMut(u64, u64)) -> io::Result<T>,
) -> Result<T> {
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
    )?;
    let bar = ProgressBar::new(0)
        .with_style(style)
        .with_message(label)
        .with_finish(ProgressFinish::AndClear);
    let mut shown = std::time::Instant::now();
    Ok(work(&mut |done, total| {
        if shown.elapsed() > Duration::from_millis(100) {
            shown = std::time::Instant::now();
            bar.set_length(total);
            bar.set_position(done);
        }
    })?)
}

#[derive(clap::Args)]
pub struct InfoArgs {
    /// The disk's file
    file: PathBuf,
    #[command(flatten)]
    format: FormatArg,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn info(args: InfoArgs) -> Result<()> {
    let info = Disk::info(&Runtime::new()?, &args.file, args.format.format)?;
    if args.json {
        let json = serde_json::json!({
            "format": info.format,
            "size": info.size,
            "allocated": info.allocated,
            "cluster_size": info.cluster,
            "sector_size": info.sector,
            "backing": info.backing.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
            "mirror": info.mirror.map(|(target, status)| serde_json::json!({
                "target": target,
                "degraded": status.behind.is_some(),
                "behind": status.behind,
                "dirty_bytes": status.dirty_bytes,
            })),
        });
        return Ok(say!("{json:#}")?);
    }
    let mut rows = vec![
        ("format", info.format.name().into()),
        ("size", size::show(info.size)),
        ("allocated", size::show(info.allocated)),
    ];
    rows.extend(info.cluster.map(|cluster| ("cluster", size::show(cluster))));
    rows.extend(
        info.sector.map(|sector| ("cipher", format!("aes-xts-plain64, {sector}-byte sectors"))),
    );
    rows.extend(info.backing.iter().map(|path| ("backing", path.display().to_string())));
    rows.extend(info.mirror.map(|(target, status)| ("mirror", mirror::describe(&target, status))));
    Ok(rows.iter().try_for_each(|(name, value)| say!("{name:10} {}", printable(value)))?)
}
