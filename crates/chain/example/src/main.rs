//! Finds the first line of a text file that starts with the input, and returns that line.

#![no_std]
#![no_main]

use byway_chain::{Chain, SCRATCH_BYTES};

/// The error for a line that does not fit in one read.
const LINE_TOO_LONG: i32 = 1;
/// Lines that start with one of these never match.
static COMMENTS: [&[u8]; 3] = [b"#", b"//", b"--"];
/// Where in `scratch` the offset of the current read is kept, after the input.
const OFFSET: usize = SCRATCH_BYTES - 8;

byway_chain::entry!(find);

/// The first read must be at offset 0, and of `SCRATCH_BYTES`.
fn find(chain: &mut Chain) -> Result<(), i32> {
    assert!(chain.input().len() <= OFFSET);
    let text = &chain.data()[..chain.data_len()];
    let is_last = text.len() < SCRATCH_BYTES;
    let mut searched = 0;
    for line in text.split_inclusive(|&byte| byte == b'\n') {
        if !is_last && !line.ends_with(b"\n") {
            break;
        }
        if line.starts_with(chain.input()) && !COMMENTS.iter().any(|mark| line.starts_with(mark)) {
            chain.scratch[..line.len()].copy_from_slice(line);
            chain.done(line.len());
            return Ok(());
        }
        searched += line.len() as u64;
    }
    if is_last {
        chain.done(0);
    } else if searched == 0 {
        return Err(LINE_TOO_LONG);
    } else {
        let saved = chain.scratch[OFFSET..].first_chunk_mut().unwrap();
        let offset = u64::from_le_bytes(*saved) + searched;
        *saved = offset.to_le_bytes();
        chain.read(offset, SCRATCH_BYTES);
    }
    Ok(())
}
