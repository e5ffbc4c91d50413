//! What is known of each descriptor, by number.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use crate::link::Window;
use byway_preload_setup::Account;

use crate::policy::Usage;
use crate::process;

/// Descriptors with higher numbers stay native.
const SLOTS: usize = 1 << 16;
/// The position of a descriptor whose position is the kernel's.
pub const NO_POSITION: u64 = u64::MAX;

static TABLE: [Slot; SLOTS] = [const { Slot::new() }; SLOTS];
/// One more than the highest number that has been anything but native.
static END: AtomicUsize = AtomicUsize::new(0);

/// Who serves a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The kernel, and it is no concern of ours.
    Native,
    /// The kernel, for good, but the report counts its calls.
    Counted,
    /// The kernel so far. No other number or process shares its description.
    Watched,
    /// It is changing hands, under the process's lock.
    Moving,
    /// The daemon.
    Moved,
    /// It is Byway's own, and to the program it is not open.
    Ours,
}

/// One descriptor. What a moved one's calls read comes first, in one cache line.
#[repr(C, align(64))]
pub struct Slot {
    state: AtomicU8,
    account: AtomicU32,
    window: AtomicU64,
    pub position: AtomicU64,
    /// What `F_GETFL` said before the move.
    pub flags: AtomicI32,
    /// The bits that `O_DIRECT` wants clear in offsets, lengths and addresses.
    pub unaligned: AtomicU32,
    /// Calls on the watched descriptor that have not returned.
    pub callers: AtomicU32,
    device: AtomicU64,
    inode: AtomicU64,
    pub usage: Usage,
}

/// A file's device and inode numbers.
pub type Identity = (u64, u64);

impl Slot {
    const fn new() -> Self {
        Self {
            state: AtomicU8::new(0),
            account: AtomicU32::new(0),
            window: AtomicU64::new(0),
            position: AtomicU64::new(0),
            flags: AtomicI32::new(0),
            unaligned: AtomicU32::new(0),
            callers: AtomicU32::new(0),
            device: AtomicU64::new(0),
            inode: AtomicU64::new(0),
            usage: Usage::new(),
        }
    }

    #[inline]
    pub fn state(&self) -> State {
        match self.state.load(SeqCst) {
            0 => State::Native,
            1 => State::Counted,
            2 => State::Watched,
            3 => State::Moving,
            4 => State::Moved,
            _ => State::Ours,
        }
    }

    pub fn set_state(&self, state: State) {
        self.state.store(state as u8, SeqCst);
    }

    /// Returns whether the state was `from`.
    #[inline]
    pub fn change(&self, from: State, to: State) -> bool {
        self.state.compare_exchange(from as u8, to as u8, SeqCst, SeqCst).is_ok()
    }

    /// The state of a descriptor that is still open, and will never move.
    pub fn settled(&self) -> State {
        if self.account() == Account::default() { State::Native } else { State::Counted }
    }

    #[inline]
    pub fn window(&self) -> Window {
        byway_client::WindowKey(self.window.load(Relaxed))
    }

    pub fn set_window(&self, window: Window) {
        self.window.store(window.0, Relaxed);
    }

    pub fn identity(&self) -> Option<Identity> {
        let inode = self.inode.load(Relaxed);
        (inode != 0).then(|| (self.device.load(Relaxed), inode))
    }

    pub fn set_identity(&self, (device, inode): Identity) {
        self.device.store(device, Relaxed);
        self.inode.store(inode, Relaxed);
    }

    #[inline]
    pub fn account(&self) -> Account {
        Account(self.account.load(Relaxed))
    }

    pub fn set_account(&self, account: Account) {
        self.account.store(account.0, Relaxed);
    }

    /// Counts a read or a write for the report.
    #[inline]
    pub fn count(&self, is_direct: bool, bytes: usize) {
        if let Some(ledger) = process::ledger() {
            ledger.count(self.account(), is_direct, bytes);
        }
    }

    /// Tells the report why the file's calls go through the kernel, unless `reason` is empty.
    pub fn explain(&self, reason: &str) {
        if let Some(ledger) = process::ledger().filter(|_| !reason.is_empty()) {
            ledger.explain(self.account(), reason);
        }
    }
}

/// The slot of a descriptor that is not simply the kernel's.
#[inline(always)]
pub fn find(fd: RawFd) -> Option<&'static Slot> {
    TABLE.get(fd as usize).filter(|slot| slot.state.load(Acquire) != State::Native as u8)
}

/// Gives a new descriptor a blank slot, unless its number is too high for one.
#[inline]
pub fn enter(fd: RawFd, state: State) -> Option<&'static Slot> {
    let slot = TABLE.get(fd as usize)?;
    if END.load(Relaxed) <= fd as usize {
        END.fetch_max(fd as usize + 1, SeqCst);
    }
    slot.account.store(0, Relaxed);
    slot.inode.store(0, Relaxed);
    slot.usage.reset();
    slot.set_state(state);
    Some(slot)
}

/// Every descriptor that is not simply the kernel's, lowest first.
pub fn all() -> impl Iterator<Item = (RawFd, &'static Slot)> {
    (0..END.load(SeqCst) as RawFd).filter_map(|fd| Some((fd, find(fd)?)))
}
