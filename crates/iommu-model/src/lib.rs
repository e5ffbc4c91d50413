//! The IOMMU that BypassD asks for, in software: it turns a client's virtual block addresses into
//! block ranges and its DMA addresses into memory, and checks both. It does no I/O.
//!
//! A poller translates inside a [`Guard`], without taking a lock or writing to anything that other
//! threads use. Whatever withdraws a translation returns only when every guard that could have
//! seen it has ended, and every command that [pinned](Seen::pin) it has let go.

mod dma;
mod epoch;
mod table;
mod windows;

/// What invalidation is built from. The models compile it against loom's versions instead.
mod sync {
    pub use std::hint::spin_loop;
    pub use std::sync::Arc;
    pub use std::sync::atomic::{AtomicPtr, AtomicU64, fence};
    pub use std::thread::sleep;
}

pub use dma::{DmaRegion, DmaSpace};
pub use epoch::{Guard, Reader, Seen, Slot};
pub use table::{BlockRange, Mapping, Retired, Table};
pub use windows::{Iommu, Window};

/// Names a client's address space. It comes from the connection, never from a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pasid(pub u64);

/// Names the device that a file's blocks are on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceId(pub u32);

/// A set of rights, held or asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(u8);

impl Access {
    /// No right: enough to sync.
    pub const NONE: Self = Self(0);
    /// The right to read.
    pub const READ: Self = Self(1);
    /// The right to write at the end of a file, and to resize it.
    pub const APPEND: Self = Self(2);
    /// The right to write anywhere, which includes [`APPEND`](Self::APPEND).
    pub const WRITE: Self = Self(6);

    /// These rights, and `other` too if `condition` holds.
    #[must_use]
    pub const fn with(self, other: Self, condition: bool) -> Self {
        if condition { Self(self.0 | other.0) } else { self }
    }

    /// Whether these rights cover all of `wanted`.
    #[inline]
    pub fn allows(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }
}

/// Why a translation was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// Nothing is at that address in this address space.
    #[error("the address is not mapped")]
    Unmapped,
    /// The address is mapped without the right that was asked for.
    #[error("the access is not permitted")]
    Denied,
    /// The file is on another device than the one that asked.
    #[error("the file is on another device")]
    WrongDevice,
}
