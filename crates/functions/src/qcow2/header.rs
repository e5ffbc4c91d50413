//! The qcow2 header and its extensions, as QEMU's `docs/interop/qcow2.txt` lays them out.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Function;
use crate::function::{damaged, read_vec, refused, unsupported};

pub(crate) const MAGIC: [u8; 4] = *b"QFI\xfb";
const VERSION_2_LEN: usize = 72;
const BACKING_FORMAT_EXTENSION: u32 = 0xe279_2aca;
const MAX_BACKING_NAME: usize = 1023;
/// QEMU's limit on the L1 table: 32 MiB.
const MAX_L1_ENTRIES: u64 = 4 << 20;

const DIRTY: u64 = 1;
const CORRUPT: u64 = 1 << 1;
const UNREADABLE_FEATURES: [(u64, &str); 3] = [
    (1 << 2, "an external data file"),
    (1 << 3, "zstd compression"),
    (1 << 4, "extended L2 entries"),
];

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    magic: [u8; 4],
    version: U32,
    backing_name_offset: U64,
    backing_name_len: U32,
    pub cluster_bits: U32,
    pub size: U64,
    crypt_method: U32,
    pub l1_entries: U32,
    pub l1_offset: U64,
    pub refcount_table_offset: U64,
    pub refcount_table_clusters: U32,
    snapshots: U32,
    snapshots_offset: U64,
    incompatible_features: U64,
    compatible_features: U64,
    autoclear_features: U64,
    refcount_order: U32,
    header_len: U32,
}

const _: () = assert!(size_of::<Header>() == 104);

/// The image that a qcow2 image reads from wherever it has no cluster of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backing {
    /// Its path, relative to the directory of the image that names it.
    pub path: PathBuf,
    /// Whether it is qcow2 too, and not raw.
    pub qcow2: bool,
}

impl Header {
    /// A version 3 header whose tables are still to be placed.
    pub fn new(size: u64, cluster: u64) -> io::Result<Self> {
        if !cluster.is_power_of_two() || !(512..=2 << 20).contains(&cluster) {
            return Err(refused("the cluster size must be a power of two from 512 B to 2 MiB"));
        }
        let l1_entries = size.div_ceil(cluster * (cluster / 8));
        if l1_entries > MAX_L1_ENTRIES {
            return Err(refused("a disk of that size needs larger clusters"));
        }
        Ok(Self {
            magic: MAGIC,
            version: 3.into(),
            cluster_bits: cluster.trailing_zeros().into(),
            size: size.into(),
            l1_entries: (l1_entries as u32).into(),
            refcount_order: 4.into(),
            header_len: (size_of::<Self>() as u32).into(),
            ..Self::new_zeroed()
        })
    }

    /// Reads a header, and refuses an image whose contents we would misread.
    pub fn read(file: &mut dyn Function) -> io::Result<(Self, Option<Backing>)> {
        let mut header = Self::new_zeroed();
        header.as_mut_bytes().copy_from_slice(&read_vec(file, 0, size_of::<Self>() as u64)?);
        match (header.magic, header.version.get()) {
            (MAGIC, 3) => {}
            (MAGIC, 2) => {
                header.as_mut_bytes()[VERSION_2_LEN..].fill(0);
                header.refcount_order.set(4);
                header.header_len.set(VERSION_2_LEN as u32);
            }
            (MAGIC, version) => {
                return Err(unsupported(format!("qcow version {version} is not supported")));
            }
            _ => return Err(damaged("not a qcow2 image")),
        }
        if !(9..=21).contains(&header.cluster_bits.get()) {
            return Err(damaged("the qcow2 cluster size is out of range"));
        }
        let needed = header.size.get().div_ceil(header.cluster() * (header.cluster() / 8));
        if !(needed..=MAX_L1_ENTRIES).contains(&header.l1_entries.get().into()) {
            return Err(damaged("the qcow2 L1 table does not match the disk's size"));
        }
        let features = header.incompatible_features.get() & !(DIRTY | CORRUPT);
        let missing = match UNREADABLE_FEATURES.iter().find(|(bit, _)| features & bit != 0) {
            Some((_, name)) => Some(*name),
            None if features != 0 => Some("an unknown incompatible feature"),
            None => (header.crypt_method != 0).then_some("qcow2's built-in encryption"),
        };
        if let Some(feature) = missing {
            return Err(unsupported(format!(
                "the image uses {feature}; `qemu-img convert` makes a copy without"
            )));
        }
        let len = header.cluster().min(file.size());
        let first = read_vec(file, 0, len)?;
        let backing = header.backing(&first)?;
        Ok((header, backing))
    }

    pub fn cluster(&self) -> u64 {
        1 << self.cluster_bits.get()
    }

    /// Refuses an image whose bookkeeping we would damage by writing.
    pub fn check_writable(&self) -> io::Result<()> {
        let obstacles = [
            (
                self.incompatible_features & CORRUPT != 0,
                "is marked corrupt; run `qemu-img check -r all`",
            ),
            (
                self.incompatible_features & DIRTY != 0,
                "has stale lazy refcounts; run `qemu-img check -r all`",
            ),
            (self.snapshots != 0, "has internal snapshots"),
            (self.autoclear_features != 0, "has persistent bitmaps"),
            (self.refcount_order != 4, "has a refcount width other than 16 bits"),
        ];
        match obstacles.iter().find(|(present, _)| *present) {
            Some((_, why)) => {
                Err(unsupported(format!("the image can only be read, because it {why}")))
            }
            None => Ok(()),
        }
    }

    fn backing(&self, first_cluster: &[u8]) -> io::Result<Option<Backing>> {
        if self.backing_name_offset == 0 || self.backing_name_len == 0 {
            return Ok(None);
        }
        let field = |offset: usize, len: usize| {
            first_cluster
                .get(offset..offset.saturating_add(len))
                .ok_or_else(|| damaged("the qcow2 header overruns its cluster"))
        };
        let name_offset = self.backing_name_offset.get() as usize;
        let path = PathBuf::from(OsStr::from_bytes(field(
            name_offset,
            self.backing_name_len.get() as usize,
        )?));
        let mut at = self.header_len.get() as usize;
        while at < name_offset {
            let Ok([kind, len]) = <[U32; 2]>::read_from_bytes(field(at, 8)?) else { break };
            match (kind.get(), field(at + 8, len.get() as usize)?) {
                (0, _) => break,
                (BACKING_FORMAT_EXTENSION, b"qcow2") => {
                    return Ok(Some(Backing { path, qcow2: true }));
                }
                (BACKING_FORMAT_EXTENSION, b"raw") => {
                    return Ok(Some(Backing { path, qcow2: false }));
                }
                (BACKING_FORMAT_EXTENSION, other) => {
                    return Err(unsupported(format!(
                        "backing format \"{}\" is not supported",
                        other.escape_ascii()
                    )));
                }
                (_, data) => at += 8 + data.len().next_multiple_of(8),
            }
        }
        Err(unsupported(
            "the image does not record its backing format; set it with `qemu-img rebase -u -F`",
        ))
    }

    /// The bytes at the start of a new image.
    pub fn encode(mut self, backing: Option<&Backing>) -> io::Result<Vec<u8>> {
        let mut tail = Vec::new();
        if let Some(backing) = backing {
            let format: &[u8] = if backing.qcow2 { b"qcow2" } else { b"raw" };
            tail.extend(BACKING_FORMAT_EXTENSION.to_be_bytes());
            tail.extend((format.len() as u32).to_be_bytes());
            tail.extend(format);
            // Padding, then the empty extension that ends the list.
            tail.resize(24, 0);
            let name = backing.path.as_os_str().as_bytes();
            let offset = size_of::<Self>() + tail.len();
            if name.len() > MAX_BACKING_NAME.min(self.cluster() as usize - offset) {
                return Err(refused("the backing file's path is too long for a qcow2 header"));
            }
            self.backing_name_offset.set(offset as u64);
            self.backing_name_len.set(name.len() as u32);
            tail.extend(name);
        }
        Ok([self.as_bytes(), &tail].concat())
    }

    /// Stores the fields that change in a live image. They share a sector, so this is atomic.
    pub fn update(&self, file: &mut dyn Function) -> io::Result<()> {
        file.write(&self.as_bytes()[..VERSION_2_LEN], 0)?;
        file.flush()
    }

    pub fn forget_backing(&mut self) {
        self.backing_name_offset.set(0);
        self.backing_name_len.set(0);
    }
}
