//! NVMe commands, completions and status codes.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

/// The memory page size that PRP entries use (CC.MPS = 0). The host's own pages may be larger.
pub const PAGE: usize = 4096;
/// The logical block size of Byway's namespaces, as a power of two.
pub const SECTOR_SHIFT: u32 = 9;

/// Admin opcodes (figure 139).
#[allow(missing_docs, reason = "the specification's names")]
pub mod admin {
    pub const DELETE_SQ: u8 = 0x00;
    pub const CREATE_SQ: u8 = 0x01;
    pub const GET_LOG_PAGE: u8 = 0x02;
    pub const DELETE_CQ: u8 = 0x04;
    pub const CREATE_CQ: u8 = 0x05;
    pub const IDENTIFY: u8 = 0x06;
    pub const ABORT: u8 = 0x08;
    pub const SET_FEATURES: u8 = 0x09;
    pub const GET_FEATURES: u8 = 0x0a;
    pub const ASYNC_EVENT: u8 = 0x0c;
    pub const KEEP_ALIVE: u8 = 0x18;
    pub const DOORBELL_BUFFER: u8 = 0x7c;
}

/// Feature identifiers (section 5.21.1).
#[allow(missing_docs, reason = "the specification's names, shortened")]
pub mod feature {
    pub const ARBITRATION: u8 = 0x01;
    pub const POWER: u8 = 0x02;
    pub const TEMPERATURE: u8 = 0x04;
    pub const ERROR_RECOVERY: u8 = 0x05;
    pub const WRITE_CACHE: u8 = 0x06;
    pub const QUEUES: u8 = 0x07;
    pub const COALESCING: u8 = 0x08;
    pub const VECTOR: u8 = 0x09;
    pub const WRITE_ATOMICITY: u8 = 0x0a;
    pub const EVENTS: u8 = 0x0b;
    pub const KEEP_ALIVE: u8 = 0x0f;
    pub const HOST_BEHAVIOR: u8 = 0x16;
}

/// Log page identifiers (section 5.14.1).
#[allow(missing_docs, reason = "the specification's names, shortened")]
pub mod log {
    pub const ERRORS: u8 = 0x01;
    pub const HEALTH: u8 = 0x02;
    pub const FIRMWARE: u8 = 0x03;
    pub const CHANGED_NAMESPACES: u8 = 0x04;
    pub const EFFECTS: u8 = 0x05;
}

/// NVM command set opcodes (figure 346).
#[allow(missing_docs, reason = "the specification's names")]
pub mod nvm {
    pub const FLUSH: u8 = 0x00;
    pub const WRITE: u8 = 0x01;
    pub const READ: u8 = 0x02;
    pub const WRITE_ZEROES: u8 = 0x08;
    pub const DATASET_MANAGEMENT: u8 = 0x09;

    /// Force Unit Access, in dword 12 of a write.
    pub const FUA: u32 = 1 << 30;
    /// In dword 12 of a Write Zeroes: the blocks may be deallocated.
    pub const ZEROES_DEALLOCATE: u32 = 1 << 25;
    /// In dword 11 of a Dataset Management: the ranges may be deallocated.
    pub const DEALLOCATE: u32 = 1 << 2;
}

/// A submission queue entry (section 4.2).
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
#[allow(missing_docs, reason = "the specification's names")]
pub struct Command {
    pub opcode: u8,
    /// FUSE in bits 1:0, PSDT in bits 7:6.
    pub flags: u8,
    pub cid: u16,
    pub nsid: u32,
    pub cdw2: u32,
    pub cdw3: u32,
    pub mptr: u64,
    /// Two PRP entries, or one SGL descriptor.
    pub dptr: [u64; 2],
    pub cdw10: u32,
    pub cdw11: u32,
    pub cdw12: u32,
    pub cdw13: u32,
    pub cdw14: u32,
    pub cdw15: u32,
}

const _: () = assert!(size_of::<Command>() == 64 && size_of::<Completion>() == 16);
const _: () = assert!(cfg!(target_endian = "little"), "NVMe structures are used in place");

impl Command {
    /// The PSDT value that makes `dptr` an SGL descriptor.
    pub const SGL: u8 = 1 << 6;

    /// A command with every other field zero.
    #[inline]
    pub fn new(opcode: u8, nsid: u32) -> Self {
        Self { opcode, nsid, ..Self::new_zeroed() }
    }

    /// A Read, Write or Write Zeroes of `blocks` (1 to 65,536) logical blocks.
    pub fn blocks(opcode: u8, nsid: u32, lba: u64, blocks: u32) -> Self {
        Self { cdw12: blocks - 1, ..Self::new(opcode, nsid).with_start(lba) }
    }

    /// Create I/O Completion Queue (section 5.3), physically contiguous.
    pub fn create_cq(id: u16, entries: u32, iova: u64, vector: Option<u16>) -> Self {
        let interrupt = vector.map_or(0, |vector| u32::from(vector) << 16 | 2);
        Self::create_queue(admin::CREATE_CQ, id, entries, iova, interrupt)
    }

    /// Create I/O Submission Queue (section 5.4), physically contiguous.
    pub fn create_sq(id: u16, entries: u32, iova: u64, cq: u16) -> Self {
        Self::create_queue(admin::CREATE_SQ, id, entries, iova, u32::from(cq) << 16)
    }

    fn create_queue(opcode: u8, id: u16, entries: u32, iova: u64, cdw11: u32) -> Self {
        let cdw10 = (entries - 1) << 16 | u32::from(id);
        Self { dptr: [iova, 0], cdw10, cdw11: cdw11 | 1, ..Self::new(opcode, 0) }
    }

    /// Sets dwords 10 and 11: the starting LBA, or a vendor command's byte offset.
    #[inline]
    pub fn with_start(self, start: u64) -> Self {
        Self { cdw10: start as u32, cdw11: (start >> 32) as u32, ..self }
    }

    /// Points the command at one contiguous buffer, as an SGL data block (section 4.4).
    #[inline]
    pub fn with_buffer(self, iova: u64, len: u32) -> Self {
        Self { flags: Self::SGL, dptr: [iova, u64::from(len)], ..self }
    }

    /// Dwords 10 and 11 as one number.
    #[inline]
    pub fn start(&self) -> u64 {
        u64::from(self.cdw11) << 32 | u64::from(self.cdw10)
    }

    /// The number of logical blocks, which the wire counts from zero.
    #[inline]
    pub fn block_count(&self) -> u64 {
        u64::from(self.cdw12 & 0xffff) + 1
    }
}

/// A completion queue entry (section 4.6).
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Completion {
    /// Dwords 0 and 1, whose meaning depends on the command.
    pub result: u64,
    /// How far the controller has read the submission queue.
    pub sq_head: u16,
    /// The queue that the command came from.
    pub sq_id: u16,
    /// The command's identifier.
    pub cid: u16,
    /// The phase tag in bit 0, and the status above it.
    pub status_phase: u16,
}

impl Completion {
    /// The status field's More bit, which the controller of a client that opens files sets on each
    /// relayed command.
    pub const RELAYED: u16 = 1 << 13;

    /// Whether the status field has [`RELAYED`](Self::RELAYED).
    #[inline]
    pub fn was_relayed(&self) -> bool {
        self.status_phase >> 1 & Self::RELAYED != 0
    }

    /// The status code and its type.
    #[inline]
    pub fn status(&self) -> Status {
        Status(self.status_phase >> 1 & 0x7ff)
    }
}

/// A status code type in bits 10:8 and a status code in bits 7:0 (section 4.6.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("NVMe status {0:#05x}")]
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Status(pub u16);

#[allow(missing_docs, reason = "the specification's names")]
impl Status {
    pub const SUCCESS: Self = Self(0x000);
    pub const INVALID_OPCODE: Self = Self(0x001);
    pub const INVALID_FIELD: Self = Self(0x002);
    pub const DATA_TRANSFER_ERROR: Self = Self(0x004);
    pub const INTERNAL_ERROR: Self = Self(0x006);
    pub const ABORT_REQUESTED: Self = Self(0x007);
    pub const INVALID_NAMESPACE: Self = Self(0x00b);
    pub const SEQUENCE_ERROR: Self = Self(0x00c);
    pub const DATA_SGL_LENGTH_INVALID: Self = Self(0x00f);
    pub const SGL_DESCRIPTOR_TYPE_INVALID: Self = Self(0x011);
    pub const PRP_OFFSET_INVALID: Self = Self(0x013);
    pub const WRITE_PROTECTED: Self = Self(0x020);
    pub const LBA_OUT_OF_RANGE: Self = Self(0x080);
    pub const CAPACITY_EXCEEDED: Self = Self(0x081);
    pub const COMPLETION_QUEUE_INVALID: Self = Self(0x100);
    pub const INVALID_QUEUE_IDENTIFIER: Self = Self(0x101);
    pub const INVALID_QUEUE_SIZE: Self = Self(0x102);
    pub const ASYNC_EVENT_LIMIT_EXCEEDED: Self = Self(0x105);
    pub const INVALID_INTERRUPT_VECTOR: Self = Self(0x108);
    pub const INVALID_LOG_PAGE: Self = Self(0x109);
    pub const INVALID_QUEUE_DELETION: Self = Self(0x10c);
    pub const FEATURE_NOT_SAVEABLE: Self = Self(0x10d);
    pub const FEATURE_NOT_CHANGEABLE: Self = Self(0x10e);
    pub const WRITE_FAULT: Self = Self(0x280);
    pub const UNRECOVERED_READ_ERROR: Self = Self(0x281);
    pub const ACCESS_DENIED: Self = Self(0x286);
    /// Vendor specific: the user already has as many queues as the daemon allows.
    pub const QUEUE_LIMIT: Self = Self(0x7c0);
}
