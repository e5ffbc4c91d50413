//! What a routed disk's parts agree on: the classifier's context, and the notify queues between the
//! router and the disk's function. `byway_classifier.h` says the same in C.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::memory::{Span, View};
use crate::vendor::Handle;
use crate::wake::WakeFlags;

/// The largest transfer on a routed disk.
pub const SLOT_BYTES: usize = 128 << 10;
/// How many requests can have a data buffer, and so be with the function, at once.
pub const SLOTS: u16 = 64;
/// The most bytes of constants and maps in a classifier.
pub const CLASSIFIER_DATA: usize = 7 << 19;
/// The classifier's section that is zeroed when the function withdraws its answers.
pub const CACHE_SECTION: &str = ".bss.cache";

/// What a request does.
#[allow(missing_docs, reason = "the NVMe commands of these names")]
pub mod op {
    pub const READ: u8 = 0;
    pub const WRITE: u8 = 1;
    pub const WRITE_ZEROES: u8 = 2;
    pub const FLUSH: u8 = 3;
    /// Dataset Management. Its data is the list of ranges, and its offset the size of their blocks.
    /// Only a disk with Byway's own classifier offers it.
    pub const DISCARD: u8 = 4;
}

/// The bits of a classifier's return value. With none, the request completes.
pub mod verdict {
    /// Sends it to [`Context::to`](super::Context::to)`[0]`.
    pub const FAST: u8 = 1;
    /// Sends it to `to[1]`.
    pub const TWIN: u8 = 2;
    /// Sends it to the function.
    pub const FUNCTION: u8 = 4;
    /// Makes `FAST` and `TWIN` take the kernel path.
    pub const KERNEL: u8 = 8;
    /// Reads into the buffer that the function sees, and not yet into the guest's.
    pub const BUFFER: u8 = 16;
    /// Answers a read with zeros.
    pub const ZEROS: u8 = 32;
    /// Calls the classifier again when all of that is done.
    pub const HOOK: u8 = 64;
    /// Calls it again only if some of that fails.
    pub const HOOK_ON_ERROR: u8 = 128;
}

/// What the function is asked to do with a request.
pub mod task {
    /// Serve it.
    pub const SERVE: u8 = 0;
    /// Say where the fast path can serve it, or else serve it.
    pub const LOCATE: u8 = 1;
    /// Turn a write's data into what is stored.
    pub const ENCODE: u8 = 2;
    /// Turn what was read into the guest's data.
    pub const DECODE: u8 = 3;
}

/// The bits of [`Answer::flags`].
pub mod answer {
    /// The chunk that the request starts in is at [`Answer::at`](super::Answer::at)`[0]`.
    pub const STORED: u32 = 1;
    /// The chunk reads as zeros.
    pub const ZEROS: u32 = 2;
    /// It may be written there.
    pub const WRITABLE: u32 = 4;
    /// Writes must reach `at[1]` too.
    pub const TWINNED: u32 = 8;
    /// Its bytes need encoding and decoding.
    pub const CODED: u32 = 16;
    /// The request itself is still to be served.
    pub const UNSERVED: u32 = 32;
}

/// A position in one of the disk's files.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Position {
    /// The byte offset.
    pub offset: u64,
    /// An index into [`Attach::files`].
    pub file: u64,
}

/// What the function tells the classifier.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Answer {
    /// Where the chunk starts.
    pub at: [Position; 2],
    /// See [`answer`].
    pub flags: u32,
    /// How many times the function had withdrawn its answers before this one.
    pub generation: u32,
}

/// What a classifier sees. It may change the fields up to `task`, which last as long as the request.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Context {
    /// The targets of `FAST` and `TWIN`. They start as the request's offset in files 0 and 1.
    pub to: [Position; 2],
    /// The offset on the disk, as the function will be told it.
    pub offset: u64,
    /// The classifier's own. It starts as zero.
    pub state: u32,
    /// The NVMe status to complete with: that of a step that has just failed, or else zero.
    pub status: u16,
    /// See [`task`].
    pub task: u16,
    /// The length in bytes.
    pub len: u64,
    /// See [`op`].
    pub op: u8,
    /// Whether a write must be durable when it completes.
    pub fua: u8,
    /// The verdict whose steps have just finished, or zero for a new request.
    pub finished: u8,
    /// Which of `FAST`, `TWIN` and `FUNCTION` failed.
    pub failed: u8,
    /// The size of the chunks that answers are about, as a power of two.
    pub chunk_shift: u32,
    /// The function's answer, if it has just finished.
    pub answer: Answer,
}

impl Context {
    /// How many of its first bytes a classifier may write.
    pub const WRITABLE: usize = std::mem::offset_of!(Self, len);
}

/// An entry of the notify submission queue.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[allow(missing_docs, reason = "as in `Context`")]
pub struct Notice {
    pub offset: u64,
    pub len: u32,
    /// The buffer that holds its data, which also names it.
    pub slot: u8,
    pub op: u8,
    pub fua: u8,
    pub task: u8,
}

/// An entry of the notify completion queue.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Response {
    /// What the classifier should know.
    pub answer: Answer,
    /// The notice's slot.
    pub slot: u32,
    /// An NVMe status.
    pub status: u32,
}

const _: () = assert!(
    size_of::<Context>() == 104 && size_of::<Notice>() == 16 && size_of::<Response>() == 48
);

/// A function's offer to serve a routed disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attach {
    /// The disk's secret name, which only its server was told.
    pub token: u128,
    /// See [`Context::chunk_shift`].
    pub chunk_shift: u32,
    /// The disk's files, as windows of the function's own connection.
    pub files: Vec<Option<Handle>>,
}

/// What a disk's server and its function ask of the shim. Each is answered by `Reply::Done`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Routing {
    /// From a server: makes a routed disk with this token, which lasts as long as the connection.
    Create(u128),
    /// From a server: waits until nothing that this disk's last function began can still reach a file.
    AwaitVacancy(u128),
    /// From a function, with a memfd that holds the classifier's image. The reply carries the notify
    /// memory, the eventfd that wakes the router, and the one that wakes the function.
    Attach(Attach),
    /// From a function: waits until the router has stopped using its files.
    Detach,
    /// From a function: says how the mirror of this disk is, for the daemon's status.
    Mirror(String, crate::control::MirrorHealth),
}

/// One side's end of a ring. A ring has an entry for each slot, so it is never full.
#[derive(Debug)]
pub struct Ring<T> {
    memory: Span,
    count: u32,
    entries: std::marker::PhantomData<T>,
}

impl<T: FromBytes + IntoBytes + Immutable> Ring<T> {
    const FIRST: usize = 128;

    fn at(&self) -> usize {
        Self::FIRST + (self.count % u32::from(SLOTS)) as usize * size_of::<T>()
    }

    /// For the producer: adds an entry, which the consumer sees after [`publish`](Self::publish).
    #[inline]
    pub fn push(&mut self, entry: &T) {
        self.memory.view().write(self.at(), entry);
        self.count = self.count.wrapping_add(1);
    }

    /// For the producer. Pairs with the load in [`waiting`](Self::waiting): entries and data come first.
    #[inline]
    pub fn publish(&self) {
        self.memory.store(0, self.count, Release);
    }

    /// For the consumer: how many entries it may [`pop`](Self::pop), whatever the producer claims.
    #[inline]
    pub fn waiting(&self) -> u32 {
        self.memory.load(0, Acquire).wrapping_sub(self.count).min(SLOTS.into())
    }

    /// For the consumer: copies out the next entry.
    #[inline]
    pub fn pop(&mut self) -> T {
        let entry = self.memory.view().read(self.at());
        self.count = self.count.wrapping_add(1);
        entry
    }
}

/// The memory that a router shares with a function.
#[derive(Debug)]
pub struct NotifyQueues {
    /// From the router.
    pub notices: Ring<Notice>,
    /// From the function.
    pub responses: Ring<Response>,
    /// The router is their device, and the function their host.
    pub flags: WakeFlags,
    memory: Span,
}

impl NotifyQueues {
    const PAGE: usize = 4096;
    const DATA: usize = 3 * Self::PAGE;
    /// The size of the memory.
    pub const BYTES: usize = Self::DATA + SLOTS as usize * SLOT_BYTES;

    /// Takes [`BYTES`](Self::BYTES) of memory that no function has used before.
    pub fn new(memory: Span) -> Self {
        fn ring<T>(memory: Span) -> Ring<T> {
            Ring { memory, count: 0, entries: std::marker::PhantomData }
        }
        Self {
            notices: ring(memory.slice(Self::PAGE, Self::PAGE)),
            responses: ring(memory.slice(2 * Self::PAGE, Self::PAGE)),
            flags: WakeFlags::new(memory.slice(0, WakeFlags::LEN)),
            memory,
        }
    }

    /// How many times the function has withdrawn its answers. It counts up before it responds further.
    #[inline]
    pub fn generation(&self) -> &AtomicU32 {
        self.memory.view().word(128)
    }

    /// The generation before which no answer is in use any more. The router sets it.
    pub fn drained(&self) -> &AtomicU32 {
        self.memory.view().word(256)
    }

    /// Where the function last ran. A poller on that CPU only delays it by spinning.
    #[inline]
    pub fn function_cpu(&self) -> &AtomicU32 {
        self.memory.view().word(384)
    }

    /// Where a slot's buffer starts in the memory.
    #[inline]
    pub fn slot_offset(slot: u8) -> usize {
        Self::DATA + usize::from(slot) * SLOT_BYTES
    }

    /// The first `len` bytes of a slot's buffer.
    #[inline]
    pub fn slot(&self, slot: u8, len: usize) -> View<'_> {
        self.memory.view().slice(Self::slot_offset(slot), SLOT_BYTES).slice(0, len)
    }
}
