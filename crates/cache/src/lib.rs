//! The read cache. Each cached file has shared memory of its own, with offset N of the file at offset
//! N. The daemon writes it, and the file's readers map it read-only, so a hit is a copy in the
//! caller's thread and the MMU is the permission check.
//!
//! | Module | Side | Job |
//! |---|---|---|
//! | `protocol`, `layout` | both | The word for each block, and where things are in the memory |
//! | `reader` | client | Maps a file's cache, and reads it |
//! | `file` | daemon | One file's cache: fills, writes and withdrawal |
//! | `admission` | daemon | Which misses are worth a fill |
//! | `budget` | daemon | Memory for fills, and what to evict for it |
//! | `store`, `liveness` | daemon | Memory that clients cannot write, and the word that shows the daemon's death |
//!
//! All `unsafe` code is in `reader` and `liveness`.

mod admission;
mod budget;
mod file;
mod layout;
mod liveness;
mod protocol;
mod reader;
mod store;

mod sync {
    pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};
}

pub use self::admission::{Fill, Misses};
pub use self::budget::{Cache, Usage, default_size};
pub use self::file::{FileCache, Setup};
pub use self::reader::Reader;
