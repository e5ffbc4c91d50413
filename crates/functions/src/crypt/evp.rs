//! AES-256-XTS from AWS-LC, whose safe wrapper does not offer that mode.
#![allow(unsafe_code, reason = "calls into AWS-LC's C interface")]

use std::io;
use std::ptr::{NonNull, null, null_mut};

use aws_lc_sys as lc;

/// A key schedule for one direction. AWS-LC wipes it when it is freed.
pub(super) struct Context(NonNull<lc::EVP_CIPHER_CTX>);

// SAFETY: a cipher context belongs to no thread, and every use takes `&mut self`.
unsafe impl Send for Context {}

impl Context {
    pub fn new(key: &[u8; 64], encrypt: bool) -> io::Result<Self> {
        aws_lc_rs::init();
        // SAFETY: no preconditions.
        let context = Self(
            NonNull::new(unsafe { lc::EVP_CIPHER_CTX_new() }).ok_or(io::ErrorKind::OutOfMemory)?,
        );
        // SAFETY: the context is live, and `key` has the 64 bytes that this cipher reads.
        let done = unsafe {
            lc::EVP_CipherInit_ex(
                context.0.as_ptr(),
                lc::EVP_aes_256_xts(),
                null_mut(),
                key.as_ptr(),
                null(),
                encrypt.into(),
            )
        };
        if done == 1 {
            Ok(context)
        } else {
            Err(crate::function::refused("the two halves of an XTS key must differ"))
        }
    }

    /// Transforms one sector in place.
    pub fn apply(&mut self, sector: &mut [u8], tweak: &[u8; 16]) -> io::Result<()> {
        let (context, data) = (self.0.as_ptr(), sector.as_mut_ptr());
        // SAFETY: the context is live and keyed, the tweak has the cipher's IV length, and the input and
        // output are exactly the same `sector.len()` bytes, which AWS-LC allows.
        let done = unsafe {
            lc::EVP_CipherInit_ex(context, null(), null_mut(), null(), tweak.as_ptr(), -1) == 1
                && lc::EVP_Cipher(context, data, data, sector.len()) > 0
        };
        if done { Ok(()) } else { Err(io::Error::other("AES-XTS failed")) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the context is live, and nothing uses it again.
        unsafe { lc::EVP_CIPHER_CTX_free(self.0.as_ptr()) }
    }
}
