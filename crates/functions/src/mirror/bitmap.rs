//! The persistent record of where a mirror's legs may differ.
//!
//! Sector 0 is the header below, little-endian, and then the disk's stamp (`disk/stamp.rs`). From byte
//! 512 on, bit `n % 8` of byte `n / 8` is set if region `n` may differ.

use std::io;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Leg;
use crate::Function;
use crate::function::{damaged, read_vec, refused, unsupported};

const MAGIC: [u8; 8] = *b"BYWAYMIR";
const VERSION: u32 = 1;
const SECTOR: usize = 512;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    /// The leg that has missed writes: 0 for neither, 1 for the primary, 2 for the copy.
    behind: U32,
    size: U64,
    region: U64,
}

/// A set of regions.
#[derive(Clone, PartialEq)]
pub(super) struct Regions(Vec<u8>);

impl Regions {
    pub fn contains(&self, region: u64) -> bool {
        self.0[region as usize / 8] & 1 << (region % 8) != 0
    }

    pub fn set(&mut self, region: u64, member: bool) {
        let (byte, bit) = (&mut self.0[region as usize / 8], 1 << (region % 8));
        *byte = if member { *byte | bit } else { *byte & !bit };
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|byte| u64::from(byte.count_ones())).sum()
    }

    pub fn union(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours | theirs).collect())
    }

    pub fn emptied(&self) -> Self {
        Self(vec![0; self.0.len()])
    }
}

pub(super) struct Bitmap {
    store: Box<dyn Function>,
    header: Header,
    /// What the medium holds, or a subset of it.
    dirty: Regions,
}

impl Bitmap {
    /// Writes a bitmap in which the copy is behind everywhere.
    pub fn create(store: &mut dyn Function, size: u64, region: u64) -> io::Result<()> {
        if !region.is_power_of_two() || region < SECTOR as u64 {
            return Err(refused(
                "a mirror's region must be a power of two, and at least 512 bytes",
            ));
        }
        let regions = size.div_ceil(region);
        let mut dirty = Regions(vec![0; (regions.div_ceil(8) as usize).next_multiple_of(SECTOR)]);
        (0..regions).for_each(|region| dirty.set(region, true));
        store.resize((SECTOR + dirty.0.len()) as u64)?;
        store.write(&dirty.0, SECTOR as u64)?;
        store.flush()?;
        let header = Header {
            magic: MAGIC,
            version: VERSION.into(),
            behind: 2.into(),
            size: size.into(),
            region: region.into(),
        };
        store.write(header.as_bytes(), 0)?;
        store.flush()
    }

    pub fn open(mut store: Box<dyn Function>) -> io::Result<Self> {
        let header =
            Header::read_from_bytes(&read_vec(&mut *store, 0, size_of::<Header>() as u64)?).ok();
        let header = header.filter(|header| header.magic == MAGIC).ok_or_else(|| {
            damaged("not a mirror bitmap; delete it, then remove the mirror and add it again")
        })?;
        if header.version != VERSION {
            return Err(unsupported(format!(
                "mirror bitmap version {} needs a newer Byway",
                header.version
            )));
        }
        if header.behind > 2 || !header.region.get().is_power_of_two() {
            return Err(damaged("the mirror bitmap's header is damaged"));
        }
        let len = header
            .size
            .get()
            .div_ceil(header.region.get())
            .div_ceil(8)
            .next_multiple_of(SECTOR as u64);
        let dirty = Regions(read_vec(&mut *store, SECTOR as u64, len)?);
        Ok(Self { store, header, dirty })
    }

    /// Makes sure that what `open` read is on the medium, and not just left in a cache by a crash.
    pub fn flush(&mut self) -> io::Result<()> {
        self.store.flush()
    }

    pub fn size(&self) -> u64 {
        self.header.size.get()
    }

    pub fn region(&self) -> u64 {
        self.header.region.get()
    }

    pub fn dirty(&self) -> &Regions {
        &self.dirty
    }

    pub fn behind(&self) -> Option<Leg> {
        [None, Some(Leg::Primary), Some(Leg::Copy)][self.header.behind.get() as usize]
    }

    pub fn set_behind(&mut self, leg: Option<Leg>) -> io::Result<()> {
        if leg != self.behind() {
            let header =
                Header { behind: leg.map_or(0, |leg| leg as u32 + 1).into(), ..self.header };
            self.store.write(header.as_bytes(), 0)?;
            self.store.flush()?;
            self.header = header;
        }
        Ok(())
    }

    /// Durably marks the regions as dirty.
    pub fn mark(&mut self, regions: impl Iterator<Item = u64> + Clone) -> io::Result<()> {
        if regions.clone().all(|region| self.dirty.contains(region)) {
            return Ok(());
        }
        let mut dirty = self.dirty.clone();
        regions.for_each(|region| dirty.set(region, true));
        self.replace(dirty)
    }

    /// Durably replaces the set.
    pub fn replace(&mut self, dirty: Regions) -> io::Result<()> {
        let sectors = dirty.0.chunks(SECTOR).zip(self.dirty.0.chunks_mut(SECTOR));
        for (number, (new, old)) in (1..).zip(sectors).filter(|(_, (new, old))| new != old) {
            // If this fails, only the bits that both versions have are sure to be stored.
            old.iter_mut().zip(new).for_each(|(old, new)| *old &= new);
            self.store.write(new, number * SECTOR as u64)?;
        }
        self.store.flush()?;
        self.dirty = dirty;
        Ok(())
    }
}
