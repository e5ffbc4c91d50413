//! Per-file extent tables, and reading them from the file system.
//!
//! A table lists only the blocks that hold a file's data. Holes and unwritten extents are absent,
//! since both read as zeros and neither may be written by address.

mod eligibility;
mod extents;
mod fiemap;
mod index;
mod sys;

pub use eligibility::check_file;
pub use extents::{Extent, Extents, Run};
pub use fiemap::read_extents;

/// Why a file's blocks may not be used by address.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Something about the file is not known to be safe.
    #[error("{0}")]
    Unsupported(&'static str),
    /// The file system would not say.
    #[error("the file system could not map the file: {0}")]
    Io(#[from] rustix::io::Errno),
}
