//! The eventfds that a poller's ring watches.

use byway_iommu_model::Pasid;

/// Who has signalled an eventfd. It is the token of a [watch](byway_media::Ring::watch).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wakeup {
    /// Another thread, with a message.
    Mail,
    /// A client or a function, with new entries in a ring.
    Kick(Pasid),
}

impl From<Wakeup> for u64 {
    fn from(wakeup: Wakeup) -> Self {
        match wakeup {
            Wakeup::Mail => 0,
            Wakeup::Kick(pasid) => pasid.0 + 1,
        }
    }
}

impl From<u64> for Wakeup {
    fn from(token: u64) -> Self {
        token.checked_sub(1).map_or(Self::Mail, |pasid| Self::Kick(Pasid(pasid)))
    }
}
