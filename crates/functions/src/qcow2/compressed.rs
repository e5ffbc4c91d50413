//! Compressed clusters, which are read and never written.

use std::io::{self, Read};

use ruzstd::decoding::StreamingDecoder;

use super::header::{Compression, Header};
use crate::Function;
use crate::function::{damaged, read_vec};

/// Reads the cluster whose stream starts at `offset` and has at most `len` bytes.
pub(super) fn read(
    file: &mut dyn Function,
    header: &Header,
    offset: u64,
    len: u64,
) -> io::Result<Vec<u8>> {
    let len = len.min(file.size().saturating_sub(offset));
    let packed = read_vec(file, offset, len)?;
    let mut data = vec![0; header.cluster() as usize];
    let is_whole = match header.compression()? {
        Compression::Deflate => {
            let input = std::iter::once(&*packed);
            miniz_oxide::inflate::decompress_slice_iter_to_slice(&mut data, input, false, true)
                == Ok(data.len())
        }
        Compression::Zstd => unpack_zstd(&packed, &mut data).is_some(),
    };
    if is_whole { Ok(data) } else { Err(damaged("a compressed qcow2 cluster is damaged")) }
}

/// As QEMU does, it takes frames until the cluster is full, and ignores the bytes that follow.
fn unpack_zstd(mut packed: &[u8], mut unfilled: &mut [u8]) -> Option<()> {
    while !unfilled.is_empty() {
        let frame = StreamingDecoder::new(&mut packed).ok()?;
        // One byte more, so that a frame which is too long fails to fit.
        io::copy(&mut frame.take(unfilled.len() as u64 + 1), &mut unfilled).ok()?;
    }
    Some(())
}
