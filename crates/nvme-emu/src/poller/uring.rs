//! What the completions in a poller's ring are about.

use byway_media::Event;
pub use byway_media::{Registration, Registry, Ring};
use io_uring::cqueue;

/// What a completion is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// The I/O with this identifier, on a block medium. `len` is always zero.
    Block { key: u32, len: u32 },
    /// A kick from the client with this PASID.
    Kick(u64),
    /// A message in the mailbox.
    Mail,
    /// The removal of a watch, or the end of one that only had to wake the poller.
    Unwatch,
}

impl Tag {
    #[inline]
    pub fn of(completion: &cqueue::Entry) -> Self {
        match Event::of(completion) {
            Event::Io(key) => Self::Block { key, len: 0 },
            Event::Readable(0) => Self::Mail,
            Event::Readable(token) => Self::Kick(token - 1),
            Event::Wake => Self::Unwatch,
        }
    }
}

/// The token of a [watch](Ring::watch).
impl From<Tag> for u64 {
    fn from(tag: Tag) -> Self {
        match tag {
            Tag::Mail => 0,
            Tag::Kick(pasid) => pasid + 1,
            Tag::Block { .. } | Tag::Unwatch => unreachable!("{tag:?} names no eventfd"),
        }
    }
}
