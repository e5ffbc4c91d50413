//! `byway disk read` and `byway disk write`.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use byway::Runtime;
use byway_functions::{Disk, Function};

use super::{OpenArgs, is_stdin, mirror, with_progress};
use crate::size;

/// Small enough to stay in the processor's cache between the two copies.
const STEP: usize = 256 << 10;

#[derive(clap::Args)]
pub struct ReadArgs {
    #[command(flatten)]
    from: Position,
    /// How much to read [default: to the end]
    #[arg(long, value_name = "BYTES", value_parser = size::parse::<u64>)]
    length: Option<u64>,
}

#[derive(clap::Args)]
pub struct WriteArgs {
    #[command(flatten)]
    to: Position,
}

#[derive(clap::Args)]
struct Position {
    /// The disk's file
    file: PathBuf,
    #[command(flatten)]
    open: OpenArgs,
    /// Where on the disk to start
    #[arg(long, value_name = "BYTES", default_value = "0", value_parser = size::parse::<u64>)]
    offset: u64,
}

impl Position {
    /// The disk, and how much of it lies after the offset.
    fn open(&self, runtime: &Runtime, writable: bool) -> Result<(Disk, u64)> {
        let disk =
            Disk::open(runtime, &self.file, &self.open.options(runtime, &self.file, writable)?)?;
        ensure!(self.offset <= disk.size(), "the offset is past the disk's {} bytes", disk.size());
        let room = disk.size() - self.offset;
        Ok((disk, room))
    }
}

pub fn read(args: ReadArgs) -> Result<()> {
    ensure!(
        !io::stdout().is_terminal(),
        "a disk's contents would garble the terminal; redirect them to a file or a pipe"
    );
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (mut disk, room) = args.from.open(&Runtime::new()?, false)?;
    let len = args.length.unwrap_or(room);
    ensure!(len <= room, "the disk has only {room} bytes from that offset on");
    let mut buf = vec![0; STEP];
    with_progress("Reading", |progress| {
        (0..len).step_by(STEP).try_for_each(|done| {
            progress(done, len);
            let buf = &mut buf[..(len - done).min(STEP as u64) as usize];
            disk.read(buf, args.from.offset + done)?;
            output.write_all(buf)
        })
    })
}

pub fn write(args: WriteArgs) -> Result<()> {
    ensure!(!io::stdin().is_terminal(), "give the disk's new contents on standard input");
    ensure!(
        !args.to.open.key.key_file.as_deref().is_some_and(is_stdin),
        "standard input holds the contents, so give the key another way, such as --key-file /dev/fd/3"
    );
    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let runtime = Runtime::new()?;
    let (mut disk, room) = args.to.open(&runtime, true)?;
    let metadata = input.metadata()?;
    let len = if metadata.is_file() {
        metadata.len().saturating_sub(input.stream_position()?)
    } else {
        room
    };
    ensure!(
        len <= room,
        "the input has {len} bytes, and the disk has room for {room}; nothing was written"
    );

    let (mut buf, zeros) = (Vec::with_capacity(STEP), vec![0; STEP]);
    with_progress("Writing", |progress| {
        let (mut input, mut done) = ((&mut input).take(room), 0);
        while (&mut input).take(STEP as u64).read_to_end(&mut buf)? > 0 {
            let offset = args.to.offset + done;
            if buf == zeros {
                disk.write_zeros(offset, STEP as u64)?
            } else {
                disk.write(&buf, offset)?
            }
            done += buf.len() as u64;
            buf.clear();
            progress(done, len);
        }
        Ok(())
    })?;
    with_progress("Resynchronising", |progress| disk.resynchronise(progress))?;
    disk.close()?;
    mirror::warn_if_degraded(&runtime, &args.to.file)?;
    ensure!(
        input.read(&mut [0])? == 0,
        "the input is longer than the disk; its first {room} bytes were written"
    );
    Ok(())
}
