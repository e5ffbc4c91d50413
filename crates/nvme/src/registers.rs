//! Offsets and bits of the controller registers in BAR0 (section 3.1).

/// Controller Capabilities, 64 bits.
pub const CAP: u64 = 0x00;
/// Version.
pub const VS: u64 = 0x08;
/// Interrupt Mask Set.
pub const INTMS: u64 = 0x0c;
/// Interrupt Mask Clear.
pub const INTMC: u64 = 0x10;
/// Controller Configuration.
pub const CC: u64 = 0x14;
/// Controller Status.
pub const CSTS: u64 = 0x1c;
/// Admin Queue Attributes.
pub const AQA: u64 = 0x24;
/// Admin Submission Queue base address, 64 bits.
pub const ASQ: u64 = 0x28;
/// Admin Completion Queue base address, 64 bits.
pub const ACQ: u64 = 0x30;
/// Controller Ready Timeouts, from NVMe 2.0. The low half, CRWMT, counts half seconds.
pub const CRTO: u64 = 0x68;
/// The first doorbell.
pub const DOORBELLS: u64 = 0x1000;

/// CC.EN.
pub const CC_ENABLE: u32 = 1;
/// CC.MPS; zero means 4 KiB pages.
pub const CC_PAGE_SIZE: u32 = 0xf << 7;
/// CC.SHN.
pub const CC_SHUTDOWN: u32 = 3 << 14;
/// CC.SHN for a normal shutdown.
pub const CC_SHUTDOWN_NORMAL: u32 = 1 << 14;
/// CC.IOSQES and CC.IOCQES for 64- and 16-byte entries.
pub const CC_ENTRY_SIZES: u32 = 6 << 16 | 4 << 20;
/// CSTS.RDY.
pub const CSTS_READY: u32 = 1;
/// CSTS.CFS.
pub const CSTS_FATAL: u32 = 2;
/// CSTS.SHST.
pub const CSTS_SHUTDOWN: u32 = 3 << 2;
/// CSTS.SHST when shutdown is complete.
pub const CSTS_SHUT_DOWN: u32 = 2 << 2;

/// The value of [`CAP`].
#[derive(Clone, Copy, Debug)]
pub struct Cap(pub u64);

impl Cap {
    /// MQES, plus one: the most entries that an I/O queue may have.
    pub fn max_entries(self) -> u32 {
        (self.0 & 0xffff) as u32 + 1
    }

    /// TO: how many half seconds enabling or disabling may take.
    pub fn timeout(self) -> u32 {
        (self.0 >> 24 & 0xff) as u32
    }

    /// Whether CSS has the NVM command set.
    pub fn has_nvm_commands(self) -> bool {
        self.0 >> 37 & 1 == 1
    }

    /// MPSMIN, in bytes.
    pub fn min_page_size(self) -> usize {
        4096 << (self.0 >> 48 & 0xf)
    }

    /// CRMS.CRWMS: whether [`CRTO`] exists.
    pub fn has_crto(self) -> bool {
        self.0 >> 59 & 1 == 1
    }
}

/// The distance between doorbells, 4 << CAP.DSTRD bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stride(pub u32);

impl Stride {
    /// Doorbells side by side, as on most hardware.
    pub const PACKED: Self = Self(0);
    /// One doorbell to a cache line, so that threads do not share lines.
    pub const CACHE_LINE: Self = Self(4);

    /// Reads the stride out of CAP.
    pub fn from_cap(cap: u64) -> Self {
        Self((cap >> 32) as u32 & 0xf)
    }

    /// Where a submission queue's tail doorbell is, counted from [`DOORBELLS`].
    pub fn sq_tail(self, queue: u16) -> usize {
        (2 * usize::from(queue)) << (2 + self.0)
    }

    /// Where a completion queue's head doorbell is, counted from [`DOORBELLS`].
    pub fn cq_head(self, queue: u16) -> usize {
        (2 * usize::from(queue) + 1) << (2 + self.0)
    }
}
