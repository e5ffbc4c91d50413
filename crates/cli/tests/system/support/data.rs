//! Seeded file contents, and comparing them.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

/// `len` random bytes that depend only on `seed`.
///
/// They are cut from a pool, since generating each would dominate an unoptimised test. The pool's
/// length is prime, so that no two blocks of a file are alike.
pub fn bytes(seed: u64, len: u64) -> Vec<u8> {
    static POOL: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut pool = vec![0; 262_147];
        fastrand::Rng::with_seed(1).fill(&mut pool);
        pool
    });
    let len = len as usize;
    let mut start = fastrand::Rng::with_seed(seed).usize(..POOL.len());
    let mut data = Vec::with_capacity(len);
    while data.len() < len {
        let piece = (len - data.len()).min(POOL.len() - start);
        data.extend_from_slice(&POOL[start..][..piece]);
        start = 0;
    }
    data
}

/// Data to write, in a form that is short to send and to print.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fill {
    pub seed: u64,
    pub len: u64,
}

impl Fill {
    pub fn bytes(self) -> Vec<u8> {
        bytes(self.seed, self.len)
    }
}

/// Reads an open file up to its end.
pub fn contents(file: &impl FileExt) -> std::io::Result<Vec<u8>> {
    let mut data = Vec::new();
    let mut piece = vec![0xEE; MIB as usize];
    loop {
        match file.read_at(&mut piece, data.len() as u64)? {
            0 => return Ok(data),
            count => data.extend_from_slice(&piece[..count]),
        }
    }
}

/// Fails at the first difference, without printing megabytes.
#[track_caller]
pub fn same(got: &[u8], expected: &[u8]) -> Result<()> {
    let place = std::panic::Location::caller();
    let (have, want) = (got.len(), expected.len());
    ensure!(have == want, "{place}: got {have} bytes, expected {want}");
    if got == expected {
        return Ok(());
    }
    let at = got.iter().zip(expected).take_while(|(a, b)| a == b).count();
    let window = at..have.min(at + 8);
    let (got, expected) = (&got[window.clone()], &expected[window]);
    bail!("{place}: at byte {at} of {have}: got {got:02x?}, expected {expected:02x?}")
}

/// Reads a file through the kernel, from the medium and not from the page cache.
pub fn stored(path: &std::path::Path) -> Result<Vec<u8>> {
    let file = std::fs::File::open(path)?;
    file.sync_all()?;
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
    Ok(contents(&file)?)
}

/// Does to `model` what a write does to a file.
pub fn patch(model: &mut Vec<u8>, offset: u64, data: &[u8]) {
    let (start, end) = (offset as usize, offset as usize + data.len());
    if !data.is_empty() {
        model.resize(model.len().max(end), 0);
        model[start..end].copy_from_slice(data);
    }
}
