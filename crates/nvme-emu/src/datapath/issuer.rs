//! Whose request a completion belongs to.

use crate::queue::Permit;

/// The service that issued a request, with what it needs to find that request again.
#[derive(Clone, Copy, Debug)]
pub enum Issuer {
    /// A host's command, which completes when the request does.
    Plain(Permit),
    Chain(ChainRead),
    Router(RouterStep),
}

/// One read of a chain's hop.
#[derive(Clone, Copy, Debug)]
pub struct ChainRead {
    /// The key of the chain's queue group in its poller, and the chain's key in that group.
    pub group: u32,
    pub chain: u16,
    /// Its index among the hop's reads.
    pub read: u16,
}

/// One access to a file that a classifier's verdict asks for.
#[derive(Clone, Copy, Debug)]
pub struct RouterStep {
    /// The key of the guest's queue group in its poller, and the routed command's key in its disk.
    pub group: u32,
    pub command: u16,
    /// Which of the verdict's two positions it goes to.
    pub leg: u8,
}

/// How a worker thread sends a `T` to a poller.
pub trait Inbox<T>: Send + Sync {
    fn deliver(&self, message: T);
}
