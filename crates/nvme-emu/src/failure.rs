//! Why a command failed, in NVMe's terms and in the library's.

use byway_iommu_model::Fault;
use byway_nvme::spec::Status;
use rustix::io::Errno;

/// A status for the completion, and the `errno` that goes in its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    pub status: Status,
    pub errno: Errno,
}

/// A command's result.
pub type Outcome = Result<u64, Failure>;

impl Failure {
    /// A buffer that is not mapped, or no longer backed.
    pub const BAD_MEMORY: Self = Self { status: Status::DATA_TRANSFER_ERROR, errno: Errno::FAULT };
    /// A routed disk that its owner's connection has taken with it, as when the daemon stops.
    pub const DISK_CLOSED: Self = Self { status: Status::INVALID_NAMESPACE, errno: Errno::NOTCONN };
}

/// The status and result fields of a completion.
#[inline]
pub fn encode(outcome: Outcome) -> (Status, u64) {
    outcome.map_or_else(
        |failure| (failure.status, failure.errno.raw_os_error() as u64),
        |result| (Status::SUCCESS, result),
    )
}

/// A malformed command.
impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self { status, errno: Errno::INVAL }
    }
}

/// A refused VBA.
impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        let status = match fault {
            Fault::Unmapped => Status::LBA_OUT_OF_RANGE,
            Fault::Denied => Status::ACCESS_DENIED,
            Fault::WrongDevice => Status::INVALID_NAMESPACE,
        };
        Self { status, errno: Errno::BADF }
    }
}

/// An error from the file system or the medium.
impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        let status = match errno {
            Errno::NOSPC | Errno::DQUOT => Status::CAPACITY_EXCEEDED,
            Errno::FAULT => Status::DATA_TRANSFER_ERROR,
            _ => Status::INTERNAL_ERROR,
        };
        Self { status, errno }
    }
}
