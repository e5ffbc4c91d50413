//! Copy-on-write disks in QEMU's qcow2 format.
//!
//! Each sector of a write either reaches the medium or does not, in any order, until a flush. The image
//! stays valid because a table entry is written only when the cluster that it points at is counted, and
//! holds on the medium what the disk held before. A new cluster is zeros there already, so only a copy
//! of other data needs a flush first, and a whole batch of copies shares one.

mod batch;
mod header;
mod map;
mod space;

use std::io;
use std::ops::Range;

pub use header::Backing;
use header::Header;
pub(crate) use header::MAGIC;
use map::{Cluster, Map};
use space::Space;

use crate::function::{check_range, damaged, fill_with_zeros, is_zero, pieces, read_vec, refused};
use crate::{Data, Function, Geometry, Place, Transfer};

/// The snapshot function: a qcow2 image over an optional backing disk, which it never writes.
pub struct Qcow2 {
    file: Box<dyn Function>,
    backing: Option<Box<dyn Function>>,
    header: Header,
    map: Map,
    /// `None` when the image is only read.
    space: Option<Space>,
    /// Copies must reach the medium before the entries that point at them.
    copied: bool,
    /// Compressed clusters to release when the entries that replace them are on the medium.
    replaced: Vec<Range<u64>>,
    /// The last compressed cluster to be read, by its offset in the file.
    inflated: Option<(u64, Vec<u8>)>,
    scratch: Vec<u8>,
}

impl Qcow2 {
    /// QEMU's default cluster size, and ours.
    pub const DEFAULT_CLUSTER: u64 = 64 << 10;

    /// Makes the empty `file` an image of `size` bytes that has no clusters of its own yet.
    pub fn create(
        file: &mut dyn Function,
        size: u64,
        cluster: u64,
        backing: Option<&Backing>,
    ) -> io::Result<()> {
        if file.size() != 0 {
            return Err(refused("a new image needs an empty file"));
        }
        let mut header = Header::new(size, cluster)?;
        let l1 = (u64::from(header.l1_entries.get()) * 8).div_ceil(cluster);
        // Generous enough for the header, the L1 table and the refcounts themselves.
        let blocks = (2 * l1 + 8).div_ceil(cluster / 2);
        let table = (blocks * 8).div_ceil(cluster);
        let total = 1 + table + blocks + l1;
        header.refcount_table_offset.set(cluster);
        header.refcount_table_clusters.set(table as u32);
        header.l1_offset.set(if l1 == 0 { 0 } else { (total - l1) * cluster });
        let header = header.encode(backing)?;

        file.resize(total * cluster)?;
        let entries: Vec<u8> =
            (0..blocks).flat_map(|block| ((1 + table + block) * cluster).to_be_bytes()).collect();
        file.write(&entries, cluster)?;
        file.write(&1u16.to_be_bytes().repeat(total as usize), (1 + table) * cluster)?;
        file.write(&header, 0)?;
        file.flush()
    }

    /// Opens the image in `file`. If it names a backing image, `open_backing` supplies that.
    ///
    /// An image with a feature that we lack gets an [`Unsupported`](io::ErrorKind::Unsupported) error
    /// that names the feature.
    pub fn open(
        mut file: Box<dyn Function>,
        writable: bool,
        open_backing: impl FnOnce(&Backing) -> io::Result<Box<dyn Function>>,
    ) -> io::Result<Self> {
        let (header, backing) = Header::read(&mut *file)?;
        if writable {
            header.check_writable()?;
        }
        let backing = backing.as_ref().map(open_backing).transpose()?;
        let map = Map::load(&mut *file, &header)?;
        let space = writable.then(|| Space::load(&mut *file, &header, &map)).transpose()?;
        Ok(Self {
            file,
            backing,
            header,
            map,
            space,
            copied: false,
            replaced: Vec::new(),
            inflated: None,
            scratch: Vec::new(),
        })
    }

    /// Reads only the header: the disk's size, its cluster size and its backing image.
    pub fn describe(file: &mut dyn Function) -> io::Result<(u64, u64, Option<Backing>)> {
        Header::read(file).map(|(header, backing)| (header.size.get(), header.cluster(), backing))
    }

    /// Copies in everything that comes from backing images, and then stops naming one. The disk's
    /// contents are the same at every moment. `progress` gets the bytes done and the total.
    pub fn merge(&mut self, progress: &mut dyn FnMut(u64, u64)) -> io::Result<()> {
        let mut buf = vec![0; self.header.cluster() as usize];
        for piece in pieces(0, self.size(), self.header.cluster()) {
            let inherited = self.entry(piece.offset) == Cluster::Absent;
            if inherited && !self.known_zeros(piece.offset, piece.len as u64) {
                self.read(&mut buf[..piece.len], piece.offset)?;
                if !is_zero(&buf[..piece.len]) {
                    self.write(&buf[..piece.len], piece.offset)?;
                }
            }
            progress(piece.offset + piece.len as u64, self.size());
        }
        self.flush()?;
        self.header.forget_backing();
        self.header.update(&mut *self.file)?;
        self.backing = None;
        Ok(())
    }

    fn entry(&self, offset: u64) -> Cluster {
        self.map.get(offset >> self.header.cluster_bits.get())
    }

    fn known_zeros(&self, offset: u64, len: u64) -> bool {
        self.locate(offset, len) == Some(Place::Zeros)
    }

    /// Reads part of one cluster.
    fn read_piece(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let cluster = self.header.cluster();
        let within = offset % cluster;
        match (self.entry(offset), &mut self.backing) {
            (Cluster::Data { offset: start }, _) => {
                read_padded(&mut *self.file, buf, start + within)?
            }
            (Cluster::Absent, Some(backing)) => read_padded(&mut **backing, buf, offset)?,
            (Cluster::Absent | Cluster::Zero { .. }, _) => buf.fill(0),
            (Cluster::Compressed { offset: start, len }, _) => {
                let data = match self.inflated.take() {
                    Some((cached, data)) if cached == start => data,
                    _ => inflate(&mut *self.file, start, len, cluster)?,
                };
                buf.copy_from_slice(&data[within as usize..][..buf.len()]);
                self.inflated = Some((start, data));
            }
        }
        Ok(())
    }

    fn allocate(&mut self) -> io::Result<u64> {
        self.space
            .as_mut()
            .ok_or(io::ErrorKind::ReadOnlyFilesystem)?
            .allocate(&mut *self.file, &mut self.header)
    }

    /// Finds room for the cluster around `offset`, which has none of its own yet.
    fn make_room(&mut self, offset: u64) -> io::Result<Room> {
        let cluster = self.header.cluster();
        let (index, start) = (offset / cluster, offset - offset % cluster);
        if !self.map.has_table(index) {
            let table = self.allocate()?;
            self.map.add_table(index, table);
        }
        let len = cluster.min(self.size() - start);
        let (target, clean) = match self.map.get(index) {
            Cluster::Zero { spare: Some(spare) } => (spare, false),
            _ => (self.allocate()?, self.known_zeros(start, len)),
        };
        Ok(Room { start, len: len as usize, target, clean })
    }

    /// Points the tables at a room that has been filled.
    fn move_in(&mut self, room: Room) {
        let (old, bits) = (self.entry(room.start), self.header.cluster_bits.get());
        self.copied |= !room.clean;
        self.map.set(room.start >> bits, room.target);
        if let Cluster::Compressed { .. } = old {
            self.replaced.push(old.holds(bits));
        }
    }

    /// Writes part of one cluster.
    fn write_piece(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        let mut alone = Transfer::new(offset, Data::Write(data));
        match self.entry(offset) {
            Cluster::Data { offset: start } => {
                return self.file.write(data, start + offset % self.header.cluster());
            }
            _ => self.write_first(vec![&mut alone]),
        }
        alone.result
    }
}

/// A cluster of the file that is to hold one of the disk's.
#[derive(Clone, Copy)]
struct Room {
    /// The range of the disk.
    start: u64,
    len: usize,
    target: u64,
    /// Whether it holds what the disk does already: zeros.
    clean: bool,
}

impl Function for Qcow2 {
    fn size(&self) -> u64 {
        self.header.size.get()
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size(), offset, buf.len() as u64)?;
        pieces(offset, buf.len() as u64, self.header.cluster())
            .try_for_each(|piece| self.read_piece(&mut buf[piece.range()], piece.offset))
    }

    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        check_range(self.size(), offset, data.len() as u64)?;
        self.space.as_ref().ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        pieces(offset, data.len() as u64, self.header.cluster())
            .try_for_each(|piece| self.write_piece(&data[piece.range()], piece.offset))
    }

    fn transfer(&mut self, batch: &mut [Transfer<'_>]) {
        self.serve(batch);
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        Some(&mut *self.file)
    }

    fn write_zeros(&mut self, offset: u64, len: u64) -> io::Result<()> {
        check_range(self.size(), offset, len)?;
        for piece in pieces(offset, len, self.header.cluster()) {
            if !self.known_zeros(piece.offset, piece.len as u64) {
                fill_with_zeros(self, piece.offset, piece.len as u64)?;
            }
        }
        Ok(())
    }

    fn commit(&mut self) -> io::Result<()> {
        if self.copied {
            self.file.flush()?;
            self.copied = false;
        }
        self.map.store(&mut *self.file)?;
        self.file.commit()
    }

    fn flush(&mut self) -> io::Result<()> {
        self.commit()?;
        self.file.flush()?;
        let Some(space) = &mut self.space else { return Ok(()) };
        self.replaced.drain(..).try_for_each(|numbers| space.release(&mut *self.file, numbers))
    }

    fn close(&mut self) -> io::Result<()> {
        self.flush()?;
        if let Some(space) = &mut self.space {
            space.trim(&mut *self.file)?;
        }
        self.file.close()
    }

    fn geometry(&self) -> Geometry {
        Geometry { chunk: Some(self.header.cluster()), ..self.file.geometry() }
    }

    fn locate(&self, offset: u64, len: u64) -> Option<Place> {
        let cluster = self.header.cluster();
        if offset % cluster + len > cluster || offset + len > self.size() {
            return None;
        }
        let place = match (self.entry(offset), &self.backing) {
            (Cluster::Data { offset: start }, _) => {
                self.file.locate(start + offset % cluster, len)?
            }
            (Cluster::Absent, Some(backing)) if offset < backing.size() => {
                backing.locate(offset, len)?.read_only()
            }
            (Cluster::Absent | Cluster::Zero { .. }, _) => Place::Zeros,
            (Cluster::Compressed { .. }, _) => return None,
        };
        match place {
            Place::Stored(extent) if extent.coded => None,
            _ if self.space.is_none() => Some(place.read_only()),
            _ => Some(place),
        }
    }
}

/// Reads a range that may overhang the end of `disk`, where it is zeros.
fn read_padded(disk: &mut dyn Function, buf: &mut [u8], offset: u64) -> io::Result<()> {
    let (inside, beyond) =
        buf.split_at_mut(disk.size().saturating_sub(offset).min(buf.len() as u64) as usize);
    beyond.fill(0);
    if inside.is_empty() { Ok(()) } else { disk.read(inside, offset) }
}

fn inflate(file: &mut dyn Function, offset: u64, len: u64, cluster: u64) -> io::Result<Vec<u8>> {
    let len = len.min(file.size().saturating_sub(offset));
    let packed = read_vec(file, offset, len)?;
    let mut data = vec![0; cluster as usize];
    match miniz_oxide::inflate::decompress_slice_iter_to_slice(
        &mut data,
        std::iter::once(&*packed),
        false,
        true,
    ) {
        Ok(len) if len == data.len() => Ok(data),
        _ => Err(damaged("a compressed qcow2 cluster is damaged")),
    }
}
