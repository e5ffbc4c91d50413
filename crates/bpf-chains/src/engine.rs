//! What every engine offers, and how a run ends.

use std::fmt;
use std::sync::Arc;

use crate::chain::{MAX_HOPS, MAX_READ_BYTES, MAX_READS, MAX_RESULT_BYTES, SCRATCH_BYTES};
use crate::layout::FRAME_BYTES;
use crate::{Arena, Program};

/// Runs one program.
pub trait Engine: Send + Sync {
    /// The program.
    fn program(&self) -> &Arc<Program>;

    /// Runs it once from its entry point.
    ///
    /// A backward jump costs as much `fuel` as the instructions it spans, and a call as much as
    /// its function's length, so a run takes at most `fuel` instructions plus the program's length.
    /// A built-in memory function costs one for every eight bytes.
    ///
    /// # Panics
    /// If the arena was made for another program.
    fn run(&self, arena: &mut Arena, fuel: u32) -> Result<Exit, Fault>;
}

/// A run that reached its end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Exit {
    /// The value of r0.
    pub value: u64,
    /// The `exit` instruction.
    pub instruction: u32,
    /// The fuel that remains.
    pub fuel: u32,
}

/// A run or a chain that was stopped.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("instruction {instruction} {kind}")]
pub struct Fault {
    /// What went wrong.
    pub kind: FaultKind,
    /// The slot in the linked program where it did.
    pub instruction: u32,
}

/// What stopped a program.
#[derive(Clone, Copy, Debug, PartialEq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub enum FaultKind {
    /// A load outside the arena.
    Load = 1,
    /// A store outside the arena, or to a part that is read-only.
    Store,
    /// The fuel ran out.
    Fuel,
    /// The chain went on for more than [`MAX_HOPS`].
    Hops,
    /// One hop asked for too many reads or bytes, or for an offset that no file has.
    Reads,
    /// The result is longer than [`MAX_RESULT_BYTES`], or its last part than the scratch page.
    Result,
    /// The program neither finished nor asked for a read.
    Stalled,
    /// The kernel would not run the program.
    Kernel,
    /// A store through a function's stack pointer to below its frame.
    Stack,
    /// The program called `abort`, panicked, or reached code that it had marked unreachable.
    Abort,
    /// A read of a file that the chain was not given.
    File,
    /// A second append in one call, or one of bytes outside the scratch page and the data.
    Append,
}

impl FaultKind {
    /// The kind whose discriminant is `code`.
    pub fn from_code(code: u8) -> Option<Self> {
        zerocopy::TryFromBytes::try_read_from_bytes(&[code]).ok()
    }

    pub(crate) fn at(self, instruction: u32) -> Fault {
        Fault { kind: self, instruction }
    }
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Load => write!(f, "reads outside the program's memory"),
            Self::Store => write!(f, "writes outside the program's writable memory"),
            Self::Fuel => write!(f, "ran out of fuel, as an endless loop does"),
            Self::Hops => write!(f, "asks for more than {MAX_HOPS} hops"),
            Self::Reads => write!(
                f,
                "asks for more than {MAX_READS} reads or {MAX_READ_BYTES} bytes in one hop, \
                 or for an offset past 2^63"
            ),
            Self::Result => write!(
                f,
                "returns more than {SCRATCH_BYTES} bytes of scratch, or {MAX_RESULT_BYTES} in all"
            ),
            Self::Stalled => write!(f, "returns without finishing or asking for a read"),
            Self::Kernel => write!(f, "could not be run by the kernel"),
            Self::Stack => write!(
                f,
                "overruns its function's stack frame of {FRAME_BYTES} bytes; make large arrays static"
            ),
            Self::Abort => write!(f, "aborts, panics or reaches code marked unreachable"),
            Self::File => write!(f, "reads a file that the chain was not given"),
            Self::Append => write!(f, "appends twice in one hop, or from outside scratch and data"),
        }
    }
}
