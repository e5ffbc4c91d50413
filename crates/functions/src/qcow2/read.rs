//! Where each byte of the disk comes from. Ranges here may pass the disk's size, up to a cluster's end.

use std::io;

use super::map::{ALL, Host, SUBCLUSTERS};
use super::{Qcow2, compressed};
use crate::function::forward;
use crate::{Data, Function, Transfer};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Zeros,
    /// The backing image. Where there is none, or it has ended, the bytes are zeros.
    Backing,
    /// This offset of the file.
    File(u64),
    /// The compressed stream of the whole cluster.
    Compressed {
        offset: u64,
        len: u64,
    },
}

impl Qcow2 {
    /// The source of the byte at `offset`, and of how many of the `len` bytes from there.
    pub(super) fn source(&self, offset: u64, len: u64) -> (Source, u64) {
        let cluster = self.header.cluster();
        let Some(entry) = self.map.get(self.index(offset)) else {
            let mapped = cluster * self.header.l2_entries();
            return (Source::Backing, len.min(mapped - (offset & (mapped - 1))));
        };
        let (within, subcluster) = (offset & (cluster - 1), cluster / SUBCLUSTERS);
        let first = within >> subcluster.trailing_zeros();
        let (source, alike) = match entry.host {
            Host::Compressed { offset, len } => (Source::Compressed { offset, len }, ALL),
            Host::Exclusive(at) | Host::Shared(at) if entry.allocated >> first & 1 != 0 => {
                (Source::File(at + within), entry.allocated)
            }
            _ if entry.zero >> first & 1 != 0 => (Source::Zeros, entry.zero),
            _ => (Source::Backing, !(entry.allocated | entry.zero)),
        };
        let end = (first + u64::from((alike >> first).trailing_ones())) * subcluster;
        (source, len.min(end - within))
    }

    pub(super) fn read_range(&mut self, mut buf: &mut [u8], mut offset: u64) -> io::Result<()> {
        while !buf.is_empty() {
            self.note_if_partial(offset);
            let (source, len) = self.source(offset, buf.len() as u64);
            let (part, rest) = buf.split_at_mut(len as usize);
            match (source, &mut self.backing) {
                (Source::File(at), _) => read_padded(&mut *self.file.data, part, at)?,
                (Source::Backing, Some(backing)) => read_padded(&mut **backing, part, offset)?,
                (Source::Backing | Source::Zeros, _) => part.fill(0),
                (Source::Compressed { offset: at, len }, _) => {
                    let data = match self.decompressed.take() {
                        Some((cached, data)) if cached == at => data,
                        _ => compressed::read(self.file.raw(), &self.header, at, len)?,
                    };
                    let within = offset % self.header.cluster();
                    part.copy_from_slice(&data[within as usize..][..part.len()]);
                    self.decompressed = Some((at, data));
                }
            }
            (buf, offset) = (rest, offset + len);
        }
        Ok(())
    }

    /// Serves reads with one batch on the file and one on the backing image. `to_file` has other
    /// requests for the first, each with its offset in the file.
    pub(super) fn read_batch<'a, 'b>(
        &mut self,
        reads: impl IntoIterator<Item = &'a mut Transfer<'b>>,
        mut to_file: Vec<(&'a mut Transfer<'b>, u64)>,
    ) {
        let mut to_backing = Vec::new();
        for read in reads {
            let (offset, len) = (read.offset, read.len() as u64);
            self.note_if_partial(offset);
            let fits = |disk: &dyn Function, at| at + len <= disk.size();
            match (self.source(offset, len), &self.backing) {
                ((Source::File(at), found), _) if found == len && fits(&*self.file.data, at) => {
                    to_file.push((read, at));
                }
                ((Source::Backing, found), Some(backing))
                    if found == len && fits(&**backing, offset) =>
                {
                    to_backing.push((read, offset));
                }
                _ => {
                    if let Data::Read(buf) = &mut read.data {
                        read.result = self.read_range(buf, offset);
                    }
                }
            }
        }
        forward(&mut *self.file.data, to_file);
        if let Some(backing) = &mut self.backing {
            forward(&mut **backing, to_backing);
        }
    }

    /// How many of the `len` bytes from `start` on are known to be zeros.
    pub(super) fn count_zeros(&mut self, start: u64, len: u64) -> u64 {
        let mut done = 0;
        while done < len {
            let offset = start + done;
            let (source, step) = self.source(offset, len - done);
            match (source, &mut self.backing) {
                (Source::Backing, Some(backing)) if offset < backing.size() => {
                    let inside = step.min(backing.size() - offset);
                    let zeros = backing.known_zeros(offset, inside);
                    if zeros < inside {
                        return done + zeros;
                    }
                }
                (Source::Backing | Source::Zeros, _) => {}
                (Source::File(_) | Source::Compressed { .. }, _) => break,
            }
            done += step;
        }
        done
    }

    /// Whether all of a range of the disk comes from the backing image.
    pub(crate) fn inherits(&self, mut offset: u64, len: u64) -> bool {
        let end = offset + len;
        while offset < end && end <= self.size() {
            let (Source::Backing, step) = self.source(offset, end - offset) else { break };
            offset += step;
        }
        offset == end
    }
}

/// Reads a range that may overhang the end of `disk`, where it is zeros.
fn read_padded(disk: &mut dyn Function, buf: &mut [u8], offset: u64) -> io::Result<()> {
    let (inside, beyond) =
        buf.split_at_mut(disk.size().saturating_sub(offset).min(buf.len() as u64) as usize);
    beyond.fill(0);
    if inside.is_empty() { Ok(()) } else { disk.read(inside, offset) }
}
