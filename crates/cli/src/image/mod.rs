//! The `byway disk` commands that work on a disk's files.

mod contents;
mod create;
mod mirror;
mod resize;
mod serve;
mod snapshot;

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use byway::Runtime;
use byway_functions::{BackingFormat, Disk, DiskOptions, Format, Layout, Secret, mirroring};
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
    /// Change the size of a disk. One that is being served can only grow
    Resize(resize::Args),
    /// Take, list, revert to, clone, merge or delete snapshots of a qcow2 disk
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
        Args::Resize(args) => resize::run(args),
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

/// The options for a qcow2 image's backing files.
#[derive(clap::Args)]
pub struct BackingArgs {
    /// The format of a backing file whose image does not record one
    #[arg(long, value_name = "FORMAT", value_parser = backing_format_parser(), ignore_case = true)]
    backing_format: Option<BackingFormat>,
    /// Follow a raw backing file outside its image's folder. A stranger's image can name any file as that
    #[arg(long)]
    allow_outside_backing: bool,
}

fn backing_format_parser() -> impl TypedValueParser<Value = BackingFormat> {
    PossibleValuesParser::new(["raw", "qcow2"]).map(|name| match name.eq_ignore_ascii_case("raw") {
        true => BackingFormat::Raw,
        false => BackingFormat::Qcow2,
    })
}

impl BackingArgs {
    fn options(&self, format: Option<Format>) -> DiskOptions {
        DiskOptions {
            format,
            backing_format: self.backing_format,
            allow_outside_backing: self.allow_outside_backing,
            ..DiskOptions::default()
        }
    }
}

/// The options that say which files make up a disk, and how.
#[derive(clap::Args)]
struct FilesArgs {
    #[command(flatten)]
    format: FormatArg,
    /// The file that holds the disk's LUKS header, if that is detached
    #[arg(long, value_name = "PATH")]
    header: Option<PathBuf>,
    #[command(flatten)]
    backing: BackingArgs,
}

impl FilesArgs {
    fn options(&self) -> DiskOptions {
        DiskOptions { header: self.header.clone(), ..self.backing.options(self.format.format) }
    }
}

/// The passphrase for a command that rewrites a qcow2 image.
#[derive(clap::Args)]
struct BuiltInKeyArg {
    /// A file that holds the passphrase of qcow2's built-in encryption, or - for standard input [default: ask]
    #[arg(long, value_name = "PATH")]
    key_file: Option<PathBuf>,
}

impl BuiltInKeyArg {
    /// Adds the passphrase to `options`, if the disk needs one.
    fn add_to(&self, runtime: &Runtime, disk: &Path, options: DiskOptions) -> Result<DiskOptions> {
        let is_needed =
            self.key_file.is_some() || Disk::has_built_in_encryption(runtime, disk, &options)?;
        let secret = is_needed.then(|| passphrase(self.key_file.as_deref(), disk, false));
        Ok(DiskOptions { secret: secret.transpose()?, ..options })
    }
}

fn is_stdin(key_file: &Path) -> bool {
    key_file == Path::new("-")
}

/// Reads the key file, or asks on the terminal: twice for a `new` disk.
fn passphrase(key_file: Option<&Path>, disk: &Path, new: bool) -> Result<Secret> {
    match key_file {
        Some(path) if !is_stdin(path) => {
            return Secret::from_file(path)
                .with_context(|| format!("cannot read the key in {path:?}"));
        }
        Some(_) if !io::stdin().is_terminal() => {
            // Not through `Stdin`, whose buffer would keep a copy.
            let input = std::fs::File::from(io::stdin().as_fd().try_clone_to_owned()?);
            return Secret::from_reader(input).context("cannot read the key on standard input");
        }
        _ => {}
    }
    let ask = |prompt: String| {
        let answer = rpassword::prompt_password(prompt).map(Secret::new);
        answer.context("cannot ask for the passphrase; give --key-file")
    };
    let secret = ask(format!("Passphrase for {disk:?}: "))?;
    ensure!(!new || secret == ask("The same again: ".into())?, "the passphrases differ");
    Ok(secret)
}

/// The options of an encrypted disk.
#[derive(clap::Args)]
struct KeyArgs {
    /// A file that holds the passphrase, or a plain disk's 32- or 64-byte key, or - for standard input
    /// [default: ask]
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
    fn secret(&self, disk: &Path, format: Format, new: bool) -> Result<Option<Secret>> {
        match (format, self.key_file.as_deref()) {
            (Format::Raw | Format::Qcow2, None) => Ok(None),
            (Format::Plain, None) => bail!("a plain disk needs --key-file"),
            (_, key_file) => passphrase(key_file, disk, new).map(Some),
        }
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
    files: FilesArgs,
    #[command(flatten)]
    key: KeyArgs,
}

impl OpenArgs {
    pub fn options(&self, runtime: &Runtime, disk: &Path, writable: bool) -> Result<DiskOptions> {
        let options = self.files.options();
        let format = Disk::format_with(runtime, disk, &options)?;
        if writable {
            mirroring::check_not_a_copy(disk)?;
        }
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
            ..options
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
    files: FilesArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn info(args: InfoArgs) -> Result<()> {
    let info = Disk::info_with(&Runtime::new()?, &args.file, &args.files.options())?;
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
                "degraded": status.is_degraded(),
                "fault": status.fault,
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
