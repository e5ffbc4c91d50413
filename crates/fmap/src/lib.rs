//! Per-file extent tables, and reading them from the file system.
//!
//! A table lists only the blocks that hold a file's data. Holes and unwritten extents are absent,
//! since both read as zeros and neither may be written by address.

mod eligibility;
mod extents;
mod fiemap;
mod index;
mod ranges;
mod sys;
mod tree;

pub use eligibility::check_file;
pub use extents::{Extent, Extents, Run};
pub use fiemap::{read_extents, read_extents_while};
pub use ranges::Ranges;

fn failed(errno: rustix::io::Errno) -> byway_route::Cause {
    byway_route::Step::Map.failed(errno)
}
