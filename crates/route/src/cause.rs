//! What rules out the direct route for a file.

use serde::{Deserialize, Serialize};

/// Why a file is [`Unsupported`](crate::Reason::Unsupported).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The volume has this file system.
    #[error("the volume is {0}, not ext4 or XFS")]
    FileSystem(String),
    /// The volume has this mount option.
    #[error("the volume is mounted with {0}")]
    MountOption(String),
    /// The volume is XFS with reflink, and the guard is absent for this reason.
    #[error("the volume is XFS with reflink, which needs the guard, and {0}")]
    ReflinkWithoutGuard(String),
    /// The volume is zoned XFS, whose garbage collector moves data.
    #[error("the volume is zoned XFS, which moves data by itself")]
    Zoned,
    /// The file has blocks beyond the end of the medium.
    #[error("the volume has grown, and its image could not be mapped again")]
    VolumeGrown,
    /// The file system has shut down, or is ext4 with an error on record.
    #[error("the file system has stopped or recorded an error; unmount and check it")]
    VolumeStopped,
    /// There is no guard, and someone who is not trusted with the whole volume may write the file.
    #[error(
        "there is no guard, and a user other than root and the owner of the volume's top folder may write the file; change its owner or mode, or start the daemon with --trust-users"
    )]
    UntrustedWriters,
    /// The file is a device, a pipe or the like, or is on another file system.
    #[error("the file is not a regular file on ext4 or XFS")]
    NotRegular,
    /// The file is under fscrypt.
    #[error("the file is encrypted")]
    Encrypted,
    /// The file is under fs-verity.
    #[error("the file is under fs-verity")]
    Verity,
    /// The file uses DAX.
    #[error("the file uses DAX")]
    Dax,
    /// The volume is XFS with a realtime section, whose addresses FIEMAP does not tell apart.
    #[error("the volume is XFS with a realtime section")]
    Realtime,
    /// The file has `chattr +j`.
    #[error("the file's data is journalled")]
    Journalled,
    /// The file has no blocks of its own.
    #[error("the file's data is inside its inode")]
    Inline,
    /// The file has `chattr +S`.
    #[error("every write to the file must be synchronous")]
    Synchronous,
    /// The file has an inode flag that is not known to be safe.
    #[error("the file has attributes that are not known to be safe")]
    UnknownAttribute,
    /// The kernel lacks `STATX_DIOALIGN`.
    #[error("the kernel does not report direct I/O support, which needs Linux 6.1")]
    OldKernel,
    /// The file system would not use `O_DIRECT` on the file either.
    #[error("the file system offers no direct I/O on the file")]
    NoDirectIo,
    /// FIEMAP reports a delayed extent.
    #[error("some of the file has no blocks yet")]
    DelayedAllocation,
    /// FIEMAP reports a flag that is not known to be safe.
    #[error("an extent has flags that are not known to be safe")]
    UnknownExtent,
    /// FIEMAP reports part of a sector.
    #[error("an extent is not a whole number of sectors")]
    UnalignedExtent,
    /// A table cannot hold an extent's address.
    #[error("an extent lies beyond the first PiB of its device")]
    DistantExtent,
    /// A thread is inside `FIDEDUPERANGE`.
    #[error("a deduplication may be under way")]
    Deduplication,
    /// The process has `RLIMIT_FSIZE`.
    #[error("this process has a file size limit, which only the kernel enforces")]
    FileSizeLimit,
    /// The process has lost the right to open the file.
    #[error("this process could not open the file again if the daemon stopped")]
    CannotReopen,
    /// A step on the way to the direct route failed, with this message.
    #[error("{0}: {1}")]
    Failed(Step, String),
}

impl Cause {
    /// Whether the daemon finds this out only once it has taken the file, and so goes on serving it.
    pub(crate) fn is_relayed(&self) -> bool {
        !matches!(
            self,
            Self::FileSystem(_)
                | Self::MountOption(_)
                | Self::ReflinkWithoutGuard(_)
                | Self::Zoned
                | Self::Realtime
                | Self::NotRegular
                | Self::FileSizeLimit
                | Self::CannotReopen
                | Self::Failed(Step::Medium | Step::Attach | Step::Queue | Step::Open, _)
        )
    }
}

/// A step on the way to the direct route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Step {
    /// Opening the volume's device.
    #[error("the volume's device cannot be used")]
    Medium,
    /// Getting a window from the daemon.
    #[error("the file could not be handed to the daemon")]
    Attach,
    /// Making a thread's queue.
    #[error("a thread could not get a queue")]
    Queue,
    /// The daemon's own open.
    #[error("the daemon cannot open the file")]
    Open,
    /// Adding a fanotify mark.
    #[error("the file cannot be marked")]
    Mark,
    /// Taking the write lease.
    #[error("the file cannot be leased")]
    Lease,
    /// Adding the file to the guard's set.
    #[error("the file cannot be guarded")]
    Guard,
    /// Registering the file in the pollers' rings.
    #[error("the file cannot be held")]
    Hold,
    /// Writing back or dropping cached pages.
    #[error("the file's pages cannot be dropped")]
    WriteBack,
    /// Reading the file's attributes and extents.
    #[error("the file system could not map the file")]
    Map,
}

impl Step {
    /// The cause for this step's having failed with `error`.
    pub fn failed(self, error: impl ToString) -> Cause {
        Cause::Failed(self, error.to_string())
    }
}
