//! A [`Binding`]'s position, and who shares it.
//!
//! A file that can move keeps its position here, and uses `pread` and `pwrite`. Any other, such as a
//! pipe, leaves it to the kernel. Telling which takes an `fstat`, a tenth of the time to read a small
//! file. So the first few calls use the kernel's position, which suits both, and keep ours in step.
//!
//! Two writers must not overwrite each other where under `std` they would not. So a description that
//! may have a duplicate keeps the position itself, and after a `fork` both processes write at one
//! shared offset. A process that then reads or seeks has a position of its own.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, io};

use parking_lot::{Mutex, MutexGuard};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Binding;
use crate::fork::{self, SharedOffset};

const CALLS_BEFORE_FSTAT: u8 = 16;
/// The description has the position, until it is next wanted.
const AFTER_APPEND: u64 = u64::MAX;
/// The description has it, until the file is next attached.
const DUPLICATED: u64 = u64::MAX - 1;
/// How long a `fork` waits for a write. A signal handler may have interrupted that very write.
const FORK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Position {
    /// An offset, or one of the two constants above.
    value: AtomicU64,
    /// Held while the position is in use.
    turn: Mutex<Turn>,
    /// [`fork::count`] at the open. After another, neither process has the description to itself.
    forks: u32,
}

/// The right to use a file's position.
#[derive(Debug, Default)]
pub struct Turn {
    /// The calls that have used the kernel's position.
    calls: u8,
    /// Where writes go, since a `fork`.
    shared: Option<SharedOffset>,
}

impl Position {
    #[inline]
    pub fn new(is_duplicated: bool) -> Self {
        let value = AtomicU64::new(if is_duplicated { DUPLICATED } else { 0 });
        Self { value, turn: Mutex::default(), forks: fork::count() }
    }
}

impl Binding {
    /// Runs a transfer at the position: `plain` at the kernel's, or `positional` at ours.
    #[inline(always)]
    pub fn at_position<A>(
        &self,
        is_write: bool,
        argument: &mut A,
        plain: impl Fn(&mut A, &fs::File) -> io::Result<usize>,
        positional: impl FnOnce(&mut A, u64) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let advance = |from: u64, len: &usize| self.set_position(from + *len as u64);
        if self.identity.get().is_none()
            && self.position.forks == fork::count()
            && let Some(mut turn) = self.position.turn.try_lock()
            && turn.calls < CALLS_BEFORE_FSTAT
            && let from @ ..DUPLICATED = self.position.value.load(Relaxed)
            && let Some(result) = self.while_never_moved(|file| plain(argument, file))
        {
            turn.calls += 1;
            return result.inspect(|len| advance(from, len));
        }
        let mut turn = match self.position_or(|file| plain(argument, file)) {
            Ok(turn) => turn,
            Err(result) => return result,
        };
        if turn.shared.is_some() && !is_write {
            turn.shared = None;
        }
        let transfer = |from: u64| positional(argument, from).inspect(|len| advance(from, len));
        match &turn.shared {
            None => transfer(self.position()?),
            Some(shared) => shared.with(|at| transfer(*at).inspect(|len| *at += *len as u64)),
        }
    }

    /// Keeps other threads from our position, for a read or a seek. If the kernel has the position,
    /// gives the result of `plain` instead.
    #[inline]
    pub fn own_position_or<T>(
        &self,
        plain: impl FnMut(&fs::File) -> io::Result<T>,
    ) -> Result<MutexGuard<'_, Turn>, io::Result<T>> {
        self.position_or(plain).map(|mut turn| {
            turn.shared = None;
            turn
        })
    }

    /// The same, for a caller that only looks at the position or appends.
    #[inline(always)]
    pub fn position_or<T>(
        &self,
        mut plain: impl FnMut(&fs::File) -> io::Result<T>,
    ) -> Result<MutexGuard<'_, Turn>, io::Result<T>> {
        if !self.is_movable() {
            return Err(self.call_ordinary(plain));
        }
        let turn = self.position.turn.lock();
        if self.position.value.load(Relaxed) == DUPLICATED {
            let call = |_: &fs::File| {
                let is_duplicated = self.position.value.load(Relaxed) == DUPLICATED;
                is_duplicated.then(|| self.call_ordinary(&mut plain))
            };
            return self.while_local(call).flatten().map_or(Ok(turn), Err);
        }
        Ok(turn)
    }

    /// Whether nothing but this file's own calls can move its position.
    pub fn keeps_position(&self) -> bool {
        self.is_movable() && self.position.value.load(Relaxed) != DUPLICATED
    }

    /// Runs `action` if nothing has yet asked whether the file is movable, and so it has never moved.
    #[inline(always)]
    fn while_never_moved<T>(
        &self,
        action: impl FnOnce(&fs::File) -> io::Result<T>,
    ) -> Option<io::Result<T>> {
        let _stays_local = self.placement.try_read()?;
        let is_plain = self.identity.get().is_none() && !self.flags.contains(OFlags::DIRECT);
        is_plain.then(|| action(&self.file))
    }

    /// Our position. The caller keeps other threads from it.
    #[inline]
    pub fn position(&self) -> io::Result<u64> {
        if self.position.value.load(Relaxed) == AFTER_APPEND {
            self.while_local(|_| self.take_position()).transpose()?;
        }
        Ok(self.position.value.load(Relaxed))
    }

    /// Takes the position from a local description that has it.
    pub(super) fn take_position(&self) -> io::Result<()> {
        if let AFTER_APPEND | DUPLICATED = self.position.value.load(Relaxed) {
            self.set_position(rustix::fs::tell(&self.file)?);
        }
        Ok(())
    }

    /// Sets our position.
    #[inline]
    pub fn set_position(&self, position: u64) {
        self.position.value.store(position, Relaxed);
    }

    /// Makes a local append, and leaves the position to the description until it is wanted. Fails
    /// with `EBADF` if the daemon has the file, as the system call would.
    #[inline]
    pub fn append_locally(
        &self,
        append: impl FnOnce(&fs::File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let note = |len: &usize| {
            if *len > 0 {
                self.set_position(AFTER_APPEND);
            }
        };
        self.while_local(|file| append(file).inspect(note))
            .unwrap_or_else(|| Err(Errno::BADF.into()))
    }

    /// Runs `action` on a local description, which from now on has the position.
    pub(super) fn give_up_position<T>(
        &self,
        mut action: impl FnMut(&fs::File) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut turn = self.is_movable().then(|| self.position.turn.lock());
        self.locally(|file| {
            if let Some(turn) = &mut turn {
                let shared = turn.shared.take().map(|shared| shared.with(|at| *at));
                if let at @ ..DUPLICATED = shared.unwrap_or(self.position.value.load(Relaxed)) {
                    rustix::fs::seek(file, rustix::fs::SeekFrom::Start(at))?;
                }
                self.set_position(DUPLICATED);
            }
            action(file)
        })
    }

    /// Gives a shared offset to each of `files` that could be written at its position, before a `fork`.
    pub(crate) fn share_positions(mut files: Vec<Arc<Self>>) {
        files.retain(|file| {
            file.flags & OFlags::ACCMODE != OFlags::RDONLY
                && !file.flags.contains(OFlags::APPEND)
                && file.keeps_position()
                && file.position.turn.try_lock().is_none_or(|turn| turn.shared.is_none())
        });
        let offsets =
            if files.is_empty() { Ok(Vec::new()) } else { SharedOffset::many(files.len()) };
        // With no memory for a page, the `fork` will fail too.
        for (file, offset) in files.iter().zip(offsets.unwrap_or_default()) {
            if let Some(mut turn) = file.position.turn.try_lock_for(FORK_TIMEOUT)
                && file.keeps_position()
            {
                offset.with(|at| *at = file.position.value.load(Relaxed));
                turn.shared.get_or_insert(offset);
            }
        }
    }
}
