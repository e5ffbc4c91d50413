//! What Byway is compared with, each at its best.

mod floor;
mod mapped;
mod spdk;
mod uring;

pub use floor::Floor;
pub use mapped::mapped;
pub use spdk::Spdk;
pub use uring::{Submitter, Uring, uring};
