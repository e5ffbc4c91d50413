//! Encryption with AES-XTS, in the layouts of LUKS1, LUKS2 and plain dm-crypt.

mod evp;
mod keyslot;
mod luks1;
mod luks2;
mod memory;
mod xts;

use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

pub(crate) use luks1::key_id;
use serde::{Deserialize, Serialize};
use xts::{Direction, Xts};
use zeroize::Zeroizing;

use crate::function::{check_range, damaged, read_vec, refused};
use crate::{Extent, Function, Geometry, Place};

pub(crate) const MAGIC: [u8; 6] = *b"LUKS\xba\xbe";

/// A passphrase or a key. It is wiped when dropped, and never printed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret(Zeroizing<Vec<u8>>);

impl Secret {
    /// cryptsetup's limit on a key file.
    const MAX_LEN: usize = 8 << 20;

    /// Takes over `bytes`.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(Zeroizing::new(bytes.into()))
    }

    /// Reads a whole file or pipe.
    pub fn from_file(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::from_reader(std::fs::File::open(path)?)
    }

    /// Reads all that `reader` has.
    pub fn from_reader(reader: impl Read) -> io::Result<Self> {
        // Room for all of it, because a vector that grows leaves copies behind.
        let mut bytes = Zeroizing::new(Vec::with_capacity(Self::MAX_LEN + 64));
        match reader.take(Self::MAX_LEN as u64 + 1).read_to_end(&mut bytes)? {
            0 => Err(refused("the key file is empty")),
            1..=Self::MAX_LEN => Ok(Self::new(&bytes[..])),
            _ => Err(refused("a key file holds at most 8 MiB")),
        }
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        aws_lc_rs::constant_time::verify_slices_are_equal(&self.0, &other.0).is_ok()
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Secret(..)")
    }
}

/// How ciphertext lies on the disk below: the numbers of a dm-crypt table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// Where the data starts, in bytes.
    pub offset: u64,
    /// Its length in bytes, or `None` if it runs to the end.
    pub len: Option<u64>,
    /// The unit of encryption: a power of two from 512 to 4,096.
    pub sector: u32,
    /// What is added to each sector's position, in units of 512 bytes, to give its IV.
    pub iv_offset: u64,
    /// Whether IVs count whole sectors. Otherwise they count units of 512 bytes, as in LUKS.
    pub iv_large_sectors: bool,
}

impl Default for Layout {
    fn default() -> Self {
        Self { offset: 0, len: None, sector: 512, iv_offset: 0, iv_large_sectors: false }
    }
}

impl Layout {
    /// Reads the layout from a LUKS header of either version. That needs no passphrase.
    pub fn of_luks(disk: &mut dyn Function) -> io::Result<Self> {
        let (layout, header_len) = Self::with_header_len(disk)?;
        if layout.offset < header_len {
            return Err(damaged(
                "the LUKS header is detached from its data; name the data as the disk, and this file with --header",
            ));
        }
        Ok(layout)
    }

    /// As [`of_luks`](Self::of_luks), for a header that is not on the disk that it describes.
    pub fn of_detached_luks(header: &mut dyn Function) -> io::Result<Self> {
        Ok(Self::with_header_len(header)?.0)
    }

    fn with_header_len(header: &mut dyn Function) -> io::Result<(Self, u64)> {
        if is_luks1(header)? { luks1::layout(header) } else { luks2::layout(header) }
    }

    /// The size of the decrypted disk, given that of the disk below.
    pub fn size(&self, below: u64) -> io::Result<u64> {
        if !matches!(self.sector, 512 | 1024 | 2048 | 4096) {
            return Err(refused("the sector size must be a power of two from 512 to 4096"));
        }
        let room =
            below.checked_sub(self.offset).filter(|&room| self.len.is_none_or(|len| len <= room));
        let len = self.len.unwrap_or(room.unwrap_or(0));
        room.map(|_| len - len % u64::from(self.sector))
            .ok_or_else(|| damaged("the encrypted disk is cut short"))
    }
}

/// All that is needed to read an encrypted disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeKey {
    /// The AES-XTS key: 32 or 64 bytes.
    pub key: Secret,
    /// Where and how it applies.
    pub layout: Layout,
}

impl VolumeKey {
    /// Opens a keyslot of the LUKS1 or LUKS2 header on `disk`. If no slot takes the passphrase as it is,
    /// it is tried without its final line ending, which an editor or `echo` adds to a key file.
    pub fn unlock(disk: &mut dyn Function, passphrase: &Secret) -> io::Result<Self> {
        Layout::of_luks(disk)?;
        Self::unlock_detached(disk, passphrase)
    }

    /// As [`unlock`](Self::unlock), for a header that is not on the disk that it describes.
    pub fn unlock_detached(disk: &mut dyn Function, passphrase: &Secret) -> io::Result<Self> {
        let unlock = if is_luks1(disk)? { luks1::unlock } else { luks2::unlock };
        let whole = &passphrase.0[..];
        unlock(disk, whole).or_else(|error| {
            match whole.strip_suffix(b"\r\n").or(whole.strip_suffix(b"\n")) {
                Some(line) => unlock(disk, line),
                None => Err(error),
            }
        })
    }
}

fn is_luks1(disk: &mut dyn Function) -> io::Result<bool> {
    Ok(read_vec(disk, 0, 8)?.strip_prefix(&MAGIC) == Some(&[0, 1]))
}

/// Settings for a new LUKS header.
#[derive(Clone, Copy, Debug)]
pub struct LuksOptions {
    /// LUKS1, which QEMU reads too, instead of LUKS2.
    pub luks1: bool,
    /// The unit of encryption. LUKS1 has only 512.
    pub sector: u32,
    /// About how long it should take to try one passphrase on this machine.
    pub unlock_time: Duration,
}

impl Default for LuksOptions {
    fn default() -> Self {
        Self { luks1: false, sector: 4096, unlock_time: Duration::from_secs(2) }
    }
}

impl LuksOptions {
    /// How much the header adds to the disk's size.
    pub fn header_len(&self) -> u64 {
        if self.luks1 { luks1::DATA_OFFSET } else { luks2::DATA_OFFSET }
    }

    /// Writes a header with a new random 512-bit key. Whatever `disk` held becomes unreadable.
    pub fn format(&self, disk: &mut dyn Function, passphrase: &Secret) -> io::Result<()> {
        Layout { offset: self.header_len(), sector: self.sector, ..Layout::default() }
            .size(disk.size())?;
        if passphrase.0.is_empty() {
            return Err(refused("the passphrase is empty"));
        }
        let key = Zeroizing::new(keyslot::random(keyslot::KEY_LEN)?);
        match (self.luks1, self.sector) {
            (true, 512) => luks1::format(disk, &passphrase.0, &key, self.unlock_time)?,
            (true, _) => return Err(refused("LUKS1 has only 512-byte sectors")),
            (false, sector) => luks2::format(disk, &passphrase.0, &key, sector, self.unlock_time)?,
        }
        disk.flush()
    }
}

fn new_uuid() -> io::Result<String> {
    Ok(uuid::Builder::from_random_bytes(keyslot::field(keyslot::random(16)?))
        .into_uuid()
        .to_string())
}

/// The encryption function.
pub struct Crypt {
    below: Box<dyn Function>,
    cipher: Xts,
    layout: Layout,
    size: u64,
    /// Ciphertext on its way down, so that the caller's buffer stays as it is.
    scratch: Vec<u8>,
}

impl Crypt {
    /// Long writes are encrypted in steps that stay in the processor's cache.
    const STEP: u64 = 256 << 10;

    /// Presents the plaintext of `below`.
    pub fn new(below: Box<dyn Function>, key: &VolumeKey) -> io::Result<Self> {
        let size = key.layout.size(below.size())?;
        Ok(Self {
            below,
            cipher: Xts::new(&key.key.0)?,
            layout: key.layout,
            size,
            scratch: Vec::new(),
        })
    }

    /// Decrypts each 512-byte sector of `file` where it is, however the file grows, as qcow2 does.
    pub(crate) fn in_place(file: Box<dyn Function>, key: &Secret) -> io::Result<Self> {
        let key = VolumeKey { key: key.clone(), layout: Layout::default() };
        Ok(Self { size: 1 << 63, ..Self::new(file, &key)? })
    }

    fn is_aligned(&self, offset: u64, len: usize) -> bool {
        (offset | len as u64).is_multiple_of(self.layout.sector.into())
    }

    /// The IV follows the offset on the decrypted disk, wherever the sector is stored.
    fn apply(&mut self, way: Direction, buf: &mut [u8], offset: u64) -> io::Result<()> {
        if !self.is_aligned(offset, buf.len()) {
            return Err(refused("only whole sectors can be encrypted"));
        }
        let units = u64::from(self.layout.sector) / 512;
        let iv = (offset / 512).wrapping_add(self.layout.iv_offset);
        let (iv, step) = if self.layout.iv_large_sectors { (iv / units, 1) } else { (iv, units) };
        self.cipher.apply(way, buf, self.layout.sector as usize, iv, step)
    }

    /// Reads the whole sectors around a range into `sectors`, and returns where the range starts in it.
    fn read_around(&mut self, sectors: &mut Vec<u8>, offset: u64, len: usize) -> io::Result<usize> {
        let lead = (offset % u64::from(self.layout.sector)) as usize;
        sectors.resize((lead + len).next_multiple_of(self.layout.sector as usize), 0);
        self.read(sectors, offset - lead as u64).map(|()| lead)
    }
}

impl Function for Crypt {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size, offset, buf.len() as u64)?;
        if self.is_aligned(offset, buf.len()) {
            self.below.read(buf, self.layout.offset + offset)?;
            return self.decode(buf, offset);
        }
        let mut sectors = Vec::new();
        let lead = self.read_around(&mut sectors, offset, buf.len())?;
        buf.copy_from_slice(&sectors[lead..][..buf.len()]);
        Ok(())
    }

    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        check_range(self.size, offset, data.len() as u64)?;
        let mut sectors = std::mem::take(&mut self.scratch);
        for piece in crate::function::pieces(offset, data.len() as u64, Self::STEP) {
            let mut lead = 0;
            if self.is_aligned(piece.offset, piece.len) {
                sectors.clear();
                sectors.extend_from_slice(&data[piece.range()]);
            } else {
                lead = self.read_around(&mut sectors, piece.offset, piece.len)?;
                sectors[lead..][..piece.len].copy_from_slice(&data[piece.range()]);
            }
            let start = piece.offset - lead as u64;
            self.encode(&mut sectors, start)?;
            self.below.write(&sectors, self.layout.offset + start)?;
        }
        self.scratch = sectors;
        Ok(())
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        Some(&mut *self.below)
    }

    fn geometry(&self) -> Geometry {
        let below = self.below.geometry();
        Geometry { block: if self.layout.sector > 512 { 4096 } else { below.block }, ..below }
    }

    fn locate(&self, offset: u64, len: u64) -> Option<Place> {
        match self.below.locate(self.layout.offset + offset, len)? {
            Place::Stored(extent) if !extent.coded => {
                Some(Place::Stored(Extent { coded: true, ..extent }))
            }
            _ => None,
        }
    }

    fn encode(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.apply(Direction::Encrypt, buf, offset)
    }

    fn decode(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.apply(Direction::Decrypt, buf, offset)
    }
}
