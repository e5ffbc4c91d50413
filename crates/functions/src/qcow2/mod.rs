//! Copy-on-write disks in QEMU's qcow2 format.
//!
//! Each sector of a write either reaches the medium or does not, in any order, until a flush. The image
//! stays valid because of two rules:
//!
//! - A table entry is written only when the cluster that it points at is counted, and holds on the medium
//!   what the disk held before or newer data. A new cluster is zeros there already, so only one that
//!   replaces other data needs a flush first, and a whole batch of those shares one.
//! - A refcount drops only when the entry that held the reference is gone from the medium.

mod bitmaps;
mod compressed;
mod header;
mod map;
mod read;
mod refcounts;
mod references;
mod reshape;
mod write;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;

use bitmaps::{Bitmaps, Directory};
use header::Header;
pub(crate) use header::MAGIC;
pub use header::{Backing, BackingFormat};
use map::{Entry, Map};
use read::Source;
use refcounts::Refcounts;

use crate::function::{check_range, pieces, read_vec, refused};
use crate::{Crypt, Function, Geometry, Place, Secret, Transfer};

/// The snapshot function: a qcow2 image over an optional backing disk, which it never writes.
pub struct Qcow2 {
    file: ImageFile,
    backing: Option<Box<dyn Function>>,
    header: Header,
    map: Map,
    /// `None` when the image is only read.
    refcounts: Option<Refcounts>,
    bitmaps: Bitmaps,
    /// Some data or table must reach the medium before the entry that points at it.
    needs_barrier: bool,
    /// References to drop when the entries that held them are gone from the medium.
    replaced: Vec<u64>,
    quarantine: Quarantine,
    /// Clusters of the disk that have only some subclusters allocated, and so are off the fast path.
    partial: BTreeSet<u64>,
    /// Background work has changed entries that are not committed, so none may be located.
    has_uncommitted_fill: bool,
    /// The last compressed cluster to be read, by its offset in the file.
    decompressed: Option<(u64, Vec<u8>)>,
    scratch: Vec<u8>,
}

/// The image's file. An encrypted image has its data clusters encrypted, and nothing else.
struct ImageFile {
    /// What data clusters are read and written through.
    data: Box<dyn Function>,
    /// Whether `data` is a [`Crypt`] on the file.
    decrypts: bool,
}

impl ImageFile {
    fn raw(&mut self) -> &mut dyn Function {
        if self.decrypts {
            self.data.below().expect("a Crypt has a disk below")
        } else {
            &mut *self.data
        }
    }
}

/// Released clusters that the router may still have I/O in flight on. They can be allocated again after a
/// withdrawal and the checkpoint that follows it.
#[derive(Default)]
struct Quarantine {
    /// Whether [`Function::locate`] has ever been called. If not, there is no such I/O.
    is_needed: Cell<bool>,
    before_withdrawal: Vec<u64>,
    after_withdrawal: Vec<u64>,
    withdraws: bool,
}

/// What an image's header says.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Qcow2Info {
    /// The disk's size.
    pub size: u64,
    /// The size of a cluster.
    pub cluster: u64,
    /// The backing image.
    pub backing: Option<Backing>,
    /// Whether it has qcow2's built-in LUKS encryption.
    pub encrypted: bool,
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
        Self::format(file, Header::new(size, cluster, backing)?, None)
    }

    /// As [`create`](Self::create), with the size, cluster size and encryption of the image in `model`.
    pub(crate) fn create_like(
        file: &mut dyn Function,
        model: &mut dyn Function,
        backing: &Backing,
    ) -> io::Result<()> {
        let old = Header::read(model)?;
        let luks = Self::luks_header(model)?;
        Self::format(file, Header::new(old.size.get(), old.cluster(), Some(backing))?, luks)
    }

    /// Lays out the header, the refcount table and blocks, the LUKS header if any, and the L1 table.
    fn format(
        file: &mut dyn Function,
        mut header: Header,
        luks: Option<Vec<u8>>,
    ) -> io::Result<()> {
        if file.size() != 0 {
            return Err(refused("a new image needs an empty file"));
        }
        let cluster = header.cluster();
        let l1 = (u64::from(header.l1_entries.get()) * 8).div_ceil(cluster);
        let luks_clusters = luks.as_ref().map_or(0, |luks| (luks.len() as u64).div_ceil(cluster));
        // Generous enough for the header and the refcounts themselves too.
        let blocks = (2 * (l1 + luks_clusters) + 8).div_ceil(cluster / 2);
        let table = (blocks * 8).div_ceil(cluster);
        let luks_offset = (1 + table + blocks) * cluster;
        let total = 1 + table + blocks + luks_clusters + l1;
        header.refcount_table_offset.set(cluster);
        header.refcount_table_clusters.set(table as u32);
        header.l1_offset.set(if l1 == 0 { 0 } else { (total - l1) * cluster });

        file.resize(total * cluster)?;
        if let Some(luks) = luks {
            header.set_luks_area(luks_offset, luks.len() as u64);
            file.write(&luks, luks_offset)?;
        }
        let entries: Vec<u8> =
            (0..blocks).flat_map(|block| ((1 + table + block) * cluster).to_be_bytes()).collect();
        file.write(&entries, cluster)?;
        file.write(&1u16.to_be_bytes().repeat(total as usize), (1 + table) * cluster)?;
        file.write(&header.encode()?, 0)?;
        file.flush()
    }

    /// Opens the image in `file`. If it names a backing image, `open_backing` supplies that. One with
    /// built-in encryption has no contents until [`unlock`](Self::unlock).
    ///
    /// An image with a feature that we lack gets an [`Unsupported`](io::ErrorKind::Unsupported) error
    /// that names the feature.
    pub fn open(
        mut file: Box<dyn Function>,
        writable: bool,
        open_backing: impl FnOnce(&Backing) -> io::Result<Box<dyn Function>>,
    ) -> io::Result<Self> {
        let mut header = Header::read(&mut *file)?;
        let backing = header.backing()?.as_ref().map(open_backing).transpose()?;
        let mut map = Map::load(&mut *file, &header)?;
        let (mut refcounts, mut bitmaps) = (None, Bitmaps::default());
        if writable {
            let file = &mut *file;
            header.check_writable()?;
            let (table, directory) =
                (Refcounts::read_table(file, &header)?, Directory::read(file, &header)?);
            let counts = references::count(file, &header, &map, &table, &directory)?;
            map.correct_flags(&counts)?;
            refcounts = Some(Refcounts::correct(file, &mut header, table, counts)?);
            map.store(file, &header)?;
            bitmaps = directory.load_enabled(file, &header)?;
            header.begin_writing(file)?;
        }
        Ok(Self {
            file: ImageFile { data: file, decrypts: false },
            backing,
            header,
            map,
            refcounts,
            bitmaps,
            needs_barrier: false,
            replaced: Vec::new(),
            quarantine: Quarantine::default(),
            partial: BTreeSet::new(),
            has_uncommitted_fill: false,
            decompressed: None,
            scratch: Vec::new(),
        })
    }

    /// Reads only the header.
    pub fn describe(file: &mut dyn Function) -> io::Result<Qcow2Info> {
        let header = Header::read(file)?;
        Ok(Qcow2Info {
            size: header.size.get(),
            cluster: header.cluster(),
            backing: header.backing()?,
            encrypted: header.is_encrypted(),
        })
    }

    /// The LUKS1 header and keyslots of an image with built-in encryption.
    pub fn luks_header(file: &mut dyn Function) -> io::Result<Option<Vec<u8>>> {
        let area = Header::read(file)?.luks_area()?;
        area.map(|(offset, len)| read_vec(file, offset, len)).transpose()
    }

    /// Gives an image with built-in encryption its volume key, from
    /// [`VolumeKey::unlock_detached`](crate::VolumeKey::unlock_detached).
    pub fn unlock(mut self, key: &Secret) -> io::Result<Self> {
        if !self.is_locked() {
            return Err(refused("the image needs no key"));
        }
        self.file =
            ImageFile { data: Box::new(Crypt::in_place(self.file.data, key)?), decrypts: true };
        Ok(self)
    }

    fn is_locked(&self) -> bool {
        self.header.is_encrypted() && !self.file.decrypts
    }

    fn check_unlocked(&self) -> io::Result<()> {
        match self.is_locked() {
            true => Err(refused("the image is encrypted, and no key was given")),
            false => Ok(()),
        }
    }

    fn check_writable(&self) -> io::Result<()> {
        self.refcounts.as_ref().ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        self.check_unlocked()
    }

    /// The number of the disk's cluster that holds `offset`.
    fn index(&self, offset: u64) -> u64 {
        offset >> self.header.cluster_bits.get()
    }

    fn entry(&self, offset: u64) -> Entry {
        self.map.get(self.index(offset)).unwrap_or(Entry::UNALLOCATED)
    }
}

impl Function for Qcow2 {
    fn size(&self) -> u64 {
        self.header.size.get()
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size(), offset, buf.len() as u64)?;
        self.check_unlocked()?;
        self.read_range(buf, offset)
    }

    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        check_range(self.size(), offset, data.len() as u64)?;
        self.check_writable()?;
        self.record_writes([(offset, data.len() as u64)])?;
        pieces(offset, data.len() as u64, self.header.cluster())
            .try_for_each(|piece| self.write_piece(&data[piece.range()], piece.offset))
    }

    fn transfer(&mut self, batch: &mut [Transfer<'_>]) {
        self.serve(batch);
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        Some(self.file.raw())
    }

    /// Whole clusters are deallocated, and give their space back at the next flush.
    fn write_zeros(&mut self, offset: u64, len: u64) -> io::Result<()> {
        check_range(self.size(), offset, len)?;
        self.check_writable()?;
        self.record_writes([(offset, len)])?;
        self.zero_range(offset, offset + len)
    }

    /// An encrypted image would show which of its clusters are in use.
    fn can_discard(&mut self) -> bool {
        self.entry_of_zeros().is_some() && !self.header.is_encrypted()
    }

    fn known_zeros(&mut self, offset: u64, len: u64) -> u64 {
        self.count_zeros(offset, len.min(self.size().saturating_sub(offset)))
    }

    fn resize(&mut self, size: u64) -> io::Result<()> {
        self.set_size(size)
    }

    fn commit(&mut self) -> io::Result<()> {
        let file = self.file.raw();
        if self.needs_barrier {
            file.flush()?;
            self.needs_barrier = false;
        }
        self.map.store(file, &self.header)?;
        file.commit()?;
        self.has_uncommitted_fill = false;
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.commit()?;
        self.file.raw().flush()?;
        let Some(refcounts) = &mut self.refcounts else { return Ok(()) };
        let unused = refcounts.release(self.file.raw(), std::mem::take(&mut self.replaced))?;
        match self.quarantine.is_needed.get() {
            true => self.quarantine.before_withdrawal.extend(unused),
            false => refcounts.reuse(unused),
        }
        Ok(())
    }

    fn withdraws(&mut self) -> bool {
        std::mem::take(&mut self.quarantine.withdraws) | self.file.raw().withdraws()
    }

    fn checkpoint(&mut self) -> io::Result<()> {
        // A guest that discards need not flush.
        if !self.replaced.is_empty() {
            self.flush()?;
        }
        let Quarantine { before_withdrawal, after_withdrawal, withdraws, .. } =
            &mut self.quarantine;
        if let Some(refcounts) = &mut self.refcounts
            && !*withdraws
        {
            refcounts.reuse(std::mem::replace(after_withdrawal, std::mem::take(before_withdrawal)));
            *withdraws = !after_withdrawal.is_empty();
        }
        self.file.raw().checkpoint()
    }

    fn background(&mut self) -> io::Result<u64> {
        Ok(self.fill_partial()? + self.file.raw().background()?)
    }

    fn close(&mut self) -> io::Result<()> {
        self.flush()?;
        if let Some(refcounts) = &mut self.refcounts {
            refcounts.reuse(std::mem::take(&mut self.quarantine.before_withdrawal));
            refcounts.reuse(std::mem::take(&mut self.quarantine.after_withdrawal));
            refcounts.trim(self.file.raw())?;
        }
        self.file.raw().close()
    }

    fn geometry(&self) -> Geometry {
        Geometry { chunk: Some(self.header.cluster()), ..self.file.data.geometry() }
    }

    fn locate(&self, offset: u64, len: u64) -> Option<Place> {
        self.quarantine.is_needed.set(true);
        let cluster = self.header.cluster();
        let is_valid = offset % cluster + len <= cluster && offset + len <= self.size();
        if !is_valid || self.is_locked() || self.has_uncommitted_fill {
            return None;
        }
        let (source, source_len) = self.source(offset, len);
        let place = match (source, &self.backing) {
            _ if source_len < len => return None,
            (Source::Compressed { .. }, _) => return None,
            (Source::File(at), _) => self.file.data.locate(at, len)?,
            (Source::Backing, Some(backing)) if offset < backing.size() => {
                backing.locate(offset, len)?
            }
            (Source::Backing | Source::Zeros, _) => Place::Zeros,
        };
        // Background work rewrites all of a partial cluster, and would undo a write that it had not seen.
        let is_writable = self.refcounts.is_some()
            && self.in_place(offset - offset % cluster, cluster).is_some()
            && self.bitmaps.is_marked(offset..offset + len);
        match place {
            Place::Stored(extent) if extent.coded => None,
            _ if is_writable => Some(place),
            _ => Some(place.read_only()),
        }
    }
}
