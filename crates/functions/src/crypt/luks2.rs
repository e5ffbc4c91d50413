//! The LUKS2 header: two copies of a binary part and JSON (LUKS2 On-Disk Format Specification 1.1).

use std::io;
use std::time::Duration;

use aws_lc_rs::digest;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use zerocopy::big_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::keyslot::{
    Hash, KEY_LEN, Kdf, KeyDigest, Keyslot, MIN_ITERATIONS, STRIPES, field, random, text,
};
use super::{Layout, MAGIC, VolumeKey, xts};
use crate::Function;
use crate::function::{damaged, read_vec, unsupported};

/// Where the data starts in the images that we make, as in cryptsetup's.
pub(super) const DATA_OFFSET: u64 = 16 << 20;
const SECOND_MAGIC: [u8; 6] = *b"SKUL\xba\xbe";
const JSON_OFFSET: usize = 4096;
/// A copy is this long, or a power of two up to 256 times as long.
const COPY_LEN: u64 = 16 << 10;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Binary {
    magic: [u8; 6],
    version: U16,
    len: U64,
    sequence: U64,
    label: [u8; 48],
    checksum_hash: [u8; 32],
    salt: [u8; 64],
    uuid: [u8; 40],
    subsystem: [u8; 48],
    offset: U64,
    padding: [u8; 184],
    checksum: [u8; 64],
}

const _: () = assert!(size_of::<Binary>() == 512);
const CHECKSUM: std::ops::Range<usize> = 448..512;

fn checksum(copy: &mut [u8], hash: &str) -> io::Result<[u8; 64]> {
    copy[CHECKSUM].fill(0);
    Ok(field(digest::digest(Hash::named(hash)?.algorithm(), copy)))
}

/// Reads the copy at `offset`, if it is intact: its sequence number, length and JSON.
fn read_copy(disk: &mut dyn Function, offset: u64) -> Option<(u64, u64, Value)> {
    let binary = Binary::read_from_bytes(&read_vec(disk, offset, 512).ok()?).ok()?;
    let len = binary.len.get();
    let magic = if offset == 0 { MAGIC } else { SECOND_MAGIC };
    if (binary.magic, binary.version.get(), binary.offset.get()) != (magic, 2, offset)
        || !(COPY_LEN..=COPY_LEN << 8).contains(&len)
    {
        return None;
    }
    let mut copy = read_vec(disk, offset, len).ok()?;
    (checksum(&mut copy, &text(&binary.checksum_hash)).ok()? == binary.checksum).then_some(())?;
    Some((binary.sequence.get(), len, serde_json::from_str(&text(&copy[JSON_OFFSET..])).ok()?))
}

fn malformed() -> io::Error {
    damaged("the LUKS2 header's JSON is malformed")
}

fn string(value: &Value) -> io::Result<&str> {
    value.as_str().ok_or_else(malformed)
}

/// 64-bit numbers are stored as strings, and others as numbers.
fn number<T: TryFrom<u64>>(value: &Value) -> io::Result<T> {
    let number = value.as_u64().or_else(|| value.as_str()?.parse().ok());
    number.and_then(|number| number.try_into().ok()).ok_or_else(malformed)
}

fn bytes(value: &Value) -> io::Result<Vec<u8>> {
    BASE64_STANDARD.decode(string(value)?).map_err(|_| malformed())
}

fn kdf(kdf: &Value) -> io::Result<Kdf> {
    let variant = match &*string(&kdf["type"])?.to_ascii_lowercase() {
        "pbkdf2" => {
            return Ok(Kdf::Pbkdf2 {
                hash: Hash::named(string(&kdf["hash"])?)?,
                iterations: number(&kdf["iterations"])?,
            });
        }
        "argon2i" => argon2::Algorithm::Argon2i,
        "argon2id" => argon2::Algorithm::Argon2id,
        other => {
            return Err(unsupported(format!(
                "key derivation {other:?} is not supported; run `cryptsetup luksConvertKey`"
            )));
        }
    };
    Ok(Kdf::Argon2 {
        variant,
        passes: number(&kdf["time"])?,
        memory_kib: number(&kdf["memory"])?,
        lanes: number(&kdf["cpus"])?,
    })
}

fn keyslot(slot: &Value) -> io::Result<Keyslot> {
    if slot["type"] != "luks2" || slot["af"]["type"] != "luks1" || slot["af"]["stripes"] != STRIPES
    {
        return Err(unsupported(
            "a LUKS2 keyslot is of an unknown kind; add one with `cryptsetup luksAddKey`",
        ));
    }
    xts::check_cipher(string(&slot["area"]["encryption"])?)?;
    Ok(Keyslot {
        kdf: kdf(&slot["kdf"])?,
        salt: bytes(&slot["kdf"]["salt"])?,
        splitter: Hash::named(string(&slot["af"]["hash"])?)?,
        offset: number(&slot["area"]["offset"])?,
        key_len: number(&slot["key_size"])?,
        slot_key_len: number(&slot["area"]["key_size"])?,
    })
}

/// The JSON, the layout, and the length of one copy of the header.
fn read(disk: &mut dyn Function) -> io::Result<(Value, Layout, u64)> {
    let first = read_copy(disk, 0);
    let second = match &first {
        Some((_, len, _)) => read_copy(disk, *len),
        None => (0..=8).find_map(|doubling| read_copy(disk, COPY_LEN << doubling)),
    };
    let newest = second.into_iter().chain(first).max_by_key(|copy| copy.0);
    let (_, len, json) = newest.ok_or_else(|| {
        damaged(
            "no intact LUKS header found; check the format, or give a detached one with --header",
        )
    })?;

    if let Some(needs) =
        json["config"]["requirements"]["mandatory"].as_array().filter(|needs| !needs.is_empty())
    {
        return Err(unsupported(format!(
            "the LUKS2 header requires {}, which is not supported; finish any `cryptsetup reencrypt`",
            needs[0]
        )));
    }
    let segment = &json["segments"]["0"];
    if json["segments"].as_object().is_none_or(|all| all.len() != 1) || segment["type"] != "crypt" {
        return Err(unsupported(
            "only LUKS2 disks with one encrypted segment are supported; finish any `cryptsetup reencrypt`",
        ));
    }
    if !segment["integrity"].is_null() {
        return Err(unsupported(
            "LUKS2 integrity protection is not supported; copy the data out with `cryptsetup open`",
        ));
    }
    xts::check_cipher(string(&segment["encryption"])?)?;
    let layout = Layout {
        offset: number(&segment["offset"])?,
        len: (segment["size"] != "dynamic").then(|| number(&segment["size"])).transpose()?,
        sector: number(&segment["sector_size"])?,
        iv_offset: number(&segment["iv_tweak"])?,
        iv_large_sectors: false,
    };
    Ok((json, layout, len))
}

/// The layout, and where the keyslots' area ends.
pub(super) fn layout(disk: &mut dyn Function) -> io::Result<(Layout, u64)> {
    let (json, layout, copy_len) = read(disk)?;
    Ok((layout, number::<u64>(&json["config"]["keyslots_size"])?.saturating_add(2 * copy_len)))
}

pub(super) fn unlock(disk: &mut dyn Function, passphrase: &[u8]) -> io::Result<VolumeKey> {
    let (json, layout, _) = read(disk)?;
    let covers_data = |digest: &&Value| {
        digest["segments"].as_array().is_some_and(|all| all.contains(&"0".into()))
    };
    let digest = json["digests"]
        .as_object()
        .and_then(|all| all.values().find(covers_data))
        .ok_or_else(malformed)?;
    let slots = digest["keyslots"].as_array().ok_or_else(malformed)?;
    let slots = slots.iter().map(|name| Ok(&json["keyslots"][string(name)?]));
    let mut slots = slots.collect::<io::Result<Vec<_>>>()?;
    // A priority of 0 is cryptsetup's "ignore", and 2 its "prefer".
    let priority = |slot: &Value| slot["priority"].as_u64().unwrap_or(1);
    slots.retain(|slot| priority(slot) > 0);
    slots.sort_by_key(|slot| std::cmp::Reverse(priority(slot)));
    let slots = slots.into_iter().map(keyslot).collect();
    let digest = KeyDigest {
        kdf: kdf(digest)?,
        salt: bytes(&digest["salt"])?,
        value: bytes(&digest["digest"])?,
    };
    Ok(VolumeKey { key: digest.unlock(disk, slots, passphrase)?, layout })
}

pub(super) fn format(
    disk: &mut dyn Function,
    passphrase: &[u8],
    key: &[u8],
    sector: u32,
    time: Duration,
) -> io::Result<()> {
    // As cryptsetup does: four passes over as much memory as the time allows, up to 1 GiB or half of
    // the machine's, then more passes.
    const TRIAL_KIB: u32 = 8 << 10;
    let trial = Kdf::Argon2 {
        variant: argon2::Algorithm::Argon2id,
        passes: 4,
        memory_kib: TRIAL_KIB,
        lanes: 4,
    };
    let affordable = trial.repeats_in(time)? * f64::from(TRIAL_KIB);
    let memory =
        (affordable as u64).min(super::memory::limit() / 2 / 1024).clamp(32, 1 << 20) as u32;
    let passes = ((4.0 * affordable / f64::from(memory)) as u32).max(4);

    let digest = KeyDigest::of(key, 32)?;
    let json = json!({
        "keyslots": { "0": {
            "type": "luks2",
            "key_size": KEY_LEN,
            "af": { "type": "luks1", "stripes": STRIPES, "hash": "sha256" },
            "area": {
                "type": "raw",
                "offset": (2 * COPY_LEN).to_string(),
                "size": (KEY_LEN * STRIPES as usize).next_multiple_of(4096).to_string(),
                "encryption": xts::NAME,
                "key_size": KEY_LEN,
            },
            "kdf": { "type": "argon2id", "time": passes, "memory": memory, "cpus": 4, "salt": BASE64_STANDARD.encode(random(32)?) },
        } },
        "tokens": {},
        "segments": { "0": {
            "type": "crypt",
            "offset": DATA_OFFSET.to_string(),
            "size": "dynamic",
            "iv_tweak": "0",
            "encryption": xts::NAME,
            "sector_size": sector,
        } },
        "digests": { "0": {
            "type": "pbkdf2",
            "keyslots": ["0"],
            "segments": ["0"],
            "hash": "sha256",
            "iterations": MIN_ITERATIONS,
            "salt": BASE64_STANDARD.encode(digest.salt),
            "digest": BASE64_STANDARD.encode(digest.value),
        } },
        "config": {
            "json_size": (COPY_LEN - JSON_OFFSET as u64).to_string(),
            "keyslots_size": (DATA_OFFSET - 2 * COPY_LEN).to_string(),
        },
    });
    keyslot(&json["keyslots"]["0"])?.seal(disk, passphrase, key)?;

    let uuid = field(super::new_uuid()?);
    for (offset, magic) in [(COPY_LEN, SECOND_MAGIC), (0, MAGIC)] {
        let binary = Binary {
            magic,
            version: 2.into(),
            len: COPY_LEN.into(),
            sequence: 1.into(),
            checksum_hash: field("sha256"),
            salt: field(random(64)?),
            uuid,
            offset: offset.into(),
            ..Binary::new_zeroed()
        };
        let mut copy = binary.as_bytes().to_vec();
        copy.resize(JSON_OFFSET, 0);
        serde_json::to_writer(&mut copy, &json)?;
        copy.resize(COPY_LEN as usize, 0);
        let sum = checksum(&mut copy, "sha256")?;
        copy[CHECKSUM].copy_from_slice(&sum);
        disk.write(&copy, offset)?;
    }
    Ok(())
}
