//! dm-crypt's `aes-xts-plain64` over consecutive sectors.

use std::io;

use aes::Aes128;
use aes::cipher::KeyInit;
use xts_mode::Xts128;

use super::evp::Context;
use crate::function::unsupported;

/// The only cipher specification that we read and write.
pub(super) const NAME: &str = "aes-xts-plain64";

enum Keys {
    Aes256 {
        encrypt: Context,
        decrypt: Context,
    },
    /// AWS-LC has no AES-128-XTS, so 256-bit keys take a slower library.
    Aes128(Box<Xts128<Aes128>>),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Encrypt,
    Decrypt,
}

pub(super) struct Xts(Keys);

impl Xts {
    pub fn new(key: &[u8]) -> io::Result<Self> {
        if let Ok(key) = key.try_into() {
            return Ok(Self(Keys::Aes256 {
                encrypt: Context::new(key, true)?,
                decrypt: Context::new(key, false)?,
            }));
        }
        match key.as_chunks::<16>() {
            ([data, tweak], []) => Ok(Self(Keys::Aes128(Box::new(Xts128::new(
                Aes128::new(data.into()),
                Aes128::new(tweak.into()),
            ))))),
            _ => Err(unsupported(format!(
                "an AES-XTS key has 32 or 64 bytes, and this one has {}",
                key.len()
            ))),
        }
    }

    /// Transforms whole sectors in place. Their IVs start at `iv` and rise by `step`.
    pub fn apply(
        &mut self,
        way: Direction,
        buf: &mut [u8],
        sector: usize,
        mut iv: u64,
        step: u64,
    ) -> io::Result<()> {
        for sector in buf.chunks_mut(sector) {
            let tweak = u128::from(iv).to_le_bytes();
            match (&mut self.0, way) {
                (Keys::Aes256 { encrypt, .. }, Direction::Encrypt) => {
                    encrypt.apply(sector, &tweak)?
                }
                (Keys::Aes256 { decrypt, .. }, Direction::Decrypt) => {
                    decrypt.apply(sector, &tweak)?
                }
                (Keys::Aes128(xts), Direction::Encrypt) => xts.encrypt_sector(sector, tweak.into()),
                (Keys::Aes128(xts), Direction::Decrypt) => xts.decrypt_sector(sector, tweak.into()),
            }
            iv = iv.wrapping_add(step);
        }
        Ok(())
    }
}

pub(super) fn check_cipher(name: &str) -> io::Result<()> {
    // The second is the same cipher as the kernel's crypto API names it.
    if [NAME, "capi:xts(aes)-plain64"].iter().any(|known| known.eq_ignore_ascii_case(name)) {
        Ok(())
    } else {
        Err(unsupported(format!(
            "cipher {name:?} is not supported; change it with `cryptsetup reencrypt --cipher {NAME}`"
        )))
    }
}
