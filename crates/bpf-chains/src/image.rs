//! A linked program, as a client hands it to the device.

use serde::{Deserialize, Serialize};

use crate::Invalid;

/// The first byte of an encoded image.
const VERSION: u8 = 2;

/// Flat instructions and the data that they refer to. Nothing in it is trusted.
///
/// The entry point is instruction 0. A 64-bit load with source 2 (`BPF_PSEUDO_MAP_VALUE`) gives an
/// address: its first immediate is an index into `sections`, or [`Image::CONTEXT`], and its second
/// a signed offset. A call with source 2 (`BPF_PSEUDO_KFUNC_CALL`) is to a built-in function: 1 is
/// `memmove`, 2 `memset`, 3 `memcmp` and 4 `abort`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// The instruction slots.
    pub code: Vec<u64>,
    /// Constants and global variables.
    pub sections: Vec<Section>,
}

/// One data section of an object, which BPF calls an array map of one entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Section {
    /// Its name in the object, such as `.rodata` or `.bss.cache`.
    pub name: String,
    /// Its size in bytes.
    pub size: u32,
    /// Its first bytes. The rest are zero.
    pub data: Vec<u8>,
    /// Whether a store to it is a fault.
    pub read_only: bool,
    /// The addresses among its initial values.
    pub pointers: Vec<Pointer>,
}

/// A 64-bit word of a section's data, to which the address of a section is added.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pointer {
    /// Where the word is in its own section.
    pub offset: u32,
    /// What it points into: an index into [`Image::sections`], or [`Image::CONTEXT`].
    pub section: u32,
}

impl Image {
    /// The section index that stands for the context.
    pub const CONTEXT: u32 = u32::MAX;

    /// An image without data, from little-endian instructions.
    pub fn from_code(code: &[u8]) -> Result<Self, Invalid> {
        let (slots, []) = code.as_chunks() else { return Err(Invalid::Encoding) };
        Ok(Self { code: slots.iter().copied().map(u64::from_le_bytes).collect(), sections: vec![] })
    }

    /// Encodes the image for [`Image::decode`].
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![VERSION]).expect("a vector takes any image")
    }

    /// Decodes untrusted bytes.
    pub fn decode(bytes: &[u8]) -> Result<Self, Invalid> {
        let [VERSION, rest @ ..] = bytes else { return Err(Invalid::Encoding) };
        postcard::from_bytes(rest).map_err(|_| Invalid::Encoding)
    }
}
