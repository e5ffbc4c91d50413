//! `byway disk serve`: a file as an NVMe controller.

mod command;
mod outside;
mod restart;
mod specification;

use std::path::PathBuf;

use crate::support::host::ServedDisk;
use crate::support::*;

const SIZE: u64 = 8 * MIB;

/// A served disk, and what its file should hold.
struct Served {
    disk: ServedDisk,
    path: PathBuf,
    model: Vec<u8>,
    rig: Rig,
}

impl Served {
    fn new(volume: Spec, options: &[&str]) -> Result<Self> {
        let (rig, model) = (Rig::on(volume)?, bytes(1, SIZE));
        let path = rig.volume.file("my disk.img", &model)?;
        Ok(Self { disk: ServedDisk::start(&rig.daemon, &path, options)?, path, model, rig })
    }

    fn finish(mut self) -> Result<()> {
        ensure!(self.disk.stop()?.success() && !self.disk.socket.exists(), "a bad stop");
        same(&stored(&self.path)?, &self.model)?;
        self.rig.check().map(drop)
    }
}

/// The little-endian number in `len` bytes at `offset`.
fn field(page: &[u8], offset: usize, len: usize) -> u64 {
    page[offset..][..len].iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}
