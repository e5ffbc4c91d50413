//! Operations as the cost model sees them, and which of them to time.

/// What an operation does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A read.
    Read,
    /// A write.
    Write,
    /// `fsync` or `fdatasync`.
    Sync,
    /// A chain of reads, which runs on the device.
    Chain,
    /// One that runs in the caller while its reads hit the read cache.
    CachedChain,
    /// A change of size or of extents, which only the file system can make.
    Resize,
    /// Taking or releasing a lock, which for a direct file is a call to the daemon.
    Lock,
}

impl Kind {
    pub(crate) fn reads(self) -> bool {
        matches!(self, Self::Read | Self::Chain | Self::CachedChain)
    }
}

/// An operation, as the model sees it.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    /// What it does.
    pub kind: Kind,
    /// Where it starts; `u64::MAX` for an append.
    pub offset: u64,
    /// The bytes that it moves.
    pub len: usize,
    /// How many operations the caller has in flight with it, itself included.
    pub depth: usize,
}

impl Operation {
    /// One that the caller waits for.
    #[inline]
    pub fn new(kind: Kind, offset: u64, len: usize) -> Self {
        Self { kind, offset, len, depth: 1 }
    }

    /// How many in [`Sample::ONE_IN`] of such operations to time: more of those that take longer.
    #[inline]
    pub fn sampling_rate(&self) -> u32 {
        match self.kind {
            Kind::Sync | Kind::Resize => Sample::ONE_IN,
            _ => self.units().min(Sample::ONE_IN.into()) as u32,
        }
    }

    /// Its cost in the page cache, as a multiple of the shortest one's.
    #[inline]
    pub(crate) fn units(&self) -> i64 {
        1 + (self.len >> 13) as i64
    }
}

/// An operation that was timed.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The operation.
    pub operation: Operation,
    /// When it began, on the monotonic clock.
    pub start: u64,
    /// When it ended.
    pub end: u64,
    /// Whether the daemon relayed it.
    pub was_relayed: bool,
}

impl Sample {
    /// See [`Operation::sampling_rate`].
    pub const ONE_IN: u32 = 32;
}
