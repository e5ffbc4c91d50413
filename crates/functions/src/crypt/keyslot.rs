//! What LUKS1 and LUKS2 share: key derivation, and the anti-forensic splitter that spreads a volume key
//! over a keyslot (LUKS1 On-Disk Format Specification 1.2.3, section 2.4).

use std::io;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use aws_lc_rs::{constant_time, digest, pbkdf2};
use zeroize::Zeroizing;

use super::Secret;
use super::xts::{Direction, Xts};
use crate::Function;
use crate::function::{damaged, read_vec, unsupported};

/// The only stripe count that cryptsetup writes or reads.
pub(super) const STRIPES: u32 = 4000;
/// The length of the keys that we generate.
pub(super) const KEY_LEN: usize = 64;
/// cryptsetup's floor for PBKDF2, which suffices for the digest of a random key.
pub(super) const MIN_ITERATIONS: u32 = 1000;
/// cryptsetup's ceiling for PBKDF2, whose OpenSSL backend takes the count as an `int`.
pub(super) const MAX_ITERATIONS: u32 = i32::MAX as u32;
/// cryptsetup's ceiling for Argon2, in KiB.
const MAX_MEMORY: u32 = 4 << 20;

#[derive(Clone, Copy)]
pub(super) struct Hash(&'static digest::Algorithm, pbkdf2::Algorithm);

impl Hash {
    /// A header holds the name as its maker typed it, in any spelling that OpenSSL knows.
    pub fn named(name: &str) -> io::Result<Self> {
        match &*name.to_ascii_lowercase().replace("sha2-", "sha").replace('-', "") {
            "sha1" => Ok(Self(&digest::SHA1_FOR_LEGACY_USE_ONLY, pbkdf2::PBKDF2_HMAC_SHA1)),
            "sha256" => Ok(Self(&digest::SHA256, pbkdf2::PBKDF2_HMAC_SHA256)),
            "sha384" => Ok(Self(&digest::SHA384, pbkdf2::PBKDF2_HMAC_SHA384)),
            "sha512" => Ok(Self(&digest::SHA512, pbkdf2::PBKDF2_HMAC_SHA512)),
            _ => Err(unsupported(format!(
                "hash {name:?} is not supported; change it with `cryptsetup reencrypt --hash sha256`"
            ))),
        }
    }

    pub fn algorithm(self) -> &'static digest::Algorithm {
        self.0
    }

    /// Folds all stripes but the last into the value that masks the key.
    fn fold(self, stripes: &[u8], key_len: usize) -> Zeroizing<Vec<u8>> {
        let mut mask = Zeroizing::new(vec![0; key_len]);
        for stripe in stripes.chunks(key_len).take(STRIPES as usize - 1) {
            xor(&mut mask, stripe);
            for (index, part) in (0u32..).zip(mask.chunks_mut(self.0.output_len())) {
                let mut context = digest::Context::new(self.0);
                context.update(&index.to_be_bytes());
                context.update(part);
                part.copy_from_slice(&context.finish().as_ref()[..part.len()]);
            }
        }
        mask
    }
}

fn xor(target: &mut [u8], other: &[u8]) {
    target.iter_mut().zip(other).for_each(|(byte, other)| *byte ^= other);
}

#[derive(Clone, Copy)]
pub(super) enum Kdf {
    Pbkdf2 { hash: Hash, iterations: u32 },
    Argon2 { variant: argon2::Algorithm, passes: u32, memory_kib: u32, lanes: u32 },
}

impl Kdf {
    pub fn derive(self, secret: &[u8], salt: &[u8], len: usize) -> io::Result<Zeroizing<Vec<u8>>> {
        let mut key = Zeroizing::new(vec![0; len]);
        let bad = || {
            damaged(
                "the LUKS header's key derivation settings are invalid; restore a backup with `cryptsetup luksHeaderRestore`",
            )
        };
        match self {
            Self::Pbkdf2 { iterations, .. } if iterations > MAX_ITERATIONS => return Err(bad()),
            Self::Pbkdf2 { hash, iterations } => {
                pbkdf2::derive(
                    hash.1,
                    NonZeroU32::new(iterations).ok_or_else(bad)?,
                    salt,
                    secret,
                    &mut key,
                );
            }
            Self::Argon2 { memory_kib, .. } if memory_kib > MAX_MEMORY => return Err(bad()),
            Self::Argon2 { variant, passes, memory_kib, lanes } => {
                let params = argon2::Params::new(memory_kib, passes, lanes.min(1 << 24), None)
                    .map_err(|_| bad())?;
                let mut memory = Zeroizing::new(Vec::new());
                if u64::from(memory_kib) * 1024 > super::memory::limit()
                    || memory.try_reserve_exact(params.block_count()).is_err()
                {
                    let need = memory_kib.div_ceil(1024);
                    return Err(io::Error::new(
                        io::ErrorKind::OutOfMemory,
                        format!(
                            "a keyslot needs {need} MiB of memory, which this process cannot have; lower that with `cryptsetup luksConvertKey --pbkdf-memory`"
                        ),
                    ));
                }
                memory.resize(params.block_count(), argon2::Block::new());
                argon2::Argon2::new(variant, argon2::Version::V0x13, params)
                    .hash_password_into_with_memory(secret, salt, &mut key, &mut *memory)
                    .map_err(|_| bad())?;
            }
        }
        Ok(key)
    }

    /// How many times this derivation fits in `time` on this machine.
    pub fn repeats_in(self, time: Duration) -> io::Result<f64> {
        let start = Instant::now();
        self.derive(b"calibration", &[0; 32], KEY_LEN)?;
        Ok(time.div_duration_f64(start.elapsed()))
    }
}

/// One passphrase's encrypted copy of the volume key.
pub(super) struct Keyslot {
    pub kdf: Kdf,
    pub salt: Vec<u8>,
    pub splitter: Hash,
    pub offset: u64,
    pub key_len: usize,
    /// The length of the key that encrypts the slot.
    pub slot_key_len: usize,
}

impl Keyslot {
    fn cipher(&self, passphrase: &[u8]) -> io::Result<Xts> {
        if let Some(len) =
            [self.key_len, self.slot_key_len].iter().find(|len| !matches!(len, 32 | 64))
        {
            return Err(unsupported(format!(
                "keys of {len} bytes are not supported, only 32 and 64; run `cryptsetup reencrypt --key-size 512`"
            )));
        }
        Xts::new(&self.kdf.derive(passphrase, &self.salt, self.slot_key_len)?)
    }

    /// Returns the volume key, or noise if the passphrase is wrong.
    pub fn open(&self, disk: &mut dyn Function, passphrase: &[u8]) -> io::Result<Secret> {
        let mut cipher = self.cipher(passphrase)?;
        let mut stripes =
            Zeroizing::new(read_vec(disk, self.offset, self.key_len as u64 * u64::from(STRIPES))?);
        cipher.apply(Direction::Decrypt, &mut stripes, 512, 0, 1)?;
        let mut key = self.splitter.fold(&stripes, self.key_len);
        xor(&mut key, &stripes[stripes.len() - self.key_len..]);
        Ok(Secret(key))
    }

    pub fn seal(&self, disk: &mut dyn Function, passphrase: &[u8], key: &[u8]) -> io::Result<()> {
        let mut stripes = Zeroizing::new(random(key.len() * STRIPES as usize)?);
        let mut last = self.splitter.fold(&stripes, key.len());
        xor(&mut last, key);
        stripes[key.len() * (STRIPES as usize - 1)..].copy_from_slice(&last);
        self.cipher(passphrase)?.apply(Direction::Encrypt, &mut stripes, 512, 0, 1)?;
        disk.write(&stripes, self.offset)
    }
}

/// What tells the right volume key from noise.
pub(super) struct KeyDigest {
    pub kdf: Kdf,
    pub salt: Vec<u8>,
    pub value: Vec<u8>,
}

impl KeyDigest {
    pub fn of(key: &[u8], len: usize) -> io::Result<Self> {
        let (kdf, salt) =
            (Kdf::Pbkdf2 { hash: Hash::named("sha256")?, iterations: MIN_ITERATIONS }, random(32)?);
        Ok(Self { value: kdf.derive(key, &salt, len)?.to_vec(), kdf, salt })
    }

    /// Tries each slot. One that we cannot read matters only if no other opens.
    pub fn unlock(
        &self,
        disk: &mut dyn Function,
        slots: Vec<io::Result<Keyslot>>,
        passphrase: &[u8],
    ) -> io::Result<Secret> {
        if !(20..=64).contains(&self.value.len()) {
            return Err(damaged("the LUKS key digest has the wrong length"));
        }
        let mut failure = io::Error::new(
            io::ErrorKind::PermissionDenied,
            "no keyslot opens with this passphrase",
        );
        for slot in slots {
            match slot.and_then(|slot| slot.open(disk, passphrase)) {
                Ok(key) => {
                    let value = self.kdf.derive(&key.0, &self.salt, self.value.len())?;
                    if constant_time::verify_slices_are_equal(&value, &self.value).is_ok() {
                        return Ok(key);
                    }
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

pub(super) fn random(len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| io::Error::other("no random numbers"))?;
    Ok(bytes)
}

/// A text field of a binary header.
pub(super) fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub(super) fn field<const N: usize>(bytes: impl AsRef<[u8]>) -> [u8; N] {
    std::array::from_fn(|index| bytes.as_ref().get(index).copied().unwrap_or(0))
}
