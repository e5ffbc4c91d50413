//! A file's route, and why it is not direct.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

use crate::Cause;

/// How a file's reads and writes reach its blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// Through the device, with no system call.
    #[default]
    Direct,
    /// Through the file system: local or relayed, as [`Reason::is_relayed`] says.
    Kernel(Reason),
}

impl Route {
    /// Whether this is [`Route::Direct`].
    pub fn is_direct(&self) -> bool {
        *self == Self::Direct
    }

    /// `direct`, `local` or `relayed`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Kernel(reason) if reason.is_relayed() => "relayed",
            Self::Kernel(_) => "local",
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Direct => out.write_str("direct"),
            Self::Kernel(reason) => write!(out, "kernel: {reason} ({})", self.name()),
        }
    }
}

/// Why a file is not on the direct route.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// No daemon is connected.
    #[error("no daemon is connected")]
    NoDaemon,
    /// The file is not under a folder that the daemon serves.
    #[error("the file is not under a served folder")]
    NotServed,
    /// The file was opened only to append, which the kernel does best.
    #[error("the file is open only to append")]
    AppendOnly,
    /// The file has a POSIX lock, or locks that a duplicate or a fork shares.
    #[error("the file is locked")]
    Locked,
    /// Another description of the file is open, or mapped.
    #[error("{} has the file open or mapped", .process.as_ref().map_or("another process".into(), Process::to_string))]
    OpenElsewhere {
        /// The process that has it, where the daemon can tell.
        process: Option<Process>,
    },
    /// The kernel would not give up some cached pages, which may be in a pipe or under readahead.
    #[error("pages of the file are held in the page cache")]
    Cached,
    /// The daemon is writing the file back, or a change to it has stalled. Ask again later.
    #[error("the daemon is waiting for the file's volume")]
    Busy,
    /// The cost model finds that the direct route would not pay, as the file is being used.
    #[error(
        "the page cache is as fast for this use; steady reads, steady overwrites in RAM, a Queue, \
         a chain, O_DIRECT or prefer_direct would make it direct"
    )]
    NoGain,
    /// The file came back from the daemon for this reason, and its use will offer it again.
    #[error("at the last try, {0}")]
    Postponed(Box<Reason>),
    /// The operator has paused the volume.
    #[error("the volume is paused")]
    Paused,
    /// Something about the file or its volume is not known to be safe.
    #[error("{0}")]
    Unsupported(#[serde(serialize_with = "as_text_for_people")] Cause),
}

impl Reason {
    /// Whether the daemon makes the file's system calls. If not, the file is local.
    pub fn is_relayed(&self) -> bool {
        match self {
            Self::OpenElsewhere { .. } | Self::Cached | Self::Busy | Self::Paused => true,
            Self::Unsupported(cause) => cause.is_relayed(),
            _ => false,
        }
    }
}

impl From<Cause> for Reason {
    fn from(cause: Cause) -> Self {
        Self::Unsupported(cause)
    }
}

/// JSON gets the cause's message, and the control socket its variant.
fn as_text_for_people<S: Serializer>(cause: &Cause, out: S) -> Result<S::Ok, S::Error> {
    if out.is_human_readable() { out.collect_str(cause) } else { cause.serialize(out) }
}

/// A process, as the daemon's PID namespace sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its id.
    pub pid: u32,
    /// Its command name.
    pub name: String,
}

impl fmt::Display for Process {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "process {} ({})", self.pid, self.name.escape_debug())
    }
}
