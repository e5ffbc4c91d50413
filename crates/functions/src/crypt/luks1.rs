//! The LUKS1 header (LUKS1 On-Disk Format Specification 1.2.3, section 3).

use std::io;
use std::time::Duration;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::keyslot::{
    Hash, KEY_LEN, Kdf, KeyDigest, Keyslot, MAX_ITERATIONS, MIN_ITERATIONS, STRIPES, field, random,
    text,
};
use super::{Layout, MAGIC, VolumeKey, xts};
use crate::Function;
use crate::function::{damaged, read_vec, refused};

/// Where the data starts in the images that we make.
pub(super) const DATA_OFFSET: u64 = 2 << 20;
const ACTIVE: u32 = 0x00ac_71f3;
const INACTIVE: u32 = 0x0000_dead;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 6],
    version: U16,
    cipher: [u8; 32],
    mode: [u8; 32],
    hash: [u8; 32],
    data_sector: U32,
    key_len: U32,
    digest: [u8; 20],
    digest_salt: [u8; 32],
    digest_iterations: U32,
    uuid: [u8; 40],
    slots: [KeyslotEntry; 8],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct KeyslotEntry {
    state: U32,
    iterations: U32,
    salt: [u8; 32],
    sector: U32,
    stripes: U32,
}

const _: () = assert!(size_of::<Header>() == 592);

fn read(disk: &mut dyn Function) -> io::Result<(Header, Layout)> {
    let mut header = Header::new_zeroed();
    header.as_mut_bytes().copy_from_slice(&read_vec(disk, 0, size_of::<Header>() as u64)?);
    xts::check_cipher(&format!("{}-{}", text(&header.cipher), text(&header.mode)))?;
    let offset = u64::from(header.data_sector.get()) * 512;
    Ok((header, Layout { offset, ..Layout::default() }))
}

/// The layout, and where the last keyslot ends.
pub(super) fn layout(disk: &mut dyn Function) -> io::Result<(Layout, u64)> {
    let (header, layout) = read(disk)?;
    let last = header.slots.iter().map(|slot| u64::from(slot.sector.get()) * 512).max();
    Ok((layout, last.unwrap_or(0) + u64::from(header.key_len.get()) * u64::from(STRIPES)))
}

/// What two headers have in common only if they hold one volume key: its salted digest.
pub(crate) fn key_id(header: &[u8]) -> io::Result<Vec<u8>> {
    let (header, _) =
        Header::read_from_prefix(header).map_err(|_| damaged("the LUKS header is cut short"))?;
    Ok([&header.digest[..], &header.digest_salt].concat())
}

impl Header {
    fn keyslot(&self, slot: &KeyslotEntry) -> io::Result<Keyslot> {
        if slot.stripes != STRIPES {
            return Err(damaged("a LUKS keyslot has the wrong number of stripes"));
        }
        let (hash, key_len) = (Hash::named(&text(&self.hash))?, self.key_len.get() as usize);
        Ok(Keyslot {
            kdf: Kdf::Pbkdf2 { hash, iterations: slot.iterations.get() },
            salt: slot.salt.to_vec(),
            splitter: hash,
            offset: u64::from(slot.sector.get()) * 512,
            key_len,
            slot_key_len: key_len,
        })
    }
}

pub(super) fn unlock(disk: &mut dyn Function, passphrase: &[u8]) -> io::Result<VolumeKey> {
    let (header, layout) = read(disk)?;
    let digest = KeyDigest {
        kdf: Kdf::Pbkdf2 {
            hash: Hash::named(&text(&header.hash))?,
            iterations: header.digest_iterations.get(),
        },
        salt: header.digest_salt.to_vec(),
        value: header.digest.to_vec(),
    };
    let slots =
        header.slots.iter().filter(|slot| slot.state == ACTIVE).map(|slot| header.keyslot(slot));
    Ok(VolumeKey { key: digest.unlock(disk, slots.collect(), passphrase)?, layout })
}

pub(super) fn format(
    disk: &mut dyn Function,
    passphrase: &[u8],
    key: &[u8],
    time: Duration,
) -> io::Result<()> {
    const TRIAL: u32 = 20_000;
    let repeats =
        Kdf::Pbkdf2 { hash: Hash::named("sha256")?, iterations: TRIAL }.repeats_in(time)?;
    let iterations = ((repeats * f64::from(TRIAL)) as u32).max(MIN_ITERATIONS);
    if iterations > MAX_ITERATIONS {
        return Err(refused(
            "that unlock time takes more iterations than LUKS1 allows; give a shorter one",
        ));
    }
    let digest = KeyDigest::of(key, 20)?;
    let slot_sectors = (KEY_LEN as u32 * STRIPES).next_multiple_of(4096) / 512;
    let mut header = Header {
        magic: MAGIC,
        version: 1.into(),
        cipher: field("aes"),
        mode: field("xts-plain64"),
        hash: field("sha256"),
        data_sector: ((DATA_OFFSET / 512) as u32).into(),
        key_len: (KEY_LEN as u32).into(),
        digest: field(digest.value),
        digest_salt: field(digest.salt),
        digest_iterations: MIN_ITERATIONS.into(),
        uuid: field(super::new_uuid()?),
        slots: std::array::from_fn(|index| KeyslotEntry {
            state: INACTIVE.into(),
            sector: (8 + index as u32 * slot_sectors).into(),
            stripes: STRIPES.into(),
            ..KeyslotEntry::new_zeroed()
        }),
    };
    header.slots[0].state.set(ACTIVE);
    header.slots[0].iterations.set(iterations);
    header.slots[0].salt = field(random(32)?);
    header.keyslot(&header.slots[0])?.seal(disk, passphrase, key)?;
    disk.write(header.as_bytes(), 0)
}
