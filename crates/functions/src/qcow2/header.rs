//! The qcow2 header and its extensions, as QEMU's `docs/interop/qcow2.txt` lays them out.

use std::ffi::OsStr;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Function;
use crate::function::{damaged, read_vec, refused, unsupported};

pub(crate) const MAGIC: [u8; 4] = *b"QFI\xfb";
const VERSION_2_LEN: usize = 72;
const MAX_BACKING_NAME: usize = 1023;
/// QEMU's limit on the L1 table: 32 MiB.
pub(super) const MAX_L1_ENTRIES: u64 = 4 << 20;
/// The smallest cluster that may have extended L2 entries.
const MIN_EXTENDED_CLUSTER: u64 = 16 << 10;
/// QEMU's LUKS headers take about 2 MiB.
const MAX_LUKS_HEADER: u64 = 16 << 20;

const BACKING_FORMAT_EXTENSION: u32 = 0xe279_2aca;
const BITMAPS_EXTENSION: u32 = 0x2385_2875;
const LUKS_EXTENSION: u32 = 0x0537_be77;

// Bits of `incompatible_features`.
const DIRTY: u64 = 1;
const CORRUPT: u64 = 1 << 1;
const EXTERNAL_DATA: u64 = 1 << 2;
const COMPRESSION_TYPE: u64 = 1 << 3;
const EXTENDED_L2: u64 = 1 << 4;
/// The bit of `autoclear_features` which says that the bitmaps extension is valid.
const BITMAPS_VALID: u64 = 1;
/// A value of `crypt_method`.
const LUKS: u32 = 2;

/// The part of the header that has a fixed layout.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Fields {
    magic: [u8; 4],
    pub version: U32,
    backing_name_offset: U64,
    backing_name_len: U32,
    pub cluster_bits: U32,
    pub size: U64,
    crypt_method: U32,
    pub l1_entries: U32,
    pub l1_offset: U64,
    pub refcount_table_offset: U64,
    pub refcount_table_clusters: U32,
    pub snapshots: U32,
    pub snapshots_offset: U64,
    incompatible_features: U64,
    compatible_features: U64,
    autoclear_features: U64,
    pub refcount_order: U32,
    header_len: U32,
}

const _: () = assert!(size_of::<Fields>() == 104);

/// What an image's first cluster holds.
#[derive(Clone)]
pub(super) struct Header {
    fields: Fields,
    /// The rest of `header_length`, which starts with the compression type.
    additional: Vec<u8>,
    /// The type and data of each extension.
    extensions: Vec<(u32, Vec<u8>)>,
    backing_name: Vec<u8>,
}

impl Deref for Header {
    type Target = Fields;

    fn deref(&self) -> &Fields {
        &self.fields
    }
}

impl DerefMut for Header {
    fn deref_mut(&mut self) -> &mut Fields {
        &mut self.fields
    }
}

/// The image that a qcow2 image reads from wherever it has no cluster of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backing {
    /// Its name as the header has it. A relative one starts at the folder of the image that names it.
    pub path: PathBuf,
    /// Its format, which older tools did not record.
    pub format: Option<BackingFormat>,
}

/// The format of a backing image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BackingFormat {
    /// Byte for byte.
    Raw,
    /// Another qcow2 image.
    Qcow2,
}

/// How an image's compressed clusters are compressed.
#[derive(Clone, Copy)]
pub(super) enum Compression {
    Deflate,
    Zstd,
}

fn needs_conversion(feature: &str) -> io::Error {
    unsupported(format!("the image uses {feature}; `qemu-img convert` makes a copy without"))
}

impl Header {
    /// A version 3 header whose tables are still to be placed. An image with a backing file gets
    /// subclusters, so that a small first write copies nothing.
    pub fn new(size: u64, cluster: u64, backing: Option<&Backing>) -> io::Result<Self> {
        if !cluster.is_power_of_two() || !(512..=2 << 20).contains(&cluster) {
            return Err(refused("the cluster size must be a power of two from 512 B to 2 MiB"));
        }
        let fields = Fields {
            magic: MAGIC,
            version: 3.into(),
            cluster_bits: cluster.trailing_zeros().into(),
            size: size.into(),
            refcount_order: 4.into(),
            header_len: (size_of::<Fields>() as u32).into(),
            ..Fields::new_zeroed()
        };
        let mut header = Self::of(fields);
        // Extended entries halve the largest disk that an L1 table can map.
        let fits = header.l1_entries_for(size) <= MAX_L1_ENTRIES / 2;
        if backing.is_some() && cluster >= MIN_EXTENDED_CLUSTER && fits {
            header.incompatible_features |= EXTENDED_L2;
        }
        let l1_entries = header.l1_entries_for(size);
        if l1_entries > MAX_L1_ENTRIES {
            return Err(refused("a disk of that size needs larger clusters"));
        }
        header.l1_entries.set(l1_entries as u32);
        header.set_backing(backing);
        Ok(header)
    }

    fn of(fields: Fields) -> Self {
        Self { fields, additional: Vec::new(), extensions: Vec::new(), backing_name: Vec::new() }
    }

    /// Reads a header, and refuses an image whose contents we would misread.
    pub fn read(file: &mut dyn Function) -> io::Result<Self> {
        let mut header = Self::of(Fields::new_zeroed());
        header.as_mut_bytes().copy_from_slice(&read_vec(file, 0, size_of::<Fields>() as u64)?);
        match (header.magic, header.version.get()) {
            (MAGIC, 3) => {}
            (MAGIC, 2) => {
                header.as_mut_bytes()[VERSION_2_LEN..].fill(0);
                header.refcount_order.set(4);
                header.header_len.set(VERSION_2_LEN as u32);
            }
            (MAGIC, version) => return Err(needs_conversion(&format!("qcow version {version}"))),
            _ => return Err(damaged("not a qcow2 image; check the format")),
        }
        if !(9..=21).contains(&header.cluster_bits.get())
            || (header.has_subclusters() && header.cluster() < MIN_EXTENDED_CLUSTER)
        {
            return Err(damaged("the qcow2 cluster size is out of range"));
        }
        if header.refcount_order > 6 {
            return Err(damaged("the qcow2 refcount width is out of range"));
        }
        let needed = header.l1_entries_for(header.size.get());
        if !(needed..=MAX_L1_ENTRIES).contains(&header.l1_entries.get().into()) {
            return Err(damaged("the qcow2 L1 table does not match the disk's size"));
        }
        match header.incompatible_features.get()
            & !(DIRTY | CORRUPT | COMPRESSION_TYPE | EXTENDED_L2)
        {
            0 => {}
            EXTERNAL_DATA => return Err(needs_conversion("an external data file")),
            _ => return Err(needs_conversion("an unknown incompatible feature")),
        }
        if !matches!(header.crypt_method.get(), 0 | LUKS) {
            return Err(needs_conversion("the legacy AES encryption"));
        }
        let len = header.cluster().min(file.size());
        header.parse_rest(&read_vec(file, 0, len)?)?;
        header.compression()?;
        Ok(header)
    }

    /// Takes the additional fields, the extensions and the backing file's name.
    fn parse_rest(&mut self, first_cluster: &[u8]) -> io::Result<()> {
        let overrun = || damaged("the qcow2 header overruns its cluster");
        let bytes = |offset: usize, len: usize| {
            first_cluster.get(offset..offset.saturating_add(len)).ok_or_else(overrun)
        };
        let mut at = self.header_len.get() as usize;
        let fixed = self.fixed_len();
        self.additional = first_cluster.get(fixed..at).ok_or_else(overrun)?.to_vec();
        let mut end = first_cluster.len();
        if self.backing_name_offset != 0 {
            end = self.backing_name_offset.get() as usize;
            let name = bytes(end, self.backing_name_len.get() as usize)?;
            // QEMU holds the name as a C string.
            self.backing_name = name.iter().copied().take_while(|&byte| byte != 0).collect();
        }
        while at < end {
            let [kind, len] = <[U32; 2]>::read_from_bytes(bytes(at, 8)?).map_err(|_| overrun())?;
            if kind == 0 {
                break;
            }
            let data = bytes(at + 8, len.get() as usize)?;
            self.extensions.push((kind.get(), data.to_vec()));
            at += 8 + data.len().next_multiple_of(8);
        }
        Ok(())
    }

    fn fixed_len(&self) -> usize {
        if self.version == 2 { VERSION_2_LEN } else { size_of::<Fields>() }
    }

    fn extension(&self, kind: u32) -> Option<&[u8]> {
        self.extensions.iter().find(|(found, _)| *found == kind).map(|(_, data)| &data[..])
    }

    pub fn cluster(&self) -> u64 {
        1 << self.cluster_bits.get()
    }

    pub fn has_subclusters(&self) -> bool {
        self.incompatible_features & EXTENDED_L2 != 0
    }

    /// How many entries an L2 table has.
    pub fn l2_entries(&self) -> u64 {
        self.cluster() / if self.has_subclusters() { 16 } else { 8 }
    }

    pub fn l1_entries_for(&self, size: u64) -> u64 {
        size.div_ceil(self.cluster() * self.l2_entries())
    }

    pub fn compression(&self) -> io::Result<Compression> {
        let is_flagged = self.incompatible_features & COMPRESSION_TYPE != 0;
        match (is_flagged, self.additional.first().copied().unwrap_or(0)) {
            (false, 0) => Ok(Compression::Deflate),
            (true, 1) => Ok(Compression::Zstd),
            _ => Err(needs_conversion("an unknown compression type")),
        }
    }

    pub fn is_encrypted(&self) -> bool {
        self.crypt_method == LUKS
    }

    /// The offset and length of an encrypted image's LUKS header.
    pub fn luks_area(&self) -> io::Result<Option<(u64, u64)>> {
        let area = || match <[U64; 2]>::read_from_bytes(self.extension(LUKS_EXTENSION)?) {
            Ok([offset, len]) if len <= MAX_LUKS_HEADER => Some((offset.get(), len.get())),
            _ => None,
        };
        let missing = || damaged("the qcow2 image is encrypted, and has no LUKS header");
        self.is_encrypted().then(|| area().ok_or_else(missing)).transpose()
    }

    pub fn set_luks_area(&mut self, offset: u64, len: u64) {
        self.crypt_method.set(LUKS);
        self.extensions.push((LUKS_EXTENSION, [offset, len].map(u64::to_be_bytes).concat()));
    }

    /// The data of the bitmaps extension, unless a writer that does not know it has made it void.
    pub fn bitmaps_extension(&self) -> Option<&[u8]> {
        self.extension(BITMAPS_EXTENSION).filter(|_| self.autoclear_features & BITMAPS_VALID != 0)
    }

    pub fn backing(&self) -> io::Result<Option<Backing>> {
        if self.backing_name.is_empty() {
            return Ok(None);
        }
        let format = match self.extension(BACKING_FORMAT_EXTENSION) {
            None | Some(b"") => None,
            Some(b"qcow2") => Some(BackingFormat::Qcow2),
            // The last two are QEMU's protocol drivers, which also pass bytes through.
            Some(b"raw" | b"file" | b"host_device") => Some(BackingFormat::Raw),
            Some(other) => {
                let format = other.escape_ascii();
                return Err(needs_conversion(&format!("a backing file of format \"{format}\"")));
            }
        };
        Ok(Some(Backing { path: OsStr::from_bytes(&self.backing_name).into(), format }))
    }

    /// Takes effect with [`encode`](Self::encode), or with [`update`](Self::update) if it is `None`.
    pub fn set_backing(&mut self, backing: Option<&Backing>) {
        self.backing_name_offset.set(0);
        self.backing_name_len.set(0);
        self.backing_name =
            backing.map_or(Vec::new(), |new| new.path.as_os_str().as_bytes().into());
        self.extensions.retain(|(kind, _)| *kind != BACKING_FORMAT_EXTENSION);
        if let Some(format) = backing.and_then(|backing| backing.format) {
            let name = if format == BackingFormat::Qcow2 { "qcow2" } else { "raw" };
            self.extensions.push((BACKING_FORMAT_EXTENSION, name.into()));
        }
    }

    /// The start of the first cluster.
    pub fn encode(&mut self) -> io::Result<Vec<u8>> {
        let mut rest = self.additional.clone();
        // An empty extension of type 0 ends the list.
        for (kind, data) in self.extensions.iter().chain([&(0, Vec::new())]) {
            rest.extend([*kind, data.len() as u32].map(u32::to_be_bytes).as_flattened());
            rest.extend(data);
            rest.resize(rest.len().next_multiple_of(8), 0);
        }
        let (offset, len) = (self.fixed_len() + rest.len(), self.backing_name.len());
        if len > MAX_BACKING_NAME || offset + len > self.cluster() as usize {
            return Err(refused(
                "the backing file's path is too long for a qcow2 header; use a shorter one",
            ));
        }
        self.backing_name_offset.set(if len > 0 { offset as u64 } else { 0 });
        self.backing_name_len.set(len as u32);
        Ok([&self.as_bytes()[..self.fixed_len()], &rest, &self.backing_name].concat())
    }

    /// Durably stores the fixed fields. They share a sector, so this is atomic.
    pub fn update(&self, file: &mut dyn Function) -> io::Result<()> {
        file.write(&self.as_bytes()[..self.fixed_len()], 0)?;
        file.flush()
    }

    pub fn check_writable(&self) -> io::Result<()> {
        if self.incompatible_features & CORRUPT != 0 {
            return Err(unsupported(
                "the image can only be read, because it is marked corrupt; run `qemu-img check -r all`",
            ));
        }
        Ok(())
    }

    /// For an image whose refcounts have been corrected: clears the dirty flag, and the autoclear
    /// features that we do not keep up.
    pub fn begin_writing(&mut self, file: &mut dyn Function) -> io::Result<()> {
        if self.incompatible_features & DIRTY == 0 && self.autoclear_features & !BITMAPS_VALID == 0
        {
            return Ok(());
        }
        self.incompatible_features &= !DIRTY;
        self.autoclear_features &= BITMAPS_VALID;
        self.update(file)
    }
}
