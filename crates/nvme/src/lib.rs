//! What both sides of a Byway connection share: the NVMe, vfio-user and control message formats,
//! the view of shared memory, and the two ends of a queue pair.
//!
//! Section numbers refer to the NVM Express Base Specification, revision 1.4.

pub mod chain;
pub mod control;
pub mod disk;
pub mod layout;
pub mod losses;
pub mod memory;
pub mod notify;
pub mod registers;
pub mod ring;
pub mod spec;
pub mod traffic;
pub mod vendor;
pub mod vfio_user;
pub mod wake;
