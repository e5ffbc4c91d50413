//! QEMU's image locks, which keep a disk to one writer (`raw_apply_lock_bytes` in its `file-posix.c`).
//!
//! Each user of a file holds a shared lock on byte 100 + N for each permission N that it has, and on
//! byte 200 + N for each that it denies to others. It then looks for locks that conflict with those.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use byway::{File, LockKind, Runtime};

use super::backing::Chain;
use super::lending::{Lender, Loan, Terms};
use super::paths::{about, real_path};
use super::{mirroring, stamp, target};
use crate::{Nbd, store};

const HAS: u64 = 100;
const DENIES: u64 = 200;
const CONSISTENT_READ: u64 = 0;
const WRITE: u64 = 1;
const RESIZE: u64 = 3;
/// What a writer has beyond a reader, and what both deny.
const CHANGES: [u64; 2] = [WRITE, RESIZE];

/// A conflict can be brief: both sides back off, and a child has the locks from its fork to its exec.
const ATTEMPTS: u32 = 12;

/// What a file is used for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Use {
    Read,
    Write,
}

impl Use {
    fn permissions(self) -> impl Iterator<Item = u64> {
        [CONSISTENT_READ]
            .into_iter()
            .chain(CHANGES.into_iter().filter(move |_| self == Self::Write))
    }

    /// Whether another user of the file denies what this needs, or has what this denies.
    fn conflicts(self, file: &File) -> io::Result<bool> {
        for byte in self.permissions().map(|it| DENIES + it).chain(CHANGES.map(|it| HAS + it)) {
            if file.conflicting_lock(byte..=byte, LockKind::Exclusive)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

struct Locked {
    file: File,
    purpose: Use,
}

/// The right to use a disk's files. A [`Disk`](crate::Disk) takes it by itself.
#[derive(Default)]
pub struct Claim {
    files: Vec<Locked>,
    loan: Option<Loan>,
    /// The disk, if this is a writer's own claim on it.
    written: Option<PathBuf>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(disk) = &self.written {
            stamp::set(disk);
        }
    }
}

pub(super) fn in_use(path: &Path) -> io::Error {
    let message =
        "the disk is in use, by Byway or QEMU; stop what serves, writes or reads it first";
    about(path, io::Error::new(io::ErrorKind::ResourceBusy, message))
}

fn open(runtime: &Runtime, path: &Path) -> io::Result<File> {
    let file = store::open(runtime, path, false).map_err(|error| about(path, error))?;
    // A descriptor of our own would keep the disk off the direct route.
    store::window(&file);
    Ok(file)
}

fn is_at(file: &File, path: &Path) -> bool {
    let inode = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    matches!([file.metadata(), path.metadata()].map(|it| it.map(inode)), [Ok(a), Ok(b)] if a == b)
}

impl Locked {
    /// `None` if the file is in use.
    fn try_new(runtime: &Runtime, path: &Path, purpose: Use) -> io::Result<Option<Self>> {
        let file = open(runtime, path)?;
        for byte in purpose.permissions().map(|it| HAS + it).chain(CHANGES.map(|it| DENIES + it)) {
            match file.try_lock_range(byte..=byte, LockKind::Shared) {
                Err(fs::TryLockError::WouldBlock) => return Ok(None),
                locked => locked.map_err(|error| about(path, error.into()))?,
            }
        }
        // A snapshot puts another file in its place.
        Ok((!purpose.conflicts(&file)? && is_at(&file, path)).then_some(Self { file, purpose }))
    }
}

/// Tries for a while to get what is in use.
fn retry<T>(path: &Path, mut attempt: impl FnMut() -> io::Result<Option<T>>) -> io::Result<T> {
    for _ in 0..ATTEMPTS {
        if let Some(got) = attempt()? {
            return Ok(got);
        }
        // Two that have collided must not do so again.
        let mut jitter = [0];
        rustix::rand::getrandom(&mut jitter, rustix::rand::GetRandomFlags::empty())?;
        std::thread::sleep(
            Duration::from_millis(10) + Duration::from_micros(50) * jitter[0].into(),
        );
    }
    Err(in_use(path))
}

impl Claim {
    /// Claims a disk's own file for writing, unless someone is using it.
    pub fn take(runtime: &Runtime, path: &Path) -> io::Result<Self> {
        Self::take_for(runtime, &real_path(path)?, Use::Write)
    }

    /// Here and below, `path` is a real path.
    pub(crate) fn take_for(runtime: &Runtime, path: &Path, purpose: Use) -> io::Result<Self> {
        retry(path, || Self::try_take(runtime, path, purpose))
    }

    fn try_take(runtime: &Runtime, path: &Path, purpose: Use) -> io::Result<Option<Self>> {
        // A killed server's locks go at once, and its socket only once its function has flushed.
        if Lender::exists(path)? {
            return Ok(None);
        }
        let Some(locked) = Locked::try_new(runtime, path, purpose)? else { return Ok(None) };
        let written = (purpose == Use::Write).then(|| path.to_owned());
        written.as_deref().map_or(Ok(()), stamp::clear)?;
        Ok(Some(Self { files: vec![locked], loan: None, written }))
    }

    /// Claims a disk for writing, or borrows it from a server that lends it on the `least` terms or better.
    pub(crate) fn borrow(runtime: &Runtime, path: &Path, least: Terms) -> io::Result<Self> {
        retry(path, || match Loan::ask(path)? {
            Some(loan) if loan.terms < least => Err(in_use(path)),
            Some(loan) => Ok(Some(Self { files: Vec::new(), loan: Some(loan), written: None })),
            None => Self::try_take(runtime, path, Use::Write),
        })
    }

    /// Hands its files to a daemon that has been restarted, so that they can be direct again.
    pub fn reconnect(&self) {
        self.files.iter().for_each(|locked| _ = store::window(&locked.file));
    }

    /// Whether the disk goes back to a server when this is dropped.
    pub(crate) fn is_borrowed(&self) -> bool {
        self.loan.is_some()
    }

    /// Whether the file has a user that `purpose` would conflict with.
    pub(crate) fn would_conflict(runtime: &Runtime, path: &Path, purpose: Use) -> io::Result<bool> {
        purpose.conflicts(&open(runtime, path)?)
    }

    /// Makes this a claim on just the files that the disk has now: its own, those of its `chain`, and its
    /// mirror's copy. A file that it had already is never unlocked meanwhile.
    pub(super) fn cover(
        &mut self,
        runtime: &Runtime,
        (disk, purpose): (&Path, Use),
        chain: Option<&Chain>,
    ) -> io::Result<()> {
        self.reconnect();
        let backing = chain.iter().flat_map(|chain| &chain.paths[1..]);
        let wanted = [(disk.to_owned(), purpose)].into_iter();
        let wanted = wanted.chain(backing.map(|path| (path.clone(), Use::Read)));
        let wanted: Vec<_> = wanted.chain(copy_of(disk).map(|copy| (copy, purpose))).collect();
        for (path, purpose) in &wanted {
            match self.files.iter_mut().find(|locked| is_at(&locked.file, path)) {
                Some(locked) => {
                    if (locked.purpose, *purpose) == (Use::Write, Use::Read) {
                        locked.file.unlock_range(HAS + WRITE..=HAS + RESIZE)?;
                        locked.purpose = Use::Read;
                    }
                }
                None => self.files.push(retry(path, || Locked::try_new(runtime, path, *purpose))?),
            }
        }
        self.files.retain(|locked| wanted.iter().any(|(path, _)| is_at(&locked.file, path)));
        Ok(())
    }
}

/// The file or device that is the disk's mirror. One that is missing or another disk's is not used.
fn copy_of(disk: &Path) -> Option<PathBuf> {
    let target = mirroring::mirrored(disk).ok()?.1.target;
    let is_own = !Nbd::is_uri(&target) && target::other_user(disk, &target).is_none();
    let path = PathBuf::from(target);
    (is_own && store::check_kind(&path).is_ok() && is_readable(&path)).then_some(path)
}

fn is_readable(path: &Path) -> bool {
    rustix::fs::access(path, rustix::fs::Access::READ_OK).is_ok()
}
